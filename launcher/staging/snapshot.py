"""A copy of the working folder as it is now, for a site that cannot see it."""

from __future__ import annotations

import gzip
import io
import os
import secrets
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.build.file_listing import Listing
from launcher.build.file_tree import portable_link
from launcher.build.formats.tarball import padding
from launcher.hosts import Host
from launcher.hosts.piece_upload import RemoteFile
from launcher.node.protocol.trees import SENT_TREE
from launcher.util.parallel import map_in_threads
from launcher.util.piece_store import PieceStore
from launcher.util.pieces import FOLDER, Piece, Span, concatenate, read_spans, spans_in_store
from launcher.util.progress import log
from launcher.util.units import MIB

_SLICE = 4 * MIB
_OWN_PIECE = MIB // 4  # a larger file shares no piece with others
_FILES_PER_PIECE = 64  # on average

# What one piece is made of: headers and padding, and the contents of files.
Recipe = list[bytes | Span]


@dataclass(frozen=True)
class Snapshot(Listing):
    """The files of a working folder that are sent to a site, as a gzipped tar.

    gzip members can be concatenated, so the tar is compressed in pieces. Their ends depend on the
    files' names, and not on what comes before, so an edit changes only the piece that it is in.
    """

    tree: bytes = b""  # which goes with them, for a cluster that takes updates

    def send(self, host: Host, root: Path) -> Path:
        """Sends the pieces that the site lacks, and returns the path of their list on the host."""
        listing = root / "incoming" / f"{secrets.token_hex(8)}.pieces"
        with tempfile.TemporaryDirectory(prefix="launcher-snapshot-") as work:
            store = PieceStore(Path(work), Path(work))
            pieces = self._compress(store)
            spans = spans_in_store(pieces, store.folder)
            # The list goes first, so that `gc` keeps the pieces.
            names = "".join(f"{piece.sha256}\n" for piece in pieces).encode()
            host.check_output('mkdir -p "${1%/*}"; cat >"$1"', listing, data=names)
            copy = RemoteFile(host, root / FOLDER, pieces, concatenate(spans, None), Path(work))
            copy.upload(spans, f"a copy of {self.folder}")
        return listing

    def packed(self) -> bytes:
        """Returns the files as one gzipped tar."""
        archive = io.BytesIO()
        with gzip.open(archive, "wb", compresslevel=3) as file:
            for recipe in self._recipes():
                file.write(_bytes_of(recipe))
        return archive.getvalue()

    def _compress(self, store: PieceStore) -> list[Piece]:
        def compress(recipe: Recipe) -> Piece:
            return store.add(gzip.compress(_bytes_of(recipe), compresslevel=3, mtime=0))

        return map_in_threads(compress, list(self._recipes()))

    def _recipes(self) -> Iterator[Recipe]:
        recipe: Recipe = []
        size = 0
        with tarfile.open(fileobj=io.BytesIO(), mode="w") as tar:  # it knows of hard links
            for name in self.names():
                path = self.folder / name
                if self._links_outside(path):
                    log.warning("%s is a link out of the folder; it is sent as a link", name)
                member = self._portable(tar.gettarinfo(path, str(name)))
                recipe.append(member.tobuf())
                if member.size > _OWN_PIECE:
                    yield recipe
                    for start in range(0, member.size, _SLICE):
                        yield [Span(path, start, min(_SLICE, member.size - start))]
                    recipe = []
                    size = 0
                elif member.size:
                    recipe.append(Span(path, 0, member.size))
                    size += member.size
                recipe.append(padding(member.size))
                if size > _SLICE or zlib.crc32(os.fsencode(name)) % _FILES_PER_PIECE == 0:
                    yield recipe
                    recipe = []
                    size = 0
        if self.tree:
            member = tarfile.TarInfo(SENT_TREE)
            member.size = len(self.tree)
            yield [*recipe, member.tobuf()]
            recipe = [self.tree, padding(member.size)]
        yield [*recipe, bytes(2 * tarfile.BLOCKSIZE)]

    def _links_outside(self, path: Path) -> bool:
        return path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(self.folder)

    def _portable(self, member: tarfile.TarInfo) -> tarfile.TarInfo:
        """Makes folders writable, and makes absolute links within the folder relative."""
        if member.isdir():
            member.mode |= 0o700
        if member.issym():
            member.linkname = portable_link(self.folder, member.name, member.linkname)
        return member


def _bytes_of(recipe: Recipe) -> bytes:
    return b"".join(
        part if isinstance(part, bytes) else b"".join(read_spans([part])) for part in recipe
    )
