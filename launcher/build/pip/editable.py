"""Works out how an editable project can run from its folder, with no copy in the artifact.

Build tools differ in where they take a package from, so this builds the wheel once and compares
it with the folder. What the folder lacks, such as the metadata, travels with the job instead.
"""

from __future__ import annotations

import configparser
import functools
import re
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import msgspec

from launcher.build.lock.lockfile import Lock, PipPackage
from launcher.build.piece_cache import Entry, PieceCache
from launcher.build.pip import source_builds, sources
from launcher.build.pip.metadata import metadata_hash
from launcher.build.spec.environment import Spec
from launcher.config.plan import LiveLayout
from launcher.errors import BuildError
from launcher.util.files import read_text
from launcher.util.progress import step

_COMPILED_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|f|f90|pyx|rs)", re.S)
_COMPILES = re.compile(r"ext[-_]modules|rust_extensions|maturin|mesonpy|scikit[-_]build|skbuild")
# Any other module that a build writes may come from a source that is edited, such as a .proto.
_VERSION_MODULE = re.compile(r"(.*/)?\w*(version|about)_*\.py")
_MOST_CARRIED = 64 * 1024  # bytes; on Kubernetes the plan must fit a ConfigMap
_OUT_OF_REACH = re.compile(r"Failed to (fetch|download)|error sending request")
_COMPILED = "it has compiled code"


class Verdict(msgspec.Struct, frozen=True):
    """Either a layout, or the reason why the project has to be built into the artifact."""

    layout: LiveLayout | None = None
    reason: str = ""


def examine(spec: Spec, lock: Lock, package: PipPackage, cache: Path) -> Verdict:
    """The verdict is cached until the metadata or the names of the top-level packages change."""
    folder = sources.folder_of(spec, package)
    # Listing is slow where jobs have filled the folder, so the usual case does without it.
    files = functools.cache(lambda: sources.files_of(spec, package))
    if _asks_for_a_compiler(folder) and any(map(_COMPILED_SOURCE.fullmatch, files())):
        return Verdict(reason=_COMPILED)
    if not spec.pip.is_isolated(package.name):
        return Verdict(reason="it is built against the environment")

    def make() -> Entry[Verdict]:
        from launcher.build.conda.interpreter import interpreter
        from launcher.build.pip.wheels import build_wheel

        with (
            step(f"Finding the packages and commands of {package.name}"),
            tempfile.TemporaryDirectory(prefix="launcher-editable-") as work,
        ):
            python = interpreter(spec, lock.conda_for_building, cache)
            wheel = build_wheel(
                spec, sources.as_it_is_now(spec, package), python, Path(work), cache
            )
            return Entry([], compare(wheel, files()))

    found = [*folder.glob("*/__init__.py"), *folder.glob("src/*/__init__.py")]
    packages = sorted(str(path.relative_to(folder)) for path in found)
    tools = [tool.pin for tool in package.build_with]
    inputs = ["editable", metadata_hash(folder), package.version, tools, packages]
    try:
        verdict = PieceCache(cache).entry(inputs, Entry[Verdict], make).facts
        if verdict.layout and not (folder / verdict.layout.marker).exists():  # its code has moved
            return PieceCache(cache).entry([*inputs, sorted(files())], Entry[Verdict], make).facts
    except BuildError as error:
        if not source_builds.missing_module(error) and _OUT_OF_REACH.search(error.detail):
            error.hint = "check the network: the tools that build it have to be fetched once"
            raise
        # The real build either succeeds, with the environment at hand, or reports this well.
        return Verdict(reason="its wheel cannot be built without the environment")
    return verdict


def compare(wheel: Path, files: Mapping[str, Path]) -> Verdict:
    """Finds the folders that a wheel's contents were copied from. `files` is the project's."""
    if not wheel.name.endswith("-none-any.whl"):
        return Verdict(reason=_COMPILED)
    with zipfile.ZipFile(wheel) as archive:
        contents = {name: archive.read(name) for name in archive.namelist() if name[-1] != "/"}
    by_top_level: dict[str, dict[str, bytes]] = defaultdict(dict)
    for name, data in contents.items():
        by_top_level[name.partition("/")[0]][name] = data

    roots = []
    markers = []
    carried: dict[str, bytes] = {}
    for top, members in by_top_level.items():
        if top.endswith(".dist-info"):
            carried |= _metadata(top, members)
            continue
        if top.endswith((".data", ".pth")):
            return Verdict(reason="it installs files outside its packages")
        root = _root_of(top, members, files)
        if root is None and not _VERSION_MODULE.fullmatch(top):
            return Verdict(reason=f"its build makes the package {top}")
        for name, data in members.items():
            source = files.get(f"{root}{name}") if root is not None else None
            if not source and _VERSION_MODULE.fullmatch(name):
                carried[name] = data
            elif not source or source.read_bytes() != data:
                return Verdict(reason=f"its build writes {name}")
            else:
                markers.append(f"{root}{name}")
        if root is not None and root not in roots:
            roots.append(root)
    if sum(map(len, carried.values())) > _MOST_CARRIED:
        return Verdict(reason="its metadata is too large")
    texts = {name: data.decode(errors="surrogateescape") for name, data in carried.items()}
    # A package's __init__.py is the file that is least likely to be renamed.
    marker = min(markers, key=lambda name: (name.count("/"), "__init__" not in name), default="")
    return Verdict(LiveLayout(tuple(roots), marker, texts, _scripts(texts)))


def _asks_for_a_compiler(folder: Path) -> bool:
    found = (folder / name for name in ("pyproject.toml", "setup.py"))
    return any(_COMPILES.search(read_text(file, "replace")) for file in found if file.is_file())


def _root_of(top: str, members: Mapping[str, bytes], files: Mapping[str, Path]) -> str | None:
    """Returns the folder, empty or with a final slash, that holds most of a top-level package."""
    pattern = re.compile(rf"((?:[^/]+/)*?){re.escape(top)}(?:/|\Z)")
    candidates = sorted({found[1] for found in map(pattern.match, files) if found}, key=len)

    def copied_from(root: str) -> int:
        there = ((files.get(root + name), data) for name, data in members.items())
        return sum(bool(file and file.read_bytes() == data) for file, data in there)

    counts = {root: copied_from(root) for root in candidates}
    return max(filter(counts.get, counts), key=counts.__getitem__, default=None)


def _metadata(top: str, members: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns what importlib.metadata needs, without the README and the licence's text."""
    names = (f"{top}/{name}" for name in ("entry_points.txt", "top_level.txt"))
    kept = {name: members[name] for name in names if name in members}
    headers = re.split(rb"\r?\n\r?\n", members.get(f"{top}/METADATA", b""), maxsplit=1)[0]
    long_headers = rb"(?m)^(Description|License):.*(\n[ \t].*)+\n?"
    return kept | {f"{top}/METADATA": re.sub(long_headers, b"", headers) + b"\n"}


def _scripts(texts: Mapping[str, str]) -> dict[str, str]:
    parser = configparser.ConfigParser(delimiters=("=",), interpolation=None, strict=False)
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    for name, text in texts.items():
        if name.endswith(".dist-info/entry_points.txt"):
            parser.read_string(text)
    groups = (group for group in ("console_scripts", "gui_scripts") if group in parser)
    return {name: target for group in groups for name, target in parser[group].items()}
