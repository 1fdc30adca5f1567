"""The checks that `doctor` makes of this machine or of a batch site, in their order."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial

from launcher.backends.batch.probe_job import ProbeJob
from launcher.backends.batch.scheduler import Scheduler, jobs_of
from launcher.backends.batch.submission import require_submit_program
from launcher.diagnostics import node_checks
from launcher.diagnostics.all_reduce import check_all_reduce
from launcher.diagnostics.checklist import Finding, NamedCheck, worst_of
from launcher.diagnostics.context import CheckContext
from launcher.diagnostics.storage import StorageChecks
from launcher.errors import LauncherError


def site_checks(context: CheckContext, scheduler: Scheduler | None) -> Iterator[NamedCheck]:
    """`scheduler` is None for this machine."""
    storage = StorageChecks(context)
    if scheduler:
        yield NamedCheck("login", partial(_check_login, context, scheduler))
        yield from scheduler.service_checks(context)
    yield context.request_check()
    if scheduler and not context.request.is_in_allocation:
        yield from _request_checks(context, scheduler)
    if context.site.modules:
        yield NamedCheck("modules", partial(_check_modules, context), after=["login"])
    if storage.has_workspaces:
        yield NamedCheck("workspace", storage.check_workspace, after=["login"])
    yield NamedCheck("folder", storage.check_folder, after=["login", "workspace"])
    yield context.environment_check(after=["login", "workspace"])
    yield NamedCheck("space", storage.check_space, after=["folder", "environment"])
    yield NamedCheck("quota", storage.check_quota, after=["folder", "environment"])
    yield NamedCheck("apptainer", partial(_check_apptainer, context), after=["environment"])
    yield context.gpu_support_check()
    if context.deep:
        yield from _deep_checks(context, storage, scheduler)


def _request_checks(context: CheckContext, scheduler: Scheduler) -> Iterator[NamedCheck]:
    """Yields the scheduler's checks of a job. Each runs on every job that the cluster has."""
    try:
        jobs = jobs_of(context.plan.resources, with_later=True)
    except (LauncherError, OSError):  # the request's own check reports it
        yield from scheduler.request_checks(context)
        return
    checks_by_job = [scheduler.request_checks(context.for_job(job)) for job in jobs.values()]
    for same_check in zip(*checks_by_job, strict=True):
        run = partial(_run_for_each_job, dict(zip(jobs, same_check, strict=True)))
        yield dataclasses.replace(same_check[0], run=run)
    if len(jobs_of(context.plan.resources)) > 1:
        yield NamedCheck("jobs", partial(_check_together, context, scheduler), after=["header"])


def _check_together(context: CheckContext, scheduler: Scheduler) -> Finding:
    jobs = list(jobs_of(context.plan.resources).values())
    scheduler.require_together(context.host, context.site, jobs)
    return Finding("ok", f"no limit is known that keeps its {len(jobs)} jobs from running at once")


def _run_for_each_job(checks: dict[str, NamedCheck]) -> Finding:
    findings = [(job, check.run()) for job, check in checks.items()]
    return worst_of(findings) if len(findings) > 1 else findings[0][1]


def _deep_checks(
    context: CheckContext, storage: StorageChecks, scheduler: Scheduler | None
) -> Iterator[NamedCheck]:
    probe = ProbeJob(context, storage, scheduler)
    needed = ["scheduler", "request", "header", "folder", "environment"]
    yield NamedCheck("job", probe.run, after=needed)
    if scheduler:
        yield NamedCheck("shared", probe.check_shared, after=["job"])
    if scheduler and not context.request.is_in_allocation:
        yield NamedCheck("submit", probe.check_submission, after=["job", "shared"])

    def wanted(_: node_checks.Report) -> node_checks.Wanted:
        plan = context.plan
        return node_checks.Wanted(context.site, plan.resources, context.environment, plan.one_host)

    for name, judge in node_checks.JUDGES.items():
        # The nodes that did report are worth checking, even if others did not.
        after = [] if probe.reports else ["job", "shared"]
        yield NamedCheck(name, partial(node_checks.judge_all, judge, probe.reports, wanted), after)
    after = ["job", "shared", *node_checks.JUDGES]
    yield NamedCheck("all-reduce", partial(check_all_reduce, context), after)


def _check_login(context: CheckContext, scheduler: Scheduler) -> Finding:
    host = context.host
    answer = host.check_output('echo "$(id -un 2>/dev/null) on $HOSTNAME"')
    require_submit_program(scheduler, context.request)
    who = answer.decode(errors="replace").strip()
    return Finding("ok", f"{who}, through ssh {host.ssh}" if host.ssh else who)


def _check_modules(context: CheckContext) -> Finding:
    result = context.host.shell(context.site.load_modules_command())
    if not result.code:
        return Finding("ok", " ".join(context.site.modules))
    fix = "correct `modules` in the site profile; --deep tells if the nodes have them"
    return Finding("warning", f"they do not load here: {result.error_text}", fix)


def _check_apptainer(context: CheckContext) -> Finding:
    site = context.site
    site_chooses = context.source.spec and not context.request.options.format
    is_sif = context.environment.format == "sif"
    if not is_sif and not (site_chooses and site.format == "sif"):
        return Finding("skipped", "only a SIF needs it")
    script = 'program=$(type -P apptainer || type -P singularity) || exit; "$program" --version'
    result = context.host.shell(f"{site.load_modules_command()}\n{script}")
    if is_sif and not result.code:
        return Finding("ok", result.text)
    fix = "load it through `modules` in the site profile"
    if not context.source.needs_container:
        fix += ", or --format pack"
    if not is_sif:
        return Finding("warning", "there is none here, so the nodes get a tarball", fix)
    said = result.stderr.strip() or "there is none here"
    return Finding("warning", f"{said}; --deep tells if the nodes have it", fix)
