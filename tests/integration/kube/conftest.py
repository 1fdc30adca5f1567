import shutil
import uuid

import pytest
from helpers import from_conda_forge
from kube.bed import CONDA_PACKAGES, KubeBed
from kube.chaos.run import Stage
from kube.client import Client


@pytest.fixture(scope="package")
def bed(workspace):
    bed = KubeBed(workspace / "kube-bed", from_conda_forge(workspace / "kube", *CONDA_PACKAGES))
    bed.open()
    yield bed
    bed.close()
    for name in ("kube-bed", "kube"):
        shutil.rmtree(workspace / name)


@pytest.fixture(scope="package")
def client(bed, installed, built):
    return Client(bed, installed, built["oci"])


@pytest.fixture
def openshift(client):
    yield client
    client.stop_everything()


@pytest.fixture
def stubbed(openshift, monkeypatch):
    """The same as `openshift`, for a test that runs no Ray task."""
    monkeypatch.setattr(openshift, "uses_stub_image", True)
    return openshift


@pytest.fixture(scope="package")
def empty_stage(client):
    return Stage(client)


@pytest.fixture
def stage(empty_stage):
    """A stage for runs of `kube.chaos`, with its observer polling."""
    with empty_stage.observing():
        yield empty_stage


@pytest.fixture
def name():
    return f"t-{uuid.uuid4().hex[:6]}"
