"""The inputs in a site's folder. scripts/site/inputs.sh does the work there."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from launcher.hosts import Host, Shell
from launcher.hosts.base import Word
from launcher.hosts.transfer import HASH_INPUT
from launcher.node.protocol.inputs import FOLDER, SLICE, Part, StoredInput, tar_options
from launcher.util.paths import shell_code

_LIST_PIECES = "find pieces -maxdepth 1 -ignore_readdir_race -type f -printf '%f %s %T@\\n'"


@dataclass(frozen=True)
class SiteStore:
    """Each method raises OSError if the site cannot do it."""

    shell: Shell
    root: Path

    @property
    def title(self) -> str:
        """What messages call it."""
        if not isinstance(self.shell, Host):
            return "the pods' volume"
        return self.shell.ssh or str(self.root)

    def lacks(self, sha256: str) -> bool:
        return bool(self.shell.shell('[ -e "$1" ]', self._stored(sha256).seal).code)

    def is_whole(self, sha256: str) -> bool:
        """Returns whether the input's copy and its pieces are as they were when it was sealed."""
        script = f'{_functions()}cd "$1" 2>/dev/null && is_whole "$2"'
        return not self.shell.shell(script, self.root, self._stored(sha256).folder).code

    def parts_of(self, sha256: str) -> list[Part] | None:
        listed = self.shell.shell('cat "$1"', self._stored(sha256).parts).stdout
        try:
            return msgspec.convert(json.loads(listed), list[Part])
        except (ValueError, msgspec.ValidationError):
            return None

    def pieces(self) -> dict[str, str]:
        """Returns the size and the time of each piece, and of each interrupted upload."""
        rows = (line.partition(" ") for line in self.run(_LIST_PIECES).splitlines())
        return {name: stamp for name, _, stamp in rows}

    def slice_hashes(self, piece: str) -> list[str]:
        return _hashes_in(self.run('slice_hashes "$2" <"pieces/$1"', piece, SLICE))

    def begin_draft(self, sender: str) -> InputDraft:
        draft = InputDraft(self, f"{FOLDER}/.draft-{sender}-{secrets.token_hex(4)}")
        self.shell.check_output('(umask 077 && mkdir -p "$1")', self.root)
        self.call("begin_draft", draft.folder)
        return draft

    def call(self, function: str, *arguments: Word, data: bytes = b"") -> str:
        return self.run(f'{function} "$@"', *arguments, data=data)

    def run(self, code: str, *arguments: Word, data: bytes = b"") -> str:
        script = f'set +e; {_functions()}cd "$1" && shift && {code}'
        return self.shell.check_output(script, self.root, *arguments, data=data).decode()

    def _stored(self, sha256: str) -> StoredInput:
        return StoredInput(self.root, sha256)


@dataclass(frozen=True)
class InputDraft:
    """A copy of an input that is being put together. Several threads may add to it at once."""

    store: SiteStore
    folder: str

    def put_tar(self, piece: str, data: bytes) -> None:
        self.store.call("put_tar", self.folder, piece, len(data), *tar_options([]), data=data)

    def reuse_tar(self, part: Part) -> bool:
        """Returns False, and removes the piece, if that is damaged."""
        options = tar_options(part["left_out"])
        return not self.store.call("reuse_tar", self.folder, part["piece"], *options)

    def begin_large(self, upload: str, base: str) -> list[str]:
        """Returns the hashes of the slices that the file `upload` has already."""
        return _hashes_in(self.store.call("begin_large", upload, base, SLICE))

    def put_slice(self, upload: str, number: int, data: bytes) -> None:
        self.store.call("put_slice", upload, number * SLICE, data=data)

    def finish_large(self, part: Part, upload: str, size: int, is_executable: bool) -> None:
        mode = "555" if is_executable else "444"
        words = (part["piece"], part["file"], upload, size, mode)
        self.store.call("finish_large", self.folder, *words)

    def link_large(self, part: Part) -> None:
        self.store.call("link_large", self.folder, part["piece"], part["file"])

    def seal(self, sha256: str, parts: Sequence[Part]) -> None:
        listed = json.dumps(parts).encode()
        self.store.call("seal", self.folder, f"{FOLDER}/{sha256}", len(listed), data=listed)

    def abandon(self) -> None:
        self.store.call("remove", self.folder)


@cache
def _functions() -> str:
    """They go with every call, so their comments are left out."""
    code = re.sub(r"(?m)^#.*\n", "", shell_code("site/inputs.sh"))
    return f"hash_input() {{ {HASH_INPUT}; }}\n{code}"


def _hashes_in(output: str) -> list[str]:
    return [line[:64] for line in output.splitlines()]
