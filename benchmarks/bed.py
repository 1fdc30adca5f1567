"""What the benchmarks on Slurm share: the tests' bed, with launcher installed from its wheel."""

import os
import shutil
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
sys.path[:0] = [str(TESTS / "support")]

import helpers  # noqa: E402
from places import Slurm  # noqa: E402


@contextmanager
def slurm_bed(nodes=3):
    """Its hosts have no route out, so Ray's own calls to the internet go nowhere."""
    if os.geteuid():
        sys.exit("the bed needs root, and `make test-packages`")
    workspace = Path(tempfile.mkdtemp(prefix="lb-", dir="/var/tmp"))
    workspace.chmod(0o755)
    try:
        built = helpers.build_ray_cpu(["pack", "sif"])
        bed = Slurm(
            workspace / "slurm", helpers.install_launcher(workspace / "installed"), built["pack"]
        )
        bed.open(nodes)
        try:
            yield bed
        finally:
            bed.close()
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def agent_peak(bed, node):
    """The largest that the node's agent has been in memory, in MB."""
    processes = bed.survey(node)["processes"]
    pid = next(pid for pid, words in processes.items() if "agent.pyz agent" in words)
    return (
        int(bed.run("grep", "VmHWM", f"/proc/{pid}/status", host=node).stdout.split()[1]) * 1.024e-3
    )


def spread(values, digits=2):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
