"""Puts launcher's code into the simulated world, and runs seeds there."""

import sys
import time
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher.backends.batch import creation
from launcher.backends.kuberay.configmaps import ConfigMaps
from launcher.backends.registry import get_backend
from launcher.errors import ClusterError
from launcher.hosts import transfer
from launcher.lifecycle import cluster_index, scale, stop, watch
from launcher.util.progress import log
from simulation.scenario import Scenario, created_now
from simulation.world import World

_TRACE_LINES = 45


def failure_of(seed, lines=_TRACE_LINES):
    """Returns what went wrong for this seed, with the end of its trace, or "" if nothing did."""
    world = World(seed)
    scenario = Scenario(world)
    try:
        with _inside(world, scenario.place):
            world.run(scenario.main)
    except Exception as error:
        is_promise = isinstance(error, AssertionError) and error.args
        what = str(error) if is_promise else traceback.format_exc(-6)
        return "\n".join([f"seed {seed}, on {scenario.place.site}:", *world.trace[-lines:], what])
    return ""


@contextmanager
def _inside(world, place):
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("launcher.") and vars(module).get("time") is time:
                patch.setattr(module, "time", world.clock)
            if name.startswith("launcher.node.") and callable(vars(module).get("log")):
                patch.setattr(module, "log", world.note)
        patch.setattr(log, "disabled", True)
        patch.setattr(get_backend("slurm"), "_identities", {})
        _patch_threads(patch, world)
        _patch_this_machine(patch, world)
        for module in (stop, scale):
            patch.setattr(module, "route_to_head", lambda store: _route(world, place, store))
        yield


def _patch_threads(patch, world):
    def thread(target, args, daemon):
        def start():
            caller = world.process
            world.spawn(caller.name, lambda: target(*args), caller.latency, only_looks=True)

        return SimpleNamespace(start=start)

    def wait(calls, seconds):
        world.wait_for(calls[0].done, seconds)

    patch.setattr(watch, "threading", SimpleNamespace(Thread=thread))
    patch.setattr(watch, "wait", wait)


def _patch_this_machine(patch, world):
    """There is nothing to build or to send, and no client keeps a file of its own."""
    for name in ("remember", "forget", "note_end"):
        patch.setattr(cluster_index, name, lambda *_: None)
    patch.setattr(ConfigMaps, "has_copy", False)
    patch.setattr(ConfigMaps, "keep_copy", lambda _: None)
    patch.setattr("launcher.backends.kuberay.configmaps.load", lambda _: None)
    patch.setattr("launcher.backends.kuberay.store.ConfigMapStore.poll_factor", 30.0)
    folder = SimpleNamespace(make=lambda _: Path("/scratch"), in_workspace=False, cache=Path)
    patch.setattr(creation, "SiteFolder", SimpleNamespace(of=lambda _: folder))
    patch.setattr(creation, "env_defaults", SimpleNamespace(defaults=lambda *_, **__: {}))
    patch.setattr(creation, "now", lambda: created_now(world))
    patch.setattr(creation, "_runtime_files", lambda *_: {})
    patch.setattr(creation, "spans_of", lambda _: [SimpleNamespace(path=None)])
    patch.setattr(creation, "was_cleared", lambda *_: False)
    patch.setattr(transfer, "install", lambda host, folder, files, *_: host.install(folder, files))


def _route(world, place, store):
    def connect():
        world.lag()
        head = place.heads.get(store.plan.job_name)
        if not head or head.is_gone:
            raise ClusterError("cannot reach the head")

        def send_message(**request):
            world.lag()
            head.serve(**request)

        return SimpleNamespace(send_message=send_message, receive_message=dict, close=dict)

    return SimpleNamespace(open=connect)
