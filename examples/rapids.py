"""Finds clusters of points with cuML, and counts their members with cuDF on every GPU.

    launcher up --env ray-rapids --nodes 2 --gpus 1 -- python examples/rapids.py

This has never run on a GPU: see docs/frameworks.md.
"""

import argparse
import sys
from typing import TYPE_CHECKING

import numpy as np
import ray

# Only the workers import RAPIDS, so the head needs no GPU.
if TYPE_CHECKING:
    import cudf
    import cuml
    import pyarrow

CENTRES = np.array([[0, 0], [10, 20], [20, 10]])
SAMPLE_ROWS = 10_000
BATCH_ROWS = 250_000


def make_points(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Scatters one point for each row number around the centres, which take turns."""
    numbers = batch["id"]
    noise = np.random.default_rng(numbers[0]).normal(size=(len(numbers), 2))
    points = CENTRES[numbers % len(CENTRES)] + noise
    return {"x": points[:, 0], "y": points[:, 1]}


@ray.remote(num_gpus=1)
def fit(sample: "pyarrow.Table") -> "cuml.KMeans":
    import cudf
    import cuml

    model = cuml.KMeans(n_clusters=len(CENTRES), n_init=10, random_state=0)
    return model.fit(cudf.DataFrame.from_arrow(sample))


class Summarize:
    """Ray Data runs one of these on each GPU, and gives it batches that are already there."""

    def __init__(self, model: ray.ObjectRef) -> None:
        self.model = ray.get(model)

    def __call__(self, points: "cudf.DataFrame") -> "cudf.DataFrame":
        labelled = points.assign(cluster=self.model.predict(points), points=1)
        return labelled.groupby("cluster").sum().reset_index()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    args = parser.parse_args()

    ray.init()
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if not gpus:
        sys.exit("RAPIDS needs a GPU, and this cluster has none\n  try: --gpus 1")
    points = ray.data.range(args.rows).map_batches(make_points)
    model = fit.remote(points.take_batch(SAMPLE_ROWS, batch_format="pyarrow"))
    # The fit needs a GPU, so it must end before the actors take them all.
    ray.wait([model], fetch_local=False)
    partial_sums = points.map_batches(
        Summarize,
        fn_constructor_args=(model,),
        batch_format="cudf",
        batch_size=BATCH_ROWS,
        num_gpus=1,
        compute=ray.data.ActorPoolStrategy(size=gpus),
    )
    # Each batch has become a few rows, so the head can add them up.
    sums = partial_sums.to_pandas().groupby("cluster").sum()
    for row in sums.sort_values("x").itertuples():
        x = row.x / row.points
        y = row.y / row.points
        print(f"{row.points} points lie around ({x:z.1f}, {y:z.1f})")


if __name__ == "__main__":
    main()
