"""Finds the Python distributions that conda packages install, by reading their metadata.

Conda's and PyPI's names differ (pytorch and torch), and a table of them would go stale.
"""

from __future__ import annotations

import asyncio
import re
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from email.parser import HeaderParser
from pathlib import Path

import msgspec
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from rattler import Client, exceptions
from rattler.package_streaming import PackageArchive, download_and_extract

from launcher.build.conda import solve as conda
from launcher.build.lock.lockfile import CondaPackage, PipPackage
from launcher.build.spec.environment import Spec
from launcher.errors import BuildError
from launcher.util.files import write_json

_METADATA = re.compile(
    r"(lib/python[^/]+/)?site-packages/[^/]+\.(dist-info/METADATA|egg-info(/PKG-INFO)?)"
)


class Distribution(msgspec.Struct, frozen=True):
    """A Python distribution that the conda package `conda_name` installs.

    That name is empty for one that a base image has.
    """

    name: str
    version: str
    conda_name: str
    extras: tuple[str, ...]  # the metadata lines that define its extras

    @property
    def origin(self) -> str:
        return f"the conda package {self.conda_name}" if self.conda_name else "the base image"

    def stub_in(self, folder: Path) -> str:
        """Writes an empty wheel that represents it for uv, and returns a constraint on that wheel.

        The wheel lists only the requirements of extras, because conda has met the others already.
        """
        stem = f"{self.name.replace('-', '_')}-{self.version}"
        head = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"]
        path = folder / f"{stem}-py3-none-any.whl"
        folder.mkdir(exist_ok=True)
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join([*head, *self.extras, ""]))
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
        return f"{self.name} @ {path.as_uri()}"


def versions_of(provided: Sequence[Distribution], pip: Sequence[PipPackage]) -> dict[str, str]:
    """Returns the versions of all Python packages of an environment, from conda and from pip."""
    return {each.name: each.version for each in provided} | {p.name: p.version for p in pip}


def provided_by(spec: Spec, packages: Sequence[CondaPackage], cache: Path) -> list[Distribution]:
    """Returns the distributions in `packages`. The result for each package is cached."""
    channels = conda.Channels(spec)
    client = conda.client()

    async def read_package(
        package: CondaPackage, semaphore: asyncio.Semaphore
    ) -> list[Distribution]:
        cached = cache / "provided" / f"{package.sha256}.json"
        if cached.exists():
            return msgspec.json.decode(cached.read_bytes(), type=list[Distribution])
        try:
            async with semaphore:
                texts = await _metadata_in(client, channels.url(package), cache)
        except (OSError, exceptions.ExtractError, exceptions.IoError) as error:
            raise BuildError(
                f"cannot read {package.file}",
                detail=channels.explain(error),
                hint=f"check that the channel {package.channel}, or its mirror here, has that file",
            ) from None
        decoded = (text.decode(errors="replace") for text in texts if text)
        found = list(filter(None, (parse_metadata(text, package.name) for text in decoded)))
        write_json(cached, found)
        return found

    async def read_all() -> list[list[Distribution]]:
        semaphore = asyncio.Semaphore(8)
        return await asyncio.gather(
            *(read_package(p, semaphore) for p in packages if _uses_python(p))
        )

    return list({d.name: d for found in conda.run_sync(read_all()) for d in found}.values())


async def _metadata_in(client: Client, url: str, cache: Path) -> list[bytes | None]:
    # This reader fetches only what it needs, but fails on the zip headers of some packages.
    with suppress(OSError):
        archive = await PackageArchive.from_url(client, url)
        listed = [str(entry.relative_path) for entry in (await archive.paths_json()).paths]
        return list((await archive.read_files(filter(_METADATA.fullmatch, listed))).values())
    with tempfile.TemporaryDirectory(dir=cache) as name:
        folder = Path(name)
        await download_and_extract(client, url, folder)
        files = filter(Path.is_file, sorted(folder.rglob("*")))
        return [f.read_bytes() for f in files if _METADATA.fullmatch(str(f.relative_to(folder)))]


def _uses_python(package: CondaPackage) -> bool:
    return any(re.match(r"python\b(?!-)", dependency) for dependency in package.depends)


def parse_metadata(text: str, conda_name: str) -> Distribution | None:
    headers = HeaderParser().parsestr(text)
    try:
        version = str(Version(headers.get("Version", "")))
    except InvalidVersion:
        return None
    extras = [f"Provides-Extra: {extra}" for extra in headers.get_all("Provides-Extra", [])]
    extras += [
        f"Requires-Dist: {r}" for r in headers.get_all("Requires-Dist", []) if "extra ==" in r
    ]
    return Distribution(canonicalize_name(headers["Name"]), version, conda_name, tuple(extras))
