"""Looks up and replaces Ray's private names, any of which a release may remove.

Names are given in full, as in "ray._private.services.ConsolePopen". Whoever uses one first asks
`require`, and has another way to go on if it is missing.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any, Callable

from .context import say

NODE_ADDRESS = "ray._private.services.get_node_ip_address"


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


def require(*names: str, otherwise: str, log: Callable[[str], object] = say) -> bool:
    """Returns whether Ray has all these names. If not, logs which it lacks, and `otherwise`."""
    missing = [name for name in names if not exists(name)]
    if missing:
        log(f"this Ray lacks {', '.join(missing)}, so {otherwise}")
    return not missing


def replace(name: str, value: object) -> None:
    """Sets an attribute that `require` has found."""
    owner, _, attribute = name.rpartition(".")
    setattr(get(owner), attribute, value)


def pin_address(address: str, log: Callable[[str], object] = say) -> Callable[[], None]:
    """Makes Ray take `address` for this node's own. Returns a function that undoes this.

    Left alone, Ray replaces a loopback address with the one on its route to the internet.
    """
    if not require(NODE_ADDRESS, otherwise="it may choose another address for this node", log=log):
        return lambda: None
    original = get(NODE_ADDRESS)
    replace(NODE_ADDRESS, lambda *_, **__: address)
    return lambda: replace(NODE_ADDRESS, original)
