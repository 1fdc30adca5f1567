"""Measures what the sampling for `usage` costs a node, and how large its agent gets."""

import argparse
import json
import shutil
import time
from pathlib import Path

from bed import agent_peak, helpers, print_table, slurm_bed


def measure(bed, actors, seconds):
    name = f"with-{actors}"
    size = ["--nodes", 2, "--cpus", 4, "--memory", "15G", "--detach"]
    bed.up(name, *size, "--", "python", "bench/actors.py", actors)
    status = bed.await_output(name, "holding")
    for node in status["nodes"]:  # a terminal loads more of the agent
        bed.launcher("exec", name, "-t", "--node", node["name"], "--", "true")
    time.sleep(seconds)
    peaks = [agent_peak(bed, node["name"]) for node in status["nodes"]]
    bed.launcher("down", name)
    shares = []
    for file in bed.outside(status["folder"]).glob("attempts/1/nodes/*/usage.jsonl"):
        summary = json.loads(file.read_text().splitlines()[-1])
        shares.append(summary["sampling_seconds"] / (summary["updated"] - summary["ready"]))
    return actors, f"{max(shares):.2%}", *(f"{peak:.1f}" for peak in peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120)
    given = parser.parse_args()
    with slurm_bed() as bed:
        shutil.copytree(Path(__file__).parent / "jobs", bed.work / "bench")
        helpers.give_to_user(bed.work)
        rows = [measure(bed, actors, given.seconds) for actors in (0, 60)]
    print_table(("actors", "share of a core", "the head's agent, MB", "a worker's, MB"), rows)


if __name__ == "__main__":
    main()
