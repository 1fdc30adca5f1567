"""Squares numbers in GPU tasks through Ray Data or Tune, and says on how many nodes."""

import json
import os
import sys
import time

import ray
from ray import tune


def square(number, seconds):
    time.sleep(seconds)
    return {"square": number * number, "node": ray.get_runtime_context().get_node_id()}


def with_data(count=60):
    numbers = ray.data.range(count, override_num_blocks=count)
    return count, numbers.map(lambda row: square(row["id"], 2), num_gpus=1).take_all()


def with_tune(count=4):
    tuner = tune.Tuner(
        tune.with_resources(lambda config: square(config["number"], 5), {"cpu": 1, "gpu": 1}),
        param_space={"number": tune.grid_search(list(range(count)))},
        run_config=tune.RunConfig(storage_path=os.environ["LAUNCHER_OUTPUT_DIR"], verbose=0),
    )
    return count, [result.metrics for result in tuner.fit()]


ray.init()
count, rows = {"data": with_data, "tune": with_tune}[sys.argv[1]]()
is_right = sorted(row["square"] for row in rows) == [number**2 for number in range(count)]
print(json.dumps({"is_right": is_right, "nodes": len({row["node"] for row in rows})}))
