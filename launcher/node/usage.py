"""Samples what this node uses, and keeps that in a file whose size does not grow with the run."""

from __future__ import annotations

import json
import threading
import time
from contextlib import suppress
from typing import Callable, Mapping

from .attempt import publish_text
from .children import Children
from .constants import MIB, USAGE_FILE
from .context import NodeContext
from .gpu_meter import GpuUse, read_gpus
from .meters import ProcessMeter, object_store_use
from .ray_node import RayNode

MOST_INTERVALS = 240
_SAMPLE_SECONDS = 2.0
_GPU_SAMPLE_SECONDS = 10.0
# A sample that would cost more than its share of a core is taken less often.
_SHARE_OF_A_CORE = 0.003
_GPU_SHARE_OF_A_CORE = 0.005
_IDLE_GPU = 0.05
# An interval has the mean of these over its time, and the highest value of all the others.
_MEANS = ("cpus", "gpu", "gpu_idle")


class History:
    """At most MOST_INTERVALS intervals. When they are used up, each pair becomes one."""

    def __init__(self) -> None:
        self.intervals: list[dict[str, float]] = []
        self._width = 0.0

    def add(self, sample: Mapping[str, float]) -> None:
        """A sample is a short interval: `seconds` is its length, and `end` its time."""
        if self.intervals and self.intervals[-1]["seconds"] < self._width:
            self.intervals[-1] = _merged(self.intervals[-1], sample)
            return
        if len(self.intervals) == MOST_INTERVALS:
            pairs = zip(self.intervals[::2], self.intervals[1::2])
            self.intervals = [_merged(first, second) for first, second in pairs]
            self._width = sum(each["seconds"] for each in self.intervals) / len(self.intervals)
        self.intervals.append(dict(sample))

    def lines(self) -> list[str]:
        rounded = ({key: round(value, 2) for key, value in each.items()} for each in self.intervals)
        return [json.dumps(each, separators=(",", ":")) for each in rounded]


def _merged(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    seconds = first["seconds"] + second["seconds"]
    merged = {**first, **second, "seconds": seconds}
    for key in first.keys() & second.keys() - {"seconds"}:
        if key in _MEANS:
            weighted = first[key] * first["seconds"] + second[key] * second["seconds"]
            merged[key] = weighted / seconds
        else:
            merged[key] = max(first[key], second[key])
    return merged


class UsageRecorder:
    """Writes the node's usage file, which docs/formats.md describes."""

    def __init__(self, context: NodeContext, children: Children, ray: RayNode) -> None:
        self._context = context
        self._children = children
        self._ray = ray
        self._meter = ProcessMeter()
        self._history = History()
        self._gpu_use: GpuUse | None = None
        self._staged = time.time()
        self._ready = 0.0
        self._sampled = 0.0  # on the monotonic clock
        self._cpu_seconds = 0.0  # what sampling has cost
        self._lock = threading.Lock()
        self._has_stopped = threading.Event()
        self.on_save: Callable[[str], None] = lambda text: None

    def start(self, env: Mapping[str, str]) -> None:
        """Begins to sample. The cost of Ray's own start is left out."""
        self._ready = time.time()
        self._sampled = time.monotonic()
        self._meter.read(self._children.daemons)
        self._save()
        threading.Thread(target=self._keep_sampling, daemon=True).start()
        if self._context.resources["gpus"]:
            threading.Thread(target=self._keep_reading_gpus, args=(env,), daemon=True).start()

    def stop(self) -> None:
        """Takes the last sample, and saves the file for the last time."""
        with self._lock:
            if self._has_stopped.is_set():
                return
            self._has_stopped.set()
            if self._ready:
                self._sample()
            self._save()

    def _keep_sampling(self) -> None:
        pause = _SAMPLE_SECONDS
        next_save = 0.0
        while not self._has_stopped.wait(pause):
            with self._lock:
                if self._has_stopped.is_set():
                    return
                began = time.thread_time()
                self._sample()
                if time.monotonic() >= next_save:
                    self._save()
                    # A long run writes to the shared file system once a minute.
                    next_save = time.monotonic() + min((time.time() - self._ready) / 10, 60)
                self._cpu_seconds = time.thread_time()
                pause = max(_SAMPLE_SECONDS, (self._cpu_seconds - began) / _SHARE_OF_A_CORE)

    def _keep_reading_gpus(self, env: Mapping[str, str]) -> None:
        pause = 0.0
        while not self._has_stopped.wait(pause):
            began = time.monotonic()
            self._gpu_use = read_gpus(self._context.resources["gpus"], env, self._children)
            affordable = (time.monotonic() - began) / _GPU_SHARE_OF_A_CORE
            pause = min(max(_GPU_SAMPLE_SECONDS, affordable), 300)

    def _sample(self) -> None:
        with suppress(OSError):
            use = self._meter.read(self._children.daemons)
            now = time.monotonic()
            seconds = now - self._sampled
            self._sampled = now
            objects = object_store_use(self._ray.log_copy.source)
            total = use.all_memory + objects + self._context.staged_bytes
            # The kernel counts in hundredths of a second, which would make a short sample a peak.
            cpus = use.cpu_seconds / max(seconds, 1)
            sample = {
                "end": time.time(),
                "seconds": seconds,
                "cpus": cpus,
                "peak_cpus": cpus,
                "memory_mb": use.user_memory // MIB,
                "total_memory_mb": total // MIB,
                "objects_mb": objects // MIB,
            }
            if self._gpu_use:
                sample["gpu"] = self._gpu_use.busy
                sample["peak_gpu"] = self._gpu_use.busy
                sample["gpu_idle"] = float(self._gpu_use.busy < _IDLE_GPU)
                sample["gpu_memory_mb"] = self._gpu_use.memory // MIB
            self._history.add(sample)

    def _save(self) -> None:
        context = self._context
        summary = {
            "node": context.name,
            "group": context.group,
            "began": context.began,
            "staged": self._staged,
            "ready": self._ready or None,
            "updated": time.time(),
            "object_store": self._ray.object_store,
            "sampling_seconds": self._cpu_seconds,
        }
        # The summary is last, since Kubernetes may keep only the file's end.
        text = "\n".join([*self._history.lines(), json.dumps(summary), ""])
        with suppress(OSError):  # a full disk must not end the node
            publish_text(context.folder / USAGE_FILE, text)
            self.on_save(text)
