"""Runs a sweep on the worker, in which one task takes more memory than the node has."""

import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote(max_retries=0)
def trial(blocks):
    held = []
    for _ in range(blocks):
        held.append(b"x" * (50 << 20))
        time.sleep(0.02)
    return len(held)


ray.init()
worker = next(node for node in ray.nodes() if node["NodeName"] == "n2")
there = trial.options(scheduling_strategy=NodeAffinitySchedulingStrategy(worker["NodeID"], False))
results = []
for blocks in (1, 200, 2):
    try:
        results.append(ray.get(there.remote(blocks)))
    except ray.exceptions.WorkerCrashedError:
        results.append("crashed")
# In one write, since a thread of Ray's reports the worker's death on this stream at any moment.
print(f"results: {results}")
