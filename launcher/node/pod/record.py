"""Keeps a head pod's state in ConfigMaps, so that it outlives the pod."""

from __future__ import annotations

import calendar
import json
import time
from typing import Any, Callable

from ..protocol.folders import AttemptFolder
from ..protocol.outcome import Outcome
from ..protocol.pod_layout import OFFSETS, kube_settings
from ..protocol.pod_state import (
    CLAIM,
    HANDOVERS,
    Change,
    State,
    as_outcome,
    key_of,
    outcome_text,
    update,
)
from ..protocol.restarts import restart_cause
from ..protocol.schema import Plan
from .api import CONFLICT, call_api, status_of

_MOST_HANDOVERS = 3


class PodRecord:
    """The cluster's three ConfigMaps and its timer, which are all that the pod's token may use.

    An autoscaling head may also change its RayCluster, and list pods.
    The timer is a Job that owns the RayCluster, so that its deadline removes the cluster.
    Each method raises OSError if the API fails, and is safe to call again.
    """

    def __init__(
        self, attempt: AttemptFolder, plan: Plan, call: Callable[..., Any] = call_api
    ) -> None:
        self._attempt = attempt
        self._call = call
        self._name = kube_settings(plan)["stem"]
        self._namespace = kube_settings(plan)["namespace"]
        self._timer = f"/apis/batch/v1/namespaces/{self._namespace}/jobs/{self._name}"
        self._cluster_name = plan["name"]
        self._may_restart = attempt.number <= plan["max_restarts"]
        # A ConfigMap keeps no time for each key, so a marker itself says when it was made.
        self.start_mark = f"{time.time():.3f}"
        self._sent: State = {}

    def saved(self) -> State:
        return dict(self._call("GET", self._config_map(""))["data"])

    def ranks_sent_away(self) -> set[int]:
        """Returns the first nodes that `scale` removed in earlier attempts, with their replicas."""
        earlier = map(self._attempt.cluster.attempt, range(1, self._attempt.number))
        keys = [key_of(attempt.members) for attempt in earlier]
        state = self.saved() if keys else {}
        ids = [each for key in keys if key in state for each in json.loads(state[key])["unwanted"]]
        return {int(each) for each in ids if each.isdecimal()}

    def begin(self, files: State | None = None) -> tuple[bool, Outcome | None]:
        """Returns whether this is the attempt's first head, and any outcome that it has already.

        The first head saves `files` in the same step, as it may be lost before its next.
        """
        key = key_of(self._attempt.started)
        change = {**(files or {}), key: self.start_mark}
        state = self._update(lambda state: {} if key in state else change)
        return state[key] == self.start_mark, as_outcome(outcome_text(state, self._attempt))

    def save(self, files: State) -> None:
        """Saves the attempt's small files, if they have changed."""
        if files != self._sent:
            self._update(lambda state: self._allowed(files, state))
            self._sent = files

    def finish(self, files: State) -> bool:
        """Saves the attempt's end in one step. Returns whether another attempt follows."""
        attempt = self._attempt

        def change_for(state: State) -> Change:
            if key_of(attempt.finished) in state:
                return {}
            change = {**self._allowed(files, state), key_of(attempt.finished): f"{time.time():.3f}"}
            outcome = as_outcome(outcome_text({**state, **change}, attempt))
            cause = "" if CLAIM in state else self.cause_of_restart(outcome)
            return {**change, key_of(attempt.again): cause} if cause else change

        return key_of(attempt.again) in self._update(change_for)

    def cause_of_restart(self, outcome: Outcome | None) -> str:
        """Kubernetes gives no reason of its own, so the outcome alone decides."""
        return restart_cause(outcome and outcome.kind, None, "started") if self._may_restart else ""

    def hand_over(self) -> bool:
        """Removes what this head has saved, so that the next one starts the attempt anew.

        Returns False if the cluster is being stopped, or has been handed over too often.
        """
        key = key_of(self._attempt.started)

        def change_for(state: State) -> Change:
            handovers = int(state.get(HANDOVERS, 0))
            if CLAIM in state or handovers >= _MOST_HANDOVERS or state.get(key) != self.start_mark:
                return {}
            return {**dict.fromkeys([key, *self._sent]), HANDOVERS: str(handovers + 1)}

        return key not in self._update(change_for)

    def saved_offsets(self) -> dict[str, int]:
        kept = self._call("GET", self._config_map("-logs")).get("data", {})
        return dict(json.loads(kept.get(OFFSETS, "{}")))

    def save_logs(self, patch: dict[str, Any]) -> None:
        self._call("PATCH", self._config_map("-logs"), patch)

    def save_results(self, patch: dict[str, Any]) -> None:
        self._call("PATCH", self._config_map("-results"), patch)

    def set_timer(self, seconds: int) -> None:
        """Has Kubernetes remove the cluster in `seconds` from now, even if this pod is gone."""
        timer = self._call("GET", self._timer)
        began = timer["status"].get("startTime") or timer["metadata"]["creationTimestamp"]
        used = time.time() - calendar.timegm(time.strptime(began, "%Y-%m-%dT%H:%M:%SZ"))
        limit = {"activeDeadlineSeconds": int(max(used, 0)) + seconds}
        self._call("PATCH", self._timer, {"spec": limit})

    def release(self) -> None:
        """Removes the cluster, by deleting the timer that owns its objects."""
        self._call("DELETE", self._timer, {"propagationPolicy": "Background"})

    def ray_cluster_and_pods(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        own = f"labelSelector=launcher/id%3D{self._name}"
        cluster = self._call("GET", self._ray_cluster())
        pods = self._call("GET", f"/api/v1/namespaces/{self._namespace}/pods?{own}")
        return cluster, pods["items"]

    def patch_ray_cluster(self, patch: list[dict[str, Any]]) -> None:
        self._call("PATCH", self._ray_cluster(), patch)

    def _ray_cluster(self) -> str:
        return f"/apis/ray.io/v1/namespaces/{self._namespace}/rayclusters/{self._cluster_name}"

    def _config_map(self, suffix: str) -> str:
        return f"/api/v1/namespaces/{self._namespace}/configmaps/{self._name}{suffix}"

    def _allowed(self, files: State, state: State) -> State:
        """Leaves out what would change the word of another head, such as one that was cut off."""
        if key_of(self._attempt.finished) in state:
            return {}
        head_name = key_of(self._attempt.node(0).name)
        if head_name in state:  # a pod that replaces a lost head must not take the blame
            files = {name: text for name, text in files.items() if name != head_name}
        key = key_of(self._attempt.outcome)
        first, own = as_outcome(state.get(key)), as_outcome(files.get(key))
        if first and own and first._replace(message="") != own._replace(message=""):
            return {name: text for name, text in files.items() if name != key}
        return files

    def _update(self, change_for: Callable[[State], Change]) -> State:
        path = self._config_map("")

        def patch(body: object) -> bool:
            try:
                self._call("PATCH", path, body)
            except OSError as error:
                if status_of(error) != CONFLICT:
                    raise
                return False
            return True

        return update(lambda: self._call("GET", path), patch, change_for)
