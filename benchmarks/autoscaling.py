"""Counts the node-seconds of fixed and autoscaled clusters on three-node Slurm. It needs root.

The workload keeps three nodes busy, and then one. Its tasks sleep, so the clusters run side by side.
"""

import argparse
import json
import shutil
from datetime import datetime
from pathlib import Path

from bed import helpers, print_table, slurm_bed, spread

SIZE = ["--cpus", 1, "--memory", "3G"]
WAYS = {
    "fixed": ["--nodes", 3],
    "autoscaled": ["--max-nodes", 3],
    "autoscaled-30s": ["--max-nodes", 3, "--scale-down-after", "30s"],
}


def node_seconds(bed, name):
    """From Slurm's own records. A job that was made smaller has one for each of its sizes."""
    total = 0
    for line in (bed.folder / "state/log/jobs.txt").read_text().splitlines():
        job = dict(field.split("=", 1) for field in line.split() if "=" in field)
        if job["Name"].startswith(f"{name}."):
            start, end = (datetime.fromisoformat(job[key]) for key in ("StartTime", "EndTime"))
            total += int(job["NodeCnt"]) * (end - start).total_seconds()
    return total


def compare(bed, wide, narrow):
    command = ["--detach", "--", "python", "bench/phases.py", wide, narrow]
    for name, words in WAYS.items():
        bed.launcher("up", "--site", bed.site, "--name", name, *SIZE, *words, *command)
        bed.await_output(name, "begun")  # so that the starts do not compete for the cores
    rows = []
    for name in WAYS:
        while bed.nodes_held(name):
            bed.run("sleep", 5)
        seconds = float(bed.launcher("wait", name).stdout.split()[-1])
        used = node_seconds(bed, name)
        rows.append((name, f"{used:.0f}", f"{used / node_seconds(bed, 'fixed'):.2f}", seconds))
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
        reaction(bed, given.rounds)
        compare(bed, given.wide, given.narrow)


if __name__ == "__main__":
    main()
