"""The three ConfigMaps that hold a cluster's state, its saved logs and its saved results."""

from __future__ import annotations

import base64
import gzip
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path

from launcher.backends.kuberay.api import Api, Object
from launcher.backends.kuberay.login import log_in_to
from launcher.backends.kuberay.manifests import RECORD_SUFFIXES
from launcher.backends.kuberay.placement import Placement
from launcher.node.protocol.files import load
from launcher.node.protocol.pod_layout import OFFSETS, READER, RESULTS
from launcher.node.protocol.pod_state import Change, State, key_of, latest_attempt, update
from launcher.state.store import LogGap
from launcher.util import paths
from launcher.util.files import write_json


@cache
def _api_for(server: str, context: str, context_was_named: bool, namespace: str) -> Api:
    return Api(log_in_to(server, context, context_was_named), namespace)


def _copies() -> Path:
    return paths.state_dir() / "kubernetes"


def kept_workdir(prefix: str, code: str) -> Path:
    """A cluster's Secrets go with its pods, so only this machine has its code for `rerun`."""
    return _copies() / f"{prefix}.{code[:16]}.tar.gz"


def copied_plans(name: str) -> list[str]:
    """The text of plan.json, from each of this machine's copies of a cluster of this name."""
    plans = []
    for file in _copies().glob(f"{name}-????????.json"):
        with suppress(OSError, KeyError, TypeError):  # a damaged copy must not prevent a start
            plans.append(load(file)["maps"][""]["data"]["plan.json"])
    return plans


class ConfigMaps:
    """Reads them from the server, or from this machine's copy once `down` has removed them."""

    def __init__(self, placement: Placement, api: Api | None = None) -> None:
        """Without `api`, it logs in when it first has to."""
        self._placement = placement
        self._given_api = api
        self._copy = _copies() / f"{placement.resource_prefix}.json"
        self._final_logs: Object | None = None
        self._final_state: State | None = None

    @cached_property
    def api(self) -> Api:
        place = self._placement
        return self._given_api or _api_for(
            place.server, place.context, place.context_was_named, place.namespace
        )

    @property
    def has_copy(self) -> bool:
        return self._copy.exists()

    def state(self) -> dict[str, str]:
        """The cluster's small files, by key."""
        state = self._final_state or self._get("").get("data", {})
        self.keep_if_final(state)
        return dict(state)

    def keep_if_final(self, state: State) -> None:
        """A state with an ending is not read again, as `down` elsewhere may remove it any time."""
        if key_of(latest_attempt(state).ending) in state:
            self._final_state = state

    def set_state(self, key: str, text: str) -> None:
        self.api.patch("configmaps", self._placement.resource_prefix, {"data": {key: text}})

    def update_state(self, change_for: Callable[[State], Change]) -> State:
        """Changes the state unless it has changed since it was read; see `pod_state.update`."""
        name = self._placement.resource_prefix

        def get() -> Object:
            config_map = None if self.has_copy else self.api.get("configmaps", name)
            if not config_map:
                raise FileNotFoundError(f"configmap/{name} is gone")
            return config_map

        return update(get, partial(self.api.patch_if_unchanged, "configmaps", name), change_for)

    def saved_log(self, key: str, offset: int, is_final: bool) -> bytes:
        """What the head has saved of a log, from `offset` on. Raises LogGap if that was not kept.

        With `is_final`, the logs are known not to change again, and are fetched only once.
        """
        saved = self._final_logs or self._get("-logs")
        self._final_logs = saved if is_final else None
        packed = saved.get("binaryData", {}).get(key)
        if not packed:
            return b""
        start = json.loads(saved["data"][OFFSETS])[key]
        if offset < start:
            raise LogGap(start)
        return gzip.decompress(base64.b64decode(packed))[offset - start :]

    def saved_results(self) -> bytes:
        """A .tar.gz of the results that the head could keep. It is empty if there were none."""
        return base64.b64decode(self._get("-results").get("binaryData", {}).get(RESULTS, ""))

    def readers_patch(self) -> Object:
        """What a pod needs to read the results as the head did. An earlier release saved none."""
        return dict(json.loads(self._get("-results").get("data", {}).get(READER, "{}")))

    def keep_copy(self) -> None:
        """Saves all three on this machine."""
        if self.has_copy:
            return
        maps = {suffix: self._get(suffix) for suffix in RECORD_SUFFIXES}
        if maps[""]:
            contents = {
                suffix: {key: each.get(key, {}) for key in ("data", "binaryData")}
                for suffix, each in maps.items()
            }
            paths.make_state_dir()
            write_json(self._copy, {"version": 1, "maps": contents}, 0o600)

    def reduce_copy_to_plan(self) -> None:
        """Drops all from this machine's copy but the plan, which has the run's number."""
        if self.has_copy:
            plan = self._get("")["data"]["plan.json"]
            maps: Object = {suffix: {} for suffix in RECORD_SUFFIXES}
            maps[""] = {"data": {"plan.json": plan}}
            write_json(self._copy, {"version": 1, "maps": maps}, 0o600)

    def forget_workdirs(self) -> None:
        for file in _copies().glob(f"{self._placement.resource_prefix}.*.tar.gz"):
            file.unlink(missing_ok=True)

    def _get(self, suffix: str) -> Object:
        copy = load(self._copy)
        if copy:
            return dict(copy["maps"][suffix])
        return self.api.get("configmaps", self._placement.resource_prefix + suffix) or {}
