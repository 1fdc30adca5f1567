"""Holds every GPU at once, and prints the lists of GPUs that each holder has, by node."""

import json
import os
from collections import defaultdict

import ray


@ray.remote(num_gpus=1, num_cpus=0)
class Holder:
    def lists(self):
        lists = [f"{k}={v}" for k, v in os.environ.items() if k.endswith("_VISIBLE_DEVICES")]
        return os.environ["LAUNCHER_NODE_NAME"], " ".join(sorted(lists))


ray.init(log_to_driver=False)
holders = [Holder.remote() for _ in range(int(ray.cluster_resources()["GPU"]))]
found = defaultdict(list)
for node, lists in sorted(ray.get([holder.lists.remote() for holder in holders])):
    found[node].append(lists)
print(json.dumps(found))
