import shutil
import uuid

import pytest
from vm.place import SlurmInGuest


@pytest.fixture(scope="package")
def guest_host(request, workspace, installed, built):
    place = SlurmInGuest(workspace / "guest", installed, built["pack"])
    place.open(request.config.getoption("--cgroups"))
    yield place
    place.close()
    shutil.rmtree(place.folder)


@pytest.fixture
def slurm(guest_host):
    yield guest_host
    guest_host.run("scancel", "--user=alice")


@pytest.fixture
def name():
    return f"t-{uuid.uuid4().hex[:6]}"
