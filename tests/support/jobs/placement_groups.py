"""Asks for the placement group of RLlib with a GPU learner, and then for one that loses a node."""

import os
import signal
import time

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote(num_cpus=0, max_retries=0)
def kill_raylet():
    import psutil  # Ray brings it

    raylet = next(each for each in psutil.Process().parents() if each.name() == "raylet")
    os.kill(raylet.pid, signal.SIGKILL)


def nodes_of(group):
    table = placement_group_table(group)
    return list(table["bundles_to_node_id"].values()) if table["state"] == "CREATED" else []


ray.init(log_to_driver=False)
learner = placement_group(5 * [{"CPU": 1}] + [{"GPU": 1}])
assert learner.wait(120)
print("the learner has its GPU")
remove_placement_group(learner)

apart = placement_group(2 * [{"CPU": 3}], "STRICT_SPREAD")
assert apart.wait(120)
lost = nodes_of(apart)[0]
kill_raylet.options(scheduling_strategy=NodeAffinitySchedulingStrategy(lost, soft=False)).remote()
deadline = time.monotonic() + 180
while not nodes_of(apart) or lost in nodes_of(apart):
    assert time.monotonic() < deadline
    time.sleep(0.5)
print("the lost bundle has a new node")
