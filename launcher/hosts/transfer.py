"""Moves files to a site and back. Nothing appears under its real name until it is whole."""

from __future__ import annotations

import hashlib
import io
import secrets
import tarfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from launcher.errors import ArtifactError
from launcher.hosts import Host
from launcher.util import paths
from launcher.util.files import replacing, write_file
from launcher.util.hashing import sha256_of
from launcher.util.progress import log, step
from launcher.util.units import MIB, show_size

PRIVATE = ("secrets.json", "order.json")
_TAKEN = 17
# Each piece goes to its own place, so sending one twice, even at the same time, does no harm.
_PUT = 'dd of="$1" bs=1M seek="$2" oflag=seek_bytes conv=notrunc status=none'
_BEGIN = """mkdir -p "${1%/*}"; find "${1%/*}" -name '.*.upload' -mtime +7 -delete || true
stat -c %s "$1" 2>/dev/null || true"""
_FINISH = """[ -e "$1" ] || exit 0
if [ "$(sha256sum <"$1")" != "$3  -" ]; then rm -f "$1"
elif mv -f "$1" "$2"; then echo whole; fi"""


def upload(host: Host, path: Path, target: Path, cache: Path, what: str = "") -> None:
    """Sends a file unless the same bytes are there. It goes on from where an earlier try ended."""
    sha256, size = sha256_of(path, cache), path.stat().st_size
    partial = target.with_name(f".{target.name}.upload")
    for _ in range(2):  # the part that was there may turn out to be damaged
        if sha256_at(host, target, cache) == sha256:
            return
        offset = min(int(host.check_output(_BEGIN, partial) or 0), size)
        if offset:
            log.info("Resuming after the %s that %s has", show_size(offset), host.ssh)
        label = f"Uploading {what or path.name} ({show_size(size)}) to {host.ssh}"
        with step(label, size) as advance, path.open("rb") as file:
            advance(file.seek(offset))
            pace = _Pace()
            while piece := file.read(pace.next_size()):
                host.check_output(_PUT, partial, offset, data=piece)
                offset += len(piece)
                advance(len(piece))
            if host.check_output(_FINISH, partial, target, sha256):
                _remember(_memo(host, target, cache), sha256)
    if sha256_at(host, target, cache) != sha256:
        raise ArtifactError(f"{path} arrives at {host.ssh} with other bytes, twice in a row")


def download(host: Host, path: Path, size: int, target: Path) -> None:
    with (
        step(f"Downloading {target.name} from {host.ssh}", size) as advance,
        replacing(target) as partial,
        partial.open("wb") as file,
    ):
        pace = _Pace()
        while piece := host.read_from(path, file.tell(), pace.next_size()):
            advance(file.write(piece))


def sha256_at(host: Host, path: Path, cache: Path) -> str | None:
    """Hashed at the site, and remembered here for as long as the file is untouched."""
    if not (memo := _memo(host, path, cache)):
        return None
    if memo.exists():
        return memo.read_text()
    with step(f"Checking {'the copy' if len(path.name) == 64 else path.name} on {host.ssh}"):
        sha256 = host.check_output('sha256sum <"$1"', path).decode()[:64]
    _remember(memo, sha256)
    return sha256


def install(
    host: Host,
    target: Path,
    files: Mapping[str, bytes],
    artifact: Path | None = None,
    snapshot: Path | None = None,
) -> bool:
    """Makes a private folder with `files` in one step. False if someone else has made it.

    `artifact` and `snapshot` are at the site: the one gives its unpacker, the other `workdir`.
    """
    token = secrets.token_hex(16)
    script = (paths.shipped("scripts") / "install.sh").read_text()
    tar = _tar({**files, ".token": token.encode()})
    done = host.shell(script, target, token, artifact or "", snapshot or "", data=tar)
    if done.code not in (0, _TAKEN):
        raise host.failure(done.code, f"cannot write {target}\n{done.stderr}")
    return not done.code


def _tar(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o600 if name in PRIVATE else 0o666
            if name.endswith("/"):
                member.type, member.mode = tarfile.DIRTYPE, 0o777
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _memo(host: Host, path: Path, cache: Path) -> Path | None:
    facts = host.check_output("""[ ! -f "$1" ] || stat -Lc '%i %s %y %z' "$1" """, path)
    identity = ascii((host.ssh, path, facts)).encode()
    return cache / "digests" / hashlib.sha256(identity).hexdigest() if facts else None


def _remember(memo: Path | None, sha256: str) -> None:
    with suppress(OSError):  # only a saving of time
        if memo:
            write_file(memo, sha256.encode())


class _Pace:
    """Pieces of a second or two: a break loses little, and waiting for each answer costs little."""

    def __init__(self) -> None:
        self._size, self._last = MIB // 2, time.monotonic()

    def next_size(self) -> int:
        took, self._last = time.monotonic() - self._last, time.monotonic()
        factor = 2 if took < 1 else 0.5 if took > 3 else 1
        self._size = int(min(max(self._size * factor, MIB // 4), 32 * MIB))
        return self._size
