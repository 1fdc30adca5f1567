"""Reads a directive that a user has typed, so that its scheduler can check it."""

from __future__ import annotations

import re
import shlex
from typing import NamedTuple

from launcher.errors import ConfigError


class Directive(NamedTuple):
    text: str  # what follows the prefix in the job script
    option: str  # such as --mail-type or -m
    value: str


def read_directive(typed: str, prefix: str) -> Directive:
    """Raises ConfigError unless `typed` is one option on one line. It may begin with `prefix`."""
    text = typed.strip().removeprefix(prefix).strip().replace("\t", " ")
    # Schedulers do not agree with shells on what a backslash escapes.
    if not text.isprintable() or "\\" in text:
        raise ConfigError(
            f"the directive {typed!r:.80} has a line break, a backslash or an invisible character",
            hint="--directive once for each line",
        )
    try:
        words = shlex.split(text, comments=True)
    except ValueError:
        raise ConfigError(f"the directive {typed!r:.80} has a quote that is not closed") from None
    first, *rest = words or [""]
    match = re.fullmatch(r"(--[A-Za-z][A-Za-z0-9-]*)(?:=(.*))?|(-[A-Za-z])(.*)", first)
    values = [*filter(None, [match[2], match[4]]), *rest] if match else []
    if not match or len(values) > 1 or any(word.startswith("-") for word in rest):
        raise ConfigError(
            f"the directive {typed!r:.80} is not one option with its value",
            hint=f"what follows {prefix} on one line of a job script, with quotes around spaces",
        )
    return Directive(text, match[1] or match[3], "".join(values))


def refusal(directive: Directive, flag: str) -> ConfigError:
    """The error for a directive that would undo one of launcher's. `flag` can replace it."""
    return ConfigError(
        f"the directive {directive.text!r:.80} would break launcher's own",
        hint=flag or "leave it out",
    )
