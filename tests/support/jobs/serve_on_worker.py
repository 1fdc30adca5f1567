"""Serves the name of the node that a replica is on, which is a worker, at port 8000."""

import os

import ray
from ray import serve

ray.init(log_to_driver=False)
head = os.environ["LAUNCHER_NODE_NAME"]
worker = next(node for node in ray.nodes() if node["NodeName"] != head)
there = {"num_cpus": 0, "resources": {f"node:{worker['NodeManagerAddress']}": 0.01}}


@serve.deployment(ray_actor_options=there)
def where(request):
    return f"served on {os.environ['LAUNCHER_NODE_NAME']}"


serve.run(where.bind())
