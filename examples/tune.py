"""Searches for a step size with Ray Tune, and keeps the trials in S3.

launcher up --env ray-torch --storage s3://BUCKET/runs -- python examples/tune.py
"""

import os

from ray import tune


def descend(config):
    position = 10.0
    for _ in range(10):
        position -= config["step"] * 2 * (position - 3)
    return {"distance": abs(position - 3)}


results = tune.Tuner(
    descend,
    param_space={"step": tune.grid_search([0.05, 0.4, 0.95])},
    tune_config=tune.TuneConfig(metric="distance", mode="min", reuse_actors=True),
    run_config=tune.RunConfig(storage_path=os.environ["LAUNCHER_STORAGE"], verbose=0),
).fit()
print("the best step is", results.get_best_result().config["step"])
print("the trials are at", results.experiment_path)
