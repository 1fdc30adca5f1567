"""Compares ways to add a small package to a SIF, by what each costs a build and a node.

It needs root, as Apptainer runs on a node of the tests' Slurm. Ray is imported, and not started.
"""

import argparse
import shutil
from collections import defaultdict
from pathlib import Path

from bed import helpers, print_table, slurm_bed, spread
from variants import timed

from launcher.build import toolbox

IMPORT = ["/opt/env/bin/python", "-c", "import ray.scripts.scripts"]


def measure(bed, rounds):
    work = bed.work
    sif = Path(shutil.copy(helpers.build_ray_cpu(["sif"])["sif"].path, work / "base.sif"))
    tools = helpers.from_conda_forge(work / "tools", "apptainer") / "bin"
    mksquashfs = toolbox.installed("tools", helpers.DOWNLOADS) / "bin/mksquashfs"
    added = work / "top/opt/env/lib/python3.12/site-packages/small.py"
    added.parent.mkdir(parents=True)
    added.write_text("VALUE = 1\n" * 10_000)
    top = work / "top.squashfs"
    joined = work / "joined.sif"
    compress = [mksquashfs, work / "top", top, "-noappend", "-all-root"]
    as_overlay = ["--datatype=4", "--partfs=1", "--parttype=4", "--partarch=2", "--groupid=1"]
    join = [tools / "apptainer", "sif", "add", *as_overlay, joined, top]
    ways = {
        "an overlay partition": ([compress, ["cp", sif, joined], join], joined, [joined]),
        "a base and a top": ([compress], top, ["--overlay", top, sif]),
        "one file system": ([["cp", sif, joined]], joined, [sif]),
    }
    env = {"PATH": f"{tools}:{helpers.SYSTEM_PATH}", "HOME": str(work)}
    run = ["apptainer", "exec", "--no-home"]
    seen = defaultdict(list)
    for _ in range(rounds):
        for way, (writing, new_file, image) in ways.items():
            hashing = ["openssl", "dgst", "-sha256", new_file]
            seen[way, "write"].append(timed(*writing, hashing, env=env))
            seen[way, "import"].append(timed(bed.argv([*run, *image, *IMPORT], "n1", env)))
    return [(way, spread(seen[way, "write"]), spread(seen[way, "import"])) for way in ways]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with slurm_bed(nodes=1) as bed:
        rows = measure(bed, rounds)
    print_table(("way", "writing and hashing, s", "importing Ray, s"), rows)


if __name__ == "__main__":
    main()
