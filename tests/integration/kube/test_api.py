import pytest
from api_suite import *  # noqa: F403


@pytest.fixture(scope="module")
def site(client):
    yield client, {"image": client.image}
    client.assert_clean()
