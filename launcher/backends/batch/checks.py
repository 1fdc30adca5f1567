"""The checks of this machine or of a batch site, in their order."""

from __future__ import annotations

from functools import partial

from launcher.backends import backend_name
from launcher.backends.base import loading_modules, refuse_options
from launcher.backends.batch.probe_job import Probe, Scheduler
from launcher.backends.batch.queued import require_scheduler
from launcher.backends.pbs import checks as pbs
from launcher.backends.slurm import checks as slurm
from launcher.backends.slurm.policy import check_policy
from launcher.config.options import KUBERNETES_ONLY
from launcher.config.request import Request
from launcher.diagnostics import node_checks
from launcher.diagnostics.checklist import Checklist, Finding
from launcher.diagnostics.context import ENVIRONMENT_FIX, REQUEST_FIX, CheckContext
from launcher.diagnostics.storage import Storage

_SCHEDULERS: dict[str, Scheduler] = {"slurm": slurm, "pbs": pbs}


def examine(request: Request, deep: bool, checklist: Checklist) -> None:
    refuse_options(request, f"on {request.site.name}, which is not Kubernetes", *KUBERNETES_ONLY)
    context, run = CheckContext(request), checklist.run
    scheduler, storage = _SCHEDULERS.get(str(request.site.backend)), Storage(context)
    if scheduler:
        run("login", partial(_check_login, context))
        run("scheduler", partial(scheduler.check_scheduler, context), ["login"])
    run("request", context.check_request, fix=REQUEST_FIX)
    if scheduler and backend_name(request) == request.site.backend:  # not inside a job
        run("account", partial(scheduler.check_account, context), ["scheduler", "request"])
        run("header", partial(scheduler.check_header, context), ["account"])
        if scheduler is slurm:
            run("policy", partial(check_policy, context), ["header"])
    if request.site.modules:
        run("modules", partial(_check_modules, context), ["login"])
    if storage.has_workspaces:
        run("workspace", storage.check_workspace, ["login"])
    run("folder", storage.check_folder, ["login", "workspace"])
    run("environment", context.check_environment, ["login", "workspace"], ENVIRONMENT_FIX)
    run("space", storage.check_space, ["folder", "environment"])
    run("quota", storage.check_quota, ["folder", "environment"])
    run("apptainer", partial(_check_apptainer, context), ["environment"])
    if not deep:
        return

    probe = Probe(context, storage, scheduler)
    run("job", probe.run, ["scheduler", "request", "header", "folder", "environment"])
    if scheduler:
        run("shared", probe.check_shared, ["job"])

    def wanted(_: node_checks.Report) -> node_checks.Wanted:
        return node_checks.Wanted(context.site, context.plan.resources, context.environment)

    for name, judge in node_checks.JUDGES.items():
        # The nodes that did report are worth hearing, even if others did not.
        after = [] if probe.reports else ["job", "shared"]
        run(name, partial(node_checks.judge_all, judge, probe.reports, wanted), after)


def _check_login(context: CheckContext) -> Finding:
    who = context.host.check_output('echo "$(id -un 2>/dev/null) on $HOSTNAME"').decode(
        errors="replace"
    )
    require_scheduler(context.request)
    return Finding("ok", who.strip() + (context.host.ssh and f", through ssh {context.host.ssh}"))


def _check_modules(context: CheckContext) -> Finding:
    done = context.host.shell(loading_modules(context.site))
    if not done.code:
        return Finding("ok", " ".join(context.site.modules))
    fix = "correct `modules` in the site profile; --deep tells if the nodes have them"
    return Finding("warning", f"they do not load here: {done.complaint}", fix)


def _check_apptainer(context: CheckContext) -> Finding:
    wished = context.source.spec and not context.request.options.format
    is_sif = context.environment.format == "sif"
    if not is_sif and not (wished and context.site.format == "sif"):
        return Finding("skipped", "only a SIF needs it")
    script = 'program=$(type -P apptainer || type -P singularity) || exit; "$program" --version'
    done = context.host.shell(f"{loading_modules(context.site)}\n{script}")
    if is_sif and not done.code:
        return Finding("ok", done.text)
    fix = "load it through `modules` in the site profile, or --format pack"
    if not is_sif:
        return Finding("warning", "there is none here, so the nodes get a tarball", fix)
    said = done.stderr.strip() or "there is none here"
    return Finding("warning", f"{said}; --deep tells if the nodes have it", fix)
