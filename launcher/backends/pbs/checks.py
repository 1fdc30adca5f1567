"""What PBS can be asked before a job, and how the probe's job runs there."""

from __future__ import annotations

import re

from launcher.backends import JobState
from launcher.backends.pbs import qstat
from launcher.backends.pbs.script import header as directives
from launcher.config.plan import Plan
from launcher.diagnostics.checklist import Finding, fix_for
from launcher.diagnostics.context import CheckContext
from launcher.errors import RequestError, SchedulerError
from launcher.hosts import CommandResult, Host
from launcher.sites import Site

# PBS would spend most of a minute on trying to copy the output to /dev/null.
SUBMIT = ("qsub", "-f", "-m", "n", "-o", "pbs.out")
_FIXES = {
    r"unknown queue|not enabled|access .*denied": "another --queue; `qstat -Q` lists them",
    r"resource limits": "a shorter --time, less of each, or another --queue; see `qstat -Qf`",
    r"unknown resource": "correct `select`, or `gpus` under [pbs], in the site profile",
    r"account|project": "another --account",
}
# By name, since qsub's answer may have been lost. A job that has just ended makes qdel fail.
_WITHDRAW = """withdraw() {
  local jobs
  jobs=$(qselect -u "$(id -un)" -N "$1") || return
  [ -z "$jobs" ] || qdel $jobs || [ -z "$(qselect -u "$(id -un)" -N "$1" || echo unknown)" ]
}
"""
# In one piece, which neither Ctrl-C nor a broken connection ends before the job is deleted.
_HOLD = """trap '' INT HUP TERM PIPE
cd / && timeout 60 "${@:3}" -h <<<"$2"; code=$?
withdraw "$1" || [ $code != 0 ] || echo still held
exit $code"""


def check_scheduler(context: CheckContext) -> Finding:
    # qstat with no job named would list everyone's.
    done = context.host.run(["qselect", "-N", "launcher"], timeout=30)
    if done.code:
        fix = "wait, or see the site's status page; `qstat -B` tells when it is back"
        return Finding("failed", f"PBS does not answer: {done.complaint}", fix)
    version = re.search(r"pbs_version = (\S+)", context.host.run(["qstat", "--version"]).text)
    return Finding("ok", f"PBS {version[1]} answers" if version else "PBS answers")


def check_account(context: CheckContext) -> Finding:
    return Finding("skipped", "PBS lists no accounts; a site that checks them refuses the header")


def check_header(context: CheckContext) -> Finding:
    plan = context.plan
    script = "\n".join(["#!/bin/bash", *header(plan, context.site), "true"])
    argv = ["bash", "-c", _WITHDRAW + _HOLD, "bash", plan.job_name, script, *SUBMIT]
    done = context.host.run(argv, without=hidden(plan))
    if done.code:
        raise refusal(done)
    job = done.text.partition("\n")[0]
    if "still held" in done.text:
        seen = f"PBS accepts it, but the held job was not deleted: {done.stderr}"
        return Finding("warning", seen, f"qdel {job}")
    seen = f"PBS accepts it (job {job}, held and deleted); only --deep tells if any node fits"
    return Finding("ok", seen)


def header(plan: Plan, site: Site) -> list[str]:
    return directives(plan, site)


def hidden(plan: Plan) -> str:
    return "PBS_DPREFIX|TMPDIR"


def refusal(done: CommandResult) -> RequestError:
    said = re.sub(r"(?m)^qsub: ", "", done.complaint)
    return RequestError("PBS refuses it", detail=said, hint=fix_for(said, _FIXES, "pbs"))


def ask(host: Host, job: str) -> JobState:
    return qstat.job_from(qstat.look_up(host, job))


def withdraw(host: Host, job_name: str) -> None:
    if (done := host.shell(_WITHDRAW + 'withdraw "$1"', job_name)).code:
        raise SchedulerError("qdel failed", detail=done.complaint)
