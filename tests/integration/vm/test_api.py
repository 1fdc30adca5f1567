import pytest
from api_suite import *  # noqa: F403


@pytest.fixture(scope="module")
def site(guest_host):
    yield guest_host, {}
    guest_host.assert_clean()
