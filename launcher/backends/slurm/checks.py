"""The checks that `doctor` makes of Slurm before any job runs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from launcher.backends.slurm.accounts import Asking, enforced_limits
from launcher.backends.slurm.commands import Client
from launcher.backends.slurm.outage import outage
from launcher.backends.slurm.policy import check_policy
from launcher.backends.slurm.script import directives
from launcher.backends.slurm.variables import hidden_from_sbatch
from launcher.diagnostics.checklist import Finding, NamedCheck, fix_for
from launcher.diagnostics.context import CheckContext

_TEST_ONLY = ("sbatch", "--parsable", "--chdir=/", "--output=/dev/null", "--test-only")
_SMALLER_JOB = "fewer --nodes, --cpus or --gpus, less --memory, or another --partition"
_FIXES = {
    r"invalid account": "another --account, or a --partition that yours may use",
    r"invalid partition|no partition": "another --partition; `sinfo -s` lists them",
    r"time limit": "a shorter --time, or another --partition",
    r"qos|assoc": "fewer resources, or another --account; `sacctmgr show qos` has the limits",
    r"node configuration|node count|processors|cpu count|memory specification|gres\)": _SMALLER_JOB,
    r"access/permission denied|not permitted": "another --partition or --account",
    r"mem-per-cpu": 'memory = "per-cpu" under [slurm] in the site profile',
    r"gpus-per-task": 'gpus = "one-per-task" under [slurm] in the site profile',
}


def service_checks(context: CheckContext) -> Iterator[NamedCheck]:
    yield NamedCheck("scheduler", partial(check_scheduler, context), after=["login"])


def request_checks(context: CheckContext) -> Iterator[NamedCheck]:
    yield NamedCheck("account", partial(check_account, context), after=["scheduler", "request"])
    yield NamedCheck("header", partial(check_header, context), after=["account"])
    yield NamedCheck("policy", lambda: check_policy(_asking(context)), after=["header"])


def check_scheduler(context: CheckContext) -> Finding:
    host = context.host
    result = host.run(["scontrol", "ping"], timeout=30)
    if not re.search(r"\bUP\b", result.text):
        fix = "wait, or see the site's status page; `scontrol ping` shows when it is back"
        message = re.sub(r"(?m)^\*.*", "", result.error_text)
        return Finding("failed", f"Slurm does not answer: {message}", fix)
    return Finding("ok", f"{Client(host).call('sbatch', '--version').strip()} answers")


def check_account(context: CheckContext) -> Finding:
    host = context.host
    account = _asking(context).account
    if enforced_limits(host) == "none":
        return Finding("ok", "this Slurm enforces no accounts")
    show = ("sacctmgr", "--noheader", "--parsable2", "show", "user", host.user_name(), "withassoc")
    result = host.run([*show, "format=Account,DefaultAccount"], timeout=30)
    if result.code:
        return Finding("skipped", f"sacctmgr failed: {result.error_text}")
    rows = [line.split("|") for line in result.text.splitlines() if "|" in line]
    yours = sorted({row[0] for row in rows if row[0]})
    if not yours:
        return Finding(
            "failed", "you are not a member of any account", "ask the site to add you to one"
        )
    chosen = account or rows[0][1]
    others = [name for name in yours if name != chosen.lower()]
    if chosen.lower() not in yours:
        seen = f"you are not in the account {chosen}" if chosen else "you have no default account"
        return Finding("failed", seen, "--account " + " or ".join(yours))
    seen = chosen if account else f"{chosen}, your default"
    return Finding("ok", seen + (f"; you also have {', '.join(others)}" if others else ""))


def check_header(context: CheckContext) -> Finding:
    """Tests the job's directives with `sbatch --test-only`."""
    header = directives(context.plan, context.site)
    script = "\n".join(["#!/bin/bash", *header, "true"])
    argv = ["bash", "-c", 'exec "$@" <<<"$0"', script, *_TEST_ONLY]
    hidden = f"{hidden_from_sbatch(context.plan.resources)}|SLURM_TIME_FORMAT"
    result = context.host.run(argv, without=hidden)
    if result.code:
        if "node configuration is not available" in result.error_text:
            reason = outage(context.host, _asking(context).partition, context.plan.resources)
            if reason:
                fix = "fewer --nodes, another --partition, or wait; `sinfo -R` has the reasons"
                return Finding("warning", f"Slurm would keep it waiting: {reason}", fix)
        message = re.sub(r"(?m)^sbatch: (error: )?", "", result.error_text)
        return Finding("failed", f"Slurm refuses it: {message}", fix_for_refusal(message))
    start = re.search(r"to start at (\S+)T(\d+:\d+)", result.stderr)
    seen = "Slurm accepts it" + (f", and expects a start by {start[1]} {start[2]}" if start else "")
    warnings = [line for line in result.stderr.splitlines() if "warning" in line.lower()]
    if warnings:
        fix = "other options, or `directives` and `drop` under [slurm] in the site profile"
        return Finding("warning", "\n".join([seen, *warnings]), fix)
    return Finding("ok", seen)


def fix_for_refusal(error_text: str) -> str:
    """Returns what to try when sbatch rejects a job with this message."""
    return fix_for(error_text, _FIXES, "slurm")


def _asking(context: CheckContext) -> Asking:
    return Asking(context.host, context.site, context.plan.resources)
