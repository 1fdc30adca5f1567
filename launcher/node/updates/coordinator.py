"""The head's part in updates. It takes them one at a time, and needs no client to finish one.

Every node first prepares a revision, and none commits it unless all could. A revision with another
environment ends with a handover to the next head, which commits it once Ray runs everywhere.
"""

from __future__ import annotations

import itertools
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Collection, Sequence, cast

from ..host.children import Children
from ..host.context import NodeContext
from ..inputs.node_inputs import NodeInputs
from ..protocol.constants import KEPT
from ..protocol.errors import NodeError, overdue
from ..protocol.files import load, publish
from ..protocol.inputs import copying_seconds
from ..protocol.log import log
from ..protocol.schema import Objections, Order, OrderKind, Revision
from ..protocol.trees import blob_of, encode
from ..protocol.wire import Link
from ..scaling.members import Member, Members
from .blob_store import BlobStore
from .environments import Environments
from .holders import processes_on_node
from .node_copy import NodeCopy

_LAST_WORK_SECONDS = 3  # for which the end of a command that has just exited may go unnoticed
_MARGIN_SECONDS = 10  # a node that is stuck says more than the head could


class Coordinator:
    def __init__(
        self,
        context: NodeContext,
        children: Children,
        members: Members,
        blobs: BlobStore,
        environments: Environments,
        inputs: NodeInputs,
        work_on_head: Callable[[], list[str]],
    ) -> None:
        """`work_on_head` lists what Ray and JupyterLab hold."""
        self._context = context
        self._children = children
        self._members = members
        self._blobs = blobs
        self._environments = environments
        self._work_on_head = work_on_head
        self._copy = NodeCopy(context, blobs, environments, inputs)
        self._numbers = itertools.count(1)
        self._updating = threading.Lock()
        self.committing = threading.Lock()
        self.takes_work = threading.Event()  # it is cleared while a restart is being decided
        self.takes_work.set()
        self.revision = self.recorded_revision()
        self.restart_into: Revision | None = None

    def recorded_revision(self) -> Revision:
        """Returns the last revision that all the nodes have had."""
        recorded: Revision | None = load(self._context.cluster.revision)
        return recorded or self._context.plan["revision"]

    def begin(self, on_trial: Revision | None) -> None:
        """Says what the first nodes need to start Ray. The rest waits for `finish_restart`."""
        if on_trial:
            self.revision = {
                **on_trial,
                "code": self.revision["code"],
                "inputs": self.revision["inputs"],
            }
        if self._copy.workdir:
            self._blobs.add([encode(self._copy.workdir.tree)])
        self._copy.prepare(self.revision, partial(self._fetch, None))
        self._copy.commit()
        self._members.broadcast(order=self._order("commit", self.revision))

    def finish_restart(self, on_trial: Revision | None) -> None:
        """Records an environment that has passed its trial, and gives it the code that it needs."""
        if on_trial:
            publish(self._context.cluster.revision, self.revision)
            with suppress(NodeError, OSError):  # its client asks again, and is then told why not
                self._change_to(on_trial, None)
        self._settle()

    def paths_of_blobs(self) -> dict[str, str]:
        """Returns where the working copy should have each blob, which then need not be sent."""
        workdir = self._copy.workdir
        tree = workdir.tree if workdir else {}
        return {blob_of(entry): f"{self._context.workdir}/{n}" for n, entry in tree.items()}

    def sent_names(self) -> list[str]:
        return list(self._copy.workdir.tree) if self._copy.workdir else []

    def serve(self, link: Link, request: dict[str, Any]) -> None:
        """A client whose connection has broken sends the same request again."""
        link.answer_heartbeats(self._context.plan["lost_timeout"])
        with self._updating:
            if self.restart_into:
                raise ConnectionError("the next head has to answer")
            try:
                answer = self._update(link, request)
            except (NodeError, OSError) as error:
                self._settle()
                answer = {"failure": str(error)}
        link.send_message(**answer)

    def holders(self) -> list[str]:
        """Returns what a restart of Ray would end."""

        def own() -> Objections:
            return {"holders": processes_on_node(self._children)}

        deadline = time.monotonic() + _LAST_WORK_SECONDS
        while True:
            on_nodes = self._on_all_nodes(self._order("list", self.revision), own)
            found = self._work_on_head() + on_nodes.get("holders", [])
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.5)

    def _update(self, link: Link, request: dict[str, Any]) -> dict[str, Any]:
        current = self.revision
        wanted: Revision = request.get("revision") or current
        if wanted["environment"] != current["environment"]:
            verdict = self._environments.verdict_of(wanted["environment"])
            if verdict not in ("", KEPT):
                return {"failure": verdict}
        present = [current["key"], current["environment"]]
        if [request["key"], wanted["environment"]] == present:
            wanted = current
        elif request.get("based_on") != present:
            return {"outdated": current}
        # This client may not know of an input that another has just added.
        inputs = {each["name"]: each for each in (*current["inputs"], *request["inputs"])}
        wanted = {**wanted, "code": request["code"], "inputs": list(inputs.values())}
        if wanted == current:
            return {}
        objections = self._change_to(wanted, link, request.get("force", False))
        if self.restart_into:
            return {"is_restarting": True}
        self._settle()
        return {**objections} or {"has_changed": True}

    def _change_to(self, wanted: Revision, client: Link | None, force: bool = False) -> Objections:
        fetch = partial(self._fetch, client)
        prepare = partial(self._copy.prepare, wanted, fetch)
        objections = self._copy.receive(wanted, fetch)
        objections = objections or self._on_all_nodes(self._order("prepare", wanted), prepare)
        if objections:
            return objections
        if wanted["environment"] != self.revision["environment"]:
            return self._decide_restart(wanted, force)
        with self.committing:
            folders = self._copy.commit()
            self.revision = wanted
        order = self._order("commit", wanted, folders)
        self._members.broadcast(order=order)  # a node that cannot follow it leaves the cluster
        self._await(order, self._members.all())
        publish(self._context.cluster.revision, wanted)
        return {}

    def _decide_restart(self, wanted: Revision, force: bool) -> Objections:
        self.takes_work.clear()
        try:
            holders = [] if force else self.holders()
            if holders:
                return {"holders": holders}
            log(f"Ray starts again, in the environment {wanted['environment']}")
            self.restart_into = wanted
            return {}
        finally:
            if not self.restart_into:
                self.takes_work.set()

    def _settle(self) -> None:
        def own() -> Objections:
            self._copy.settle(self.revision)
            return {}

        with suppress(NodeError, OSError):  # the next update frees the room
            self._on_all_nodes(self._order("settle", self.revision), own)

    def _fetch(self, client: Link | None, names: Collection[str]) -> None:
        if self._blobs.lacking(names):
            self._blobs.fetch(client, names, self.paths_of_blobs())

    def _order(self, do: OrderKind, revision: Revision, folders: Sequence[str] = ()) -> Order:
        return {"number": next(self._numbers), "do": do, "revision": revision, "folders": folders}

    def _on_all_nodes(self, order: Order, own_part: Callable[[], Objections]) -> Objections:
        """Has the workers and the head do a thing at once, and returns all that is against it."""
        members = self._members.all()
        for member in members:
            member.send_message(order=order)
        try:
            answers = {self._context.name: own_part()}
        except (NodeError, OSError) as error:
            answers = {self._context.name: {"failure": str(error)}}
        answers.update(self._await(order, members))
        for node, answer in answers.items():
            if "failure" in answer:
                return {"failure": f"{node}: {answer['failure']}"}
        for kind in ("conflicts", "clashes", "holders"):
            lines = [
                f"{each} on {node}"
                for node, answer in answers.items()
                for each in cast("list[str]", answer.get(kind, []))
            ]
            if lines:
                return cast(Objections, {kind: lines})
        return {}

    def _await(self, order: Order, members: list[Member]) -> dict[str, Objections]:
        """Returns the answer of each worker that is still there."""
        limit = self._context.plan["start_timeout"] + _MARGIN_SECONDS
        limit += copying_seconds(order["revision"]["inputs"])
        deadline = time.monotonic() + limit
        answers = {}
        for member in members:
            answer = member.await_answer(order["number"], deadline)
            if answer is not None:
                answers[member.name] = answer
            elif not member.gone:
                raise NodeError(overdue(limit, f"{member.name} has not taken the update"))
        return answers
