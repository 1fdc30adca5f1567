"""Uses an environment without a cluster: for a command on the login node, or a shell in a job."""

from __future__ import annotations

import hashlib
import os
import secrets
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from launcher.api.signatures import takes_options
from launcher.build.artifact import spans_of
from launcher.config.command import check_command
from launcher.config.env_files import merged_variables
from launcher.config.keywords import RunOptions, StageOptions
from launcher.errors import FAILURE_CODE, ConfigError, SshError
from launcher.hosts import Host, transfer
from launcher.lifecycle.request import resolve_request
from launcher.node.protocol.projects import files_for
from launcher.staging import env_defaults, node_bundle
from launcher.staging.environment import Needs, Source
from launcher.staging.projects import Projects
from launcher.staging.site_folder import SiteFolder
from launcher.staging.workdir import Workdir
from launcher.util.files import encode_json
from launcher.util.progress import log
from launcher.util.units import counted

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SSH_FAILED = 255
# Stops the command if it still runs. Prints its exit code or `none`, and then the number of files
# that it wrote to its copy of the working folder. Removes the run's folder if it wrote none.
# A new connection may reach another login node, where the same pid is another process. Then nothing
# is stopped, and the command's host and pid are printed last.
_CLEAN_UP = """cd "$1" || exit 0
pid=$(cat pid); host=$(cat host)
[ -e code ] || ! grep -qaF "$1/runtime/site/run.sh" "/proc/$pid/cmdline" || kill "$pid"
cat code || echo none
written=$([ ! -d workdir ] || find workdir -type f -cnewer workdir.taken ! -name '*.pyc' | wc -l)
rm -f order.json variables.sh; echo "${written:-0}"
[ -e code ] || [ -z "$pid" ] || [ "$host" = "$(uname -n)" ] || echo "$host $pid"
[ ! -e code ] || [ "${written:-0}" != 0 ] || { cd / && rm -rf "$1"; }"""


@takes_options(RunOptions)
def run(
    command: Sequence[str],
    *,
    workdir: str | Path | None = None,
    setenv: Mapping[str, str] | None = None,
    site: str | Path | None = None,
    **options: Unpack[RunOptions],
) -> int:
    """Runs a command on the site's login node, with the same environment and caches as `up`.

    The command uses this process's standard input, output and error.

    Args:
        command: The program and its arguments, as a list.
        workdir: The folder that the command runs in. Over SSH it is copied to the site, unless it
            is given as site:PATH. Default: the current folder.
        setenv: Environment variables for the command. Their values are kept secret.
        **options: The options of `launcher run`, with underscores for dashes.

    Returns:
        The command's exit code.

    Raises:
        ConfigError: The command or an option is not valid, or the site has no login node.
        BuildError: The environment cannot be locked or built.
        SshError: The login node cannot be reached, or the connection was lost.
    """
    request = resolve_request(site, **options)
    setenv = merged_variables(request.options.env_files, setenv)
    check_command(command, setenv)
    if not command:
        raise ConfigError("there is no command to run")
    host = request.require_login_node()
    source = Source.of(request, Needs(), command, workdir)
    source.announce()
    working = Workdir.of(workdir, source, command)
    in_place = working.in_place()
    root = SiteFolder.of(request).make()
    projects = working.projects
    staged = source.at_site(root, projects)
    folder = root / "runs" / secrets.token_hex(8)
    defaults = env_defaults.defaults(request.site, host, root, setenv, on_node=False)
    start_in = str(in_place or folder / "workdir")
    order = {"command": list(command), "workdir": start_in, "projects": projects.planned}
    shared = (str(folder), start_in, defaults["LAUNCHER_DATA_DIR"], *projects.live_folders)
    files = {
        **node_bundle.runtime_files(request, staged, shared=shared, same_path=""),
        "order.json": encode_json({**order, "defaults": defaults, "environment": setenv}),
        "start.sh": os.fsencode(_start_script(folder, host, request.site.load_modules_command())),
    }
    transfer.install(host, folder, files, spans_of(staged)[0].path, working.send(root))
    return _attach(host, folder)


@takes_options(StageOptions)
def stage(*, site: str | Path | None = None, **options: Unpack[StageOptions]) -> str:
    """Copies an environment's tarball to the site, for use in an interactive job.

    Args:
        **options: The options of `launcher stage`, with underscores for dashes.

    Returns:
        A line of shell code that unpacks the environment on a node's ramdisk and activates it.

    Raises:
        ConfigError: An option is not valid, or the site has no login node.
        RequestError: The artifact is not a tarball.
        BuildError: The environment cannot be locked or built.
    """
    request = resolve_request(site, **options)
    host = request.require_login_node()
    source = Source.of(request, Needs(tarball=True))
    source.announce()
    root = SiteFolder.of(request).make()
    # Over ssh, the job's shell has no copy of this folder, so its projects are built in.
    projects = Projects(None if host.ssh and source.spec else Path.cwd().resolve())
    staged = source.at_site(root, projects)
    defaults = env_defaults.defaults(request.site, host, root, {}, on_node=True)
    pairs = [word for pair in defaults.items() for word in pair]
    files = node_bundle.runtime_files(request, staged, defaults=pairs)
    live = files_for(
        msgspec.to_builtins(projects.planned), str(projects.workdir), "/usr/bin/env python"
    )
    files |= {f"runtime/projects/{name}": data for name, data in live.items()}
    folder = root / "staging" / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    if not host.glob(folder, "runtime"):
        transfer.install(host, folder, files, spans_of(staged)[0].path)
    if host.ssh:
        log.info("Run this line in your interactive job on %s:", request.site.name)
    return shlex.join(["source", str(folder / "runtime/deploy-env.sh"), str(staged.path)])


def _start_script(folder: Path, host: Host, modules: str) -> str:
    saved = shlex.quote(str(folder / "variables.sh"))
    start = shlex.join(["exec", "bash", str(folder / "runtime/site/run.sh"), str(folder)])
    lines = [
        f"uname -n >{shlex.quote(str(folder / 'host'))}",
        f"source {saved}; rm -f {saved}" if host.ssh else "",
        modules,
        start,
    ]
    return "\n".join(lines) + "\n"


def _attach(host: Host, folder: Path) -> int:
    """Runs the command on this process's terminal, cleans up, and returns its exit code."""
    if host.ssh:
        # Save a login shell's variables separately, so that what its profiles print is not shown.
        host.check_output('bash "$1/runtime/site/variables.sh" "$1/variables.sh"', folder)
    try:
        code = host.attach(folder / "start.sh")
    finally:
        answer = host.shell(_CLEAN_UP, folder).text.split()
    saved_code, written = [*answer, "none", "0"][:2]
    if written.isdecimal() and int(written):
        log.warning(
            "it wrote %s to its own copy of the working folder, which no job will see: %s\n"
            "  try: download to $LAUNCHER_DATA_DIR, or use --workdir site:PATH for both",
            counted(int(written), "file"),
            folder / "workdir",
        )
    if host.ssh and code == _SSH_FAILED and saved_code == "none":
        if len(answer) == 4:
            node, pid = answer[2:]
            raise SshError(
                f"lost the connection to {host.ssh}, and the command may still run on {node}",
                detail="The new connection reached another login node.",
                hint=f"`kill {pid}` on {node}, if `ps {pid}` there still shows run.sh",
            )
        raise SshError(f"lost the connection to {host.ssh}, and so the command was stopped")
    return code if code >= 0 else FAILURE_CODE
