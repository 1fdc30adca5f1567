"""Our own rdma-core on a Soft-RoCE device, and a real Ray under a cgroup."""

import re

import pytest
from helpers import SYSTEM_PATH, TESTS, give_to_user

from launcher.build import builder
from launcher.build.lock.locking import ensure_lock
from launcher.build.spec.reading import read_spec

SOFT_ROCE = """modprobe -a dummy rdma_rxe ib_uverbs
ip link add roce up type dummy; ip address add 10.80.0.1/24 dev roce
rdma link add rxe0 type rxe netdev roce"""
PING_PONG = "ibv_rc_pingpong -d rxe0 -g 1 -n 20"


@pytest.fixture(scope="module")
def artifacts(guest_host, tmp_path_factory, downloads):
    guest_host.guest.shell(SOFT_ROCE)
    text = (TESTS.parent / "envs/ray-cpu/environment.yaml").read_text()
    file = tmp_path_factory.mktemp("rdma") / "environment.yaml"
    file.write_text(text.replace("dependencies:\n", "dependencies:\n  - rdma-core\n"))
    spec = read_spec(file)
    folder = guest_host.work / "rdma"
    built = builder.build_all(
        spec, ensure_lock(spec, downloads), ["pack", "sif"], downloads, folder
    )
    give_to_user(folder)
    return {each.manifest.format: f"site:{each.path}" for each in built}


@pytest.mark.parametrize("format", ["pack", "sif"])
def test_two_nodes_exchange_messages_and_ray_outlives_a_hungry_task(
    slurm, name, artifacts, conda_tools, format
):
    env = {"PATH": f"{slurm.installed}/venv/bin:{SYSTEM_PATH}:{conda_tools}"}
    slurm.up(name, "--artifact", artifacts[format], "--memory", "3G", nodes=2, env=env)
    server = slurm.start("exec", name, "--", *PING_PONG.split())
    client = f"for try in $(seq 100); do {PING_PONG} n1 && break; sleep 1; done"
    said = slurm.launcher("exec", name, "--node", "n2", "--", "sh", "-c", client).stdout
    assert "20 iters" in said
    assert "20 iters" in server.finish().stdout

    done = slurm.launcher("exec", name, "--", "python", "jobs/too_large.py")
    assert "results: [1, 'crashed', 2]" in done.stdout
    assert re.search("launcher ended ray::trial", done.stderr + done.stdout)
    slurm.launcher("down", name)
    slurm.assert_clean()
