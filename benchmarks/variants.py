"""Environments that differ a little from a shipped one, and a cache to build them in."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from launcher.build.lock.locking import ensure_lock
from launcher.build.spec.finding import Search
from launcher.util import paths

BIN = Path(sys.executable).parent
# Each is one wheel of 0.1 MB or less, which needs nothing else.
SMALL = ["tabulate", "iniconfig", "toml", "decorator", "termcolor", "cycler", "wcwidth"]


def timed(*commands, **options):
    began = time.perf_counter()
    for command in commands:
        done = subprocess.run(command, capture_output=True, text=True, **options)
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - began


def own_cache(work):
    """The user's downloads, but nothing that was built from them."""
    cache = work / "cache/launcher"
    cache.mkdir(parents=True)
    for name in ("conda", "uv", "tools"):
        (paths.cache_dir() / name).mkdir(parents=True, exist_ok=True)
        (cache / name).symlink_to(paths.cache_dir() / name)
    env = {**os.environ, "XDG_CACHE_HOME": str(cache.parent)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return cache, env


def forget_builds(cache):
    for folder in cache.iterdir():
        if not folder.is_symlink():
            shutil.rmtree(folder)


def variant_of(name, folder, *pip_lines):
    """Locks a shipped environment with more pip packages. Gives its spec and its lock."""
    shutil.copytree(paths.shipped("envs") / name, folder, dirs_exist_ok=True)
    with (folder / "environment.yaml").open("a") as file:
        file.writelines(f"      - {line}\n" for line in pip_lines)
    spec = Search().find(folder).spec
    return spec, ensure_lock(spec, paths.cache_dir())
