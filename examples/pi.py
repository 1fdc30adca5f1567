"""Estimates pi with tasks on every node: launcher up -- python examples/pi.py"""

import os
import random
import sys
from collections import Counter

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

THROWS = 250_000
TASKS_PER_CPU = 4


@ray.remote
def throw_darts(seed):
    """Returns how many random points fell inside the circle, and where the task ran."""
    draw = random.Random(seed).random
    hits = sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(THROWS))
    return hits, os.environ["LAUNCHER_NODE_NAME"], sys.prefix


def main():
    ray.init()
    tasks = []
    for node in ray.nodes():
        on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        for _ in range(TASKS_PER_CPU * int(node["Resources"].get("CPU", 0))):
            tasks.append(throw_darts.options(scheduling_strategy=on_node).remote(len(tasks)))
    results = ray.get(tasks)
    tasks_per_node = Counter((node, prefix) for _, node, prefix in results)
    for (node, prefix), count in sorted(tasks_per_node.items()):
        print(f"{node} ran {count} tasks from {prefix}")
    total_hits = sum(hits for hits, _, _ in results)
    print(f"pi is about {4 * total_hits / (THROWS * len(results)):.4f}")


if __name__ == "__main__":
    main()
