"""Counts the node-seconds of fixed and autoscaled clusters on three-node Slurm. It needs root.

The workload keeps three nodes busy, and then one. Its tasks sleep, so the clusters run at once.
"""

import argparse
import json
import shutil
import threading
import time
from collections import Counter
from pathlib import Path

from bed import helpers, print_table, slurm_bed, spread

SIZE = ["--cpus", 1, "--memory", "3G"]
WAYS = {
    "fixed": ["--nodes", 3],
    "autoscaled": ["--max-nodes", 3],
    "autoscaled-30s": ["--max-nodes", 3, "--scale-down-after", "30s"],
}


def count_node_seconds(bed, used, is_done):
    """Asks Slurm every second. Its records have only the last size of a job that has shrunk."""
    last = time.monotonic()
    while not is_done.wait(1):
        jobs = bed.run("squeue", "-h", "--states=RUNNING,COMPLETING", "-o", "%j %D").stdout
        now = time.monotonic()
        for name, nodes in map(str.split, jobs.splitlines()):
            used[name.partition(".")[0]] += int(nodes) * (now - last)
        last = now


def compare(bed, wide, narrow):
    command = ["--detach", "--", "python", "bench/phases.py", wide, narrow]
    used, is_done = Counter(), threading.Event()
    counter = threading.Thread(target=count_node_seconds, args=(bed, used, is_done), daemon=True)
    counter.start()
    for name, words in WAYS.items():
        bed.launcher("up", "--site", bed.site, "--name", name, *SIZE, *words, *command)
        bed.await_output(name, "begun")  # so that the starts do not compete for the cores
    rows = []
    for name in WAYS:
        while bed.nodes_held(name):
            bed.run("sleep", 5)
        seconds = float(bed.launcher("wait", name).stdout.split()[-1])
        rows.append((name, f"{used[name]:.0f}", f"{used[name] / used['fixed']:.2f}", seconds))
    is_done.set()
    counter.join()
    print_table(("cluster", "node-seconds", "against fixed", "the command, seconds"), rows)


def reaction(bed, rounds):
    """Seconds from a task that nothing can run until the head calls sbatch."""
    group = "rare:max=1,cpus=1,memory=3G,resource.rare=1"
    words = [*SIZE, "--workers", group, "--scale-down-after", "2s"]
    command = ["--", "python", "bench/rare_tasks.py", rounds]
    done = bed.launcher("up", "--site", bed.site, "--name", "reaction", *words, *command)
    folder = bed.outside(bed.status("reaction")["folder"])
    seconds = []
    for number, submitted in enumerate(json.loads(done.stdout), 1):
        # sbatch has answered when this file is written.
        seconds.append((folder / f"added/{number}/submit/code").stat().st_mtime - submitted)
    print(f"from a pending task until sbatch has answered: {spread(seconds, 1)} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wide", type=int, default=120, help="seconds of work for three nodes")
    parser.add_argument("--narrow", type=int, default=360, help="seconds of work for one")
    parser.add_argument("--rounds", type=int, default=7, help="of the time until sbatch")
    given = parser.parse_args()
    with slurm_bed() as bed:
        shutil.copytree(Path(__file__).parent / "jobs", bed.work / "bench")
        helpers.give_to_user(bed.work)
        if given.rounds:
            reaction(bed, given.rounds)
        compare(bed, given.wide, given.narrow)


if __name__ == "__main__":
    main()
