"""Submits, follows, lists and stops Ray jobs."""

from __future__ import annotations

import re
import secrets
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import websocket

from launcher.config.command import check_command
from launcher.errors import ConfigError, JobError, RequestError, last_lines
from launcher.jobs import runtime_env
from launcher.jobs.endpoint import Endpoint
from launcher.util import paths
from launcher.util.progress import log, step

_ENDED = ("succeeded", "failed", "stopped")
_STOP_SECONDS = 120
# Ray takes $NAME in a variable's value for another variable, and has no way to escape that.
_EXPANDED = r"\$(\w|\{)"


class RayJob(msgspec.Struct, frozen=True):
    id: str
    state: str  # pending, running, succeeded, failed or stopped
    command: str
    started: str
    exit_code: int | None
    message: str


class Jobs:
    """The jobs of one Ray cluster. Leaving a `with` block closes the way there, and no job."""

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        offline: bool = False,
        check_alive: Callable[[], None] = lambda: None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._endpoint, self._offline, self._on_close = endpoint, offline, on_close
        endpoint.retrying.on_break = check_alive

    def submit(
        self,
        command: Sequence[str],
        *,
        workdir: str | Path | None = None,
        pip: str | Path | None = None,
        setenv: Mapping[str, str] | None = None,
        submission_id: str | None = None,
    ) -> str:
        """Returns the job's id. If a job has `submission_id` already, none is made."""
        check_command(command, setenv := setenv or {})
        if not command:
            raise ConfigError("there is no command to run")
        job = f"launcher-{secrets.token_hex(5)}" if submission_id is None else submission_id
        entrypoint, text = shlex.join(command), str(workdir or ".")
        wanted: dict[str, Any] = {"env_vars": _variables(setenv)} if setenv else {}
        if pip and self._offline:
            raise RequestError(
                "--pip needs a package index, and this site's nodes have no internet",
                hint="add the packages to environment.yaml, and start the cluster again",
            )
        if pip and (lines := runtime_env.requirements(paths.expand_user(pip))):
            wanted["pip"] = {"packages": lines, "pip_check": False}
        if text.startswith("site:"):
            entrypoint = f"cd {shlex.quote(text[5:])} && {entrypoint}"
        elif not (folder := paths.expand_user(text).resolve()).is_dir():
            raise ConfigError(f"there is no working folder {folder}")
        if self._is_there(job, entrypoint):
            log.info("Job %s exists already, so this attaches to it", job)
            return job
        if not text.startswith("site:"):
            wanted["working_dir"] = self._upload(folder)
        body = {"entrypoint": entrypoint, "submission_id": job, "runtime_env": wanted}
        answer = self._endpoint.call("POST", "/api/jobs/", json=body)
        # After a lost answer, the second try is refused because the first one worked.
        if not answer.ok and not self._is_there(job, entrypoint):
            raise JobError("Ray refused the job", detail=last_lines(answer.text, 3))
        log.info("Submitted job %s", job)
        return job

    def ls(self) -> list[RayJob]:
        """Oldest first. Drivers that connected by themselves are not jobs in this sense."""
        found = [each for each in self._get("/api/jobs/") if each.get("submission_id")]
        return sorted(map(_described, found), key=lambda job: job.started)

    def status(self, job: str) -> RayJob:
        return _described(self._get(_path(job), job))

    def logs(self, job: str, stdout: BinaryIO | None = None, *, follow: bool = False) -> None:
        """Ray keeps a job's stdout and stderr as one text."""
        output = _Output(stdout or sys.stdout.buffer)
        if not follow:
            output.add(0, self._get(_path(job, "/logs"), job)["logs"])
            return
        with self._endpoint.retrying.patiently():
            pause, warned = 0.25, False
            while True:
                ended = self.status(job).state in _ENDED
                if ended or not self._stream(job, output):
                    # Some proxies pass no WebSocket. Then all of it is fetched each time.
                    try:
                        output.add(0, self._get(_path(job, "/logs"), job)["logs"])
                    except JobError as error:  # as for one byte that is not UTF-8
                        if not warned:
                            log.warning("the rest of the output is missing: %s", error)
                        warned = True
                    pause = min(pause * 1.3, 10)
                if ended:
                    return
                time.sleep(pause)

    def wait(self, job: str, stdout: BinaryIO | None = None) -> int:
        """Returns the job's exit code. Raises JobError if it was stopped or never started."""
        if stdout:
            self.logs(job, stdout, follow=True)
        with self._endpoint.retrying.patiently():
            while (found := self.status(job)).state not in _ENDED:
                time.sleep(1)
        if found.state == "stopped":
            raise JobError(f"job {job} was stopped")
        if found.state == "failed" and not found.exit_code:
            raise JobError(f"job {job} failed", detail=last_lines(found.message))
        return found.exit_code or 0

    def stop(self, job: str) -> RayJob:
        """Returns once it has ended."""
        deadline = time.monotonic() + _STOP_SECONDS
        while (found := self.status(job)).state not in _ENDED:
            if time.monotonic() > deadline:
                raise JobError(f"job {job} has not stopped after {_STOP_SECONDS} s")
            self._endpoint.call("POST", _path(job, "/stop"))
            time.sleep(0.3)
        return found

    def close(self) -> None:
        self._endpoint.close()
        self._on_close()

    def __enter__(self) -> Jobs:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_there(self, job: str, entrypoint: str) -> bool:
        answer = self._endpoint.call("GET", _path(job))
        if answer.ok and (other := answer.json()["entrypoint"]) != entrypoint:
            hint = "another --submission-id"
            raise JobError(f"job {job} exists, with another command", detail=other, hint=hint)
        return answer.ok

    def _upload(self, folder: Path) -> str:
        with tempfile.TemporaryDirectory(prefix="launcher-package-") as work:
            name = runtime_env.write_package(folder, archive := Path(work, "package.zip"))
            if not self._endpoint.call("GET", path := f"/api/packages/gcs/{name}").ok:
                with step(f"Uploading a copy of {folder}"):
                    answer = self._endpoint.call("PUT", path, data=archive.read_bytes())
                if not answer.ok:
                    said = f"{answer.status_code} {last_lines(answer.text, 3)}"
                    raise JobError("the working folder was refused", detail=said)
        return f"gcs://{name}"

    def _get(self, path: str, job: str = "") -> Any:
        answer = self._endpoint.call("GET", path)
        if answer.status_code == 404 and job:
            raise JobError(f"there is no job {job}", hint="launcher job ls")
        if not answer.ok:
            said = last_lines(answer.text, 3)
            raise JobError(f"Ray answers {answer.status_code} for {path}", detail=said)
        return answer.json()

    def _stream(self, job: str, output: _Output) -> bool:
        """Follows the log from its start until the connection ends. False if none was made."""
        endpoint, position, broken = self._endpoint, 0, (OSError, websocket.WebSocketException)
        url = re.sub("^http", "ws", endpoint.url) + _path(job, "/logs/tail")
        options: dict[str, Any] = {"sslopt": {"context": endpoint.trust}, "redirect_limit": 0}
        options |= {"http_no_proxy": ["*"]} if endpoint.is_local else {}
        try:
            stream = websocket.create_connection(
                url, 10, header=endpoint.headers, suppress_origin=True, **options
            )
        except broken:
            return False
        stream.settimeout(120)  # a connection can also die in silence
        with closing(stream):
            while True:
                text = ""
                with suppress(*broken):
                    text = str(stream.recv())
                if not text:
                    return position > 0
                output.add(position, text)
                position += len(text)


class _Output:
    """Passes each part of a text on once, however often it is read from the start."""

    def __init__(self, sink: BinaryIO) -> None:
        self._sink, self._shown = sink, 0

    def add(self, position: int, text: str) -> None:
        if new := text[max(0, self._shown - position) :]:
            self._sink.write(new.encode(errors="replace"))
            self._sink.flush()
            self._shown += len(new)


def _variables(setenv: Mapping[str, str]) -> dict[str, str]:
    for name, value in setenv.items():
        if re.search(_EXPANDED, value):
            raise ConfigError(
                f"Ray would take the $ in {name} for the start of a variable, and change the value",
                hint="--setenv on `launcher up`, which keeps it as it is",
            )
    return dict(setenv)


def _path(job: str, part: str = "") -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", job, re.ASCII):
        hint = "at most 128 letters, digits, dots, dashes and underscores"
        raise ConfigError(f"{job!r} cannot be a job's id", hint=hint)
    return f"/api/jobs/{job}{part}"


def _described(found: dict[str, Any]) -> RayJob:
    code = found.get("driver_exit_code")
    if code is None and (said := re.search(r"exit code (-?\d+)", found.get("message") or "")):
        code = int(said[1]) if found["message"].startswith("Job entrypoint") else None
    started = datetime.fromtimestamp((found.get("start_time") or 0) / 1000, timezone.utc)
    return RayJob(
        id=found.get("submission_id") or found["job_id"],
        state=found["status"].lower(),
        command=found["entrypoint"],
        started=started.isoformat(timespec="milliseconds"),
        exit_code=128 - code if code and code < 0 else code,
        message=found.get("message") or "",
    )
