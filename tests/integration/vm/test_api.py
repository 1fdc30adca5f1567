import pytest
from api_suite import *  # noqa: F403
from vm.guest import PATIENT_RAY


@pytest.fixture(scope="module")
def site(guest_host):
    with guest_host.without_cpu_binding():
        yield guest_host, {"setenv": PATIENT_RAY}
    guest_host.assert_clean()
