"""A worker's part in updates: it carries out the head's orders, one after another."""

from __future__ import annotations

import queue
import traceback
from contextlib import suppress
from typing import Callable

from ..host.children import Children
from ..host.context import NodeContext
from ..inputs.node_inputs import NodeInputs
from ..protocol.errors import NodeError
from ..protocol.schema import Objections, Order
from ..protocol.wire import start_thread
from .blob_store import BlobStore, Fetch
from .environments import Environments
from .holders import processes_on_node
from .node_copy import NodeCopy


class Follower:
    def __init__(
        self,
        context: NodeContext,
        children: Children,
        blobs: BlobStore,
        environments: Environments,
        inputs: NodeInputs,
        fetch: Fetch,
        answer: Callable[..., None],
    ) -> None:
        """`answer` sends the head a message."""
        self._copy = NodeCopy(context, blobs, environments, inputs)
        self._children = children
        self._fetch = fetch
        self._answer = answer
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self.has_caught_up = False
        self._failure = ""
        start_thread(self._obey_all)

    def take(self, order: Order) -> None:
        self._orders.put(order)

    def check(self) -> None:
        """Raises NodeError if this node cannot have what the others have, and so must leave."""
        if self._failure:
            raise NodeError(self._failure)

    def _obey_all(self) -> None:
        while True:
            order = self._orders.get()
            objections: Objections = {}
            try:
                objections = self._obey(order)
            except (NodeError, OSError) as error:
                objections = {"failure": str(error)}
            except Exception:
                objections = {"failure": f"a bug in launcher's agent\n{traceback.format_exc()}"}
            if objections and order["do"] == "commit":
                reason = objections.get("failure") or objections
                self._failure = f"this node cannot take the cluster's update: {reason}"
            with suppress(OSError):
                self._answer(obeyed=order["number"], objections=objections)

    def _obey(self, order: Order) -> Objections:
        revision = order["revision"]
        if order["do"] == "prepare":
            return self._copy.prepare(revision, self._fetch)
        if order["do"] == "list":
            return {"holders": processes_on_node(self._children)}
        if order["do"] == "settle":
            self._copy.settle(revision)
            return {}
        if not self._copy.is_prepared(revision):  # this node has joined since
            objections = self._copy.prepare(revision, self._fetch)
            if objections:
                return objections
        self._copy.commit()
        self._copy.refresh(order["folders"])
        self.has_caught_up = True
        return {}
