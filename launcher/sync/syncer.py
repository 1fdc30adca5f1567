"""Decides what each way into a cluster does about the caller's folder."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from launcher.backends.registry import get_backend
from launcher.build.file_tree import FileTree
from launcher.config.plan import Revision
from launcher.errors import ClusterError, LauncherError
from launcher.node.protocol.blobs import send_wanted
from launcher.node.protocol.constants import LARGEST_CODE_FILE, SERVED_SUFFIXES
from launcher.state.head_client import Route
from launcher.state.store import ClusterStore
from launcher.sync.inputs import with_added
from launcher.sync.project import Project
from launcher.sync.running import Update
from launcher.sync.whose_folder import whose_folder
from launcher.util.progress import log

# What the caller is about to do: run code that it expects to be its own, look around, or submit.
Purpose = Literal["run", "look", "submit"]
_WATCH_SECONDS = 0.5
_WATCH_ALIVE_SECONDS = 15
_WATCH_RETRY_SECONDS = 10


class Syncer:
    """`route` gives the way to the head, and so needs the cluster to be running."""

    def __init__(
        self, store: ClusterStore, route: Callable[[], Route], require_alive: Callable[[], None]
    ) -> None:
        self._store = store
        self._plan = store.plan
        self._route = route
        self._require_alive = require_alive
        self._added_inputs: tuple[Sequence[str], Sequence[str]] = ((), ())

    def before(self, purpose: Purpose) -> FileTree | None:
        """Updates the cluster if this is its folder, or else says what it holds or refuses.

        Returns the files of the working folder, if it has sent them.
        """
        plan = self._plan
        whose = whose_folder(self._store)
        if whose == "inside":
            return None
        if not plan.origin:
            self._warn_if_edited(purpose)
        elif whose == "own":
            if plan.takes_updates:
                project = self._project()
                self.update(project=project)
                return project.files
            if plan.snapshot and purpose != "submit":
                self._warn_if_command_is_older()
        elif whose == "another project" and purpose == "run" and plan.takes_updates:
            raise self._not_its_folder("--no-sync, or sync=False in Python, to run what it has")
        elif purpose == "submit":
            log.info(
                "The job has the packages of %s, which started %s", plan.origin.folder, plan.name
            )
        else:
            log.info("%s has the code and the packages of %s", plan.name, plan.origin.folder)
        return None

    def require_own_folder(self) -> None:
        name = self._plan.name
        if not self._plan.origin:
            message = f"an earlier release of launcher started {name}, so it cannot be updated"
            raise ClusterError(message, hint=f"launcher down {name}, and `up` again")
        if whose_folder(self._store) != "own":
            raise self._not_its_folder("run this in that folder")

    @contextmanager
    def adding_inputs(self, shared: Sequence[str], local: Sequence[str]) -> Iterator[None]:
        """The first update inside the block brings these inputs too."""
        self._added_inputs = (shared, local)
        try:
            yield
        finally:
            self._added_inputs = ((), ())

    def replace_in_queue(self, is_allowed: bool) -> bool:
        """Returns False for a cluster that can be updated once it runs, and is left to that."""
        plan = self._plan
        store, state = self._store.latest()
        has_started = store.attempt.number > 1 or state.started
        is_queued = not has_started and get_backend(plan.backend).can_update_in_queue(store)
        if is_queued and is_allowed:
            from launcher.sync.queued import replace_in_queue

            if replace_in_queue(store, self._project(store.first_revision())):
                log.info("Updated %s, which keeps its place in the queue", plan.name)
                return True
        if plan.takes_updates:
            return False
        if is_queued and not is_allowed:
            message = f"{plan.name} is a queued job, which is updated only by name and only once"
            raise ClusterError(message, hint=f"launcher update {plan.name}")
        message = f"{plan.name} has started, and its command keeps the code that it has"
        if not has_started:
            message = f"no queue holds {plan.name} back now, so its command keeps its code"
        raise ClusterError(message, hint=f"launcher down {plan.name}, and `up` again")

    def update(self, restart: bool = False, project: Project | None = None) -> bool:
        """Returns whether anything has changed."""
        update = Update(self._store, self._route(), self._require_alive, restart)
        has_changed = update.run(project or self._project())
        self._added_inputs = ((), ())
        if has_changed:
            log.info("Updated %s", self._plan.name)
        return has_changed

    def watch(self, restart: bool) -> None:
        """Updates the cluster after each change. Raises ClusterError once that has ended."""
        sent: tuple[str, ...] | None = None  # the key, the code and the inputs
        held = self._store.revision()
        said = ""
        next_check = 0.0
        log.info("Sending each change to %s, until Ctrl-C", self._plan.name)
        while True:
            pause = _WATCH_SECONDS
            try:
                project = self._project(held)
                scans = project.inputs.scans.values() if project.inputs else ()
                code = project.files.name if project.files else ""
                state = (project.key, code, *(scan.fingerprint for scan in scans))
                if state != sent:
                    self.update(restart and (not sent or sent[0] != project.key), project)
                    held = self._store.revision()
                sent = state
                said = ""
            except (LauncherError, OSError) as error:  # a file may be half written
                self._require_alive()
                if str(error) != said:
                    log.warning("%s", error)
                said = str(error)
                pause = _WATCH_RETRY_SECONDS
            if time.monotonic() > next_check:
                self._require_alive()
                next_check = time.monotonic() + _WATCH_ALIVE_SECONDS
            time.sleep(pause)

    def ticket_for(self, command: Sequence[str]) -> str:
        """Has the head keep the code as it is now. Returns "" if the command is to read it live."""
        plan = self._plan
        if not (plan.takes_updates and plan.origin) or plan.origin.is_live:
            return ""
        code = FileTree({})
        if not plan.snapshot:
            if whose_folder(self._store) != "own":
                return ""
            code = self._code_in_place(command, Path(plan.origin.cache))
        try:
            with self._route().borrowed() as link:
                link.send_message(do="freeze", tree="" if plan.snapshot else code.name)
                answer = send_wanted(link, code.open_blob)
        except OSError as error:
            self._require_alive()
            answer = {"failure": str(error)}
        if "failure" in answer:
            message = f"{plan.name} could not keep the command's code"
            raise ClusterError(message, detail=answer["failure"])
        return str(answer["ticket"])

    def _project(self, held: Revision | None = None) -> Project:
        held = held or self._store.revision()
        return Project(self._plan, with_added(self._store, held.inputs, *self._added_inputs))

    def _code_in_place(self, command: Sequence[str], cache: Path) -> FileTree:
        from launcher.staging.frozen_code import code_paths

        workdir = Path(self._plan.workdir)
        folders = [each.folder for each in self._store.revision().projects if each.live]
        paths = code_paths(command, workdir, folders)
        served = (path for path in paths if path.endswith(SERVED_SUFFIXES))
        return FileTree.of_code(served, workdir, LARGEST_CODE_FILE, cache)

    def _not_its_folder(self, hint: str) -> ClusterError:
        origin = self._plan.origin
        assert origin
        message = f"{self._plan.name} was started from {origin.folder}, and only that can update it"
        return ClusterError(message, hint=hint)

    def _warn_if_command_is_older(self) -> None:
        with suppress(LauncherError, OSError):
            held = self._store.revision()
            files = self._project(held).files
            if files and files.name != held.code:
                log.info(
                    "%s keeps the code of its command, which is older than yours", self._plan.name
                )

    def _warn_if_edited(self, purpose: Purpose) -> None:
        from launcher.sync.comparison import edited_since_up

        plan = self._plan
        edited = edited_since_up(plan) if plan.snapshot and purpose != "submit" else None
        if edited:
            log.warning(
                "%s has changed since an earlier release started %s, which cannot be updated\n"
                "  try: `launcher submit`, which sends the folder; or a new cluster",
                edited,
                plan.name,
            )
