"""The image in Docker's own engine, which runs in a virtual machine of its own."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import TESTS, eventually
from vm.guest import PATIENT_RAY, Guest
from vm.image import guest_image

TAG = "localhost/ray-cpu:latest"
AS_POD = ["docker", "run", "--rm", "--user=1000690000:0", "--cap-drop=ALL", "--read-only"]
AS_POD += ["--tmpfs=/tmp:exec", "--shm-size=1g", "--network=none", "--hostname=localhost"]
AS_POD += [f"--env={name}={value}" for name, value in PATIENT_RAY.items()]
# Ray gives its raylet 30 seconds to register, which no setting changes and the guest can miss.
TASK = """import contextlib, os, time, ray
get_node = ray._private.services.get_node
def get_node_patiently(*arguments):
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        with contextlib.suppress(RuntimeError):
            return get_node(*arguments)
        time.sleep(1)
    raise TimeoutError("the raylet has not registered")
ray._private.services.get_node = get_node_patiently
ray.init(num_cpus=1, include_dashboard=False, object_store_memory=10**8)
print(ray.get(ray.remote(lambda: os.getuid()).remote()))"""


@pytest.fixture(scope="module")
def engine(workspace, built):
    """A guest whose engine has loaded the image through `make image`."""
    folder = workspace / "docker"
    context = folder / "context"
    for name in ("examples", "images"):
        shutil.copytree(TESTS.parent / name, context / name)
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(TESTS.parent / name, folder)
    guest = Guest(guest_image("docker.io"), folder)
    with guest.running({"context": context}, "apparmor=0"):  # the image lacks its parser
        guest.shell("modprobe -a 9p 9pnet_virtio; mount -t 9p -o trans=virtio,ro context /mnt")
        answers = [*guest.prefix, "docker", "info"]
        eventually(lambda: not subprocess.run(answers, capture_output=True).returncode)
        guest.forward(folder / "engine", "/run/docker.sock")
        words = ["make", "image", "ENV=ray-cpu", "-o", "setup", f"VENV={sys.prefix}"]
        env = {**os.environ, "DOCKER_HOST": f"unix://{folder}/engine"}
        done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
        assert f"The engine has the image as {TAG}" in done.stderr, done.stderr
        yield guest
    shutil.rmtree(folder)


def test_a_ray_task_runs_as_any_uid(engine):
    assert engine.run(*AS_POD, TAG, "python", "-c", TASK).split()[-1] == "1000690000"


def test_the_containerfile_builds_on_it(engine):
    options = ["--network=none", f"--build-arg=BASE={TAG}", "-f", "/mnt/images/Containerfile"]
    engine.run("docker", "build", *options, "-t", "own", "/mnt")
    assert "pi." in engine.run(*AS_POD, "own", "sh", "-c", "head -c1 pi.py && ls __pycache__")
