"""Decides which environment variables reach the command and the tasks. See docs/variables.md.

From weakest to strongest: launcher's defaults, what the job inherited, --setenv, and the cluster's
own variables. scripts/lib/surroundings.sh prepares what a job inherits.
"""

from __future__ import annotations

import locale
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterable, Mapping

from ..protocol.constants import CLUSTER_VARIABLES, KEEP_PYTHONPATH

Variables = Mapping[str, str]

# These describe the process that called launcher: an MPI rank, a Ray task, or `uv run`.
_OF_THE_CALLER = (
    r"PMI_.*|PMIX_(?!MCA_).*|OMPI_COMM_WORLD_.*"
    r"|RAY_(JOB_ID|JOB_CONFIG_JSON_ENV_VAR|RAYLET_PID)"
    r"|UV|UV_RUN_RECURSION_DEPTH"
)
_LOCALE_VARIABLES = (
    r"LANG|LC_(ALL|ADDRESS|COLLATE|CTYPE|IDENTIFICATION|MEASUREMENT|MESSAGES|MONETARY|NAME|NUMERIC"
    r"|PAPER|TELEPHONE|TIME)"
)
_CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "AWS_CA_BUNDLE",
)


def inherited(
    links: Path, setenv: Variables, notice: Callable[[str], None], unwanted: str = ""
) -> dict[str, str]:
    """Returns this process's variables, without those that would change what a program does.

    `links` is a folder for `hide_launchers_venv`. `unwanted` is a pattern for more names to drop.
    """
    is_dropped = re.compile(f"{_OF_THE_CALLER}|{unwanted}").fullmatch
    env = {name: value for name, value in os.environ.items() if not is_dropped(name)}
    if env.get("RAY_RUNTIME_ENV_HOOK", "").startswith("_launcher"):  # an enclosing `exec` set it
        del env["RAY_RUNTIME_ENV_HOOK"]
    hide_launchers_venv(env, links)
    _replace_missing_locales(env)
    foreign = "" if env.pop(KEEP_PYTHONPATH, "") else _drop_foreign_packages(env)
    if "LAUNCHER_IMAGE_NOTICE" in env:  # see oci/activation.py
        notice(env.pop("LAUNCHER_IMAGE_NOTICE"))
    if foreign and "PYTHONPATH" not in setenv:
        notice(f"left {foreign} out of PYTHONPATH; --setenv PYTHONPATH keeps it")
    for name in _CERTIFICATE_VARIABLES:
        # A path that is not there would leave no certificate trusted.
        path = setenv.get(name, env.get(name))
        if path and not any(map(os.path.exists, path.split(":"))):
            if name in setenv:
                notice(f"{name} names {path}, which is not there; a SIF needs it under --mount")
            else:
                notice(f"left out {name}, because there is no {path} here")
                del env[name]
    return env


def ray_defaults(cpus: int, timeline: bool) -> dict[str, str]:
    """Returns the settings that suit Ray to a part of somebody else's machine."""
    threads = str(max(1, cpus // 4))
    env = {
        "PYTHONUNBUFFERED": "1",
        # Under `uv run`, Ray would start its workers in a new environment, not in the artifact.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # A job that waits for its turn would fail after a quarter of an hour.
        "RAY_JOB_START_TIMEOUT_SECONDS": str(365 * 86400),
        # Ray sizes these pools by the host's cores, of which the job may have few.
        "RAY_num_server_call_thread": threads,
        "RAY_gcs_server_rpc_server_thread_num": threads,
        "RAY_gcs_server_rpc_client_thread_num": threads,
        # A raylet often calls its own store a moment too soon, and would then sleep for a second.
        "RAY_raylet_client_connect_timeout_milliseconds": "100",
        "RAY_raylet_client_num_connect_attempts": "100",
    }
    if sys.version_info < (3, 10):
        # There, subprocess uses fork(), and gRPC's fork handlers sometimes crash Ray's agent.
        env["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    if timeline:
        env.update(RAY_PROFILING="1", RAY_task_events_report_interval_ms="100")
    return env


def network_defaults(address: str, interface: str, is_named: bool) -> dict[str, str]:
    """Returns the variables that put other libraries on the network that Ray uses.

    `is_named` tells whether the profile names the interface. If not, NCCL is left to choose, since
    it prefers InfiniBand.
    """
    env = {"VLLM_HOST_IP": address}
    if interface:
        env["GLOO_SOCKET_IFNAME"] = interface
    if is_named:
        env["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without the sign, eth1 also means eth10
    return env


def combine(*weakest_first: Variables, own: Variables) -> dict[str, str]:
    """Merges sets of variables. The cluster's own are taken from `own` alone."""
    env = {name: value for each in weakest_first for name, value in each.items()}
    for name in CLUSTER_VARIABLES:
        env.pop(name, None)
    return {**env, **own}


def record_additions(env: dict[str, str], setenv: Variables) -> None:
    """Names what launcher has added, so that a job that is queued from here can leave it out."""
    added = {*env} - {*os.environ} - {*setenv}
    env["LAUNCHER_VARIABLES"] = " ".join(sorted({*added, *CLUSTER_VARIABLES} - {"PWD"}))


def proxy_exceptions(env: Variables, hosts: Iterable[str]) -> dict[str, str]:
    """Returns `no_proxy` in both spellings with `hosts` added, or nothing if there is no proxy."""
    proxies = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
    if not any(value and name.lower() in proxies for name, value in env.items()):
        return {}
    listed = [
        entry.strip() for name in ("no_proxy", "NO_PROXY") for entry in env.get(name, "").split(",")
    ]
    # The star means every host only if it stands alone.
    text = "*" if "*" in listed else ",".join(filter(None, dict.fromkeys([*listed, *hosts])))
    return {"no_proxy": text, "NO_PROXY": text}


def hide_launchers_venv(env: dict[str, str], links: Path) -> None:
    """Takes launcher's virtual environment off PATH, since its tools belong to another Python.

    The folder `links` takes its place, with a symbolic link to `launcher` alone.
    """
    folders = env.get("PATH", "").split(":")
    for position, folder in enumerate(folders):
        program = os.path.join(folder, "launcher")
        is_venv = os.path.isabs(folder) and os.path.exists(os.path.join(folder, "../pyvenv.cfg"))
        is_ours = os.path.dirname(folder) == sys.prefix  # an image may have launcher beside Ray
        if is_venv and not is_ours and os.path.isfile(program):
            links.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                (links / "launcher").symlink_to(program)
            folders[position] = str(links)
            env["PATH"] = ":".join(folders)


def _replace_missing_locales(env: dict[str, str]) -> None:
    """An image has one locale, and `setlocale(LC_ALL, "")` fails if any variable names another."""
    own = locale.setlocale(locale.LC_TIME)
    for name, value in env.items():
        if value and re.fullmatch(_LOCALE_VARIABLES, name):
            try:
                locale.setlocale(locale.LC_TIME, value)
            except (locale.Error, ValueError):
                env[name] = "C.UTF-8"
    locale.setlocale(locale.LC_TIME, own)


def _drop_foreign_packages(env: dict[str, str]) -> str:
    """Removes package folders from PYTHONPATH. Returns the first of them, or "" if there is none.

    `module load` adds such folders, and they would shadow the locked packages.
    """
    folders = env.get("PYTHONPATH", "").split(":")
    foreign = [f for f in folders if f.rstrip("/").endswith(("site-packages", "dist-packages"))]
    if foreign:
        env["PYTHONPATH"] = ":".join(folder for folder in folders if folder not in foreign)
    return next(iter(foreign), "")
