"""Gives a rerun the code that the earlier run had."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from launcher.build.file_tree import FileTree
from launcher.config.options import IN_PLACE
from launcher.config.plan import Revision
from launcher.config.request import Request
from launcher.errors import ClusterError, ConfigError
from launcher.inputs.sources import places_in
from launcher.node.protocol.trees import hash_of
from launcher.staging.earlier_run import EarlierRun
from launcher.staging.projects import Projects
from launcher.staging.site_folder import cache_for
from launcher.staging.snapshot import Snapshot
from launcher.staging.workdir import Workdir

_TODAYS_CODE = "--workdir with a folder, to run the code that it has now"


@dataclass(frozen=True, kw_only=True)
class EarlierWorkdir(Workdir):
    """If the run had a copy, that is in `pieces`, a `snapshot` or the run's `kept_workdir`."""

    run: EarlierRun
    pieces: Path | None = None
    frozen: bytes | None = None

    @classmethod
    def of_run(cls, run: EarlierRun, request: Request, command: Sequence[str]) -> EarlierWorkdir:
        """Raises ClusterError if the same code cannot be had."""
        plan = run.plan
        request.refuse_options("without --workdir, as a rerun keeps its code", "snapshot")
        live = frozenset(Path(each.relative) for each in run.revision.projects if each.live)
        folder = Path(run.origin.workdir) if run.origin.workdir else None
        projects = Projects(folder, live if plan.snapshot else None)
        if plan.snapshot:
            pieces = run.snapshot_pieces()
            is_kept = pieces or (run.kept_workdir and run.kept_workdir.exists())
            snapshot = None if is_kept else _same_folder_here(run, request)
            return cls(run.origin.workdir, run.host, snapshot, "", projects, run=run, pieces=pieces)
        given = IN_PLACE + plan.workdir
        frozen = run.frozen_code() if plan.has_frozen_code else None
        if command and not plan.has_frozen_code:
            message = f"{run.reference} ran in {plan.workdir} as that was, and kept no code"
            raise ClusterError(message, hint=f"--workdir {given}, to run what is there now")
        if command and hash_of(frozen or b"") != run.revision.code:
            raise ClusterError(f"the site has lost the code of {run.reference}", hint=_TODAYS_CODE)
        is_frozen = not run.origin.is_live
        return cls(given, run.host, None, "", projects, is_frozen, run=run, frozen=frozen)

    @property
    def is_copied(self) -> bool:
        return self.run.plan.snapshot

    @property
    def left_out(self) -> Sequence[Path]:
        return list(map(Path, self.run.origin.left_out))

    def in_place(self) -> Path | None:
        folder = super().in_place()
        if folder and not self.host.ssh and not folder.is_dir():
            raise ClusterError(f"the working folder of {self.run.reference} is gone: {folder}")
        return folder

    def frozen_code(self, command: Sequence[str]) -> bytes | None:
        return self.frozen

    def revision(self, frozen_code: bytes | None = None) -> Revision:
        earlier = self.run.revision
        if self.snapshot and self.code != earlier.code:
            raise ClusterError(f"{self.snapshot.folder} has changed while it was being sent again")
        code = {"code": earlier.code, "commit": earlier.commit, "is_dirty": earlier.is_dirty}
        return replace(self.projects.revision, **code)

    def packed(self) -> bytes:
        kept = self.run.kept_workdir
        return (
            kept.read_bytes() if kept and self.is_copied and not self.snapshot else super().packed()
        )

    def send(self, root: Path) -> Path | None:
        if not self.pieces:
            return super().send(root)
        if root != self.run.root:
            message = f"the code of {self.run.reference} is in {self.run.root}, and not in {root}"
            raise ClusterError(message, hint=f"its own --workspace, or {_TODAYS_CODE}")
        listing = root / "incoming" / f"{secrets.token_hex(8)}.pieces"
        self.host.check_output('mkdir -p "${2%/*}"; cp "$1" "$2"', self.pieces, listing)
        return listing


def _same_folder_here(run: EarlierRun, request: Request) -> Snapshot:
    origin = run.origin
    folder = Path(origin.workdir)
    left_out = [*map(Path, origin.left_out), *places_in(folder, run.revision.inputs)]
    snapshot = Snapshot(folder, origin.copy_limit, left_out)
    with suppress(ConfigError, OSError):
        if FileTree.of_listing(snapshot, cache_for(request)).name == run.revision.code:
            return snapshot
    commit = "" if run.revision.is_dirty else run.revision.commit
    raise ClusterError(
        f"the site has lost some of the code of {run.reference}"
        if run.root
        else f"only the machine that started {run.reference} has kept its code",
        detail=f"it cannot be sent again, as {origin.workdir} does not have the same files here",
        hint=(commit and f"`git checkout {commit}` there; or ") + _TODAYS_CODE,
    )
