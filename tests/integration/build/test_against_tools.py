"""launcher installs the very files that a project's own tool does, in projects made from seeds.

`--generated N` runs N seeds for each tool. Where the tool refuses a project, another is drawn.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv
from generated import NAMES, World, origins
from helpers import output_of
from tiny import MINOR, PYTHON, locked

from launcher.build.lock.lockfile import DEFAULT_EXTRA
from launcher.build.pip import install as pip_half
from launcher.build.spec.environment import Selection

FOUND_FAULTS = {"test_uv": {13, 181, 257}, "test_pip": {100, 102, 108}}  # these seeds always run
NO_PLATFORM = "\nresolution-markers = [\n    \"python_version < '0'\",\n]"


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        seeds = {*range(metafunc.config.getoption("generated"))}
        seeds |= FOUND_FAULTS.get(metafunc.function.__name__, set())
        metafunc.parametrize("seed", sorted(seeds))


@pytest.fixture
def worlds(seed, folder, server, tmp_path):
    def draw():
        for attempt in range(50):
            for path in (
                *folder.iterdir(),
                *(tmp_path / "www" / i for i in ("main", "cpu", "gpu")),
            ):
                path.unlink() if path.is_file() else shutil.rmtree(path, ignore_errors=True)
            yield World(f"{seed}.{attempt}", tmp_path / "www", server.url, folder)
        pytest.fail("the tool has refused every project")

    return draw()


def new_venv(prefix):
    output_of(uv.find_uv_bin(), "venv", "--no-config", "-qp", sys.executable, prefix)
    return prefix


def succeeds(*argv, **variables):
    return not subprocess.run(argv, env=os.environ | variables, capture_output=True).returncode


def installed_by_launcher(tmp_path, **choices):
    spec, lock = locked(python=MINOR, **choices)
    pip_half.install(spec, lock, new_venv(tmp_path / "ours"), tmp_path / "cache")
    return origins(tmp_path / "ours")


def test_uv(worlds, folder, index, tmp_path):
    for world in worlds:
        choices = world.uv_project()
        selection = Selection("", choices["extras"], choices["groups"], choices["default_groups"])
        sync = [uv.find_uv_bin(), "sync", "--no-cache", "--python", sys.executable]
        # uv sometimes writes a lock whose only fork fits no platform, and then calls it stale.
        is_synced = succeeds(*sync, *selection.flags, UV_DEFAULT_INDEX=index.url)
        if is_synced and NO_PLATFORM not in (folder / "uv.lock").read_text():
            break
    theirs = origins(folder / ".venv")
    state = world.draw.choice(["synced", "cloned", "never locked"])
    if state != "synced":
        (folder / ".venv").rename(tmp_path / "theirs")
    if state == "never locked":
        (folder / "uv.lock").rename(tmp_path / "uv.lock")
    assert installed_by_launcher(tmp_path, **choices) == theirs, state


def test_pip(current_pip, worlds, folder, tmp_path):
    install = ["-m", "pip", "install", "--no-cache-dir", "--no-compile", "-r", "requirements.txt"]
    install += ["--disable-pip-version-check", "--no-build-isolation"]
    for world in worlds:
        world.pip_requirements()
        if succeeds(
            new_venv(folder / ".venv") / "bin/python", *install, PYTHONPATH=str(current_pip)
        ):
            break
    assert installed_by_launcher(tmp_path) == origins(folder / ".venv")


def test_pixi(pixi, worlds, folder, channel, server):
    world = next(worlds)
    packages = [
        f"python {PYTHON}",
        "ray 2.60 python",
        " ".join(["ray-default 2.60", *DEFAULT_EXTRA]),
    ]
    packages += [f"{name} 1 python" for name in DEFAULT_EXTRA]
    for position, name in enumerate(NAMES):
        for version in (1, 2, 3):
            needs = [later for later in NAMES[position + 1 :] if world.chance(0.2)]
            packages.append(" ".join([name, str(version), *needs]))
    channel("own", *packages)
    environment = world.pixi_workspace(f"{server.url}/own")
    hook = json.loads(pixi(folder, "shell-hook", "--quiet", "--json", "-e", environment))
    records = (folder / ".pixi/envs" / environment).glob("conda-meta/*.json")
    theirs = {
        (each["fn"], each["sha256"]) for each in map(json.loads, map(Path.read_text, records))
    }
    variables = hook["environment_variables"]

    spec, lock = locked(groups=[environment])
    assert ({(package.file, package.sha256) for package in lock.conda}, lock.pip) == (theirs, ())
    assert spec.variables == {name: variables[name] for name in variables.keys() & {"PA", "PB"}}
