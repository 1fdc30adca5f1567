"""From a request to a submitted job. Whatever can be refused is, before anything slow is done."""

from __future__ import annotations

import os
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from launcher import paths
from launcher import record as records
from launcher.backends import backend_name, get_backend
from launcher.errors import ClusterError, ConfigError, RequestError
from launcher.files import write_json
from launcher.node.setting import RAY_NEEDS
from launcher.plan import Mount, Plan
from launcher.progress import log
from launcher.record import Record
from launcher.runtime import write_runtime
from launcher.settings import Request
from launcher.source import Source, site_path
from launcher.status import status_of
from launcher.units import parse_time, show_size


@dataclass(frozen=True)
class Submission:
    request: Request
    plan: Plan
    source: Source
    variables: Mapping[str, str]

    def script(self, record: Record | None = None) -> str:
        record = record or records.upcoming(self.request.site.root(), self.plan.name)
        return get_backend(self.plan.backend).render(self.plan, self.request.site, record)

    def prepare(self) -> Record:
        """Builds what is missing and writes the cluster's folder. Nothing is queued yet."""
        site, plan = self.request.site, self.plan
        root = site.made_root()
        self._require_free_name()
        artifact = self.source.at_site(plan.auth, bool(plan.mounts))
        record = records.upcoming(root, plan.name)
        self._require_free_name()  # again, as a build takes a while
        records.create(record)
        try:
            write_runtime(record, plan, site, artifact)
            record.script.write_text(self.script(record), "utf-8", "surrogateescape")
            keys = {"token": secrets.token_hex(32), "key": secrets.token_hex(32)}
            write_json(record.attempt.secrets, {**keys, "environment": self.variables}, 0o600)
            write_json(record.attempt.plan, plan)  # last: with it, the record counts
        except BaseException:
            _discard(record)
            raise
        records.remember_root(root)
        return record

    def _require_free_name(self) -> None:
        name = self.plan.name
        earlier = records.latest(self.request.site.root(), name)
        if earlier and not (status := status_of(earlier)).ending:
            raise ClusterError(
                f"there is a cluster named {name} already ({status.state})",
                hint=f"another --name, or launcher down {name}",
            )


def draw_up(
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
) -> Submission:
    site = request.site
    if isinstance(command, str):
        raise ConfigError("the command must be a list of words, not one string")
    if any("\0" in word for word in (*command, *setenv.values())):
        raise ConfigError("a command or a variable cannot hold a NUL character")
    for variable in setenv:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise ConfigError(f"{variable!r} cannot name a variable")
    name = f"{_stem(command)}-{secrets.token_hex(2)}" if name is None else name
    records.check_name(name)
    folder = site_path(str(workdir or "."))
    if not folder.is_dir():
        raise ConfigError(f"there is no working folder {folder}")

    kind = backend_name(site)
    backend = get_backend(kind)
    resources = backend.size(request, dry_run)
    if resources.memory < RAY_NEEDS:
        raise RequestError(
            f"Ray cannot start in {show_size(resources.memory)} of memory a node",
            hint=f"--memory {show_size(RAY_NEEDS)} or more",
        )
    source = Source.of(request, resources.gpus)
    plan = Plan(
        name=name,
        job_name=f"{name}.{secrets.token_hex(4)}",
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        site=site.name,
        backend=kind,
        queued=backend.QUEUED,
        resources=resources,
        command=tuple(command),
        workdir=str(folder),
        environment=source.name,
        mounts=tuple(map(_mount, mounts)),
        auth=auth,
        timeline=timeline,
        interface=site.interface,
        start_timeout=parse_time(str(site.start_timeout)),
        lost_timeout=parse_time(str(site.lost_timeout)),
    )
    if resources.within:
        log.info("Using job %s: %s", resources.within, resources)
    else:
        log.info("Asking %s for %s", site.name, resources)
    if not auth:
        log.warning("without a token, anyone who can reach the nodes can run code as you")
    return Submission(request, plan, source, dict(setenv))


def submit(record: Record) -> None:
    try:
        allocation = get_backend(record.plan.backend).submit(record)
    except RequestError:
        _discard(record)
        raise
    record.save_allocation(allocation)
    if record.plan.queued:
        log.info("Submitted %s as job %s", record.plan.name, allocation.job)


def _discard(record: Record) -> None:
    shutil.rmtree(record.folder, ignore_errors=True)
    with suppress(OSError):  # it holds earlier uses of the name
        record.folder.parent.rmdir()


def _mount(text: str) -> Mount:
    match = re.fullmatch(r"([^:\0\n]+)(?::(/[^:\0\n]+))?(?::(ro|rw))?", text)
    if not match:
        raise ConfigError(f"{text!r} is not a mount", hint="--mount SOURCE:/TARGET, or with :ro")
    # Links stay as they are: the source may be on the nodes alone.
    source = os.path.abspath(paths.typed(match[1]))
    return Mount(source, match[2] or source, match[3] == "ro")


def _stem(command: Sequence[str]) -> str:
    script = next((word for word in command if word.endswith((".py", ".sh"))), "")
    return re.sub(r"[^a-z0-9]+", "-", Path(script).stem.lower())[:20].strip("-") or "ray"
