"""Prints what a task on each node knows of the walltime, once it has seen the warning."""

import json
import os
import time

import ray

NAMES = ("LAUNCHER_ATTEMPT", "LAUNCHER_DEADLINE", "LAUNCHER_WARNING_FILE")


@ray.remote(num_cpus=0)
def await_warning():
    while not os.path.exists(os.environ["LAUNCHER_WARNING_FILE"]):
        time.sleep(0.1)
    return [os.environ[name] for name in NAMES]


ray.init(logging_level="error")
places = [{f"node:{node['NodeManagerAddress']}": 0.01} for node in ray.nodes()]
seen = ray.get([await_warning.options(resources=place).remote() for place in places], timeout=200)
print(json.dumps({"command": [os.environ[name] for name in NAMES], "tasks": seen}))
