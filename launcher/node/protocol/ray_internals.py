"""Looks up and replaces Ray's private names, any of which a release may remove.

Names are given in full, as in "ray._private.services.ConsolePopen". Whoever uses one first asks
`require`, and has another way to go on if it is missing.
"""

from __future__ import annotations

import sys
from importlib import import_module
from pathlib import Path
from typing import Any, Callable

from .constants import release_of
from .log import log

_NODE_ADDRESS = "ray._private.services.get_node_ip_address"


def ray_version() -> str:
    """Returns the installed Ray's version without importing it, or "" if it is not found."""
    found = (path.stem for folder in sys.path for path in Path(folder).glob("ray-*.dist-info"))
    return next(found, "").partition("-")[2]


def ray_release() -> list[int]:
    return release_of(ray_version())


def get(name: str) -> Any:
    """Returns the module or attribute with this name. Raises ImportError if there is none."""
    path, *parts = name.split(".")
    found = import_module(path)
    for part in parts:
        path = f"{path}.{part}"
        found = getattr(found, part) if hasattr(found, part) else import_module(path)
    return found


def exists(name: str) -> bool:
    """Returns whether Ray has this name. Raises ImportError if Ray itself cannot be imported."""
    import_module("ray")
    try:
        get(name)
    except ImportError:
        return False
    return True


def require(*names: str, otherwise: str, report: Callable[[str], object] = log) -> bool:
    """Returns whether Ray has all these names. If not, logs which it lacks, and `otherwise`."""
    return _report_missing([name for name in names if not exists(name)], otherwise, report)


def require_methods(instance: object, *methods: str, otherwise: str) -> bool:
    """Does the same as `require` for methods that only an instance has, through __getattr__."""
    owner = type(instance).__name__
    missing = [f"{owner}.{method}" for method in methods if not hasattr(instance, method)]
    return _report_missing(missing, otherwise, log)


def replace(name: str, value: object) -> None:
    """Sets an attribute that `require` has found."""
    owner, _, attribute = name.rpartition(".")
    setattr(get(owner), attribute, value)


def pin_address(address: str, report: Callable[[str], object] = log) -> Callable[[], None]:
    """Makes Ray take `address` for this node's own. Returns a function that undoes this.

    Left alone, Ray replaces a loopback address with the one on its route to the internet.
    """
    if not require(
        _NODE_ADDRESS, otherwise="it may choose another address for this node", report=report
    ):
        return lambda: None
    original = get(_NODE_ADDRESS)
    replace(_NODE_ADDRESS, lambda *_, **__: address)
    return lambda: replace(_NODE_ADDRESS, original)


def _report_missing(missing: list[str], otherwise: str, report: Callable[[str], object]) -> bool:
    if missing:
        report(f"this Ray lacks {', '.join(missing)}, so {otherwise}")
    return not missing
