import pytest
from api_suite import *  # noqa: F403


@pytest.fixture(scope="module", params=["local_host", "slurm_host", "pbs_host"])
def site(request):
    place = request.getfixturevalue(request.param)
    yield place, {}
    place.assert_clean()
