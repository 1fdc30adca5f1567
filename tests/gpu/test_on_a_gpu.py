"""Runs the shipped GPU environments on this machine's NVIDIA GPU. `make test-gpu` selects these."""

import json
import re
import shutil
import subprocess

import pytest
from helpers import SYSTEM_PATH, give_to_user
from places import Local

from launcher.build import builder
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search


@pytest.fixture(scope="module")
def gpu():
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA GPU: there is no nvidia-smi")
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True)
    if listed.returncode or not listed.stdout.startswith("GPU"):
        pytest.skip(f"needs an NVIDIA GPU: nvidia-smi says {listed.stdout.strip() or 'nothing'}")


@pytest.fixture(scope="module")
def host(gpu, workspace, request):
    """A host with no route out. What it needs is made only once a GPU has been found."""
    installed, built = map(request.getfixturevalue, ["installed", "built"])
    place = Local(workspace / "gpu", installed, built["pack"])
    place.open()
    yield place
    place.close()


@pytest.fixture(params=["pack", "sif"])
def run_on_gpu(host, request, downloads):
    tools = request.getfixturevalue("conda_tools")
    env = {"PATH": f"{host.installed}/venv/bin:{SYSTEM_PATH}:{tools}"}

    def run(environment, *command):
        spec = Search().find(environment).spec
        built = builder.build(spec, checked_lock(spec), downloads, request.param)
        file = built.copy_to(host.work / built.path.name, downloads).path
        give_to_user(file)
        words = ["up", "--site", "local", "--gpus", 1, "--artifact", f"site:{file}"]
        try:
            return host.launcher(*words, "--", "python", *command, env=env).stdout
        finally:
            file.unlink()

    return run


def test_cupy_runs_the_examples_kernel(run_on_gpu):
    assert "squared 1048576 numbers" in run_on_gpu("ray-cuda", "examples/gpu_kernel.py")


def test_torch_multiplies_and_compiles(run_on_gpu):
    seen = json.loads(run_on_gpu("ray-torch", "jobs/torch_task.py", "cuda"))
    assert seen["device"] == "cuda"
    assert re.search(r"/data/kernels/[^/]+/0/inductor$", seen["cache"])
