"""Prints, as JSON, what the command and a task on each node can see."""

import json
import os
import resource
import sys

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def surroundings():
    return {
        "env": dict(os.environ),
        "cwd": os.getcwd(),
        "prefix": sys.prefix,
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
    }


ray.init()
nodes = {}
for node in filter(lambda node: node["Alive"], ray.nodes()):
    task = ray.remote(surroundings).options(
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        num_gpus=node["Resources"].get("GPU", 0),
    )
    facts = {"resources": node["Resources"], "address": node["NodeManagerAddress"]}
    nodes[node["NodeName"]] = {**facts, **ray.get(task.remote())}
print(json.dumps({"argv": sys.argv[1:], "ray": ray.__version__, "nodes": nodes, **surroundings()}))
