"""Walks the files of an input on this machine. There may be millions, so none is kept."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import ConfigError
from launcher.node.protocol.trees import is_settled, stamp_of

# A file, a link or an empty folder: its name in the copy, its path here, and its `lstat`.
Entry = tuple[str, str, os.stat_result]


@dataclass(frozen=True)
class InputFiles:
    """The file or the folder at the real path `top`, whose copy is called `name`."""

    top: Path
    name: str
    secret_files: Collection[Path] = ()
    follows_links: bool = False

    def walk(self) -> Iterator[Entry]:
        """Yields the entries in the order of `walk_order`."""
        secrets = {each.stat().st_ino: each for each in self.secret_files if each.exists()}
        look = os.stat if self.follows_links else os.lstat
        # Each level has its folder's name and path, and the names in it that are yet to come.
        levels = [("", "", [""])]
        while levels:
            folder_name, folder, waiting = levels[-1]
            if not waiting:
                levels.pop()
                continue
            last_part = waiting.pop()
            name = f"{folder_name}/{last_part}" if last_part else self.name
            path = f"{folder}/{last_part}" if last_part else str(self.top)
            try:
                facts = look(path)
                inside = os.listdir(path) if stat.S_ISDIR(facts.st_mode) else None
            except OSError as error:
                raise unreadable(path, error) from None
            if inside:
                inside.sort(reverse=True)
                levels.append((name, path, inside))
            elif facts.st_ino not in secrets or not secrets[facts.st_ino].samefile(path):
                yield name, path, facts

    def link_target(self, path: str) -> str:
        """Returns a link's target as a relative path. Raises ConfigError if it is outside."""
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(self.top):
            raise ConfigError(
                f"{path} is a link to {target}, which is outside the input {self.name}",
                hint="put the file itself there, or give the folder that has both as the input",
            )
        return os.path.relpath(target, os.path.dirname(path))


@dataclass(frozen=True)
class Scan:
    """An input as it was at one moment."""

    files: InputFiles
    fingerprint: str  # it changes with any file, and is known without reading one
    moment: float
    is_settled: bool  # otherwise a file is so new that it could change and keep its stamp
    size: int
    count: int

    @classmethod
    def of(cls, files: InputFiles) -> Scan:
        """Raises ConfigError for whatever cannot be sent."""
        moment = time.time()
        fingerprint = Fingerprint()
        are_settled = True
        size = count = 0
        for name, path, facts in files.walk():
            fingerprint.add(name, facts)
            are_settled = are_settled and is_settled(facts, moment)
            count += 1
            if stat.S_ISREG(facts.st_mode):
                size += facts.st_size
            elif stat.S_ISLNK(facts.st_mode):
                files.link_target(path)
            elif not stat.S_ISDIR(facts.st_mode):
                message = f"{path} is a pipe, a socket or a device, which cannot be sent"
                raise ConfigError(message, hint=f"move it out of the input {files.name}")
        return cls(files, fingerprint.hexdigest(), moment, are_settled, size, count)


class Fingerprint:
    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def add(self, name: str, facts: os.stat_result) -> str:
        """Returns the entry's stamp."""
        stamp = stamp_of(facts)
        self._digest.update(f"{name}\0{stamp}\0".encode(errors="surrogateescape"))
        return stamp

    def hexdigest(self) -> str:
        return self._digest.hexdigest()


def walk_order(name: str) -> str:
    """Returns a sort key by which all that is in a folder stays together."""
    return name.replace("/", "\0")


def changed_meanwhile(path: str | Path) -> ConfigError:
    hint = "try again once nothing writes to it; what has arrived is not sent twice"
    return ConfigError(f"{path} changed while it was being read", hint=hint)


def unreadable(path: str, error: OSError) -> ConfigError:
    if isinstance(error, FileNotFoundError):
        return changed_meanwhile(path)
    return ConfigError(f"cannot read {path}: {error.strerror}")
