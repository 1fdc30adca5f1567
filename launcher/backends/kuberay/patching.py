"""Applies a user's patch to the pod template, as a strategic merge in `kubectl patch` would."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import ConfigError, suggest
from launcher.util.files import invisible_hint, read_text

_TOP_LEVEL_KEYS = ("metadata", "spec")
# Items of these lists are matched by a key, and any other list is replaced.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
_RAY_CONTAINER = "ray"


def read_patch(path: Path) -> dict[str, Any]:
    """Reads and validates a YAML file with one patch. Raises ConfigError if it is invalid."""
    text = read_text(path)
    if re.search(r"(?m)(^|[:-]) *\N{NO-BREAK SPACE}", text):  # YAML would read it as more text
        raise ConfigError(f"{path} has non-breaking spaces", hint=invisible_hint(text))
    try:
        documents = [each for each in yaml.safe_load_all(text) if each is not None]
        # JSON turns dates into text, as kubectl does. The limit stops runaway YAML aliases.
        pieces = json.JSONEncoder(default=str).iterencode(documents)
        patch = json.loads(_join_within_limit(pieces, path))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"{path}:{line}: not valid YAML: {error.problem}"
        raise ConfigError(message, hint=invisible_hint(text)) from None
    except (yaml.YAMLError, RecursionError, ValueError, TypeError) as error:
        raise ConfigError(f"{path}: not valid YAML", detail=str(error)) from None
    if len(patch) != 1:
        raise ConfigError(f"{path} holds {len(patch)} documents, but a patch must be exactly one")
    return validate_patch(patch[0], str(path))


def validate_patch(patch: Any, origin: str) -> dict[str, Any]:
    """Returns `patch` if it has the shape of a pod template, and raises ConfigError otherwise."""
    if not isinstance(patch, dict) or not all(isinstance(part, dict) for part in patch.values()):
        raise ConfigError(f"{origin} is not a pod template", hint="begin it with `spec:` alone")
    for key in patch.keys() - set(_TOP_LEVEL_KEYS):
        raise ConfigError(f"{origin}: unknown key {key!r}", hint=suggest(key, _TOP_LEVEL_KEYS))
    containers = patch.get("spec", {}).get("containers")
    for container in containers if isinstance(containers, list) else []:
        if (
            isinstance(container, dict)
            and container.get("name") != _RAY_CONTAINER
            and "image" not in container
        ):
            message = f"{origin}: the container {container.get('name')!r} is new and has no image"
            raise ConfigError(message, hint=f"`name: {_RAY_CONTAINER}` is the one that runs Ray")
    return patch


def apply_patch(base: Any, patch: Any, field: str = "") -> Any:
    """Returns `base` with `patch` merged in. A null deletes a key, and `field` names the value."""
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            merged[key] = apply_patch(merged.get(key), value, key)
        return {key: value for key, value in merged.items() if value is not None}
    key = _MERGE_KEYS.get(field)
    if not (key and isinstance(base, list) and isinstance(patch, list)):
        return patch
    if not all(isinstance(item, dict) and isinstance(item.get(key), str | int) for item in patch):
        raise ConfigError(f"in the pod patch, each item of `{field}` needs its `{key}`")
    items = {item[key]: item for item in base}
    for item in patch:
        items[item[key]] = apply_patch(items.get(item[key]), item)
    return list(items.values())


def _join_within_limit(pieces: Iterable[str], path: Path) -> str:
    text = ""
    for piece in pieces:
        text += piece
        if len(text) > 1 << 18:
            raise ConfigError(f"{path} expands to more than the limit of 256K for a patch")
    return text
