"""probe.py FOLDER: runs a task on each of three nodes, and notes when that and its own end came."""

import sys
import time
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

ray.init()
while len(nodes := [node["NodeID"] for node in ray.nodes() if node["Alive"]]) < 3:
    time.sleep(0.05)
task = ray.remote(lambda: ray.get_runtime_context().get_node_id())
placed = [task.options(scheduling_strategy=OnNode(node, soft=False)).remote() for node in nodes]
assert ray.get(placed) == nodes
Path(sys.argv[1], "tasks").touch()
if sys.argv[2:] == ["stay"]:
    time.sleep(600)
ray.shutdown()
Path(sys.argv[1], "ended").touch()
