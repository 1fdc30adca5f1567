"""The checks of this machine or of a batch site, in their order."""

from __future__ import annotations

from functools import partial

from launcher.backends import backend_name, batch
from launcher.backends.base import loading_modules, refuse_options
from launcher.checkup import nodes, pbs, slurm, slurm_policy
from launcher.checkup.checklist import Checklist, Finding
from launcher.checkup.probe import Probe, Scheduler
from launcher.checkup.storage import Storage
from launcher.checkup.subject import ENVIRONMENT_FIX, REQUEST_FIX, Subject
from launcher.settings import KUBERNETES_ONLY, Request

_SCHEDULERS: dict[str, Scheduler] = {"slurm": slurm, "pbs": pbs}


def examine(request: Request, deep: bool, checklist: Checklist) -> None:
    refuse_options(request, f"on {request.site.name}, which is not Kubernetes", *KUBERNETES_ONLY)
    subject, run = Subject(request), checklist.run
    scheduler, storage = _SCHEDULERS.get(str(request.site.backend)), Storage(subject)
    if scheduler:
        run("login", partial(_check_login, subject))
        run("scheduler", partial(scheduler.check_scheduler, subject), ["login"])
    run("request", subject.check_request, fix=REQUEST_FIX)
    if scheduler and backend_name(request) == request.site.backend:  # not inside a job
        run("account", partial(scheduler.check_account, subject), ["scheduler", "request"])
        run("header", partial(scheduler.check_header, subject), ["account"])
        if scheduler is slurm:
            run("policy", partial(slurm_policy.check_policy, subject), ["header"])
    if request.site.modules:
        run("modules", partial(_check_modules, subject), ["login"])
    if storage.has_workspaces:
        run("workspace", storage.check_workspace, ["login"])
    run("folder", storage.check_folder, ["login", "workspace"])
    run("environment", subject.check_environment, ["login", "workspace"], ENVIRONMENT_FIX)
    run("space", storage.check_space, ["folder", "environment"])
    run("quota", storage.check_quota, ["folder", "environment"])
    run("apptainer", partial(_check_apptainer, subject), ["environment"])
    if not deep:
        return

    probe = Probe(subject, storage, scheduler)
    run("job", probe.run, ["scheduler", "request", "header", "folder", "environment"])
    if scheduler:
        run("shared", probe.check_shared, ["job"])

    def wanted(_: nodes.Report) -> nodes.Wanted:
        return nodes.Wanted(subject.site, subject.plan.resources, subject.environment)

    for name, judge in nodes.JUDGES.items():
        # The nodes that did report are worth hearing, even if others did not.
        after = [] if probe.reports else ["job", "shared"]
        run(name, partial(nodes.judge_all, judge, probe.reports, wanted), after)


def _check_login(subject: Subject) -> Finding:
    who = subject.host.must('echo "$(id -un 2>/dev/null) on $HOSTNAME"').decode(errors="replace")
    batch.require_scheduler(subject.request)
    return Finding("ok", who.strip() + (subject.host.ssh and f", through ssh {subject.host.ssh}"))


def _check_modules(subject: Subject) -> Finding:
    done = subject.host.shell(loading_modules(subject.site))
    if not done.code:
        return Finding("ok", " ".join(subject.site.modules))
    fix = "correct `modules` in the site profile; --deep tells if the nodes have them"
    return Finding("warning", f"they do not load here: {done.complaint}", fix)


def _check_apptainer(subject: Subject) -> Finding:
    wished = subject.source.spec and not subject.request.options.format
    is_sif = subject.environment.format == "sif"
    if not is_sif and not (wished and subject.site.format == "sif"):
        return Finding("skipped", "only a SIF needs it")
    script = 'program=$(type -P apptainer || type -P singularity) || exit; "$program" --version'
    done = subject.host.shell(f"{loading_modules(subject.site)}\n{script}")
    if is_sif and not done.code:
        return Finding("ok", done.text)
    fix = "load it through `modules` in the site profile, or --format pack"
    if not is_sif:
        return Finding("warning", "there is none here, so the nodes get a tarball", fix)
    said = done.stderr.strip() or "there is none here"
    return Finding("warning", f"{said}; --deep tells if the nodes have it", fix)
