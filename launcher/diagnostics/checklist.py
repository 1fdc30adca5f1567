"""Runs checks in order, and skips those that depend on a check that failed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from launcher.errors import LauncherError

CheckState = Literal["ok", "warning", "failed", "skipped"]
_MAX_FINDINGS_SHOWN = 3


class Check(msgspec.Struct, frozen=True):
    """The result of one check of `doctor`.

    Attributes:
        name: What was checked.
        state: `ok`, `warning`, `failed` or `skipped`.
        seen: What was found, or why the check was skipped.
        fix: What to try. Every warning and failure has one.
    """

    name: str
    state: CheckState
    seen: str
    fix: str = ""


class Finding(NamedTuple):
    """What a check returns: a Check without its name."""

    state: CheckState
    seen: str
    fix: str = ""


@dataclass(frozen=True)
class NamedCheck:
    """A check that has not been run yet.

    Attributes:
        name: The name under which its result is shown.
        run: The function that performs it.
        after: The checks that it depends on. It is skipped if one of them failed.
        fix: What to suggest if `run` raises an error that has no hint of its own.
    """

    name: str
    run: Callable[[], Finding]
    after: Sequence[str] = ()
    fix: str = "run it again; if it keeps failing, show it to the site's support"


def run_checks(
    checks: Iterable[NamedCheck], on_check: Callable[[Check], None] | None = None
) -> list[Check]:
    """Runs each check, and passes its result to `on_check` before starting the next."""
    results = []
    # Maps each check that failed, or was skipped because of a failure, to the check that failed.
    causes: dict[str, str] = {}
    for check in checks:
        cause = next((causes[name] for name in check.after if name in causes), "")
        finding = Finding("skipped", f"the {cause} check failed") if cause else _finding_of(check)
        if cause or finding.state == "failed":
            causes[check.name] = cause or check.name
        result = Check(check.name, finding.state, _one_line(finding.seen), finding.fix)
        results.append(result)
        if on_check:
            on_check(result)
    return results


def worst_of(findings: Iterable[tuple[str, Finding]]) -> Finding:
    """Takes what was found for each of several nodes or jobs, and returns the worst with names."""
    subjects: dict[Finding, list[str]] = {}
    for subject, finding in findings:
        subjects.setdefault(finding, []).append(subject)
    order = ("failed", "warning", "ok", "skipped")
    worst = min(subjects, key=lambda finding: order.index(finding.state))
    if worst.state == "skipped":
        return worst
    lines = [
        f"{', '.join(names)}: {finding.seen}"
        for finding, names in subjects.items()
        if finding.state == worst.state
    ]
    shown = lines[:_MAX_FINDINGS_SHOWN]
    if len(lines) > len(shown):
        shown.append(f"and {len(lines) - len(shown)} more")
    return worst._replace(seen="; ".join(shown))


def fix_for(error_text: str, fixes: Mapping[str, str], table: str) -> str:
    """Returns the fix for the first pattern in `fixes` that matches a scheduler's error.

    If none matches, it points the user to `table` in the site profile.
    """
    for pattern, fix in fixes.items():
        if re.search(pattern, error_text, re.IGNORECASE):
            return fix
    return f"`launcher up --dry-run` shows the header; [{table}] in the site profile changes it"


def _finding_of(check: NamedCheck) -> Finding:
    try:
        return check.run()
    except LauncherError as error:
        seen = ": ".join(filter(None, (error.message, error.detail.strip())))
        return Finding("failed", seen, error.hint or check.fix)
    except OSError as error:
        return Finding("failed", str(error), check.fix)


def _one_line(text: str) -> str:
    return "; ".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
