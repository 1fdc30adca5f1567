"""Sends a file in pieces, and only those that the host does not have yet."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import ArtifactError
from launcher.hosts import Host, transfer
from launcher.util.hashing import hash_entry, save_hash
from launcher.util.pieces import Piece, Span
from launcher.util.progress import log
from launcher.util.units import counted

# These read the names of the pieces from their input.
# The store is private, as it has pieces of the user's working folders.
_STATUS = """(umask 077; mkdir -p "$1"); cd "$1"
xargs -r stat -c '%n %s %i %y %z' 2>/dev/null || true"""
_HASH_WHOLE = f'cd "$1"; xargs -r cat | {transfer.HASH_INPUT}'
_REMOVE_DAMAGED = """cd "$1"; xargs -r sha256sum | while read -r found name; do
  [ "$found" = "$name" ] || { rm -f "$name"; echo "$name"; }
done"""
# Its input has a line `NAME START SIZE` for each piece, the last one first. Cutting the upload
# short as it goes keeps the room that it takes small. A repeat finds what is left to do.
_SPLIT = """cd "${1%/*}"; [ ! -e "$1" ] || mv -f "$1" "$1.$2.partial"; cut=$1.$2.partial
[ -e "$cut" ] || exit 0
while read -r name start size; do
  (($(stat -c %s "$cut") >= start + size)) || continue
  dd if="$cut" of=".$name.$2.partial" bs=4M iflag=skip_bytes skip="$start" status=none ||
    { rm -f "$cut" ".$name.$2.partial"; exit 1; }
  mv -f ".$name.$2.partial" "$name"
  truncate -s "$start" "$cut"
done
rm -f "$cut" """

_JOIN = """cd "$1"; partial=${2%/*}/.${2##*/}.$$.partial
xargs -r cat >"$partial"; mv -f "$partial" "$2" """


@dataclass(frozen=True)
class RemoteFile:
    """The file with the hash `sha256`, as pieces in the folder `store` of a host."""

    host: Host
    store: Path
    pieces: Sequence[Piece]
    sha256: str
    cache: Path

    def upload(self, spans: Sequence[Span], what: str) -> None:
        """Sends the pieces that are missing or damaged. `spans` has each one's bytes.

        Raises ArtifactError if the whole has the wrong hash even so.
        """
        by_name = {piece.sha256: span for piece, span in zip(self.pieces, spans, strict=True)}
        for _ in range(3):  # for what is missing, what was damaged, and a damaged resumed upload
            status = self._status()
            missing = self._missing(status)
            if missing:
                self._send(by_name, missing, what)
                status = self._status()
            if self._is_whole(status):
                return
            damaged = self.host.shell(_REMOVE_DAMAGED, self.store, data=self._names).stdout.split()
            if damaged:
                count = counted(len(set(damaged)), "damaged piece")
                log.warning("replacing %s of %s on %s", count, what, self.host.ssh)
        raise ArtifactError(f"{what} arrives at {self.host.ssh} with other bytes, time after time")

    def is_whole(self) -> bool:
        """Returns whether the host has all the pieces, and they add up to the right hash."""
        return self._is_whole(self._status())

    def join_into(self, target: Path) -> None:
        """Writes the whole file on the host."""
        self.host.check_output(_JOIN, self.store, target, data=self._names)

    @property
    def _names(self) -> bytes:
        return "".join(f"{piece.sha256}\n" for piece in self.pieces).encode()

    def _status(self) -> bytes:
        return self.host.check_output(_STATUS, self.store, data=self._names)

    def _missing(self, status: bytes) -> list[str]:
        there = {tuple(line.decode().split()[:2]) for line in status.splitlines()}
        lacking = (p.sha256 for p in self.pieces if (p.sha256, str(p.size)) not in there)
        return list(dict.fromkeys(lacking))

    def _is_whole(self, status: bytes) -> bool:
        """The host reads the pieces once. The answer holds for as long as none of them changes."""
        if self._missing(status):
            return False
        entry = hash_entry((self.host.ssh, self.store, self.sha256, status), self.cache)
        if entry.exists():
            return True
        if self.host.shell(_HASH_WHOLE, self.store, data=self._names).text[:64] != self.sha256:
            return False
        save_hash(entry, self.sha256)
        return True

    def _send(self, spans: dict[str, Span], missing: list[str], what: str) -> None:
        """Sends the pieces as one file, whose name lets an interrupted upload resume."""
        bundle = self.store / f".{hashlib.sha256(' '.join(missing).encode()).hexdigest()}.upload"
        if len(missing) < len(spans):
            what = f"what is new in {what}"
        transfer.put(self.host, [spans[name] for name in missing], bundle, what)
        lines = []
        start = 0
        for name in missing:
            lines.append(f"{name} {start} {spans[name].size}\n")
            start += spans[name].size
        token = secrets.token_hex(4)
        self.host.check_output(_SPLIT, bundle, token, data="".join(reversed(lines)).encode())
