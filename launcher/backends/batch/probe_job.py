"""The short job of --deep: gets it to the nodes, collects their reports, and clears up."""

from __future__ import annotations

import os
import re
import secrets
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from launcher.backends import JobState
from launcher.backends.base import loading_modules
from launcher.backends.slurm.scheduler import outside_any_job
from launcher.config.plan import Plan
from launcher.diagnostics.checklist import Finding
from launcher.diagnostics.context import CheckContext
from launcher.diagnostics.node_checks import Report
from launcher.diagnostics.storage import Storage
from launcher.errors import LauncherError, RequestError, SchedulerError
from launcher.hosts import CommandResult, Host, transfer
from launcher.sites import Partition, Site
from launcher.staging import node_bundle
from launcher.util import paths
from launcher.util.progress import log
from launcher.util.units import counted

_WALLTIME = 60
_CANCEL_SECONDS = 40
_SILENT_SECONDS = 120
_SCRIPTS = (
    *("probe.sh", "probe-job.sh", "probe-notes.sh"),
    *("folders.sh", "stage.sh", "once.sh", "variables.sh"),
)
_SMALLER = "--nodes 1, less of each, or another --partition"


class Scheduler(Protocol):
    @property
    def SUBMIT(self) -> tuple[str, ...]: ...
    def check_scheduler(self, context: CheckContext) -> Finding: ...
    def check_account(self, context: CheckContext) -> Finding: ...
    def check_header(self, context: CheckContext) -> Finding: ...
    def header(self, plan: Plan, site: Site) -> list[str]: ...
    def refusal(self, done: CommandResult) -> RequestError: ...
    def ask(self, host: Host, job: str) -> JobState: ...
    def withdraw(self, host: Host, job_name: str) -> None: ...
    def hidden(self, plan: Plan) -> str:
        """The variables that must not reach the submit command."""


class Probe:
    def __init__(
        self, context: CheckContext, storage: Storage, scheduler: Scheduler | None
    ) -> None:
        self._context, self._storage, self._scheduler = context, storage, scheduler
        self._host, self._site = context.host, context.site
        self.reports: list[Report] = []
        self._given: list[str] = []  # the job's nodes, as the first of them saw it
        self._started = False

    def run(self) -> Finding:
        plan = self._plan()
        # Without a workspace there is no site folder, and allocating one would leave it behind.
        self._base = self._storage.nearest or paths.home(self._host.environ)
        # One level down, so that an installation that is cut short is removed too.
        self._folder = folder = self._base / f".launcher-doctor-{secrets.token_hex(4)}/job"
        ranks = range(plan.resources.nodes)
        try:
            transfer.install(self._host, folder, self._files(plan))
            if plan.queued and self._scheduler:
                name, job = self._queue(self._scheduler, plan)
            else:
                name, job = "the probe", self._run_here()
            wanted = ["started", "given", *(f"report.{rank}" for rank in ranks)]
            started, given, *reports = self._host.read(*(folder / file for file in wanted))
            said = self._host.tail(folder / "log", 4)
        finally:
            self._remove_folder()
        self._started, self._given = bool(started), os.fsdecode(given or b"").split()
        found = [Report.parse(text.decode(errors="replace")) for text in reports if text]
        self.reports = [report for report in found if report.has("end")]
        return self._outcome(name, job, len(ranks), found, said)

    def check_shared(self) -> Finding:
        heard = {report.node.partition(".")[0] for report in self.reports}
        silent = [node for node in self._given if node.partition(".")[0] not in heard]
        if not self._started or len(self.reports) < len(self._given):
            who = ", ".join(silent) or "the job's first node"
            fix = "name a folder that all nodes share as `scratch` in a profile of your own"
            return Finding("failed", f"{who} wrote nothing to {self._base}", fix)
        if not self._storage.root:
            return Finding("skipped", "there is no workspace yet, so the job ran from your home")
        return Finding("ok", f"each node reads and writes {self._base}")

    def _plan(self) -> Plan:
        plan = self._context.plan
        asked, nodes = plan.resources, plan.resources.nodes
        if not self._scheduler:
            nodes = 1
        elif "nodes" not in self._context.request.explicit_options:
            most = self._site.partitions.get(asked.partition, Partition()).max_nodes
            nodes = min(2, (most or 2) if plan.queued else nodes)
        resources = replace(asked, nodes=nodes, time=_WALLTIME)
        return replace(plan, job_name=f"doctor.{secrets.token_hex(4)}", resources=resources)

    def _files(self, plan: Plan) -> dict[str, bytes]:
        site, asked, folder = self._site, plan.resources, shlex.quote(str(self._folder))
        lines = [
            "#!/bin/bash",
            *(self._scheduler.header(plan, site) if self._scheduler and plan.queued else []),
            f"echo yes >{folder}/started && exec >>{folder}/log 2>&1 || exit 125",
            f"[ ! -e {folder}/saved.sh ] || source {folder}/saved.sh",
            loading_modules(site),
            site.prologue,
            f"exec bash {folder}/probe-job.sh\n",
        ]
        settings = node_bundle.shell_settings(
            backend=str(site.backend),
            within=asked.within,
            count=asked.nodes,
            cpus=asked.cpus,
            gpus=asked.gpus,
            ramdisk=site.ramdisk,
            disk=site.disk,
            interface=site.interface,
            shared_folder=self._folder if self._scheduler else "",
        )
        # They are there from the start, since NFS would remember for a while that they were not.
        written = [f"{kind}.{rank}" for kind in ("report", "door") for rank in range(asked.nodes)]
        return {
            **{name: (paths.shipped("scripts") / name).read_bytes() for name in _SCRIPTS},
            **dict.fromkeys(["started", "given", "log", *written], b""),
            "job.sh": os.fsencode("\n".join(lines)),
            "probe.env": os.fsencode(settings),
        }

    def _queue(self, scheduler: Scheduler, plan: Plan) -> tuple[str, JobState]:
        host, folder = self._host, self._folder
        once = ["bash", "-c", 'cd "$0" && exec bash once.sh "$0/submission" "$@"', str(folder)]
        if self._site.backend == "pbs":  # which passes on no variables
            host.check_output('bash "$1/variables.sh" "$1/saved.sh"', folder)
        try:
            argv = [*once, *scheduler.SUBMIT, str(folder / "job.sh")]
            done = host.run(argv, without=scheduler.hidden(plan), timeout=140)
            if done.code or not (number := _job_id(done)):
                error = scheduler.refusal(done)
                error.message += f" for {plan.resources}"
                raise error
            log.info("Submitted job %s: %s. Ctrl-C cancels it", number, plan.resources)
            return f"job {number}", self._await_end(scheduler, number)
        except BaseException:
            try:
                # This waits for a submission that is under way, and forestalls a later one.
                number = _job_id(host.run([*once, "false"], timeout=140))
                scheduler.withdraw(host, plan.job_name)
                for _ in _backing_off(_CANCEL_SECONDS if number else 0):
                    if scheduler.ask(host, number).state == "ended":
                        break
            except LauncherError as error:
                log.warning("the job %s may be left: %s", plan.job_name, error)
            raise

    def _await_end(self, scheduler: Scheduler, number: str) -> JobState:
        told, answered = {""}, time.monotonic()
        for _ in _backing_off(float("inf")):
            try:
                job, answered = scheduler.ask(self._host, number), time.monotonic()
            except SchedulerError:
                if time.monotonic() > answered + _SILENT_SECONDS:
                    raise
                continue
            if job.state == "ended":
                break
            if job.unschedulable:
                raise RequestError(f"job {number} can never run", detail=job.reason, hint=_SMALLER)
            if job.state == "queued" and job.reason not in told:
                log.info("Waiting in the queue: %s", job.reason)
                told.add(job.reason)
        return job

    def _run_here(self) -> JobState:
        """On this machine, or in the allocation that this shell holds."""
        env = outside_any_job() if self._site.backend == "slurm" else None
        argv = ["bash", str(self._folder / "job.sh")]
        with subprocess.Popen(
            argv, env=env, stdin=subprocess.DEVNULL, start_new_session=True
        ) as job:
            try:
                return JobState("ended", f"exit status {job.wait(_WALLTIME)}")
            except subprocess.TimeoutExpired:
                return JobState("ended", "it took over a minute", "walltime")
            finally:
                if job.poll() is None:
                    os.killpg(job.pid, signal.SIGTERM)
                    with suppress(subprocess.TimeoutExpired):
                        job.wait(_CANCEL_SECONDS)
                    job.kill()

    def _remove_folder(self) -> None:
        try:
            self._host.check_output('rm -rf "$1"', self._folder.parent)
        except (OSError, LauncherError) as error:
            log.warning("%s is left: %s", self._folder.parent, error)

    def _outcome(
        self, name: str, job: JobState, count: int, found: list[Report], said: str
    ) -> Finding:
        ran = f"{name} ran on {', '.join(self._given)}"
        if len(self.reports) == count:
            return Finding("ok", ran)
        ended = f"{name} ended ({job.reason})" if job.reason else f"{name} ended"
        if job.end_reason or len(found) > len(self.reports):
            stuck = ", ".join(report.node for report in found if not report.has("end"))
            seen = f"{ended} before {stuck or 'the nodes'} had reported\n{said}"
            return Finding("failed", seen, "run it again; if this stays, tell the site's support")
        if not self._started:
            return Finding("warning", f"{ended} without a word", "see the next check")
        if len(self._given) < count and found:
            seen = f"{ran}, and {counted(count, 'node')} were asked for"
            return Finding(
                "failed", seen, "place under [pbs], or drop under [slurm], in the profile"
            )
        if not found:
            fix = "correct `modules`, `prologue` or `directives` in the site profile"
            return Finding("failed", f"{ended} before it reached the nodes\n{said}", fix)
        return Finding("warning", f"{ran}, and not all reported\n{said}", "see the next check")


def _job_id(done: CommandResult) -> str:
    found = re.findall(r"^(\d+(?:\.[^\s;]+)?)(?:;.*)?$", done.text, re.M)
    return str(found[-1]) if found else ""


def _backing_off(seconds: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + seconds, 0.3
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(pause * 1.4, 15)
