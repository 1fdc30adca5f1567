"""Runs a task that prints on each node, and leaves a file where Ray Tune would by default."""

import os
import sys
from pathlib import Path

import ray


@ray.remote(num_cpus=0)
def talk():
    node = os.environ["LAUNCHER_NODE_NAME"]
    print("a task printed this on", node)
    print("a task complained on", node, file=sys.stderr)


ray.init(log_to_driver=False)
places = [{f"node:{node['NodeManagerAddress']}": 0.01} for node in ray.nodes()]
ray.get([talk.options(resources=place).remote() for place in places])
experiment = Path.home() / "ray_results/experiment"
experiment.mkdir(parents=True, exist_ok=True)
(experiment / "tuner.pkl").write_text("results")
