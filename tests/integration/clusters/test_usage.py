"""`usage` against jobs whose use is known."""

import json
import re

import pytest
from terminal import Terminal

GIB = 1 << 30
# A stand-in. The job has the second GPU, and another user's is busy.
NVIDIA_SMI = "#!/bin/sh\necho '0, GPU-a, 97, 30000'; echo '1, GPU-b, 0, 512'\n"


def usage_of(place, name):
    return json.loads(place.launcher("usage", name, "--json").stdout)


@pytest.mark.parametrize("ray", ["stub", "real"])
@pytest.mark.stub_ray("stub")
@pytest.mark.extended("real")
def test_one_busy_cpu_and_a_gigabyte_are_measured(slurm, name, ray):
    """The job counts its own CPU seconds, since a loaded machine gives it less than a whole CPU."""
    seconds = {"stub": 8, "real": 60}[ray]
    done = slurm.up(name, "--", "python", "jobs/busy.py", seconds, 1024)
    usage = usage_of(slurm, name)
    (node,) = usage["nodes"]
    overall = node["overall"]
    print(overall, done.stdout)
    # Ray's daemons count too, and their share does not shrink with the job's.
    daemons = 0.1 * seconds if ray == "real" else 0
    own = float(done.stdout)
    assert 0.85 * own < overall["cpus"] * overall["seconds"] < 1.15 * own + daemons
    assert overall["memory"] == pytest.approx(GIB, rel=0.15)
    assert overall["memory"] < overall["total_memory"] < node["memory"] == 4 * GIB
    assert usage["core_hours"] == pytest.approx(2 * usage["node_hours"])
    parts = usage["staging_seconds"] + usage["start_seconds"] + overall["seconds"]
    assert usage["node_hours"] * 3600 == pytest.approx(parts, abs=1)
    last_line = done.stderr.splitlines()[-1]
    assert re.fullmatch(rf"Used .* core-hours; CPUs \d+% busy; .*usage {name}\)", last_line)


@pytest.mark.stub_ray
def test_it_works_during_the_run_and_counts_restarts_gpus_and_added_nodes(slurm, name):
    (slurm.work / name).mkdir()
    slurm.write(f"{name}/nvidia-smi", NVIDIA_SMI).chmod(0o755)
    env = slurm.on_node("*", f"export PATH={slurm.work}/{name}:$PATH CUDA_VISIBLE_DEVICES=1")
    words = ["--gpus", 1, "--max-restarts", 1, "--detach", "--", "sh", "-c", "echo go; sleep 600"]
    slurm.up(name, *words, env=env)
    status = slurm.await_output(name, "go")
    slurm.kill(status["nodes"][0], "raylet")
    slurm.await_output(name, "go\ngo")
    slurm.launcher("scale", name, "--nodes", 2)
    with Terminal(slurm, "usage", name) as terminal:
        terminal.expect(r"state +running")
        terminal.expect(r"\(attempt 1\) +GPUs +▁+ +mean 0%, peak 0% of 1; memory 512M")
    slurm.launcher("down", name)
    usage = usage_of(slurm, name)
    assert [(node["attempt"], node["group"]) for node in usage["nodes"]] == [
        (1, "head"),
        (2, "head"),
        (2, "workers"),
    ]
    assert usage["gpu_hours"] == usage["node_hours"] > 0
    assert usage["queue_seconds"] > 0


def test_a_terminal_at_work_keeps_a_cluster_and_one_at_its_prompt_does_not(local, name):
    local.up(name, "--idle-timeout", "6s", "--detach", nodes=2)
    hold = "ray.init(); kept = ray.put(bytes(100 << 20)); time.sleep(14); print('slept', 2 * 7)"
    with Terminal(local, "shell", name, "--node", "local-1") as terminal:
        terminal.type(f'python -c "import ray, time; {hold}"; sleep 9; echo $((6 * 7)) again\n')
        terminal.expect("slept 14")
        terminal.expect("42 again")
        assert terminal.exit_code()
    local.launcher("wait", name)
    assert local.status(name)["ending"]["cause"] == "idle"
    stored = sum(node["overall"]["object_store"] for node in usage_of(local, name)["nodes"])
    assert stored == 100 << 20
