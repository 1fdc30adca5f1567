"""Holds two GPUs at once, and says where they are."""

import json
import os

import ray


@ray.remote(num_gpus=1)
class Holder:
    def where(self):
        context = ray.get_runtime_context()
        devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return context.get_node_labels()["launcher/group"], context.get_node_id(), len(devices)


ray.init(log_to_driver=False)
holders = [Holder.remote(), Holder.remote()]
groups, nodes, devices = zip(*ray.get([each.where.remote() for each in holders]), strict=True)
print(json.dumps({"groups": groups, "nodes": len(set(nodes)), "devices": devices}))
