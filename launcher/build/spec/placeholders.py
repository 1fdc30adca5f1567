"""`${NAME}` in a URL or a path. It is filled in only when used, so a lock never depends on it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from launcher.errors import ConfigError
from launcher.util.subprocess import without_credentials

_PLACEHOLDER = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")


def filled(text: str, where: str) -> str:
    for name in _PLACEHOLDER.findall(text):
        if not os.environ.get(name):
            raise ConfigError(f"{where}: the variable {name} is not set", hint=f"export {name}=...")
    return _PLACEHOLDER.sub(lambda match: os.environ[match[1]], text)


def redact(said: str, written: Iterable[str]) -> str:
    """What a tool said, with no password, and with the placeholders of `written` put back."""
    names = {name for text in written for name in _PLACEHOLDER.findall(text)}
    for name in sorted(names, key=lambda name: -len(os.environ.get(name, ""))):
        value = os.environ.get(name, "")
        # A very short value is no secret, and would be found inside ordinary words.
        if len(value) > 3:
            said = said.replace(without_credentials(value), f"${{{name}}}")
    return without_credentials(said)
