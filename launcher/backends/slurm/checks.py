"""What Slurm can be asked before a job, and how the probe's job runs there."""

from __future__ import annotations

import re

from launcher.backends import JobState
from launcher.backends.slurm.outage import outage
from launcher.backends.slurm.scheduler import VERDICTS, call, hidden_from_sbatch, state_of
from launcher.backends.slurm.script import header as directives
from launcher.config.plan import Plan
from launcher.diagnostics.checklist import Finding, fix_for
from launcher.diagnostics.context import CheckContext
from launcher.errors import RequestError
from launcher.hosts import CommandResult, Host
from launcher.sites import Site

SUBMIT = ("sbatch", "--parsable", "--chdir=/", "--output=/dev/null")
_NEVER = r"Partition(TimeLimit|NodeLimit|Config)|Invalid(Account|QOS)|\w+Max(Cpu|Node)PerJobLimit"
_LESS = "fewer --nodes, --cpus or --gpus, less --memory, or another --partition"
_FIXES = {
    r"invalid account": "another --account, or a --partition that yours may use",
    r"invalid partition|no partition": "another --partition; `sinfo -s` lists them",
    r"time limit": "a shorter --time, or another --partition",
    r"qos|assoc": "less of each, or another --account; `sacctmgr show qos` has the limits",
    r"node configuration|node count|processors|cpu count|memory specification|gres\)": _LESS,
    r"access/permission denied|not permitted": "another --partition or --account",
    r"mem-per-cpu": 'memory = "per-cpu" under [slurm] in the site profile',
    r"gpus-per-task": 'gpus = "one-per-task" under [slurm] in the site profile',
}


def check_scheduler(context: CheckContext) -> Finding:
    host = context.host
    done = host.run(["scontrol", "ping"], timeout=30)
    if not re.search(r"\bUP\b", done.text):
        fix = "wait, or see the site's status page; `scontrol ping` tells when it is back"
        said = re.sub(r"(?m)^\*.*", "", done.complaint)
        return Finding("failed", f"Slurm does not answer: {said}", fix)
    return Finding("ok", f"{call(host, 'sbatch', '--version').strip()} answers")


def check_account(context: CheckContext) -> Finding:
    host, account = context.host, account_of(context)
    if enforced(host) == "none":
        return Finding("ok", "this Slurm enforces no accounts")
    show = ("sacctmgr", "--noheader", "--parsable2", "show", "user", user_of(host), "withassoc")
    done = host.run([*show, "format=Account,DefaultAccount"], timeout=30)
    if done.code:
        return Finding("skipped", f"sacctmgr does not tell: {done.complaint}")
    rows = [line.split("|") for line in done.text.splitlines() if "|" in line]
    yours = sorted({row[0] for row in rows if row[0]})
    if not yours:
        return Finding("failed", "you are in no account", "ask the site to add you to one")
    chosen = account or rows[0][1]
    others = [name for name in yours if name != chosen.lower()]
    if others == yours:
        seen = f"you are not in the account {chosen}" if chosen else "you have no default account"
        return Finding("failed", seen, "--account " + " or ".join(yours))
    seen = chosen if account else f"{chosen}, your default"
    return Finding("ok", seen + (f"; you also have {', '.join(others)}" if others else ""))


def check_header(context: CheckContext) -> Finding:
    script = "\n".join(["#!/bin/bash", *header(context.plan, context.site), "true"])
    argv = ["bash", "-c", 'exec "$@" <<<"$0"', script, *SUBMIT, "--test-only"]
    done = context.host.run(argv, without=f"{hidden(context.plan)}|SLURM_TIME_FORMAT")
    if done.code:
        if "node configuration is not available" in done.complaint and (
            why := outage(context.host, partition_of(context), context.plan.resources)
        ):
            fix = "fewer --nodes, another --partition, or wait; `sinfo -R` has the reasons"
            return Finding("warning", f"Slurm would keep it waiting: {why}", fix)
        raise refusal(done)
    start = re.search(r"to start at (\S+)T(\d+:\d+)", done.stderr)
    seen = "Slurm accepts it" + (f", and expects a start by {start[1]} {start[2]}" if start else "")
    remarks = [line for line in done.stderr.splitlines() if "warning" in line.lower()]
    if remarks:
        fix = "other options, or `directives` and `drop` under [slurm] in the site profile"
        return Finding("warning", "\n".join([seen, *remarks]), fix)
    return Finding("ok", seen)


def header(plan: Plan, site: Site) -> list[str]:
    return directives(plan, site.slurm)


def hidden(plan: Plan) -> str:
    return hidden_from_sbatch(plan.resources)


def refusal(done: CommandResult) -> RequestError:
    said = re.sub(r"(?m)^sbatch: (error: )?", "", done.complaint)
    return RequestError("Slurm refuses it", detail=said, hint=fix_for(said, _FIXES, "slurm"))


def ask(host: Host, job: str) -> JobState:
    state, reason = state_of(host, job)
    if state in ("PENDING", "CONFIGURING"):
        return JobState("queued", reason, unschedulable=bool(re.fullmatch(_NEVER, reason)))
    if state and state not in VERDICTS:
        return JobState("running")
    return JobState("ended", state, VERDICTS.get(state, ""))


def withdraw(host: Host, job_name: str) -> None:
    mine = (f"--user={user_of(host)}", f"--name={job_name}")
    call(host, "scancel", "--quiet", *mine)


def enforced(host: Host) -> str:
    """What Slurm holds jobs to, of all that its accounts say. Empty if it does not tell."""
    settings = host.run(["scontrol", "show", "config"]).text
    found = re.search(r"^AccountingStorageEnforce *= *(\S*)", settings, re.M)
    return found[1] if found else ""


def account_of(context: CheckContext) -> str:
    named = context.plan.resources.account or context.host.environ.get("SBATCH_ACCOUNT")
    return named or directive(context, "account")


def partition_of(context: CheckContext) -> str:
    """Empty for Slurm's default."""
    named = directive(context, "partition") or context.plan.resources.partition
    return named or context.host.environ.get("SBATCH_PARTITION", "")


def directive(context: CheckContext, option: str) -> str:
    """The value that the profile's own directives give an option."""
    found = re.findall(rf"--{option}[= ](\S+)", " ".join(context.site.slurm.directives))
    return str(found[-1]) if found else ""


def user_of(host: Host) -> str:
    return host.check_output("id -un").decode().strip()
