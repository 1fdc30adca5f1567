"""Times `launcher lock` on a uv project and on an environment.yaml with the same packages.

Both lock from nothing, in turn, with warm caches. The environment.yaml pins what uv.lock has.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import uv
from build import BIN, timed

PYTHON = "3.12"
PYPROJECT = """\
[project]
name = "benchmark"
version = "1"
requires-python = ">=3.10"
dependencies = {packages}
"""


def write_inputs(work, packages):
    project, environment = work / "uv.lock", work / "environment.yaml"
    project.mkdir()
    environment.mkdir()
    (project / "pyproject.toml").write_text(PYPROJECT.format(packages=json.dumps(packages)))
    (project / ".python-version").write_text(PYTHON)
    command = [uv.find_uv_bin(), "--quiet", "--directory", project]
    subprocess.run([*command, "lock", "--python", sys.executable], check=True)
    export = ["export", "--frozen", "--no-hashes", "--no-annotate", "--no-header"]
    pins = subprocess.check_output([*command, *export], text=True).splitlines()
    document = {"dependencies": [f"python={PYTHON}", {"pip": pins}]}
    (environment / "environment.yaml").write_text(json.dumps(document))
    return project, environment


def locked_files(lock):
    document = json.loads(lock.read_text())
    return {package["file"] for package in document["conda"] + document["pip"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", default=["ray[default,tune]", "torch", "lightning"])
    parser.add_argument("--runs", type=int, default=7)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        folders = write_inputs(Path(work), given.packages)
        seconds = {folder: [] for folder in folders}
        for _ in range(1 + given.runs):
            for folder, times in seconds.items():
                command = [BIN / "launcher", "lock", folder, "--upgrade"]
                times.append(timed(command, env=os.environ))
        files = locked_files(folders[0] / "pyproject.toml.launcher.lock")
        if differing := files ^ locked_files(folders[1] / "environment.lock"):
            sys.exit(f"the two locks differ in {sorted(differing)}")
    medians = []
    for folder, (_warm_up, *times) in seconds.items():
        medians.append(statistics.median(times))
        print(f"{folder.name:20}{medians[-1]:6.2f} s  ({min(times):.2f} to {max(times):.2f})")
    print(f"{len(files)} packages; uv.lock / environment.yaml: {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    main()
