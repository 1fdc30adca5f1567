"""Runs qstat and parses its output, whose JSON is often malformed."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from launcher.backends.base import JobState
from launcher.errors import SchedulerError
from launcher.hosts import CommandResult, Host
from launcher.node.protocol.patterns import first_match
from launcher.node.protocol.restarts import EndReason

Attributes = dict[str, str]
# The exit codes of qstat and qdel for a job that is over, and for one that PBS does not know.
FINISHED = 35
UNKNOWN = 153
# These match a job's id and its attributes by their indentation, in JSON and in plain text.
_JOB = re.compile(r'(?:(?: {8}|\t\t)"([^"]+)":\s*\{|Job Id: (\S+))\s*')
_ATTRIBUTE = re.compile(r'(?: {12}|\t{3})"(\w+)":\s*"?(.*?)"?,?\s*| {4}([\w.]+) = (.*)')
_SUMMARY = ("Exit_status", "substate", "comment")
# Without job history, what PBS has written to the job's output is all that tells why it ended.
END_REASONS: dict[str, EndReason] = {
    "=>> PBS: job killed: walltime|^ *Exit_status = -29$": "walltime",
    "^( *comment = .* and )?terminated by Scheduler@": "preempted",
    "=>> PBS: job killed: node [0-9]+ .*requested job die|^ *Exit_status = -(14|20)$": (
        "node-failure"
    ),
    "=>> PBS: job killed: .*mem |^Cgroup mem(ory|sw) limit exceeded|^ *Exit_status = -2[67]$": (
        "memory"
    ),
    "^terminated by [^ ]+@|^ *comment = .* and terminated|^ *substate = 91$": "cancelled",
}
NEVER_STARTS = {"^(Can Never Run|job held, too many failed attempts)": ""}


def look_up(host: Host, job: str) -> Attributes:
    """Returns a job's attributes, or {} if PBS has forgotten it. May raise SchedulerError."""
    return look_up_all(host, [job])[job]


def look_up_all(host: Host, jobs: Sequence[str]) -> dict[str, Attributes]:
    """Does the same for several jobs, with a second call only for those in PBS's history."""
    found, result = _ask(host, jobs)
    finished = [job for job in jobs if _is_said_of(job, r"\S* Job has finished", result)]
    return found | _ask(host, finished, "-x")[0] if finished else found


def _ask(
    host: Host, jobs: Sequence[str], *history: str
) -> tuple[dict[str, Attributes], CommandResult]:
    # PBS before version 14 has no JSON output.
    for style in (("-F", "json"), ("-w",)):
        result = host.run(["qstat", *history, "-f", *style, *jobs])
        listed = parse(result.text)
        found = {job: attributes_in(result, job, listed) for job in jobs}
        known = {job: attributes for job, attributes in found.items() if attributes is not None}
        if len(known) == len(found):
            return known, result
        if result.code not in (0, 2):
            break
    raise SchedulerError("qstat failed", detail=result.stderr.strip() or result.error_text)


def _is_said_of(job: str, words: str, result: CommandResult) -> bool:
    return bool(re.search(rf"\b{re.escape(job.partition('.')[0])}\b{words}", result.stderr))


def attributes_in(
    result: CommandResult, job: str, listed: dict[str, Attributes] | None = None
) -> Attributes | None:
    """Returns a job's attributes from qstat's output.

    The result is empty if PBS says that the job is finished or unknown, and None if the output
    says nothing about the job. `listed` is that output, if it has been parsed already.
    """
    number = job.partition(".")[0]
    for name, attributes in (listed or parse(result.text)).items():
        if name.partition(".")[0] == number and "job_state" in attributes:
            return {**attributes, "id": name}
    gone = rf"(Unknown Job Id {re.escape(number)}\b|\b{re.escape(number)}\b\S* Job has finished)"
    return {} if result.code in (FINISHED, UNKNOWN) and re.search(gone, result.stderr) else None


def parse(text: str) -> dict[str, Attributes]:
    """Returns each job's attributes by its id. What is not valid JSON is read line by line."""
    with suppress(ValueError, AttributeError):
        jobs = json.loads(text, strict=False).get("Jobs", {})
        return {name: {key: str(value) for key, value in job.items()} for name, job in jobs.items()}
    found: dict[str, Attributes] = {}
    current: Attributes = {}
    for line in text.split("\n"):
        if match := _JOB.fullmatch(line):
            current = found[match[1] or match[2]] = {}
        elif match := _ATTRIBUTE.fullmatch(line):
            current.setdefault(match[1] or match[3], match[2] or match[4] or "")
    return found


def job_from(attributes: Attributes) -> JobState:
    """Converts a job's attributes to its state. A job with no attributes has ended."""
    state = attributes.get("job_state", "F")
    comment = attributes.get("comment", "")
    moved_and_over = state == "M" and attributes.get("substate") in ("91", "92", "93")
    if state in ("F", "X") or moved_and_over:
        status = attributes.get("Exit_status")
        reason = f"exit status {status}" if status else ""
        # A login shell adds 128 to the signal's number, and PBS itself adds 256.
        found = JobState("ended", reason, script_killed=status in ("137", "265"))
    elif state in ("Q", "H", "W", "T", "M"):
        reason = comment.removeprefix("Not Running: ") or ("held" if state == "H" else "")
        is_hopeless = first_match(NEVER_STARTS, comment) is not None
        found = JobState("queued", reason, unschedulable=is_hopeless)
    else:
        found = JobState("running", state)
    return dataclasses.replace(
        found,
        job_id=attributes.get("id", ""),
        name=attributes.get("Job_Name", ""),
        summary="\n".join(f"{key} = {attributes[key]}" for key in _SUMMARY if key in attributes),
    )
