from contextlib import nullcontext

import pytest
from api_suite import *  # noqa: F403

pytestmark = pytest.mark.extended("KubeRay", "2.25", "3.5")


@pytest.fixture(scope="module", params=["3.4", "KubeRay", "2.25", "3.5"])
def site(client, request):
    """The versions are OpenShift AI's, where the user has the role `edit`."""
    is_plain = request.param == "KubeRay"
    with (
        nullcontext() if is_plain else client.bed.openshift_ai(request.param),
        nullcontext() if is_plain else client.as_editor(),
    ):
        yield client, {"image": client.image}
    client.assert_clean()
