"""Times a build after one small package was added, against a full build, in each format.

Each round empties launcher's own caches, builds the environment, and then builds it with one more
package. The output folder is emptied before each build, so no old file is deleted on the clock.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import uv
from bed import print_table, spread
from variants import BIN, SMALL, forget_builds, own_cache, timed, variant_of

from launcher.util import paths


def uv_adding(package, work, env):
    """What uv takes to add the package to a virtual environment, from its cache."""
    venv = work / "venv"
    program = [uv.find_uv_bin(), "--quiet", "--cache-dir", work / "uv"]
    install = [*program, "pip", "install", "--python", venv, package]
    for _ in range(2):  # the first fills its cache
        timed([*program, "venv", "--clear", "--python", sys.executable, venv], env=env)
        seconds = timed(install, env=env)
    return seconds


def percent_new(manifest, earlier):
    """How much of an artifact a site lacks if it has the earlier one."""
    sizes = {piece["sha256"]: piece["size"] for piece in manifest["pieces"]}
    lacking = sizes.keys() - {piece["sha256"] for piece in earlier["pieces"]}
    return 100 * sum(map(sizes.get, lacking)) / manifest["size"]


def measure(name, formats, rounds, additions, work):
    cache, env = own_cache(work)
    seen = defaultdict(list)

    def build(environment, format):
        shutil.rmtree(work / "dist", ignore_errors=True)
        os.sync()
        words = ["build", environment, "--format", format, "--output", work / "dist"]
        seconds = timed([BIN / "launcher", *words], env=env)
        (manifest,) = (work / "dist").glob("*.json")
        return seconds, json.loads(manifest.read_text())

    for number in range(rounds):
        packages = [SMALL[(number * additions + each) % len(SMALL)] for each in range(additions)]
        specs = [variant_of(name, work / package, package)[0] for package in packages]
        seen["uv"] += [uv_adding(package, work, env) for package in packages]
        for format in formats:
            forget_builds(cache)
            full, first = build(name, format)
            added, manifests = zip(*(build(spec.path, format) for spec in specs), strict=True)
            seen[format, "new"] += [percent_new(each, first) for each in manifests]
            print(format, *(f"{seconds:.1f}" for seconds in (full, *added)), flush=True)
            seen[format, "full"].append(full)
            seen[format, "added"] += added
    return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="ray-cuda")
    parser.add_argument("--format", action="append", choices=["pack", "sif", "oci"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--additions", type=int, default=1, help="small builds after each full one")
    parser.add_argument("--chart", type=Path, help="write the times to this SVG file")
    given = parser.parse_args()
    formats = given.format or ["pack", "sif", "oci"]
    paths.cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=paths.cache_dir()) as work:
        seen = measure(given.env, formats, given.rounds, given.additions, Path(work))
    rows = []
    bars = {}
    for format in formats:
        full, added = seen[format, "full"], seen[format, "added"]
        ratio = f"{median(added) / median(full):.3f}"
        rows.append((format, spread(full, 0), spread(added, 1), ratio, spread(seen[format, "new"])))
        bars |= {f"full build, {format}": full, f"launcher, {format} + 1": added}
    print_table(("format", "full build, s", "one package added, s", "ratio", "new pieces, %"), rows)
    print(f"uv adds the package to a virtual environment in {spread(seen['uv'])} s")
    if given.chart:
        import chart

        title = f"Seconds to build {given.env}, in full and with one package added"
        given.chart.write_text(chart.bars(title, bars))


if __name__ == "__main__":
    main()
