"""Times `launcher build` against the usual way to the same tarball, in turn, with warm caches.

The usual way needs micromamba on PATH. It is given the same locked packages, so it solves nothing,
and conda-pack gets every core.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from variants import BIN, forget_builds, own_cache, timed

from launcher.build.conda.solve import Channels
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search
from launcher.util import paths

COMPRESSORS = {"zstd", "pigz", "mksquashfs"}


def compare(name, runs, work):
    spec = Search().find(name).spec
    lock, prefix = checked_lock(spec), work / "prefix"
    urls = [Channels(spec).url(package) for package in lock.conda]
    (work / "conda.txt").write_text("\n".join(["@EXPLICIT", *urls]))
    (work / "pip.txt").write_text("\n".join(f"{p.name}=={p.version}" for p in lock.pip))
    cache, env = own_cache(work)
    env["MAMBA_ROOT_PREFIX"] = str(work / "mamba")
    ours = [BIN / "launcher", "build", name, "--output", work / "dist"]
    # pip reads wheels from a folder, so that no network time counts against it either.
    pip = [prefix / "bin/python", "-m", "pip"]
    wheels = ["--no-deps", "-r", work / "pip.txt"]
    create = ["micromamba", "create", "-y", "-p", prefix, "-f", work / "conda.txt"]
    install = [*pip, "install", "--no-index", "--find-links", work / "wheels", *wheels]
    pack = [BIN / "conda-pack", "-p", prefix, "-o", work / "dist/usual.tar.gz", "-j", "-1"]
    timed(ours, create, [*pip, "download", "-d", work / "wheels", *wheels], env=env)

    seconds = {"launcher build": [], "unchanged rebuild": [], "micromamba, pip, conda pack": []}
    for _ in range(runs):
        forget_builds(cache)
        for folder in (work / "dist", prefix):
            shutil.rmtree(folder)
        for times, commands in zip(
            seconds.values(), ([ours], [ours], [create, install, pack]), strict=True
        ):
            times.append(timed(*commands, env=env))
    for label, times in seconds.items():
        print(
            f"{label:30}{statistics.median(times):7.2f} s  ({min(times):.2f} to {max(times):.2f})"
        )
    build, rebuild, usual = map(statistics.median, seconds.values())
    print(f"build / usual way: {build / usual:.2f}; build / rebuild: {build / rebuild:.0f}")


def resident(pid):
    """Bytes of RAM that a process and all below it hold, the compressors aside."""
    with suppress(OSError, IndexError):
        if Path(f"/proc/{pid}/comm").read_text().strip() in COMPRESSORS:
            return 0
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        below = [child for listed in lists for child in listed.read_text().split()]
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident, below))
    return 0


def measure_memory(name, work):
    formats = [f"--format={format}" for format in ("pack", "sif", "oci")]
    command = [BIN / "launcher", "build", name, *formats, "--output", work / "dist"]
    peak, began = 0, time.perf_counter()
    with subprocess.Popen(command, env=own_cache(work)[1], stdout=subprocess.DEVNULL) as build:
        while build.poll() is None:
            peak = max(peak, resident(build.pid))
            time.sleep(0.05)
    if build.returncode:
        sys.exit(build.returncode)
    print(f"{name}, three formats: {time.perf_counter() - began:.0f} s")
    print(f"peak memory outside the compressors: {peak / 1e6:.0f} MB")
    for manifest in sorted((work / "dist").glob("*.json")):
        artifact = manifest.with_suffix("")
        summed = subprocess.check_output(["sha256sum", artifact], text=True).split()[0]
        print(f"{artifact.name:20}{artifact.stat().st_size / 1e9:6.2f} GB  {summed}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="ray-cpu")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--memory", action="store_true", help="measure peak memory instead")
    given = parser.parse_args()
    paths.cache_dir().mkdir(parents=True, exist_ok=True)
    # Beside the cache, so that both ways can hard-link from theirs.
    with tempfile.TemporaryDirectory(dir=paths.cache_dir()) as work:
        if given.memory:
            measure_memory(given.env, Path(work))
        else:
            compare(given.env, given.runs, Path(work))


if __name__ == "__main__":
    main()
