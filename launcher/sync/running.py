"""Brings a running cluster up to date. node/updates/coordinator.py is the head's side."""

from __future__ import annotations

import io
import math
import secrets
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Protocol

import msgspec
from msgspec.structs import replace

from launcher.build.file_tree import FileTree
from launcher.config.plan import Input, Revision
from launcher.errors import ClusterError
from launcher.node.protocol.blobs import CHANGED_MEANWHILE, send_wanted
from launcher.state.head_client import Route
from launcher.state.store import ClusterStore
from launcher.sync.inputs import deliver
from launcher.sync.project import Project
from launcher.util.progress import log, said_if_slow
from launcher.util.retry import backoff
from launcher.util.text import shortened

_MOST_LISTED = 20
_MOST_RESCANS = 3
_ALIVE_CHECK_SECONDS = 10
_BREAK_SECONDS = 90


class Blobs(Protocol):
    def has_blob(self, name: str) -> bool: ...

    def open_blob(self, name: str) -> IO[bytes]: ...


class Update:
    """One update. It tries the least that can do: code, then added packages, then a restart."""

    def __init__(
        self, store: ClusterStore, route: Route, require_alive: Callable[[], None], force: bool
    ) -> None:
        """With `force`, changed packages always mean a restart, whatever that ends."""
        self._store = store
        self._name = store.plan.name
        self._route = route
        self._require_alive = require_alive
        self._force = force
        self._has_connected = False
        self._is_restarting = False
        self._files: FileTree | None = None
        self._packages: list[Blobs] = []
        self._inputs: tuple[Input, ...] = ()

    def run(self, project: Project) -> bool:
        """Returns whether the cluster has changed. Raises ClusterError, and then it has not."""
        # With no key, the head says what it has.
        request: dict[str, Any] = {"key": None if self._force and project.key else project.key}
        self._inputs = deliver(self._store, project)
        inputs = msgspec.to_builtins(self._inputs)
        rescans = 0
        with tempfile.TemporaryDirectory(prefix="launcher-update-") as work:
            while True:
                self._files = project.files
                code = self._files.name if self._files else ""
                answer = self._ask({"do": "update", "code": code, "inputs": inputs, **request})
                if "outdated" in answer:
                    current = msgspec.convert(answer["outdated"], Revision)
                    request = self._change(project, current, Path(tempfile.mkdtemp(dir=work)))
                elif "clashes" in answer:
                    log.info("The environment has a part of %s already", answer["clashes"][0])
                    request = self._request_for(self._whole(project), current)
                elif "is_restarting" in answer:
                    log.info("Starting Ray again in the new environment")
                    self._is_restarting = True
                elif CHANGED_MEANWHILE in answer.get("failure", "") and rescans < _MOST_RESCANS:
                    project.forget_files()  # the user has gone on editing, as during a build
                    rescans += 1
                else:
                    self._raise_objections(answer)
                    return self._is_restarting or "has_changed" in answer

    def _change(self, project: Project, current: Revision, work: Path) -> dict[str, Any]:
        """Returns what to add to the request, for a cluster that has other packages."""
        from launcher.sync.added_packages import install_added

        found, built, wanted = project.environment
        if wanted.key == current.key and not (self._force and current.added):
            return {"key": wanted.key}
        is_kept = current.packages.items() <= wanted.packages.items()
        if is_kept and wanted.foundation == current.foundation and not self._force:
            names = wanted.packages.keys() - current.packages.keys()
            files = install_added(found.spec, built, names, work, project.cache) if names else None
            if files or not names:
                return self._request_for(self._with_added(wanted, current, files), current)
        log.info("%s, so Ray has to start again", _difference(current, wanted))
        return self._request_for(self._whole(project), current)

    def _with_added(self, wanted: Revision, current: Revision, files: FileTree | None) -> Revision:
        """Returns `wanted` as the current environment, with these files beside it."""
        added = current.added
        size = current.added_bytes
        if files:
            self._packages.append(files)
            added += (files.name,)
            size += files.size()
        kept = {"environment": current.environment, "pieces": current.pieces}
        return replace(wanted, added=added, added_bytes=size, **kept)

    def _whole(self, project: Project) -> Revision:
        from launcher.sync.new_environment import SiteUpdate, Tarball

        if not self._force:  # the head asks once more, but a build is slow
            self._raise_objections(self._ask({"do": "holders"}))
        name = f"u{secrets.token_hex(3)}"
        if self._store.site_root:
            projects = project.new_projects()
            SiteUpdate(self._store, project, projects, self._inputs).install(name)
            return replace(projects.revision, environment=name)
        tarball = Tarball(self._store, project)
        self._packages.append(tarball)
        return replace(project.environment.revision, environment=name, pieces=tarball.pieces)

    def _request_for(self, wanted: Revision, current: Revision) -> dict[str, Any]:
        return {
            "key": wanted.key,
            "revision": msgspec.to_builtins(wanted),
            "based_on": [current.key, current.environment],
            "force": self._force,
        }

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """Asks again after a break, which is also how a restart of the head shows."""
        pauses = backoff(0.05, 1.2, 1)
        give_up = next_check = math.inf
        while True:
            try:
                with self._route.borrowed() as link, said_if_slow(f"Updating {self._name}"):
                    self._has_connected = True
                    link.send_message(**request)
                    return send_wanted(link, self._open_blob)
            except (ClusterError, OSError) as error:
                problem = str(error)
            now = time.monotonic()
            state = self._store.latest()[1]
            if state.members.is_restarting or (self._has_connected and give_up == math.inf):
                give_up = now + _BREAK_SECONDS
            has_failed = give_up == math.inf or now > give_up
            if has_failed or state.outcome or now > next_check:
                self._require_alive()
                next_check = math.inf
            if has_failed:
                raise ClusterError(f"{self._name} could not be brought up to date", detail=problem)
            next_check = min(next_check, now + _ALIVE_CHECK_SECONDS)
            time.sleep(next(pauses))

    def _open_blob(self, name: str) -> IO[bytes]:
        sources = filter(None, [self._files, *self._packages])
        source = next((each for each in sources if each.has_blob(name)), None)
        return source.open_blob(name) if source else io.BytesIO()

    def _raise_objections(self, answer: dict[str, Any]) -> None:
        name = self._name
        if answer.get("conflicts"):
            raise ClusterError(
                f"{name} was left as it is, since files have changed both here and there",
                detail=_listed(answer["conflicts"]),
                hint=f"`launcher pull {name}`, and copy each into your folder; or delete it there "
                f"with `launcher exec {name} --no-sync -- rm FILE`; or go on with --no-sync",
            )
        if answer.get("holders"):
            raise ClusterError(
                f"the changed packages need Ray to start again on {name}, which would end",
                detail=_listed(answer["holders"]),
                hint=f"`launcher update {name} --restart` to end those; or go on with --no-sync",
            )
        if "failure" in answer:
            message = f"the update failed, and {name} goes on as it was"
            raise ClusterError(message, detail=answer["failure"], log=f"launcher logs {name}")


def _difference(current: Revision, wanted: Revision) -> str:
    changed = [name for name, each in current.packages.items() if wanted.packages.get(name) != each]
    if changed:
        return f"The lock has changed or dropped {shortened(changed)}"
    if wanted.foundation != current.foundation:
        return "More than the pip packages has changed"
    return "The whole environment is built"


def _listed(lines: list[str]) -> str:
    rest = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "\n".join([*lines[:_MOST_LISTED], *rest])
