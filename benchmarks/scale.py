"""Counts what launcher asks of Slurm and of shared storage as nodes are added. It needs root.

Slurm is real, with a slurmd for each node; Ray is a stub.
"""

import argparse
import time
from collections import defaultdict
from statistics import median

from bed import agent_peak, helpers, print_table, slurm_bed, spread
from stubbed import counted_start, stub_artifact

# All the nodes share this machine's cores.
PATIENT = 'start_timeout = "30m"\nlost_timeout = "5m"\n'
# The node's script and all that it starts while it stages, by the kernel's own count.
PEAK = """[ -n "$TIMED" ] || TIMED=1 exec {python} -c '
import resource, subprocess, sys
subprocess.run(["bash", *sys.argv[1:]])
open("peak", "w").write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))' "$0" "$@" """


def count(bed, counts):
    artifact, site, rows = stub_artifact(bed), bed.profile(PATIENT), []
    for nodes in counts:
        began = time.monotonic()
        calls, (head, worker) = counted_start(bed, f"n{nodes}", artifact, nodes, site)
        seconds, polls = time.monotonic() - began, calls.pop("squeue", 0)
        bed.up("idle", "--artifact", artifact, nodes=nodes, site=site)
        memory = agent_peak(bed, "n1")
        bed.launcher("down", "idle")
        rows.append(
            (nodes, f"{seconds:.0f}", calls.total(), polls, len(head), len(worker), f"{memory:.0f}")
        )
    header = (
        "nodes",
        "s",
        "Slurm calls",
        "polls",
        "head's file calls",
        "a worker's",
        "head agent, MB",
    )
    print_table(header, rows)


def compare(bed, nodes, commit, rounds):
    """This checkout and an earlier commit take turns."""
    artifact, site = stub_artifact(bed), bed.profile(PATIENT)
    earlier = helpers.install_commit(bed.installed.with_name("earlier"), commit)
    seconds, calls = defaultdict(list), defaultdict(list)
    for number in range(rounds):
        for way, installed in (commit, earlier), ("now", bed.installed):
            began = time.monotonic()
            _, (head, _) = counted_start(bed, f"r{number}-{way}", artifact, nodes, site, installed)
            seconds[way].append(time.monotonic() - began)
            calls[way].append(len(head))

    def cell(figures, way):
        return f"{spread(figures[way], 0)}, {median(figures[way]) / median(figures[commit]):.2f}"

    rows = [(way, cell(seconds, way), cell(calls, way)) for way in seconds]
    print_table((f"{nodes} nodes", "s, and ratio", "head's file calls, and ratio"), rows)


def broadcast(bed, nodes):
    artifact, rows = stub_artifact(bed, 50 << 20), []
    for way, text in (("each node reads it", ""), ("sbcast", "[slurm]\nsbcast_nodes = 2")):
        began = time.monotonic()
        bed.up(
            "cast",
            "--artifact",
            artifact,
            "--",
            "true",
            nodes=nodes,
            site=bed.profile(PATIENT + text),
        )
        rows.append((way, f"{time.monotonic() - began:.1f}"))
    print_table((f"50 MB to {nodes} nodes", "s"), rows)


def stage_large(bed):
    rows, hook = [], PEAK.format(python=bed.installed / "venv/bin/python")
    for size in (50_000_000, 5_000_000_000):
        words = ["--artifact", stub_artifact(bed, size), "--", "true"]
        bed.up("large", *words, env=bed.on_node(0, f"cd {bed.work}; {hook}"))
        rows.append(
            (f"{size / 1e9:g} GB", f"{int((bed.work / 'peak').read_text()) * 1.024e-3:.0f}")
        )
    print_table(("artifact", "the node's largest process, MB"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[8, 64, 200])
    parser.add_argument("--against", metavar="COMMIT", help="only compare the most nodes with it")
    parser.add_argument("--rounds", type=int, default=3, help="of that comparison")
    given = parser.parse_args()
    counts = sorted(given.nodes)
    with slurm_bed(counts[-1]) as bed:
        if given.against:
            compare(bed, counts[-1], given.against, given.rounds)
            return
        count(bed, counts)
        broadcast(bed, min(64, counts[-1]))
        stage_large(bed)


if __name__ == "__main__":
    main()
