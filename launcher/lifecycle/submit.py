"""From a request to a submitted job. Whatever can be refused is, before anything slow is done."""

from __future__ import annotations

import glob
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from launcher.backends import backend_name, get_backend
from launcher.backends.base import refuse_options
from launcher.backends.batch.queued import require_scheduler
from launcher.config.command import check_command
from launcher.config.options import KUBERNETES_ONLY, parse_timeout
from launcher.config.plan import Mount, Plan, Resources
from launcher.config.request import Request
from launcher.errors import ClusterError, ConfigError, RequestError
from launcher.hosts import Host, transfer
from launcher.lifecycle import cluster_index
from launcher.lifecycle.reconcile import reconcile
from launcher.node.attempt import RESERVE
from launcher.node.constants import RAY_NEEDS
from launcher.staging import env_defaults, node_bundle
from launcher.staging.environment import IN_PLACE, Needs, Source
from launcher.staging.s3 import Storage
from launcher.staging.site_folder import SiteFolder
from launcher.staging.workdir import Workdir
from launcher.state.folder_store import FolderStore, check_name, records_in, upcoming
from launcher.util import paths
from launcher.util.files import encode_json
from launcher.util.progress import log
from launcher.util.units import counted, parse_time, show_size, show_time

_IDLE_TIMEOUT, _WARNING_SECONDS = "30m", 120


@dataclass(frozen=True)
class Submission:
    request: Request
    plan: Plan  # still without what only the site can tell
    source: Source
    workdir: Workdir
    variables: Mapping[str, str]
    storage: Storage

    def secrets(self) -> dict[str, object]:
        keys = {"token": secrets.token_hex(32), "key": secrets.token_hex(32)}
        environment = {**self.variables, **self.storage.variables}
        return {**keys, "environment": environment, "storage_ca": self.storage.authority}

    def script(self, record: FolderStore | None = None) -> str:
        if not record:
            root, name = SiteFolder.of(self.request).dry_run_path(), self.plan.name
            record = FolderStore(root / "clusters" / name / "1")
            record = record if self.request.host.ssh else upcoming(record.host, root, name)
        return get_backend(self.plan.backend).render(self.plan, self.request.site, record)

    def prepare(self) -> FolderStore:
        """Builds what is missing and writes the cluster's folder. Nothing is queued yet."""
        site, host, folder = self.request.site, self.request.host, SiteFolder.of(self.request)
        if self.plan.queued:
            require_scheduler(self.request)
        in_place = self.workdir.in_place()
        root = folder.make(self.plan.resources.time)
        self._require_free_name(root)
        self.storage.check()
        artifact = self.source.at_site(root)
        snapshot = self.workdir.send(root)
        record = upcoming(host, root, self.plan.name)
        self._require_free_name(root)  # again, as a build takes a while
        record.plan = plan = replace(
            self.plan,
            created=now(),
            ray=artifact.manifest.ray,
            python=artifact.manifest.python,
            workdir=str(in_place or record.snapshot),
            snapshot=bool(snapshot),
            variables=env_defaults.defaults(site, host, root, self.variables, on_node=True),
            workspace=folder.rules if folder.in_workspace else None,
        )
        files = {
            **node_bundle.for_cluster(record, plan, site, artifact),
            "job.sh": os.fsencode(self.script(record)),
            "secrets.json": encode_json(self.secrets()),
            "plan.json": encode_json(plan),
            **{f"attempts/{n + 1}/reserve": b" " * RESERVE for n in range(plan.max_restarts + 1)},
            "output/": b"",
            "site.json": encode_json(site),
            **({"lease": b""} if plan.lease else {}),
        }
        for later in record.later_attempts():
            script = get_backend(plan.backend).render(later.job_plan, site, later)
            files[f"allocations/{later.number}.sh"] = os.fsencode(script)
        # Making the folder is what takes the name: of two who try at once, one fails.
        if not transfer.install(host, record.folder, files, artifact.path, snapshot):
            raise ClusterError(f"another `up` has just taken the name {plan.name}")
        cluster_index.remember(record)
        if not host.glob(artifact.path.parent, glob.escape(artifact.path.name)):
            self.source.at_site(root)  # `gc` took it just before our folder could say no
        return record

    def _require_free_name(self, root: Path) -> None:
        name = self.plan.name
        for earlier in records_in(self.request.host, root, name):
            if not (status := reconcile(earlier)).ending:
                raise ClusterError(
                    f"there is a cluster named {name} already ({status.state})",
                    hint=f"another --name, or launcher down {name}",
                )


def plan_cluster(
    request: Request,
    *,
    name: str | None,
    command: Sequence[str],
    workdir: str | Path | None,
    setenv: Mapping[str, str],
    mounts: Sequence[str],
    timeline: bool,
    auth: bool,
    dry_run: bool,
    lease: str = "never",
) -> Submission:
    site, host = request.site, request.require_host()
    check_command(command, setenv)
    stem = _stem(command, letter_first=site.backend == "kuberay")
    name = f"{stem}-{secrets.token_hex(2)}" if name is None else name
    check_name(name)
    SiteFolder.of(request)
    in_pods, kind_of_draft = site.backend == "kuberay", Submission
    parse_mount: Callable[[str], Mount] = partial(_mount, host)
    if in_pods:
        from launcher.backends.kuberay.creation import KubeSubmission, parse_mount

        kind_of_draft, parse_mount = KubeSubmission, parse_mount
    else:
        refuse_options(request, f"on {site.name}, which is not Kubernetes", *KUBERNETES_ONLY)
    storage = Storage.of(request, setenv)
    kind = backend_name(request)
    backend = get_backend(kind)
    resources = backend.size(request, dry_run)
    if resources.memory < RAY_NEEDS:
        raise RequestError(
            f"Ray cannot start in {show_size(resources.memory)} of memory a node",
            hint=f"--memory {show_size(RAY_NEEDS)} or more",
        )
    needs = Needs(tokens=auth, mounts=bool(mounts) and not in_pods, resources=resources)
    source = Source.of(request, needs, command, workdir)
    # A mount may bring the script.
    folder = Workdir.of(workdir, source, () if mounts else command, dry_run)
    plan = Plan(
        name=name,
        job_name=f"{name}.{secrets.token_hex(4)}",
        created=now(),
        site=site.name,
        backend=kind,
        queued=backend.QUEUED,
        resources=resources,
        command=tuple(command),
        workdir=folder.given,
        environment=source.name,
        mounts=tuple(map(parse_mount, mounts)),
        auth=auth,
        timeline=timeline,
        interface=site.interface,
        start_timeout=parse_time(str(site.start_timeout)),
        lost_timeout=parse_time(str(site.lost_timeout)),
        node_ssh=site.node_ssh,
        node_domain=site.node_domain,
        offline=site.offline,
        storage=storage.url,
        idle_timeout=_idle_timeout(request, command),
        lease=parse_timeout(lease),
        warn_before=_warn_before(request, resources.time),
        max_restarts=_max_restarts(request, command, resources),
        one_host=kind == "local",
        end_time_variable="SLURM_JOB_END_TIME" if site.backend == "slurm" else "",
        devices_variable="CUDA_VISIBLE_DEVICES",
    )
    draft = kind_of_draft(request, plan, source, folder, dict(setenv), storage)
    source.announce()
    if resources.within:
        log.info("Using job %s: %s", resources.within, resources)
    else:
        log.info("Asking %s for %s", site.name, resources)
    if plan.idle_timeout:
        log.info("It ends once idle for %s (--idle-timeout)", show_time(plan.idle_timeout))
    if not auth:
        log.warning("without a token, anyone who can reach the nodes can run code as you")
    return draft


def submit(record: FolderStore) -> None:
    try:
        allocation = get_backend(record.plan.backend).submit(record)
    except RequestError:
        record.discard()
        with suppress(OSError):
            cluster_index.forget(record)
        raise
    if not record.allocation():
        record.save_allocation(allocation)
    if record.plan.queued:
        log.info("Submitted %s as job %s", record.plan.name, allocation.job)
        _queue_restarts(record)


def _queue_restarts(record: FolderStore) -> None:
    """They are queued now, behind the first, because nobody may be there to do it later."""
    for later in record.later_attempts():
        try:
            later.save_allocation(get_backend(record.plan.backend).submit(later))
        except RequestError as error:
            record.host.shell(
                'rm -rf "$@"', later.submission, later.variables, later.attempt.folder
            )
            if not record.read_state().outcome:
                left = counted(later.number - 2, "restart")
                log.warning("only %s could be queued: %s", left, error.detail or error.message)
            return


def _idle_timeout(request: Request, command: Sequence[str]) -> int:
    if command and "idle_timeout" in request.explicit_options:
        log.warning("--idle-timeout does nothing here: the cluster ends with its command")
    given = request.options.idle_timeout
    return 0 if command else parse_timeout(_IDLE_TIMEOUT if given is None else str(given))


def _warn_before(request: Request, walltime: int | None) -> int:
    if not walltime or request.options.warn_before is None:
        return min(_WARNING_SECONDS, (walltime or 0) // 4)
    if (seconds := parse_time(str(request.options.warn_before))) >= walltime:
        raise RequestError(
            f"--warn-before must be less than the walltime of {show_time(walltime)}",
            hint="a longer --time",
        )
    return seconds


def _max_restarts(request: Request, command: Sequence[str], resources: Resources) -> int:
    if not command and request.options.max_restarts:
        refuse_options(request, "without a command to resume", "max_restarts")
    return (request.options.max_restarts or 0) if command and not resources.within else 0


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def _mount(host: Host, text: str) -> Mount:
    text = text.removeprefix(IN_PLACE)
    match = re.fullmatch(r"([^:\0\n]+)(?::(/[^:\0\n]+))?(?::(ro|rw))?", text)
    if not match:
        raise ConfigError(f"{text!r} is not a mount", hint="--mount SOURCE:/TARGET, or with :ro")
    if host.ssh and not match[1].startswith("/"):
        raise ConfigError(f"--mount {text}: the source is at the site", hint="its whole path there")
    # Links stay as they are: the source may be on the nodes alone.
    source = os.path.abspath(paths.expand_user(match[1]))
    return Mount(source, match[2] or source, match[3] == "ro")


def _stem(command: Sequence[str], letter_first: bool) -> str:
    script = next((word for word in command if word.endswith((".py", ".sh"))), "")
    stem = re.sub(r"[^a-z0-9]+", "-", Path(script).stem.lower())[:20].strip("-") or "ray"
    return f"ray-{stem}" if stem[0].isdigit() and letter_first else stem
