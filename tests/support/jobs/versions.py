"""Prints, as JSON, the packages that a task on each node has, and what given commands say there."""

import importlib
import json
import subprocess
import sys
from importlib import metadata

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

MODULE, *COMMANDS = sys.argv[1:]


@ray.remote
def look():
    return {
        "module": importlib.import_module(MODULE).__file__,
        "versions": {each.name: each.version for each in metadata.distributions()},
        "said": [subprocess.getoutput(command) for command in COMMANDS],
    }


ray.init()
seen = {}
for node in ray.nodes():
    there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    seen[node["NodeName"]] = ray.get(look.options(scheduling_strategy=there).remote())
print(json.dumps(seen))
