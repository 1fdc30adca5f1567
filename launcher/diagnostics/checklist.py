"""Runs checks in turn, and passes over those that an earlier failure has made pointless."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

import msgspec

from launcher.errors import LauncherError

State = Literal["ok", "warning", "failed", "skipped"]


class Check(msgspec.Struct, frozen=True):
    name: str
    state: State
    seen: str  # or why it was skipped
    fix: str = ""


class Finding(NamedTuple):
    state: State
    seen: str
    fix: str = ""


class Checklist:
    def __init__(self, on_check: Callable[[Check], None] | None = None) -> None:
        self.checks: list[Check] = []
        self._on_check = on_check
        self._causes: dict[str, str] = {}  # for each check that did not pass, the one that failed

    def run(
        self,
        name: str,
        check: Callable[[], Finding],
        after: Iterable[str] = (),
        fix: str = "run it again; if this stays, show it to the site's support",
    ) -> None:
        """`fix` is for an error that comes with none of its own."""
        if cause := next(filter(None, map(self._causes.get, after)), ""):
            finding = Finding("skipped", f"the {cause} check failed")
        else:
            try:
                finding = check()
            except LauncherError as error:
                seen = ": ".join(filter(None, (error.message, error.detail.strip())))
                finding = Finding("failed", seen, error.hint or fix)
            except OSError as error:
                finding = Finding("failed", str(error), fix)
        if cause or finding.state == "failed":
            self._causes[name] = cause or name
        self.checks.append(Check(name, finding.state, _one_line(finding.seen), finding.fix))
        if self._on_check:
            self._on_check(self.checks[-1])


def fix_for(said: str, fixes: Mapping[str, str], table: str) -> str:
    """For a scheduler's refusal: the fix whose pattern it matches first."""
    usual = f"`launcher up --dry-run` shows the header; [{table}] in the site profile changes it"
    return next((fix for sign, fix in fixes.items() if re.search(sign, said, re.I)), usual)


def _one_line(text: str) -> str:
    return "; ".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
