"""Runs a matrix product and torch.compile in a Ray task, on the device that the argument names."""

import json
import os
import sys
from pathlib import Path

import ray

DEVICE = sys.argv[1]


@ray.remote(num_gpus=int(DEVICE == "cuda"))
def compute():
    import torch
    from torch._dynamo.utils import counters

    def blend(x, y):
        return (x.sin() + y.cos()).relu()

    cache = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    before = set(cache.parent.rglob("*.so"))
    torch.manual_seed(0)
    x, y = torch.rand(2, 256, 256)
    there = x.to(DEVICE), y.to(DEVICE)
    torch.testing.assert_close((there[0] @ there[1]).cpu(), x @ y, rtol=1e-3, atol=1e-3)
    compiled = torch.compile(blend)(*there)
    torch.testing.assert_close(compiled.cpu(), blend(x, y), rtol=1e-4, atol=1e-4)
    return {
        "device": compiled.device.type,
        "cache": str(cache),
        "graph_hits": counters["inductor"]["fxgraph_cache_hit"],
        "new_libraries": len(set(cache.parent.rglob("*.so")) - before),
    }


ray.init(log_to_driver=False)
print(json.dumps(ray.get(compute.remote())))
