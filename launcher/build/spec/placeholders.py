"""Expands `${NAME}` in a URL or a path. That is done on use, so no lock depends on the value."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from launcher.errors import ConfigError
from launcher.util.subprocess import without_credentials

_PLACEHOLDER = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")


def filled(text: str, where: str) -> str:
    """Expands the placeholders. Raises ConfigError if an environment variable is not set."""
    for name in _PLACEHOLDER.findall(text):
        if not os.environ.get(name):
            raise ConfigError(f"{where}: the variable {name} is not set", hint=f"export {name}=...")
    return _PLACEHOLDER.sub(lambda match: os.environ[match[1]], text)


def redact(output: str, written: Iterable[str]) -> str:
    """Removes passwords from a tool's output, and restores the placeholders used in `written`."""
    names = {name for text in written for name in _PLACEHOLDER.findall(text)}
    for name in sorted(names, key=lambda name: -len(os.environ.get(name, ""))):
        value = os.environ.get(name, "")
        # A very short value is no secret, and would be found inside ordinary words.
        if len(value) > 3:
            output = output.replace(without_credentials(value), f"${{{name}}}")
    return without_credentials(output)
