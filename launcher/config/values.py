"""Parses the values of options that are more than a size or a time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from launcher.errors import ConfigError
from launcher.util.units import parse_size, parse_time

_RAYS_OWN_RESOURCES = {
    "cpu": "--cpus",
    "gpu": "--gpus",
    "memory": "--memory",
    "object_store_memory": "--object-store-memory",
}


def parse_timeout(text: str) -> int:
    """Returns the seconds in a time such as `30m`, or 0 for `never`."""
    if text.strip().lower() == "never":
        return 0
    try:
        return parse_time(text)
    except ConfigError as error:
        raise ConfigError(error.message, hint=f"{error.hint}; or never") from None


def parse_size_or_none(text: str) -> int:
    """Returns the bytes in a size such as `50G`, or 0 for `none`."""
    return 0 if text.strip().lower() in ("none", "0") else parse_size(text)


def parse_gpus(value: int | str) -> tuple[str, int]:
    """Returns the model, which may be empty, and the count in a value such as `a100:2`."""
    if isinstance(value, int):
        return "", value
    # Slurm's users are used to writing gpu: first.
    pattern = r"(?i)(?:gpu:)?(?:([a-z0-9][\w.+-]*) ?: ?)?([+-]?[0-9]{1,9})"
    match = re.fullmatch(pattern, value.strip(), re.ASCII)
    if not match or (match[1] and not int(match[2])):
        raise ConfigError(
            f"gpus must be a whole number, or a model and a number, not {value!r:.40}",
            hint="2, or a100:2",
        )
    return match[1] or "", int(match[2])


def parse_resources(items: Iterable[str] | Mapping[str, float]) -> dict[str, int]:
    """Returns the amount of each custom resource in items such as `licence=2`. The last counts."""
    if isinstance(items, Mapping):
        items = [f"{name}={amount}" for name, amount in items.items()]
    found = {}
    pattern = r"(\w[\w.:/-]{0,99}) *= *([0-9]{1,9}(?:\.[0-9]{1,4})?)"
    for item in items:
        match = re.fullmatch(pattern, item.strip(), re.ASCII)
        if not match:
            raise ConfigError(f"{item!r:.120} is not a resource and its amount", hint="licence=2")
        name = match[1]
        amount = float(match[2])
        if name.lower() in _RAYS_OWN_RESOURCES or name.startswith("node:"):
            hint = _RAYS_OWN_RESOURCES.get(name.lower(), "another name")
            raise ConfigError(f"the resource {name} is one of Ray's own", hint=hint)
        if not amount.is_integer():
            hint = "a whole number; a task can still ask for a fraction of it"
            raise ConfigError(f"Ray cannot give a node {match[2]} of {name}", hint=hint)
        found[name] = int(amount)
    return found
