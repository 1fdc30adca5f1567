"""Lists the files of an input on this machine, without reading any."""

from __future__ import annotations

import hashlib
import marshal
import os
import stat
import time
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from launcher.errors import ConfigError
from launcher.node.protocol.trees import is_settled, stamp_of

_ENTRIES_PER_CHUNK = 4096


class Entry(NamedTuple):
    """A file, a link or a folder."""

    name: str  # its path in the copy
    mode: int
    size: int  # 0 for all but a file
    stamp: str
    is_settled: bool  # otherwise it is so new that it could change and keep its stamp
    is_leaf: bool  # False for a folder that is not empty


@dataclass(frozen=True)
class InputFiles:
    """The file or the folder at the real path `top`, whose copy is called `name`."""

    top: str
    name: str
    secret_files: Collection[Path] = ()
    follows_links: bool = False

    def path_of(self, name: str) -> str:
        return self.top + name[len(self.name) :]

    def look_at(self, name: str) -> os.stat_result:
        path = self.path_of(name)
        try:
            return os.stat(path, follow_symlinks=self.follows_links)
        except OSError as error:
            raise unreadable(path, error) from None

    def names_in(self, folder: str) -> list[str]:
        try:
            return [f"{folder}/{each}" for each in os.listdir(self.path_of(folder))]
        except OSError as error:
            raise unreadable(self.path_of(folder), error) from None

    def link_target(self, name: str) -> str:
        """Returns a link's target as a relative path. Raises ConfigError if it is outside."""
        path = self.path_of(name)
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(self.top):
            raise ConfigError(
                f"{path} is a link to {target}, which is outside the input {self.name}",
                hint="put the file itself there, or give the folder that has both as the input",
            )
        return os.path.relpath(target, os.path.dirname(path))


class Scan:
    """An input as it was at one moment. Raises ConfigError for whatever cannot be sent."""

    def __init__(self, files: InputFiles) -> None:
        self.files = files
        self.size = 0
        self.count = 0
        self.is_settled = True
        self._chunks: list[bytes] = []  # compressed, since there may be millions of entries
        digest = hashlib.sha256()
        entries = self._walk()
        while chunk := list(islice(entries, _ENTRIES_PER_CHUNK)):
            packed = marshal.dumps(chunk, 2)  # in a later version, equal lists can differ
            digest.update(packed)
            self._chunks.append(zlib.compress(packed, 1))
        self.fingerprint = digest.hexdigest()  # it changes with any file

    def entries(self) -> Iterator[Entry]:
        """Yields them in the order of `walk_order`."""
        for chunk in self._chunks:
            yield from map(Entry._make, marshal.loads(zlib.decompress(chunk)))

    def _walk(self) -> Iterator[tuple[str, int, int, str, bool, bool]]:
        files = self.files
        now = time.time()
        secrets = {each.stat().st_ino: each for each in files.secret_files if each.exists()}
        waiting = [files.name]
        while waiting:
            name = waiting.pop()
            facts = files.look_at(name)
            size = 0
            inside: list[str] = []
            if stat.S_ISREG(facts.st_mode):
                if facts.st_ino in secrets and secrets[facts.st_ino].samefile(files.path_of(name)):
                    continue
                size = facts.st_size
            elif stat.S_ISDIR(facts.st_mode):
                inside = files.names_in(name)
                waiting += sorted(inside, reverse=True)
            elif stat.S_ISLNK(facts.st_mode):
                files.link_target(name)
            else:
                message = f"{files.path_of(name)} is a pipe, a socket or a device"
                raise ConfigError(message, hint=f"move it out of the input {files.name}")
            has_settled = is_settled(facts, now)
            self.is_settled &= has_settled
            self.size += size
            self.count += not inside
            yield name, facts.st_mode, size, stamp_of(facts), has_settled, not inside


def walk_order(name: str) -> str:
    """Returns a sort key by which all that is in a folder stays together."""
    return name.replace("/", "\0")


def changed_meanwhile(path: str) -> ConfigError:
    hint = "try again once nothing writes to it; what has arrived is not sent twice"
    return ConfigError(f"{path} changed while it was being read", hint=hint)


def unreadable(path: str, error: OSError) -> ConfigError:
    if isinstance(error, FileNotFoundError):
        return changed_meanwhile(path)
    return ConfigError(f"cannot read {path}: {error.strerror}")
