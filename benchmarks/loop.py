"""Times an edit's way from a laptop to `sbatch`, and counts what ssh carries. It needs root.

Jobs are held in the queue and then withdrawn, so no node takes time from the client.
"""

import argparse
import os
import shutil
import sys
import time
from collections import defaultdict
from statistics import median

import uv
from bed import helpers, print_table, slurm_bed, spread
from laptop import Laptop
from variants import SMALL, timed, variant_of

from launcher.build import builder
from launcher.staging.projects import Projects
from launcher.util import paths

PYPROJECT = """\
[project]
name = "demo"
version = "0.1.0"

[build-system]
requires = ["uv_build"]
build-backend = "uv_build"
"""
MODULES = 200


class Loop:
    def __init__(self, bed):
        self.bed = bed
        self.laptop = Laptop(bed)
        self.site = self.laptop.profile('[slurm]\ndirectives = ["--hold"]')
        self.runs = 0

    def up(self, *words, folder=None):
        """Gives the seconds until `up --detach` returns, the bytes sent, and what it said."""
        self.runs += 1
        name = f"run-{self.runs}"
        up = self.laptop.up_words(name, "--detach", *words, "--", "true", site=self.site)
        before = self._sent()
        began = time.perf_counter()
        done = self.laptop.run("env", "--chdir", folder or self.laptop.work, "launcher", *up)
        seconds = time.perf_counter() - began
        sent = self._sent() - before
        self.laptop.launcher("down", name, "--force")
        return seconds, sent, done.stderr

    def _sent(self):
        return int(self.laptop.run("cat", "/sys/class/net/eth0/statistics/tx_bytes").stdout)

    def room_at_site(self):
        root = self.bed.outside("/scratch/alice/launcher")
        du = helpers.output_of("du", "-scb", root / "artifacts", root / "pieces")
        return int(du.split()[-2])

    def editable_project(self):
        """It is locked and built out here, as the laptop reaches no index."""
        folder = self.laptop.home / "demo"
        (folder / "src/demo").mkdir(parents=True)
        (folder / "pyproject.toml").write_text(PYPROJECT)
        for name in ("__init__", *(f"module_{number}" for number in range(MODULES))):
            (folder / f"src/demo/{name}.py").write_text(f"# {os.urandom(2000).hex()}\n")
        spec, lock = variant_of("ray-cpu", folder, "-e .")
        cache = self.laptop.artifact.parents[2]
        (cache / "tools").symlink_to(paths.cache_dir() / "tools")
        rest = Projects(folder).without_live(spec, lock, cache)
        (cache / "tools").unlink()
        assert builder.build_key(spec, rest) == self.laptop.artifact.parent.name
        helpers.give_to_user(self.laptop.home)
        return folder


def report_edits(loop, rounds):
    folder = loop.editable_project()
    loop.up("--format", "pack", folder=folder)
    copy = shutil.copytree(folder, loop.bed.folder / "for-uv")
    sync = [uv.find_uv_bin(), "sync", "--directory", copy, "--python", sys.executable]
    timed(sync)
    seen = defaultdict(list)
    for number in range(rounds):
        for way in ("nothing changed", "one line changed"):
            if way == "one line changed":
                for top in (folder, copy):
                    with (top / f"src/demo/module_{number}.py").open("a") as file:
                        file.write("EDITED = True\n")
                seen["uv"].append(timed(sync))
            seconds, sent, said = loop.up("--format", "pack", folder=folder)
            assert "Installing" not in said and ".tar.zst" not in said, said
            seen[way].append(seconds)
            seen[way, "kB"].append(sent / 1e3)
    ways = ("nothing changed", "one line changed")
    rows = [(way, spread(seen[way]), spread(seen[way, "kB"], 0)) for way in ways]
    print_table(("`up` to `sbatch`", "seconds", "kB sent"), rows)
    print(f"ratio: {median(seen[ways[1]]) / median(seen[ways[0]]):.2f}")
    print(f"`uv sync` after the same edit: {spread(seen['uv'])} s\n", flush=True)


def report_uploads(loop, name, format, variants):
    dist = loop.laptop.home / "dist"
    work = loop.bed.folder / f"variants-{format}"

    def send(label, *lines):
        spec, lock = variant_of(name, work / label, *lines)
        (artifact,) = builder.build_all(spec, lock, [format], paths.cache_dir(), dist)
        helpers.give_to_user(dist)
        sent = loop.up("--artifact", artifact.path)[1]
        shutil.rmtree(dist)
        return sent, artifact.manifest

    for folder in ("artifacts", "pieces"):
        shutil.rmtree(loop.bed.outside(f"/scratch/alice/launcher/{folder}"), ignore_errors=True)
    first, manifest = send("first")
    room_of_one = loop.room_at_site()
    shares = [send(package, package)[0] / manifest.size for package in SMALL[:variants]]
    room = loop.room_at_site() / room_of_one
    second, other = send("second", "pandas", "scipy")
    differs = sum(piece.size for piece in set(other.pieces) - set(manifest.pieces))
    print(f"{name} as {format}: the first upload sends {first / 1e6:.0f} MB")
    print(f"with one small package more: {spread(shares, 4)} of its size")
    print(f"{len(shares) + 1} variants take {room:.3f} times the room of one")
    print(
        f"with pandas and scipy: {second / 1e6:.1f} MB sent, {differs / 1e6:.1f} MB in new pieces"
    )
    print(
        f"and the artifact has grown by {(other.size - manifest.size) / 1e6:.1f} MB\n", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="ray-cuda", help="the environment that is uploaded")
    parser.add_argument("--format", action="append", choices=["pack", "sif"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--variants", type=int, default=7, help="how many are uploaded")
    parser.add_argument("--quick", action="store_true", help="only the edits")
    given = parser.parse_args()
    with slurm_bed() as bed:
        loop = Loop(bed)
        report_edits(loop, given.rounds)
        for format in () if given.quick else given.format or ["pack", "sif"]:
            report_uploads(loop, given.env, format, given.variants)


if __name__ == "__main__":
    main()
