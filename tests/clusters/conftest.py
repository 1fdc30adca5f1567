import subprocess
import uuid

import pytest
import uv
from places import TESTS, Local, Slurm

from launcher.build import conda
from launcher.build.spec import read_spec


@pytest.fixture(scope="session")
def installed(workspace, downloads):
    """launcher from its wheel, on the oldest Python that it supports, away from the checkout."""
    folder = workspace / "installed"
    folder.mkdir()
    (folder / "environment.yaml").write_text("dependencies: [python=3.10]")
    spec = read_spec(folder / "environment.yaml")
    python = folder / "python"
    conda.install(spec, conda.solve(spec, (), downloads), python, str(python), downloads)
    for words in (
        ["build", "--wheel", "--out-dir", folder, TESTS.parent],
        ["venv", "--python", python / "bin/python", folder / "venv"],
    ):
        subprocess.run([uv.find_uv_bin(), "--quiet", *words], check=True)
    install = ["pip", "install", "--python", folder / "venv", "--compile-bytecode"]
    install += ["--link-mode=copy", *folder.glob("*.whl")]
    subprocess.run([uv.find_uv_bin(), "--quiet", *install], check=True)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


def _opened(kind, workspace, installed, ray_cpu):
    place = kind(workspace / kind.__name__.lower(), installed, ray_cpu)
    place.open()
    yield place
    place.close()


@pytest.fixture(scope="session")
def local_host(workspace, installed, ray_cpu):
    yield from _opened(Local, workspace, installed, ray_cpu)


@pytest.fixture(scope="session")
def slurm_host(workspace, installed, ray_cpu):
    yield from _opened(Slurm, workspace, installed, ray_cpu)


@pytest.fixture
def local(local_host):
    yield local_host
    local_host.stop_everything()


@pytest.fixture
def slurm(slurm_host):
    yield slurm_host
    slurm_host.stop_everything()


@pytest.fixture(params=["local", "slurm"])
def place(request):
    """The suite that every backend must pass takes this."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def name():
    return f"t-{uuid.uuid4().hex[:6]}"
