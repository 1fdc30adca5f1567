"""A package index for a bed, which has no route to a real one: the locked files, and no others."""

import json
import shutil
import sys
from collections import defaultdict
from contextlib import contextmanager

import requests
from helpers import eventually, give_to_user, output_of
from places import share_pieces

from launcher.build import toolbox
from launcher.build.conda.solve import Channels
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search
from launcher.util.files import write_file

VARIABLES = {
    "CONDA_CHANNEL_ALIAS": "http://login:8000",
    "PIP_INDEX_URL": "http://login:8000/simple",
}


@contextmanager
def mirror(place, recipes, downloads):
    """Serves the packages of each spec and lock from the login host, where VARIABLES point."""
    folder = write_mirror(place.folder / "mirror", recipes, downloads)
    server = place.background("python", "-m", "http.server", "-d", folder, 8000, quiet=True)
    try:
        probe = ["bash", "-c", ": </dev/tcp/login/8000"]
        eventually(lambda: not place.run(*probe, code=None).returncode)
        yield
    finally:
        server.signal("TERM")
        server.finish()
        shutil.rmtree(folder)


def prepare_offline_builds(folder, env, built, downloads):
    """Makes a mirror of a shipped environment, and a cache that has what `built` was made of."""
    spec = Search().find(env).spec
    recipes = [(spec, checked_lock(spec)), *map(toolbox.recipe, ("zstd", "tools", "system"))]
    write_mirror(folder / "mirror", recipes, downloads)
    (folder / "cache/launcher").mkdir(parents=True)
    share_pieces(folder / "cache/launcher", built.values(), downloads)
    give_to_user(folder)


def offline_variables(folder):
    return {
        "CONDA_CHANNEL_ALIAS": (folder / "mirror").as_uri(),
        "PIP_INDEX_URL": (folder / "mirror/simple").as_uri(),
        "XDG_CACHE_HOME": folder / "cache",
    }


def write_mirror(folder, recipes, downloads):
    kept = downloads / "test-mirror"
    _add_conda(folder, recipes, kept)
    for _, lock in recipes:
        _add_pip(folder, lock, kept)
    for page in folder.glob("simple/*"):  # for a client that reads the folder itself
        links = (f'<a href="{file.name}">{file.name}</a>' for file in page.glob("*.whl"))
        (page / "index.html").write_text("".join(links))
    return folder


def _add_conda(folder, recipes, kept):
    records = defaultdict(dict)
    for spec, lock in recipes:
        for package in lock.conda:
            if not (kept / package.file).exists():
                answer = requests.get(Channels(spec).url(package), timeout=300)
                answer.raise_for_status()
                write_file(kept / package.file, answer.content)
            _place(kept / package.file, subdir := folder / package.channel / package.subdir)
            records[subdir][package.file] = json.loads(Channels(spec).record(package).to_json())
    for subdir, listed in records.items():
        tables = {"packages": ".tar.bz2", "packages.conda": ".conda"}
        repodata = {
            table: {file: record for file, record in listed.items() if file.endswith(suffix)}
            for table, suffix in tables.items()
        }
        (subdir / "repodata.json").write_text(json.dumps(repodata))


def _add_pip(folder, lock, kept):
    tools = [tool for package in lock.pip for tool in package.build_with]
    packages = [package for package in (*lock.pip, *tools) if not package.source]
    if missing := [package for package in packages if not (kept / package.file).exists()]:
        fetch = ["download", "--no-deps", "--only-binary=:all:", "--python-version", lock.python]
        pins = "".join(f"{package.pin}\n" for package in missing)
        output_of(sys.executable, "-m", "pip", *fetch, "-r", "/dev/stdin", input=pins, cwd=kept)
    for package in packages:
        _place(kept / package.file, folder / "simple" / package.name)


def _place(file, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, folder / file.name)
