"""The folder that a command runs in. It is copied to the site if the nodes cannot see it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from launcher.build.git_ignores import checked_out
from launcher.config.command import possible_paths, require_script, script_of
from launcher.config.options import IN_PLACE
from launcher.config.plan import Input, Revision
from launcher.errors import ConfigError
from launcher.hosts import Host
from launcher.inputs.sources import places_in
from launcher.node.protocol.trees import hash_of
from launcher.staging.environment import Source, site_path
from launcher.staging.projects import Projects

if TYPE_CHECKING:
    from launcher.staging.snapshot import Snapshot


@dataclass(frozen=True)
class Workdir:
    """A command's working folder.

    Attributes:
        given: Its path, which may be site:PATH.
        host: The host that runs the site's commands.
        snapshot: The files to copy to the site, or None if the folder is used in place.
        script: For site:PATH, the command's script, which `in_place` checks for.
        projects: The user's own projects, of which the editable ones may run from this folder.
        is_frozen: Whether it is used in place, with its code as it is now.
        code: The hash of its copy, once `with_tree` has found that.
    """

    given: str
    host: Host
    snapshot: Snapshot | None
    script: str = ""
    projects: Projects = field(default_factory=Projects)
    is_frozen: bool = False
    code: str = ""

    @classmethod
    def of(
        cls,
        given: str | Path | None,
        source: Source,
        command: Sequence[str],
        dry_run: bool = False,
        inputs: Sequence[Input] = (),
    ) -> Workdir:
        """Validates the folder without contacting the site, or raises ConfigError."""
        text = str(given or ".")
        request = source.request
        is_remote = request.host.ssh or not request.caps.shared_files
        wants_copy = request.options.snapshot
        if is_remote and text.startswith(IN_PLACE):
            if wants_copy and "snapshot" in request.explicit_options:
                message = (
                    "--snapshot copies a folder of this machine, and --workdir names the site's"
                )
                raise ConfigError(message, hint="leave out one of them")
            return cls(text, request.host, None, script_of(command))
        if not (folder := site_path(text)).is_dir():
            raise ConfigError(f"there is no working folder {folder}")
        require_script(command, folder, dry_run)
        if is_remote and wants_copy is False and "snapshot" in request.explicit_options:
            message = f"--no-snapshot cannot be honoured, as the nodes do not see {folder}"
            raise ConfigError(message, hint="--workdir site:PATH, for a folder that they do see")
        if not is_remote and not wants_copy:
            is_frozen = wants_copy is None
            return cls(str(folder), request.host, None, "", Projects(folder), is_frozen)
        from launcher.staging.snapshot import Snapshot

        limit = request.site.snapshot_bytes
        snapshot = Snapshot(folder, limit, [*source.left_out, *places_in(folder, inputs)])
        names = snapshot.names()
        require_sent(command, folder, frozenset(names), source.left_out, inputs)
        return cls(text, request.host, snapshot, projects=Projects(folder, frozenset(names)))

    @property
    def is_copied(self) -> bool:
        return bool(self.snapshot)

    @property
    def left_out(self) -> Sequence[Path]:
        """What its copy lacks besides the inputs and what the environment's source leaves out."""
        return ()

    def in_place(self) -> Path | None:
        """Returns the folder's path at the site, or None if a copy is sent instead.

        Raises ConfigError if the folder or the script is missing on the ssh host.
        """
        if self.is_copied:
            return None
        folder = site_path(self.given, self.host)
        if self.host.ssh and self.host.shell('[ -d "$1" ]', folder).code:
            raise ConfigError(f"there is no working folder {folder} on {self.host.ssh}")
        check_script = (
            self.host.ssh and self.script.endswith(".py") and not os.path.isabs(self.script)
        )
        if check_script and self.host.shell("[[ -e $1 || -L $1 ]]", folder / self.script).code:
            raise ConfigError(f"there is no {self.script} in {folder} on {self.host.ssh}")
        return folder

    def frozen_code(self, command: Sequence[str]) -> bytes | None:
        """Returns the command's code, if later edits of the folder would otherwise reach it."""
        if not (self.is_frozen and command):
            return None
        from launcher.staging.frozen_code import freeze

        return freeze(command, Path(self.given), self.projects.live_folders)

    def with_tree(self, cache: Path, takes_updates: bool) -> Workdir:
        """Returns the same folder with the hash of its copy, as it is now."""
        if not self.snapshot:
            return self
        from launcher.build.file_tree import FileTree

        tree = FileTree.of_listing(self.snapshot, cache)
        snapshot = replace(self.snapshot, tree=tree.data if takes_updates else b"")
        return replace(self, snapshot=snapshot, code=tree.name)

    def revision(self, frozen_code: bytes | None = None) -> Revision:
        """Returns its code and its projects' environment, once `with_tree` has been called."""
        code = hash_of(frozen_code) if frozen_code else self.code
        folder = self.projects.workdir
        commit, is_dirty = checked_out(folder) if folder else ("", False)
        revision = self.projects.revision
        return msgspec.structs.replace(revision, code=code, commit=commit, is_dirty=is_dirty)

    def packed(self) -> bytes:
        """Returns the copy as a gzipped tar, or nothing if there is no copy."""
        return self.snapshot.packed() if self.snapshot else b""

    def send(self, root: Path) -> Path | None:
        """Uploads the copy, if one is needed, and returns the path of its list of pieces."""
        return self.snapshot.send(self.host, root) if self.snapshot else None


def require_sent(
    command: Sequence[str],
    folder: Path,
    sent: Collection[Path],
    never_sent: Collection[Path] = (),
    inputs: Sequence[Input] = (),
) -> None:
    """Raises ConfigError if the command names a file of the folder that its copy would lack."""
    for word in possible_paths(command):
        if os.path.isabs(word) or not os.path.isfile(folder / word):
            continue
        named = Path(os.path.normpath(folder / word))
        if any(each.relative and named.is_relative_to(folder / each.relative) for each in inputs):
            continue
        # A link in the path has to be sent, and so has its target.
        links = [each for each in (named, *named.parents) if each.is_symlink()]
        for path in (*links[-1:], named.resolve()):
            if folder in path.parents and path.relative_to(folder) not in sent:
                pattern = re.sub(r"[][*?\\]", r"\\\g<0>", str(path.relative_to(folder)))
                hint = (
                    f"--input, if it is data; or add the line !/{pattern} to .launcherignore; "
                    "or if the command only writes that file, move yours away"
                )
                if path in never_sent:
                    hint = "leave it out of the command: --env-file and --artifact send no copy"
                message = f"{word} is left out of the copy of {folder} that the nodes get"
                raise ConfigError(message, hint=hint)
