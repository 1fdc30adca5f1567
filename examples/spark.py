"""Aggregates a table with Spark on every node, and hands the result to Ray Data.

    launcher up --env ray-spark --nodes 2 -- python examples/spark.py --allow-open-ports

RayDP runs Spark's executors as Ray actors, and they use the cluster's token like any other.
Spark's own ports ask for no login, hence the switch: see docs/frameworks.md.
"""

import argparse
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

GROUPS = 5
MASTER_RESOURCE = "spark.ray.raydp_spark_master.actor.resource"


@ray.remote(num_cpus=0)
def describe_node() -> tuple[str, str]:
    """Returns the node's name, and the folder that its environment is in."""
    return os.environ["LAUNCHER_NODE_NAME"], sys.prefix


def require_one_prefix(prefixes: dict[str, str]) -> None:
    """Exits unless all nodes have the same path to Spark's jars. RayDP would wait for ever."""
    if len(set(prefixes.values())) > 1:
        found = ", ".join(f"{prefix} on {node}" for node, prefix in sorted(prefixes.items()))
        sys.exit(
            f"RayDP needs the environment at the same path on every node, and it is at {found}\n"
            "  try: launcher up --format sif, or --nodes 1"
        )


def executor_cores(cpus: list[int]) -> int:
    """Returns the most cores that each node can give to Spark, with one CPU left for Ray Data."""
    cores = min(*cpus, (sum(cpus) - 1) // len(cpus)) if cpus else 0
    if cores < 1:
        sys.exit("Spark needs a CPU on each node, and Ray Data one more\n  try: more --cpus")
    return cores


def keep_ray_out_of_tmp() -> str:
    """Returns a class path with which Ray's Java drivers unpack their library in TMPDIR.

    They have /tmp/ray built in, and whoever makes that folder first locks the node's other users
    out of it. So this copies the one class that names it, with another string in its place.
    """
    name = "io/ray/runtime/RayNativeRuntime.class"
    with zipfile.ZipFile(Path(ray.__file__).with_name("jars") / "ray_dist.jar") as jar:
        code = jar.read(name)
    folder = Path(tempfile.mkdtemp(prefix="ray-java-"))
    old, new = (
        len(path).to_bytes(2, "big") + path for path in (b"/tmp/ray/", bytes(folder) + b"/")
    )
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_bytes(code.replace(old, new))
    return str(folder)


def node_of_task(_rows: object) -> list[str]:
    return [os.environ["LAUNCHER_NODE_NAME"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--executor-memory", default="1G", help="the Java heap on each node")
    parser.add_argument(
        "--allow-open-ports", action="store_true", help="you trust all who can reach the nodes"
    )
    args = parser.parse_args()
    if not args.allow_open_ports:
        sys.exit(
            "Spark's ports ask for no login, so anyone who can reach the nodes could run code as"
            " you\n  try: --allow-open-ports, but only if you trust all those users"
        )

    import raydp
    from pyspark.sql import functions

    ray.init()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    tasks = [describe_node.options(scheduling_strategy=place).remote() for place in places]
    require_one_prefix(dict(ray.get(tasks)))

    cpus = [int(node["Resources"]["CPU"]) for node in nodes if "CPU" in node["Resources"]]
    cores = executor_cores(cpus)
    class_path = keep_ray_out_of_tmp()
    spark = raydp.init_spark(
        "example",
        num_executors=len(cpus),
        executor_cores=cores,
        executor_memory=args.executor_memory,
        placement_group_strategy="STRICT_SPREAD",
        configs={
            # This process is given the sockets of the master's node, so they must share a node.
            f"{MASTER_RESOURCE}.node:{ray.util.get_node_ip_address()}": "0.001",
            f"{MASTER_RESOURCE}.CPU": "0",
            "spark.preferClassPath": class_path,
            "spark.ray.preferClassPath": class_path,
            "spark.driver.extraJavaOptions": f"-Dray.logging.dir={class_path}",  # else /tmp/ray too
            # Spark's web pages have no login, and listen on every address.
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
        },
    )
    try:
        # A barrier stage waits until it has a core for each task, and so for every executor.
        slots = cores * len(cpus)
        roll_call = spark.sparkContext.parallelize(range(slots), slots).barrier()
        names = roll_call.mapPartitions(node_of_task).collect()
        print("Spark runs on", ", ".join(sorted(set(names))))

        table = spark.range(args.rows, numPartitions=4 * slots)
        totals = table.groupBy((table.id % GROUPS).alias("remainder")).agg(
            functions.count("id").alias("rows"),
            functions.sum("id").alias("total"),
        )
        # The dataset fetches its blocks from the executors, so use it before Spark stops.
        dataset = ray.data.from_spark(totals)
        for row in dataset.sort("remainder").take_all():
            print("remainder {remainder}: {rows} rows add up to {total}".format(**row))
        print("Ray Data adds the groups up to", dataset.sum("total"))
    finally:
        raydp.stop_spark()


if __name__ == "__main__":
    main()
