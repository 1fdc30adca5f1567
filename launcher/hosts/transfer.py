"""Copies files to and from a host. A file gets its final name only once it is complete."""

from __future__ import annotations

import gzip
import io
import secrets
import tarfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.errors import ArtifactError
from launcher.hosts import Host, Shell
from launcher.util import paths
from launcher.util.files import atomic_path
from launcher.util.hashing import hash_entry, save_hash, sha256_of
from launcher.util.pieces import Span, read_spans, within
from launcher.util.progress import log, step
from launcher.util.units import MIB, show_size

PRIVATE = ("secrets.json", "order.json")
_ALREADY_EXISTS = 17  # an exit code of install.sh
# Each chunk is written at its own offset, so sending one twice, even at once, does no harm.
# An upload that has filled the disk gives its room back. One that was killed can be resumed.
_PUT = """dd of="$1" bs=1M seek="$2" oflag=seek_bytes conv=notrunc status=none ||
{ code=$?; ((code > 128)) || rm -f "$1"; exit "$code"; }"""
_BEGIN = """mkdir -p "${1%/*}"; find "${1%/*}" -name '.*.upload' -mtime +7 -delete || true
stat -c %s "$1" 2>/dev/null || true"""
# OpenSSL uses the processor's SHA instructions, and coreutils mostly does not.
HASH_INPUT = """if openssl dgst -sha256 -r </dev/null &>/dev/null
then openssl dgst -sha256 -r; else sha256sum; fi"""
_FINISH = f"""[ -e "$1" ] || exit 0
if [[ $({HASH_INPUT} <"$1") != "$3 "* ]]; then rm -f "$1"
elif mv -f "$1" "$2"; then echo whole; fi"""


def upload(host: Host, path: Path, target: Path, cache: Path, what: str = "") -> None:
    """Uploads a file unless the host has the same bytes, and resumes an interrupted upload.

    `what` names the file in the progress message. Raises ArtifactError if the copy has the wrong
    hash twice.
    """
    sha256 = sha256_of(path, cache)
    partial = target.with_name(f".{target.name}.upload")
    for _ in range(2):  # a resumed upload may turn out to be damaged
        if sha256_at(host, target, cache) == sha256:
            return
        put(host, [Span.whole(path)], partial, what or path.name)
        if host.check_output(_FINISH, partial, target, sha256):
            save_hash(_cache_entry(host, target, cache), sha256)
    if sha256_at(host, target, cache) != sha256:
        raise ArtifactError(f"{path} arrives at {host.ssh} with other bytes, twice in a row")


def put(host: Shell, spans: Sequence[Span], partial: Path, what: str) -> None:
    """Writes the spans to the file `partial` on the host, after what that holds already."""
    size = sum(span.size for span in spans)
    offset = min(int(host.check_output(_BEGIN, partial) or 0), size)
    if offset:
        log.info("Resuming after the %s that %s has", show_size(offset), host.ssh)
    label = f"Uploading {what} ({show_size(size)}) to {host.ssh}"
    with step(label if host.ssh else f"Saving {what} ({show_size(size)})", size) as advance:
        advance(offset)
        sizer = _ChunkSizer()
        while chunk := b"".join(read_spans(within(spans, offset, sizer.next_size()))):
            host.check_output(_PUT, partial, offset, data=chunk)
            offset += len(chunk)
            advance(len(chunk))


def download(host: Host, spans: Sequence[Span], target: Path) -> None:
    """Copies spans of the host's files to the one file `target` on this machine."""
    size = sum(span.size for span in spans)
    with (
        step(f"Downloading {target.name} from {host.ssh}", size) as advance,
        atomic_path(target) as partial,
        partial.open("wb") as file,
    ):
        sizer = _ChunkSizer()
        while span := next(within(spans, file.tell(), sizer.next_size()), None):
            chunk = host.read_from(*span)
            if not chunk:
                raise ArtifactError(f"{span.path} on {host.ssh} is missing or cut off")
            advance(file.write(chunk))


def sha256_at(host: Host, path: Path, cache: Path) -> str | None:
    """Returns the SHA-256 of a file on the host, or None if there is no such file.

    The hash is computed there, and cached here for as long as the file is unchanged.
    """
    entry = _cache_entry(host, path, cache)
    if not entry:
        return None
    if entry.exists():
        return entry.read_text()
    is_named_by_hash = len(path.name) == 64
    with step(f"Checking {'the copy' if is_named_by_hash else path.name} on {host.ssh}"):
        sha256 = host.check_output(f'{HASH_INPUT} <"$1"', path).decode()[:64]
    save_hash(entry, sha256)
    return sha256


def install(
    host: Host,
    target: Path,
    files: Mapping[str, bytes],
    artifact: Path | None = None,
    snapshot: Path | None = None,
) -> bool:
    """Creates the private folder `target` with `files` in it, atomically.

    `artifact` and `snapshot` are paths on the host. The unpacker at the start of `artifact` is
    copied into the folder. `snapshot` lists the pieces of an archive, which is unpacked as
    `workdir`. Returns False if another caller created the folder first.
    """
    token = secrets.token_hex(16)
    script = paths.shell_code("site/snapshot.sh", "site/install.sh")
    tar = _tar({**files, ".token": token.encode()})
    # On this machine, compressing a project's saved code would take longer than all the rest.
    data = gzip.compress(tar, compresslevel=1) if host.ssh else tar
    arguments = (target, token, artifact or "", snapshot or "", "--gzip" if host.ssh else "")
    result = host.shell(script, *arguments, data=data)
    if result.code not in (0, _ALREADY_EXISTS):
        raise host.failure(result.code, f"cannot write {target}\n{result.stderr}")
    return not result.code


def _tar(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            member.mode = 0o600 if name in PRIVATE else 0o666
            if name.endswith("/"):
                member.type = tarfile.DIRTYPE
                member.mode = 0o777
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _cache_entry(host: Host, path: Path, cache: Path) -> Path | None:
    stat = host.check_output("""[ ! -f "$1" ] || stat -Lc '%i %s %y %z' "$1" """, path)
    return hash_entry((host.ssh, path, stat), cache) if stat else None


class _ChunkSizer:
    """Sizes chunks to take 1 to 3 seconds, so that retries and round trips both cost little."""

    def __init__(self) -> None:
        self._size = MIB // 2
        self._last = time.monotonic()

    def next_size(self) -> int:
        now = time.monotonic()
        elapsed = now - self._last
        self._last = now
        if elapsed < 1:
            self._size = min(self._size * 2, 32 * MIB)
        elif elapsed > 3:
            self._size = max(self._size // 2, MIB // 4)
        return self._size
