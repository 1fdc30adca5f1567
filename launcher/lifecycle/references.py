"""Finds the clusters that a user means by `NAME`, `NAME/N` or a job id."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.plan import check_name
from launcher.errors import AccessError, ClusterError, ConfigError, suggest
from launcher.lifecycle.discover import find
from launcher.lifecycle.request import resolve_request
from launcher.lifecycle.runs import Found
from launcher.util.progress import log

_NAMES_SUGGESTED = 8
_FORMS = "NAME, NAME/N for its run number N, or a job id from `launcher ls`"


@dataclass(frozen=True)
class Reference:
    """What a text may stand for. `1234` may be a name or a job id, so it sets both."""

    name: str = ""
    run: int | None = None
    job: str = ""

    @classmethod
    def parse(cls, text: str) -> Reference:
        """Raises ConfigError if `text` can stand for no cluster."""
        if re.fullmatch(r"[0-9]+(\.[A-Za-z0-9_.-]+)?", text):
            return cls(name=text, job=text)
        before, slash, after = text.partition("/")
        if not slash:
            check_name(text)
            return cls(name=text)
        if re.fullmatch(r"[0-9]{1,9}", after):
            check_name(before)
            return cls(name=before, run=int(after))
        if re.fullmatch(r"[a-z0-9-]+/[a-z][a-z0-9-]*", text):  # a job id on Kubernetes
            return cls(name=after, job=text)
        raise ConfigError(f"{text!r} cannot name a cluster", hint=_FORMS)


def candidates(text: str | None, site: str | Path | None, **place: Any) -> list[Found]:
    """The clusters that `text` may mean, oldest first. There is at least one.

    A name gives its latest run at each site, and None gives those of every name. Raises
    ClusterError if nothing matches, or if a run's number or a job id matches several.
    """
    reference = Reference() if text is None else Reference.parse(text)
    if reference.run is not None:
        found = _by_run(reference, site, place)
    elif reference.job:
        found = _by_job(reference, site, place)
    else:
        found = find(site, text, ended=None if text else 1, **place)
    if found:
        return found
    names = [each.store.plan.name for each in find(site, None, **place)] if text else []
    if not names:
        message = f"there is no cluster {text!r}" if text else "there is no cluster"
        raise ClusterError(message, hint="launcher up; or --site, to look elsewhere")
    if reference.job:
        hint = "`launcher ls --all` shows the job ids; or --site, to look elsewhere"
        raise ClusterError(f"there is no cluster {text!r}, and none has that job id", hint=hint)
    hint = suggest(reference.name, names[-_NAMES_SUGGESTED:])
    raise ClusterError(f"there is no cluster {reference.name!r}", hint=hint)


def _by_run(reference: Reference, site: str | Path | None, place: dict[str, Any]) -> list[Found]:
    numbers: set[int] = set()

    def choose(runs: list[Found]) -> list[Found]:
        numbers.update(each.run for each in runs)
        return [each for each in runs if each.run == reference.run]

    name = reference.name
    found = find(site, name, earlier=True, choose=choose, **place)
    if numbers and not found:
        raise ClusterError(
            f"{name} has no run {reference.run}",
            detail=f"its latest run is {name}/{max(numbers)}",
            hint=f"`launcher ls {name}` lists its runs; or --site, to look elsewhere",
        )
    _require_unique(found, f"{name}/{reference.run}", hint="add --site, or give the job id")
    return found


def _by_job(reference: Reference, site: str | Path | None, place: dict[str, Any]) -> list[Found]:
    job = reference.job
    unreachable: set[str] = set()

    def with_job(runs: list[Found]) -> list[Found]:
        return [each for each in runs if _has_job(each, job, unreachable)]

    if reference.name != job:  # the id has the name in it, and all runs of that name share it
        if "namespace" in resolve_request(site, **place).caps.options:
            place = {**place, "namespace": place.get("namespace") or job.partition("/")[0]}
        return find(site, reference.name, choose=with_job, **place)

    def named(runs: list[Found]) -> list[Found]:
        return [each for each in runs if each.is_latest and each.store.plan.name == job]

    found = find(
        site, None, earlier=True, choose=lambda runs: named(runs) or with_job(runs), **place
    )
    if named(found):
        return find(site, job, **place)
    _require_unique(found, f"the job id {job}", hint="name one as NAME/N, or add --site")
    return found


def _has_job(found: Found, job: str, unreachable: set[str]) -> bool:
    """Whether a cluster has this job. A host that does not answer is added to `unreachable`."""
    store = found.store
    ids: list[str] = []
    if found.entry and found.final:
        ids = [found.final.job, *found.entry.jobs]
    elif store.ssh not in unreachable:
        try:
            ids = store.job_ids()
        except AccessError as error:
            unreachable.add(store.ssh)
            log.warning("%s, so its jobs were not searched", error.message)
        except OSError as error:
            log.warning("%s is left out: %s", store.location, error)
    # PBS puts its server's name after the number, and people leave that out.
    return any(each == job or each.startswith(f"{job}.") for each in ids)


def _require_unique(found: list[Found], what: str, hint: str) -> None:
    if len(found) > 1:
        lines = [
            f"{each.numbered_name} on {each.store.plan.site}, in {each.store.location}"
            for each in found
        ]
        raise ClusterError(f"{what} matches several clusters", detail="\n".join(lines), hint=hint)
