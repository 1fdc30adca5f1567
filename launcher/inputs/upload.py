"""Sends one input. It reads only the files that have changed, and sends only what the site lacks.

A piece that the site has is used again without the members that have since changed. So a change
to one file in a hundred costs a hundredth of the bytes, wherever those files are.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress

from launcher.errors import ArtifactError, LauncherError
from launcher.inputs.members import END_OF_TAR, is_executable, member_for, slices_of
from launcher.inputs.memory import LastUpload, Memory, Row, RowWriter
from launcher.inputs.scanning import Entry, Scan, changed_meanwhile, walk_order
from launcher.inputs.site_store import InputDraft, SiteStore
from launcher.node.protocol.inputs import Part, large_file_hash
from launcher.node.protocol.trees import hash_of, stamp_of
from launcher.util.files import waiting_for_lock
from launcher.util.parallel import Pipeline
from launcher.util.progress import Advance, log, step
from launcher.util.units import MIB, counted, show_size

_CALLS_AT_ONCE = 3
_LARGEST_MEMBER = 4 * MIB
_PIECE_WEIGHT = 12 * MIB
# A member weighs more than its bytes, so that a piece's names always fit one command line.
_WEIGHT_OF_NAME_CHARACTER = 64
# Names decide where most pieces end, so that another machine packs mostly the same ones.
_MEMBERS_PER_PIECE = 4096


def send(scan: Scan, store: SiteStore, memory: Memory) -> str:
    """Makes sure that the site has the input as it was scanned, and returns its hash."""
    name = scan.files.name
    with waiting_for_lock(memory.lock_file, f"another upload of {name}"):
        sha256 = memory.known_hash(scan)
        if sha256 and store.is_whole(sha256):
            return sha256
        for _ in range(2):  # a piece turns out to be damaged only as it is used
            draft = store.begin_draft(memory.sender)
            upload = _Upload(scan, draft, memory)
            amount = f"{counted(scan.count, 'file')}, {show_size(scan.size)}"
            try:
                with step(f"Sending {name} ({amount}) to {store.title}", scan.size) as advance:
                    sha256 = upload.run(advance)
            except (LauncherError, OSError):
                with suppress(LauncherError, OSError):
                    draft.abandon()
                raise
            if sha256:
                if sum(upload.sent) < scan.size:
                    sent = f"Only {show_size(sum(upload.sent))}" if upload.sent else "None"
                    log.info("%s of %s had to be sent", sent, name)
                return sha256
            count = counted(len(upload.damaged), "damaged piece")
            log.warning("replacing %s of %s on %s", count, name, store.title)
    raise ArtifactError(f"{name} arrives at {store.title} with other bytes, twice in a row")


def restore(sha256: str, store: SiteStore) -> bool:
    """Makes an input's copy again from its pieces. Returns False if the site has lost any."""
    parts = store.parts_of(sha256)
    if not parts or not store.pieces().keys() >= {part["piece"] for part in parts}:
        return False
    draft = store.begin_draft(secrets.token_hex(8))

    def add(part: Part) -> bool:
        if not part["file"]:
            return draft.reuse_tar(part)
        draft.link_large(part)
        hashes = store.slice_hashes(part["piece"])
        return part["piece"] in (large_file_hash(hashes, each) for each in (False, True))

    with Pipeline(_CALLS_AT_ONCE) as calls:
        results = [calls.submit(add, part) for part in parts]
    if not all(each.result() for each in results):
        draft.abandon()
        return False
    draft.seal(sha256, parts)
    return True


class _Upload:
    def __init__(self, scan: Scan, draft: InputDraft, memory: Memory) -> None:
        self._scan = scan
        self._files = scan.files
        self._draft = draft
        self._memory = memory
        self._last = memory.last()
        self._present = draft.store.pieces()
        self._present_sizes = {stamp.partition(" ")[0] for stamp in self._present.values()}
        self._reusable = {n for n in range(len(self._last.parts)) if self._is_reusable(n)}
        self._calls = Pipeline(_CALLS_AT_ONCE)
        self._parts: list[Part] = []
        self._member_counts: list[int] = []
        self._kept: dict[int, int] = {}  # the new number of each earlier part that is used again
        self._open_number = 0  # of the part that is being filled, if `_members` has any
        self._members: list[bytes] = []
        self._weight = 0
        self._folder_stamps: dict[str, str] = {}
        self.sent: list[int] = []  # the size of each piece or slice
        self.damaged: list[str] = []

    def run(self, advance: Advance) -> str:
        """Returns the input's hash, or "" if it has met damaged pieces and removed them."""
        rows = self._memory.new_rows()
        with self._calls:
            sha256 = self._fill_draft(rows, advance)
        if not self.damaged:
            self._draft.seal(sha256, self._parts)
        self._remember(sha256, rows)
        return "" if self.damaged else sha256

    def _fill_draft(self, rows: RowWriter, advance: Advance) -> str:
        digest = hashlib.sha256()
        for entry, earlier in self._paired_with_rows():
            contents, number = self._place(entry, earlier, advance)
            digest.update(f"{entry.name}\0{contents}\0".encode(errors="surrogateescape"))
            rows.add(entry.name, entry.stamp if entry.is_settled else "", contents, number)
        self._close_piece()
        for name, stamp in self._folder_stamps.items():  # which show a file that has been added
            if stamp_of(self._files.look_at(name)) != stamp:
                raise changed_meanwhile(self._files.path_of(name))
        # Only now is it known which of their members to leave out.
        for number in self._kept.values():
            if not self._parts[number]["file"]:
                self._calls.submit(self._reuse_tar, self._parts[number])
        return digest.hexdigest()

    def _is_reusable(self, number: int) -> bool:
        part = self._last.parts[number]
        stamp = self._present.get(part["piece"])
        if part["file"]:  # it is too large to hash each time
            return stamp == self._last.stamps.get(part["piece"], "")
        # Nodes should not read more that is outdated than is needed.
        return bool(stamp) and 2 * len(part["left_out"]) <= self._last.member_counts[number]

    def _paired_with_rows(self) -> Iterator[tuple[Entry, Row | None]]:
        """Yields each entry with its row of the last upload, and leaves out deleted files."""
        rows = self._memory.rows(self._last)
        row = next(rows, None)
        for entry in self._scan.entries():
            name = entry.name
            if not entry.is_leaf:
                self._folder_stamps[name] = entry.stamp
                continue
            while row and row.name != name and walk_order(row.name) < walk_order(name):
                self._leave_out(row)
                row = next(rows, None)
            if row and row.name == name:
                yield entry, row
                row = next(rows, None)
            else:
                yield entry, None
        while row:
            self._leave_out(row)
            row = next(rows, None)

    def _place(self, entry: Entry, earlier: Row | None, advance: Advance) -> tuple[str, int]:
        """Sees to it that the draft gets the entry. Returns its contents, and its part's number."""
        kept = earlier if earlier and earlier.part in self._reusable else None
        if kept and kept.stamp == entry.stamp:
            advance(entry.size)
            return self._keep(kept)
        if entry.size > _LARGEST_MEMBER:
            self._leave_out(kept)
            return self._place_large(entry, earlier, advance)
        contents, member = member_for(self._files, entry)
        advance(entry.size)
        if kept and kept.contents == contents:
            return self._keep(kept)
        self._leave_out(kept)
        return contents, self._add_member(entry, member)

    def _keep(self, row: Row) -> tuple[str, int]:
        number = row.part
        if number not in self._kept:
            part = self._last.parts[number]
            self._kept[number] = self._add_part(part, self._last.member_counts[number])
            if part["file"]:
                self._calls.submit(self._draft.link_large, part)
        return row.contents, self._kept[number]

    def _leave_out(self, row: Row | None) -> None:
        if row and row.part in self._reusable:
            self._last.parts[row.part]["left_out"].append(row.name)

    def _add_part(self, part: Part, member_count: int) -> int:
        self._parts.append(part)
        self._member_counts.append(member_count)
        return len(self._parts) - 1

    def _add_member(self, entry: Entry, member: list[bytes]) -> int:
        if not self._members:
            self._open_number = self._add_part(Part(piece="", file="", left_out=[]), 0)
        self._members += member
        self._member_counts[self._open_number] += 1
        self._weight += entry.size + _WEIGHT_OF_NAME_CHARACTER * len(entry.name)
        name = entry.name.encode(errors="surrogateescape")
        if self._weight > _PIECE_WEIGHT or zlib.crc32(name) % _MEMBERS_PER_PIECE == 0:
            self._close_piece()
        return self._open_number

    def _close_piece(self) -> None:
        if self._members:
            self._calls.submit(self._put_tar, self._parts[self._open_number], self._members)
        self._members = []
        self._weight = 0

    def _put_tar(self, part: Part, members: list[bytes]) -> None:
        data = b"".join([*members, END_OF_TAR])
        members.clear()
        part["piece"] = hash_of(data)
        if part["piece"] in self._present:
            self._reuse_tar(part)
        else:
            self.sent.append(len(data))
            self._draft.put_tar(part["piece"], data)

    def _reuse_tar(self, part: Part) -> None:
        if not self._draft.reuse_tar(part):
            self.damaged.append(part["piece"])

    def _place_large(self, entry: Entry, earlier: Row | None, advance: Advance) -> tuple[str, int]:
        part = Part(piece="", file=entry.name, left_out=[])
        hashes = []
        if str(entry.size) in self._present_sizes:  # it may only have been touched or moved
            hashes = list(map(hash_of, slices_of(self._files, entry)))
            part["piece"] = large_file_hash(hashes, is_executable(entry))
        piece = part["piece"]
        if piece in self._present and self._is_sound(piece, hashes):
            self._calls.submit(self._draft.link_large, part)
            advance(entry.size)
        else:
            bases = [piece, self._last.parts[earlier.part]["piece"] if earlier else ""]
            base = next(filter(self._present.__contains__, bases), "")
            self._send_large(entry, part, base, advance)
        return f"large {part['piece']}", self._add_part(part, 1)

    def _is_sound(self, piece: str, hashes: list[str]) -> bool:
        is_unchanged = self._present[piece] == self._last.stamps.get(piece)
        return is_unchanged or self._draft.store.slice_hashes(piece) == hashes

    def _send_large(self, entry: Entry, part: Part, base: str, advance: Advance) -> None:
        """Sends the slices in which the file differs from the piece `base`, and names its piece."""
        partial = f".{hash_of(os.fsencode(self._memory.sender + entry.name))}.upload"
        upload = f"pieces/{partial}"
        there = self._draft.begin_large(upload, base) if base or partial in self._present else []
        hashes: list[str] = []
        writes = []
        for number, data in enumerate(slices_of(self._files, entry)):
            hashes.append(hash_of(data))
            if hashes[-1:] != there[number : number + 1]:
                self.sent.append(len(data))
                writes.append(self._calls.submit(self._draft.put_slice, upload, number, data))
            advance(len(data))
        part["piece"] = large_file_hash(hashes, is_executable(entry))
        self._calls.submit(self._finish_large, writes, part, upload, entry)

    def _finish_large(
        self, writes: list[Future[object]], part: Part, upload: str, entry: Entry
    ) -> None:
        for write in writes:
            write.result()
        self._draft.finish_large(part, upload, entry.size, is_executable(entry))

    def _remember(self, sha256: str, rows: RowWriter) -> None:
        large = {part["piece"] for part in self._parts if part["file"]}
        present = self._draft.store.pieces() if large else {}
        stamps = {piece: present[piece] for piece in large & present.keys()}
        is_known = self._scan.is_settled and not self.damaged
        fingerprint = self._scan.fingerprint if is_known else ""
        upload = LastUpload(fingerprint, sha256, self._parts, self._member_counts, stamps)
        self._memory.save(upload, rows)
