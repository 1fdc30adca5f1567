"""Reads the values of --input and --local-input, and refuses what could never be sent."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.config.options import IN_PLACE
from launcher.config.plan import Input
from launcher.errors import ConfigError
from launcher.inputs import hub
from launcher.util import paths


def parse_inputs(shared: Iterable[str], local: Iterable[str], workdir: Path | None) -> list[Input]:
    """`workdir` is the real path of the working folder, if that is on this machine."""
    parsed = [_parse(text, False, workdir) for text in shared]
    return parsed + [_parse(text, True, workdir) for text in local]


def merged(inputs: Iterable[Input]) -> list[Input]:
    """Of two with the same source the later one counts. Raises ConfigError for any other clash."""
    by_name: dict[str, Input] = {}
    for each in inputs:
        other = by_name.get(each.name, each)
        if other.source != each.source:
            raise ConfigError(
                f"{other.source} and {each.source} would both be $LAUNCHER_INPUT_DIR/{each.name}",
                hint="give one of them through a link with another name",
            )
        by_name[each.name] = each
    placed = [each for each in by_name.values() if each.relative]
    for outer in placed:
        for inner in placed:
            if inner.relative.startswith(f"{outer.relative}/"):
                message = f"the input {inner.relative} is a part of the input {outer.relative}"
                raise ConfigError(message, hint="give only one of them")
    return list(by_name.values())


def places_in(workdir: Path, inputs: Iterable[Input]) -> list[Path]:
    """Returns what a copy of the working folder leaves out, so that it can have links there."""
    places = []
    for path in (workdir / each.relative for each in inputs if each.relative):
        links_above = [
            each for each in path.parents if workdir in each.parents and each.is_symlink()
        ]
        places.append(links_above[-1] if links_above else path)
    return places


def is_on_this_machine(source: str) -> bool:
    return not source.startswith((IN_PLACE, hub.PREFIX))


def real_path(item: Input, own_folders: Sequence[Path], secret_files: Sequence[Path]) -> Path:
    """Returns where an input of this machine is. `own_folders` are those that launcher writes."""
    path = Path(item.source).resolve()
    if not path.exists():
        hint = f"{IN_PLACE}PATH, if it is at the site"
        raise ConfigError(f"there is no input {item.source}", hint=hint)
    if path in secret_files:
        message = f"{item.source} is a file of secrets, which is never sent"
        raise ConfigError(message, hint="--env-file alone")
    for folder in (paths.home(), *own_folders):
        if folder.resolve().is_relative_to(path):
            message = f"the input {item.source} has all of {folder} in it"
            raise ConfigError(message, hint=f"a folder within it, or {IN_PLACE}PATH")
    return path


def _parse(text: str, is_local: bool, workdir: Path | None) -> Input:
    if text.startswith(hub.PREFIX):
        repository = hub.Repository.parse(text)
        return Input(
            name=repository.name,
            source=text,
            is_local=is_local,
            hub_folder=repository.cache_folder,
            hub_revision=repository.revision,
        )
    if re.match(r"\w+://", text):
        hint = f"a path, {IN_PLACE}PATH or {hub.PREFIX}ORG/NAME; --storage is for S3"
        raise ConfigError(f"{text.partition('//')[0]}// is no kind of input", hint=hint)
    if not text or "\0" in text:  # as from a variable that is not set
        raise ConfigError(f"{text!r} is not the path of an input")
    if text.startswith(IN_PLACE):
        name = os.path.basename(os.path.normpath(text.removeprefix(IN_PLACE)))
        if name in ("", ".", "..", "~"):
            raise ConfigError(f"{text} does not end in a name", hint=f"{IN_PLACE}/PATH/NAME")
        return Input(name=name, source=text.rstrip("/"), is_local=is_local)
    path = Path.cwd() / paths.expand_user(text)
    if ".." in path.parts:  # which a link before it would lead elsewhere than it seems
        path = path.resolve() if path.name == ".." else path.parent.resolve() / path.name
    if path.resolve() == workdir:
        message = f"the input {text} is the working folder itself"
        raise ConfigError(message, hint="the subfolder that has the data")
    return Input(
        name=path.name, source=str(path), is_local=is_local, relative=_relative(path, workdir)
    )


def _relative(path: Path, workdir: Path | None) -> str:
    for candidate in (path.parent.resolve() / path.name, path):
        if workdir and workdir in candidate.parents:
            return str(candidate.relative_to(workdir))
    return ""
