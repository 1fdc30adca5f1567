"""A cluster's record on Kubernetes, and the removal of all that was made for it."""

from __future__ import annotations

import secrets
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from launcher.backends.kuberay.api import Api, Object
from launcher.backends.kuberay.configmaps import Store
from launcher.backends.kuberay.login import log_in
from launcher.backends.kuberay.manifests import (
    CLUSTER_LABEL,
    PART_LABEL,
    RECORD_SUFFIXES,
    STEM_LABEL,
)
from launcher.config import plan as plans
from launcher.config.request import Request
from launcher.errors import ClusterError, ConfigError
from launcher.node.attempt import Outcome
from launcher.node.pod_layout import CLUSTER, WORKDIR
from launcher.node.pod_record import CLAIM
from launcher.state.folder_store import AttemptState, FolderStore
from launcher.util.files import parse_versioned
from launcher.util.progress import log

_OWNED = ("rayclusters", "pods", "secrets", "serviceaccounts", "roles", "rolebindings")
_REMOVAL_SECONDS = 180


class ConfigMapStore(FolderStore):
    def __init__(self, plan: plans.Plan, api: Api | None = None) -> None:
        assert plan.kube
        self.kube, self.store = plan.kube, Store(plan)
        super().__init__(CLUSTER, self.store, plan)
        if api:
            self.store.api = api
        self.snapshot = WORKDIR
        self.unsent: list[Object] = []  # from `prepare`, for `submit`

    def _turn_to(self, number: int) -> None:
        super()._turn_to(number)
        if self.kube.lasting:
            self.attempt.output = Path(self.kube.lasting, "output")

    def renew_lease(self) -> None:
        self.store.write(self.attempt.lease, secrets.token_hex(8).encode())

    @property
    def api(self) -> Api:
        return self.store.api

    @property
    def place(self) -> tuple[str, str]:
        return self.kube.server, f"{self.kube.namespace}/{self.plan.name}"

    @property
    def shown_folder(self) -> str:
        return f"configmap/{self.kube.stem} in {self.kube.namespace}"

    @property
    def secrets(self) -> dict[str, Any]:
        return self.store.secrets

    def read_state(self) -> AttemptState:
        if self.attempt.finished not in self._seen:  # the head may yet add a note to its outcome
            self._seen.pop(self.attempt.outcome_file, None)
        return super().read_state()

    def claim(self, outcome: Outcome) -> None:
        if not self.read_state().outcome:
            text = f"{outcome.kind} {outcome.code} {outcome.phase} -\n{outcome.message}\n"
            self.store.write(CLUSTER / CLAIM, text.encode())

    def kept_results(self, wanted: list[str]) -> dict[str, bytes] | None:
        from launcher.backends.kuberay.results import kept_results

        signs = self.read_state()
        return None if signs.ready and not signs.outcome else kept_results(self, wanted)

    def holds_objects(self) -> bool:
        return bool(self.api.get("configmaps", self.kube.stem))

    def discard(self) -> None:
        self.dispose(keep_copy=False)

    def ray_cluster(self) -> Object | None:
        """Ours, and not a later one of the same name."""
        found = self.api.get("rayclusters", self.plan.name)
        labels = found["metadata"].get("labels", {}) if found else {}
        return found if labels.get(STEM_LABEL) == self.kube.stem else None

    def pods(self) -> list[Object]:
        return self.api.find("pods", labelSelector=f"{STEM_LABEL}={self.kube.stem}")

    def dispose(self, keep_copy: bool = True) -> None:
        """Removes every object, and waits until they have gone. The logs stay on this machine."""
        if keep_copy:
            self.store.keep_copy()
        self.api.delete("jobs", self.kube.stem)
        for suffix in reversed(RECORD_SUFFIXES):
            self.api.delete("configmaps", self.kube.stem + suffix)
        if self.ray_cluster():
            self.api.delete("rayclusters", self.plan.name)
        deadline, selector = time.monotonic() + _REMOVAL_SECONDS, f"{STEM_LABEL}={self.kube.stem}"
        for kind in _OWNED:
            while left := self.api.peek(kind, labelSelector=selector):
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"{kind}/{left[0]['metadata']['name']} is still being removed",
                        hint=f"launcher down {self.plan.name}, to wait on",
                    )
                time.sleep(0.3)


def records_for(request: Request, name: str | None) -> list[ConfigMapStore]:
    """A namespace is often a team's, so another's cluster is found only by its name."""
    login = log_in(request.options.context)
    api = Api(login, request.options.namespace or login.namespace)
    return [record for record in records_in(api, name) if name or record.kube.owner == api.user]


def records_in(api: Api, name: str | None = None) -> list[ConfigMapStore]:
    selector = f"{PART_LABEL}=record" + (f",{CLUSTER_LABEL}={name}" if name else "")
    found = []
    for each in api.find("configmaps", labelSelector=selector):
        origin, text = (
            f"configmap/{each['metadata']['name']}",
            each.get("data", {}).get("plan.json"),
        )
        try:
            plan = parse_versioned((text or "").encode(), origin, plans.Plan, plans.VERSION)
        except ConfigError as error:
            log.warning("%s", error)
            continue
        if plan.kube:
            # Another machine may know this cluster by another address and context.
            here = {"server": api.login.server, "context": api.login.context}
            found.append(ConfigMapStore(replace(plan, kube=replace(plan.kube, **here)), api))
    return found
