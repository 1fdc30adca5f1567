"""Runs qstat and parses its output, whose JSON is often malformed."""

from __future__ import annotations

import json
import re
from contextlib import suppress

from launcher.backends.base import JobState
from launcher.errors import SchedulerError
from launcher.hosts import CommandResult, Host
from launcher.state.model import EndReason

Attributes = dict[str, str]
# The exit codes of qstat and qdel for a job that is over, and for one that PBS does not know.
FINISHED = 35
UNKNOWN = 153
# These match a job's id and its attributes by their indentation, in JSON and in plain text.
_JOB = re.compile(r'(?:(?: {8}|\t\t)"([^"]+)":\s*\{|Job Id: (\S+))\s*')
_ATTRIBUTE = re.compile(r'(?: {12}|\t{3})"(\w+)":\s*"?(.*?)"?,?\s*| {4}([\w.]+) = (.*)')
_END_REASONS: dict[str, EndReason] = {
    "-29": "walltime",
    "-27": "memory",
    "-26": "memory",
    "-14": "node-failure",
    "-20": "node-failure",
}
_UNSCHEDULABLE = r"Can Never Run|job held, too many failed attempts"


def look_up(host: Host, job: str) -> Attributes:
    """Returns a job's attributes, or {} if PBS has forgotten it. May raise SchedulerError."""
    history: list[str] = []
    result = host.run(["qstat", "-f", "-F", "json", job])
    if result.code == FINISHED:
        history = ["-x"]
        result = host.run(["qstat", *history, "-f", "-F", "json", job])
    if (found := attributes_in(result, job)) is None and result.code in (0, 2):
        # PBS before version 14 has no JSON output.
        result = host.run(["qstat", *history, "-f", "-w", job])
        found = attributes_in(result, job)
    if found is None:
        raise SchedulerError("qstat failed", detail=result.stderr.strip() or result.error_text)
    return found


def attributes_in(result: CommandResult, job: str) -> Attributes | None:
    """Returns a job's attributes from qstat's output.

    The result is empty if PBS says that the job is finished or unknown, and None if the output
    says nothing about the job.
    """
    number = job.partition(".")[0]
    for name, attributes in parse(result.text).items():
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
    end_reason = _END_REASONS.get(attributes.get("Exit_status", ""))
    if not end_reason and (attributes.get("substate") == "91" or "terminated" in comment):
        end_reason = "cancelled"
    moved_and_over = state == "M" and attributes.get("substate") in ("91", "92", "93")
    if state in ("F", "X") or moved_and_over:
        status = attributes.get("Exit_status")
        reason = f"exit status {status}" if status else ""
        # A login shell adds 128 to the signal's number, and PBS itself adds 256.
        return JobState("ended", reason, end_reason, script_killed=status in ("137", "265"))
    if state in ("Q", "H", "W", "T", "M"):
        reason = comment.removeprefix("Not Running: ") or ("held" if state == "H" else "")
        return JobState("queued", reason, unschedulable=bool(re.match(_UNSCHEDULABLE, comment)))
    return JobState("running", state, end_reason)
