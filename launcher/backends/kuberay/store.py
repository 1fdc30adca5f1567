"""A cluster's state on Kubernetes: ConfigMaps, and its head for as long as that runs."""

from __future__ import annotations

import base64
import dataclasses
import json
import secrets
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from launcher.backends.kuberay.api import Api, Object
from launcher.backends.kuberay.configmaps import ConfigMaps, copied_plans, kept_workdir
from launcher.backends.kuberay.live_logs import LiveLogs
from launcher.backends.kuberay.manifests import (
    CLUSTER_LABEL,
    ID_LABEL,
    PART_LABEL,
    RECORD_SUFFIXES,
    ROLE_LABEL,
    results_volume,
)
from launcher.backends.kuberay.placement import placed, placement_of
from launcher.backends.kuberay.results import unpack_results
from launcher.backends.kuberay.timestamps import stranded
from launcher.backends.kuberay.volume_pod import volume_shell
from launcher.config.plan import VERSION, Plan
from launcher.errors import AccessError, ClusterError, ConfigError
from launcher.hosts import Shell
from launcher.node.protocol.folders import AttemptFolder
from launcher.node.protocol.outcome import STOPPED
from launcher.node.protocol.pod_layout import CLUSTER, WORKDIR
from launcher.node.protocol.pod_results import REPORT, Report
from launcher.node.protocol.pod_state import (
    CLAIM,
    Change,
    State,
    key_of,
    latest_attempt,
    outcome_text,
)
from launcher.state.head_client import HeadShell, Route
from launcher.state.model import AttemptState, Secrets
from launcher.state.store import ClusterStore, LogGap, Period, ResultsGoneError, Wanted, parse_json
from launcher.util.files import parse_versioned
from launcher.util.progress import log
from launcher.util.units import MIB

_OWNED_KINDS = ("rayclusters", "pods", "secrets", "serviceaccounts", "roles", "rolebindings")
_REMOVAL_SECONDS = 180
_EVICTIONS = ("Evicted", "Preempted", "TaintManagerEviction")  # the reasons of their events


class ConfigMapStore(ClusterStore):
    """Each small file of the head's folder is one key of a ConfigMap."""

    poll_factor = 4.0

    def __init__(self, plan: Plan, api: Api | None = None, listed: State | None = None) -> None:
        """`listed` is the cluster's state, if a listing has just brought it."""
        self._plan = plan
        self.placement = placement_of(plan)
        self.prefix = self.placement.resource_prefix
        self.unsent: list[Object] = []  # the objects that `create` has left for `submit`
        self._maps = ConfigMaps(self.placement, api)
        self._maps.keep_if_final(listed or {})
        self._live_logs = LiveLogs()
        self._files: dict[str, str] = {}  # as last read; shared with the stores of other attempts
        self._secrets: Secrets | None = None
        super().__init__(CLUSTER, working_copy=WORKDIR)

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def api(self) -> Api:
        return self._maps.api

    @property
    def location(self) -> str:
        return f"configmap/{self.prefix} in {self.placement.namespace}"

    @property
    def name_slot(self) -> tuple[str, str]:
        return self.placement.server, f"{self.placement.namespace}/{self.plan.name}"

    @property
    def run_number(self) -> int:
        return self.placement.run

    @property
    def site_root(self) -> None:
        return None

    @property
    def output(self) -> Path:
        return Path(self.placement.persistent_dir or CLUSTER, self.cluster.output.name)

    def neighbours(self, wanted: Wanted) -> list[ConfigMapStore]:
        stores = stores_in(self.api, wanted.name)
        return [each for each in stores if each.placement.owner == self.placement.owner]

    def job_ids(self) -> list[str]:
        return [f"{self.placement.namespace}/{self.plan.name}"]

    def read_period(self, is_over: bool) -> Period | None:
        marks = self.read_cached(self.attempt.started, self.attempt.finished)
        start, end = (parse_json(mark, float) for mark in marks)
        if not start or (is_over and not end):  # an earlier release, or a head that was lost
            return None
        return Period(start, end if is_over else None)

    def secrets(self) -> Secrets:
        if not self._secrets:
            found = self.api.get("secrets", self.prefix)
            if not found:
                name = self.plan.name
                raise ClusterError(f"{name} has ended", hint=f"launcher status {name}")
            document = json.loads(base64.b64decode(found["data"]["secrets.json"]))
            self._secrets = msgspec.convert(document, Secrets)
        return self._secrets

    def read_files(self, *files: Path) -> list[bytes | None]:
        found = _as_files(self._maps.state())
        self._files.update(found)
        texts = (found.get(key_of(file)) for file in files)
        return [None if text is None else text.encode() for text in texts]

    def create_file(self, file: Path, data: bytes) -> bool:
        key, text = key_of(file), data.decode()

        def change_for(state: State) -> Change:
            if key in _as_files(state):
                return {}
            # The head alone writes an outcome's own key, and one of an earlier release blindly.
            return {CLAIM if file == latest_attempt(state).outcome else key: text}

        return _as_files(self._maps.update_state(change_for))[key] == text

    def create_folder(self, folder: Path, files: Mapping[str, bytes]) -> bool:
        raise NotADirectoryError("pods come in no further jobs")

    def request_stop(self) -> None:
        def change_for(state: State) -> Change:
            # The first outcome stands, but as a claim it forbids another attempt.
            first = outcome_text(state, latest_attempt(state))
            return {} if CLAIM in state else {CLAIM: first or STOPPED.encode().decode()}

        self._maps.update_state(change_for)

    def write_file(self, file: Path, data: bytes) -> None:
        self._files[key_of(file)] = data.decode()
        self._maps.set_state(key_of(file), data.decode())

    def read_log(self, file: Path, offset: int, limit: int) -> bytes:
        if not self._files:
            self.read_files()
        latest = latest_attempt(self._files)
        is_over = self._has(latest.finished) or self._has(latest.ending)
        if is_over or not file.is_relative_to(latest.path) or not self._has(latest.head):
            self._live_logs.close()
            return self._maps.saved_log(key_of(file), offset, is_over)[:limit]

        following = self.api.retrying.has_no_deadline
        data = self._live_logs.read(self._route_to_latest_head, file, offset, limit, following)
        if data is not None:
            return data
        # More will have been saved by the end, so a follower skips nothing yet.
        with suppress(LogGap) if following else nullcontext():
            return self._maps.saved_log(key_of(file), offset, is_final=False)[:limit]
        return b""

    def read_node_files(self, *files: Path) -> list[bytes]:
        """They are kept among the logs, so only the end of one may be left."""

        def read(file: Path) -> bytes:
            try:
                return self.read_log(file, 0, MIB)
            except LogGap as gap:
                return self.read_log(file, gap.offset, MIB)

        return [read(file) for file in files]

    def job_log(self, attempt: AttemptFolder) -> Path:
        return attempt.node(0).log  # there is no job script, so the head's log has it all

    def job_log_tail(self, lines: int) -> str:
        return ""

    def why_evicted(self, rank: int) -> str:
        pod = dict(enumerate(self.node_names())).get(rank)
        selector = f"involvedObject.kind=Pod,involvedObject.name={pod}"
        events = self.api.find_if_allowed("events", fieldSelector=selector) if pod else []
        causes = [each for each in events if each.get("reason") in _EVICTIONS]
        return f"Kubernetes says: {causes[-1].get('message', '').strip()}" if causes else ""

    def renew_lease(self) -> None:
        self.write_file(self.cluster.lease, secrets.token_hex(8).encode())

    def head_route(self, job_variable: str = "") -> Route:
        name = f"the head of {self.plan.name}"
        head = self.read_state().head
        if not head:
            raise ClusterError(f"cannot reach {name}", detail="it has not started")
        return Route(name, head, self.secrets().key, [self._forward_to_head])

    def shell(self) -> HeadShell:
        return HeadShell(self._route_to_latest_head())

    def open_input_root(self) -> AbstractContextManager[Shell]:
        if self.latest()[1].ready:
            return nullcontext(self.shell())
        if not self.placement.persistent_dir:
            raise ClusterError(
                f"{self.plan.name} has no volume, so it takes inputs only once it runs"
            )
        return volume_shell(self.api, self.plan, self._maps.readers_patch(), writes=True)

    def kept_workdir(self, code: str) -> Path:
        return kept_workdir(self.prefix, code)

    def without_deadline(self) -> AbstractContextManager[None]:
        return nullcontext() if self._maps.has_copy else self.api.retrying.without_deadline()

    def read_state(self) -> AttemptState:
        state = super().read_state()
        fields = json.loads(self._files.get(key_of(REPORT), "null"))
        return dataclasses.replace(state, results=fields and Report(**fields))

    @property
    def result_roots(self) -> list[Path]:
        roots = filter(None, [self.placement.persistent_dir, str(CLUSTER)])
        return [Path(root) for root in roots] if self.placement.gathers else []

    def open_results(self) -> AbstractContextManager[Shell | dict[str, bytes]]:
        state = self.read_state()
        is_offered = state.results and state.results.stage == "offered" and not state.ending
        if is_offered or (state.ready and not state.outcome):
            return nullcontext(self.shell())
        if not self.placement.persistent_dir or self._is_volume_empty(state):
            return nullcontext(unpack_results(self._maps.saved_results()))
        source = results_volume(self.plan).source
        if not self._has_pvc(source.removeprefix("pvc:")):
            raise ResultsGoneError(
                f"the results of {self.plan.name} were on {source}, which has been deleted",
                detail="a complete `launcher pull` does that" if self.claim else "",
            )
        return volume_shell(self.api, self.plan, self._maps.readers_patch())

    @property
    def claim(self) -> str:
        return "" if self._maps.has_copy else self.placement.claim

    def holds_claim(self) -> bool:
        return bool(self.claim) and self._has_pvc(self.claim)

    def delete_claim(self) -> None:
        if self.claim:
            self.api.delete("persistentvolumeclaims", self.claim)

    def delete_claim_if_empty(self) -> None:
        """Only for a cluster that has ended."""
        if self.claim:
            store, state = self.latest()
            if store._is_volume_empty(state):
                self.delete_claim()

    def _is_volume_empty(self, state: AttemptState) -> bool:
        """A record that has gone says nothing of the volume."""
        if state.results:
            return state.results.is_claim_spare
        has_begun = state.started or self.attempt.number > 1
        return not has_begun and self._has(self.cluster.plan)

    def _has_pvc(self, name: str) -> bool:
        found = self.api.get("persistentvolumeclaims", name)
        return bool(found and "deletionTimestamp" not in found["metadata"])

    @property
    def other_owner(self) -> str:
        owner = self.placement.owner
        return owner if owner and not self._maps.has_copy and owner != self.api.user else ""

    def holds_objects(self) -> bool:
        if self.other_owner or not self.api.get("configmaps", self.prefix):
            return False
        return not self.holds_claim() or self._is_volume_empty(self.latest()[1])

    def dispose(self) -> None:
        if self.other_owner:  # the record may hold the only copy of that user's results
            return
        self.delete_claim_if_empty()
        if self.holds_claim():  # the record stays with it, so that any machine can pull
            self._remove(suffixes=())
        else:
            self._maps.keep_copy()
            self._remove(RECORD_SUFFIXES)

    def discard(self) -> None:
        self.delete_claim()
        self._remove(RECORD_SUFFIXES)
        self._maps.forget_workdirs()

    def remove(self) -> None:
        self.delete_claim()
        self._maps.keep_copy()
        self._remove(RECORD_SUFFIXES)
        self._maps.reduce_copy_to_plan()
        self._maps.forget_workdirs()

    @property
    def holds_results(self) -> bool:
        return bool(self.placement.claim or not self.placement.persistent_dir)

    def _remove(self, suffixes: Sequence[str]) -> None:
        """Deletes these ConfigMaps and all that the timer owns, and waits until that is gone."""
        self.delete_timer()
        for suffix in reversed(suffixes):
            self.api.delete("configmaps", self.prefix + suffix)
        self.delete_ray_cluster()
        deadline = time.monotonic() + _REMOVAL_SECONDS
        for kind in _OWNED_KINDS:
            while left := self.api.find_if_allowed(kind, labelSelector=f"{ID_LABEL}={self.prefix}"):
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"{kind}/{left[0]['metadata']['name']} is still being removed",
                        hint=f"launcher down {self.plan.name}, to wait on",
                    )
                if kind == "pods":
                    with suppress(AccessError):  # somebody with that right may yet do it
                        self.force_out(stranded(left))
                time.sleep(0.3)

    def ray_cluster(self) -> Object | None:
        """This cluster's RayCluster, and not a later one of the same name."""
        found = self.api.get("rayclusters", self.plan.name)
        return found if found and self.owns(found) else None

    def is_held_back(self, cluster: Object) -> bool:
        """Kueue also suspends a cluster that it has preempted, whose command may have started."""
        is_suspended = bool(cluster["spec"].get("suspend"))
        return is_suspended and not self.pods() and not self.read_state().started

    def owns(self, body: Object) -> bool:
        return bool(body["metadata"].get("labels", {}).get(ID_LABEL) == self.prefix)

    def pods(self) -> list[Object]:
        return self.api.find("pods", labelSelector=f"{ID_LABEL}={self.prefix}")

    def force_out(self, pod_names: Sequence[str]) -> None:
        """Deletes pods without waiting for their nodes to confirm that they have ended."""
        for name in pod_names:
            self.api.delete("pods", name, gracePeriodSeconds="0")

    def delete_ray_cluster(self) -> None:
        if self.ray_cluster():
            self.api.delete("rayclusters", self.plan.name)

    def delete_timer(self) -> None:
        """Kubernetes then removes all that the timer owns, which is all but the ConfigMaps."""
        self.api.delete("jobs", self.prefix)

    def _changing_files(self) -> Collection[Path]:
        # Until it has finished, the head may add a note to its outcome, or report an earlier exit.
        is_settled = self.attempt.finished in self._cache
        return [*super()._changing_files(), *(() if is_settled else [self.attempt.outcome])]

    def _has(self, file: Path) -> bool:
        return key_of(file) in self._files

    def _route_to_latest_head(self) -> Route:
        return self.at_attempt(latest_attempt(self._files).number).head_route()

    def _forward_to_head(self, address: str, port: int) -> socket.socket:
        selector = f"{ID_LABEL}={self.prefix},{ROLE_LABEL}=head"
        for pod in self.api.find("pods", labelSelector=selector):
            if pod["status"].get("phase") == "Running":
                return self.api.forward(pod["metadata"]["name"], port)
        raise ConnectionError("its pod is not running")


def stores_in(api: Api, name: str | None = None) -> list[ConfigMapStore]:
    """The clusters in a namespace, whoever made them, or those of one name."""
    selector = f"{PART_LABEL}=record" + (f",{CLUSTER_LABEL}={name}" if name else "")
    found = []
    for config_map in api.find("configmaps", labelSelector=selector):
        origin = f"configmap/{config_map['metadata']['name']}"
        text = config_map.get("data", {}).get("plan.json", "")
        try:
            plan = parse_versioned(text.encode(), origin, Plan, VERSION)
        except ConfigError as error:
            log.warning("%s", error)
            continue
        if plan.backend_data:
            # The machine that made it may know the server by another address and context.
            login = api.login
            placement = replace(placement_of(plan), server=login.server, context=login.context)
            found.append(ConfigMapStore(placed(plan, placement), api, config_map["data"]))
    return found


def next_run_number(api: Api, name: str) -> int:
    """The number of the next cluster of this name.

    The namespace forgets a cluster at `down`, so this machine's copies are counted too.
    """
    plans = [store.plan for store in stores_in(api, name)]
    plans += filter(None, (parse_json(text.encode(), Plan) for text in copied_plans(name)))
    numbers = {
        placement.resource_prefix: placement.run
        for placement in map(placement_of, plans)
        if (placement.server, placement.namespace) == (api.login.server, api.namespace)
    }
    return max([len(numbers), *numbers.values()]) + 1


def _as_files(state: State) -> State:
    """Returns the state with the outcome that counts in the place of the latest attempt's."""
    attempt = latest_attempt(state)
    text = outcome_text(state, attempt)
    return state if text is None else {**state, key_of(attempt.outcome): text}
