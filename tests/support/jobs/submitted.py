"""Writes where Hydra and a metrics logger would, in the driver and in a task on each node."""

import hashlib
import os
import sys
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def command_lines():
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            yield file.read_text(errors="replace")
        except OSError:
            continue


def write(who):
    key = os.environ["KEY"]
    assert not any(key in line for line in command_lines())
    text = f"{Path('seed').read_text()} {hashlib.sha256(key.encode()).hexdigest()}"
    Path("outputs").mkdir(exist_ok=True)
    Path("outputs", who).write_text(text)
    Path(os.environ["LAUNCHER_OUTPUT_DIR"], f"{who}.json").write_text(text)


@ray.remote(num_cpus=0, runtime_env={"env_vars": {"KEY": "the task's own"}})
def own_key():
    return os.environ["KEY"]


ray.init()
write("driver")
for node in ray.nodes():
    here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    who = "head" if "node:__internal_head__" in node["Resources"] else "worker"
    ray.get(ray.remote(write).options(scheduling_strategy=here, num_cpus=0).remote(who))
print(ray.get(own_key.remote()), sys.argv[1])
