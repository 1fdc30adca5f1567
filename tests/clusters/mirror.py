"""A package index for a bed, which has no route to a real one: the locked files, and no others."""

import shutil
import sys

import requests
from helpers import output_of

from launcher.build.conda.solve import Channels
from launcher.files import write_file


def mirror(folder, recipes, downloads):
    """Lays the files out for CONDA_CHANNEL_ALIAS=URL and PIP_INDEX_URL=URL/simple."""
    kept = downloads / "test-mirror"
    for spec, lock in recipes:
        places = {}
        for package in lock.conda:
            places[package.file] = folder / package.channel / package.subdir
            if not (kept / package.file).exists():
                answer = requests.get(Channels(spec).url(package), timeout=300)
                answer.raise_for_status()
                write_file(kept / package.file, answer.content)
        places |= {package.file: folder / "simple" / package.name for package in lock.pip}
        if missing := [package for package in lock.pip if not (kept / package.file).exists()]:
            pins = [f"{p.name}=={p.version} --hash=sha256:{p.sha256}\n" for p in missing]
            (kept / "wanted.txt").write_text("".join(pins))
            fetch = [
                "download",
                "--no-deps",
                "--only-binary=:all:",
                "--python-version",
                lock.python,
            ]
            output_of(sys.executable, "-m", "pip", *fetch, "-r", "wanted.txt", cwd=kept)
        for file, place in places.items():
            place.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(kept / file, place / file)
    return folder
