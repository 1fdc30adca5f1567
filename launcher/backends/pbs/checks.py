"""The checks that `doctor` makes of PBS before any job runs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from launcher.backends.pbs.script import HIDDEN_FROM_QSUB, directives
from launcher.diagnostics.checklist import Finding, NamedCheck, fix_for
from launcher.diagnostics.context import CheckContext

# Name an output file, because PBS would spend most of a minute trying to copy to /dev/null.
_QSUB = ("qsub", "-f", "-m", "n", "-o", "pbs.out")
_FIXES = {
    r"unknown queue|not enabled|access .*denied": "another --queue; `qstat -Q` lists them",
    r"resource limits": "a shorter --time, fewer resources, or another --queue; see `qstat -Qf`",
    r"unknown resource": "correct `select`, or `gpus` under [pbs], in the site profile",
    r"account|project": "another --account",
}
# Deletes the job by name, since qsub's output may have been lost. qdel fails for a job that has
# just ended, so a failure counts only if the job is still listed.
_WITHDRAW = """withdraw() {
  local jobs
  jobs=$(qselect -u "$(id -un)" -N "$1") || return
  [ -z "$jobs" ] || qdel $jobs || [ -z "$(qselect -u "$(id -un)" -N "$1" || echo unknown)" ]
}
"""
# Submits a held job and deletes it in one script, which survives Ctrl-C and a lost connection.
_HOLD = """trap '' INT HUP TERM PIPE
cd / && timeout 60 "${@:3}" -h <<<"$2"; code=$?
withdraw "$1" || [ $code != 0 ] || echo still held
exit $code"""


def service_checks(context: CheckContext) -> Iterator[NamedCheck]:
    yield NamedCheck("scheduler", partial(check_scheduler, context), after=["login"])


def request_checks(context: CheckContext) -> Iterator[NamedCheck]:
    yield NamedCheck("account", partial(check_account, context), after=["scheduler", "request"])
    yield NamedCheck("header", partial(check_header, context), after=["account"])


def check_scheduler(context: CheckContext) -> Finding:
    # Use qselect, because a bare qstat would list every user's jobs.
    result = context.host.run(["qselect", "-N", "launcher"], timeout=30)
    if result.code:
        fix = "wait, or see the site's status page; `qstat -B` shows when it is back"
        return Finding("failed", f"PBS does not answer: {result.error_text}", fix)
    version = re.search(r"pbs_version = (\S+)", context.host.run(["qstat", "--version"]).text)
    return Finding("ok", f"PBS {version[1]} answers" if version else "PBS answers")


def check_account(context: CheckContext) -> Finding:
    return Finding("skipped", "PBS cannot list accounts; a wrong one fails the header check")


def check_header(context: CheckContext) -> Finding:
    """Tests the job's directives by submitting a held job, as PBS has no dry run."""
    plan = context.plan
    script = "\n".join(["#!/bin/bash", *directives(plan, context.site), "true"])
    argv = ["bash", "-c", _WITHDRAW + _HOLD, "bash", plan.job_name, script, *_QSUB]
    result = context.host.run(argv, without=HIDDEN_FROM_QSUB)
    if result.code:
        message = re.sub(r"(?m)^qsub: ", "", result.error_text)
        return Finding("failed", f"PBS refuses it: {message}", fix_for_refusal(message))
    job = result.text.partition("\n")[0]
    if "still held" in result.text:
        seen = f"PBS accepts it, but the held job was not deleted: {result.stderr}"
        return Finding("warning", seen, f"qdel {job}")
    seen = f"PBS accepts it (job {job}, held and deleted); only --deep shows if a node fits"
    return Finding("ok", seen)


def fix_for_refusal(error_text: str) -> str:
    """Returns what to try when qsub rejects a job with this message."""
    return fix_for(error_text, _FIXES, "pbs")
