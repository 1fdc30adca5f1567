"""Builds artifacts from a conda environment that is installed already. That is only read."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from conda_pack import CondaEnv, CondaPackException, File
from conda_pack.core import load_files
from conda_pack.prefixes import binary_replace
from msgspec.structs import replace

from launcher.build import builder
from launcher.build.artifact import SUFFIXES, Artifact
from launcher.build.formats.inspect import open_artifact
from launcher.build.formats.inspect_pack import from_names
from launcher.build.spec.environment import file_safe
from launcher.build.tree import bytecode
from launcher.build.tree.install import PREFIX, Tree, walk
from launcher.errors import BuildError, ConfigError
from launcher.util.progress import log, step
from launcher.util.subprocess import without_credentials

# Settings and records that may hold a password, and the scripts that packing supplies anew.
_LEFT_OUT = re.compile(
    r"\.?condarc|condarc\.d/.*|\.mambarc|pip\.conf|conda-meta/(history|state)"
    r"|.*\.dist-info/direct_url\.json|.*/__pycache__/.*\.pyc"
    r"|bin/(conda|(de)?activate(\.fish)?|conda-unpack|conda_unpack_progress\.py)"
)
_LARGEST_TEXT = 16 << 20


def build_prefix(prefix: Path, formats: Sequence[str], output: Path, cache: Path) -> list[Artifact]:
    builder.require_build_host()
    if not (prefix / "conda-meta").is_dir():
        raise ConfigError(
            f"{prefix} is not a conda environment: it has no conda-meta",
            hint="a path that `conda env list` shows; for a venv, write an environment.yaml",
        )
    names = sorted(name for name in load_files(str(prefix)) if not _LEFT_OUT.fullmatch(name))
    _refuse_editable(prefix, names)
    if not any(prefix.glob("conda-meta/python-[0-9]*.json")):
        raise BuildError(f"{prefix} has no Python", hint="install python and ray[default] in it")
    found = from_names(prefix, "", [*names, "bin/activate", "bin/conda-unpack"], 0)
    contents = replace(found, name=file_safe(prefix.name) or "env")
    (cache / "builds").mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="prefix-", dir=cache / "builds") as folder,
        builder.workplace(Path(folder, "work")) as work,
    ):
        with step(f"Copying {prefix}"):
            tree = copy_tree(prefix, names, work / "env")
        with step("Compiling Python files"):
            bytecode.compile_tree(tree.root, list(walk(tree.root)), PREFIX, set(tree.relocatable))
        targets = {f: Path(folder, contents.name + SUFFIXES[f]) for f in formats}
        builder.write_artifacts(tree, contents, None, targets, work, cache)
        built = [open_artifact(path, cache) for path in targets.values()]
        return [artifact.copy_to(output / artifact.path.name, cache) for artifact in built]


def copy_tree(prefix: Path, names: list[str], root: Path) -> Tree:
    """The files as they are now, with what pip replaced, but as if installed at PREFIX."""
    # Conda writes the path as it was given, which may lead through a link.
    homes = sorted({bytes(prefix), bytes(prefix.resolve())}, key=len, reverse=True)
    old_home = re.compile(b"(?:%s)(?![\\w.-])" % b"|".join(map(re.escape, homes)))
    originals, relocatable = _binary_originals(prefix), {}
    for name in names:
        source, target = prefix / name, root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            target.symlink_to(_link_from(source, prefix, old_home))
            continue
        if source.is_dir():
            target.mkdir(exist_ok=True)
            continue
        if not source.is_file():  # a socket or a pipe
            continue
        if re.fullmatch(r"conda-meta/[^/]+\.json", name):
            target.write_bytes(_clean_record(source))
        elif original := _still_valid(originals.get(name), source):
            data, placeholder = Path(original.source).read_bytes(), original.prefix_placeholder
            target.write_bytes(binary_replace(data, placeholder.encode(), PREFIX.encode()))
            relocatable[name] = original
        elif old_home.search(text := _text_of(source)):
            target.write_bytes(old_home.sub(PREFIX.encode(), text))
            relocatable[name] = File(str(target), name, file_mode="text", prefix_placeholder=PREFIX)
        else:
            shutil.copyfile(source, target)
        target.chmod(source.stat().st_mode & 0o777 | 0o600)
    (root / "conda-meta/history").touch()
    if (prefix / "conda-meta/state").exists():
        log.warning("the variables of `conda env config vars` are left out; give `up --setenv`")
    return Tree(root, relocatable)


def _refuse_editable(prefix: Path, names: list[str]) -> None:
    editable = [Path(name).stem for name in names if name.endswith(".egg-link")]
    for record in prefix.glob("lib/python*/site-packages/*.dist-info/direct_url.json"):
        if re.search(rb'"editable":\s*true', record.read_bytes()):
            editable.append(record.parent.name.partition("-")[0])
    if editable:
        raise BuildError(
            f"{prefix} has editable packages, whose code is outside it",
            detail=", ".join(sorted(set(editable))),
            hint="`pip install` each without -e; or uninstall it, and run from its folder",
        )


def _binary_originals(prefix: Path) -> dict[str, File]:
    """Only a package's own copy of a program has room for a longer path, and conda caches those."""
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            packed = CondaEnv.from_prefix(str(prefix), ignore_missing_files=True)
    except (CondaPackException, KeyError, TypeError, ValueError) as error:
        raise BuildError(
            f"cannot read the records in {prefix}/conda-meta",
            detail=without_credentials(str(error)),
            hint="create the environment again, or build from its environment.yaml",
        ) from None
    if any("package cache" in str(warning.message) for warning in said):
        log.warning(
            "conda's package cache lacks some packages of %s, so paths that are compiled into "
            "them (such as OpenSSL's, to its certificates) still lead there",
            prefix,
        )
    return {file.target: file for file in packed.files if file.file_mode == "binary"}


def _still_valid(original: File | None, installed: Path) -> File | None:
    """Installing keeps a program's size, so another size means that pip has replaced it."""
    same = original and os.path.getsize(original.source) == installed.stat().st_size
    return original if same else None


def _link_from(link: Path, prefix: Path, old_home: re.Pattern[bytes]) -> str:
    destination = os.readlink(link)
    if inside := old_home.match(os.fsencode(destination)):
        rest = os.fsdecode(inside.string[inside.end() :])
        return os.path.relpath(f"{prefix}{rest}", link.parent)
    if not Path(os.path.normpath(link.parent / destination)).is_relative_to(prefix):
        log.warning("%s is a link out of the environment; it is packed as a link", link)
    return destination


def _text_of(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(4096)
        if b"\0" in start or os.fstat(file.fileno()).st_size > _LARGEST_TEXT:
            return b""
        text = start + file.read()
    return b"" if b"\0" in text else text


def _clean_record(path: Path) -> bytes:
    """A token may be anywhere in a URL, so only the channel's name is kept."""
    record = json.loads(path.read_bytes())
    subdir, channel = record.get("subdir", ""), without_credentials(record.get("channel") or "")
    record["channel"] = Path(channel.rstrip("/").removesuffix(f"/{subdir}")).name
    for key in ("url", "auth", "schannel", "base_url", "requested_spec", "requested_specs"):
        record.pop(key, None)
    record["link"] = {"source": "", "type": 1}
    record["extracted_package_dir"] = record["package_tarball_full_path"] = ""
    return json.dumps(record, indent=1, sort_keys=True).encode()
