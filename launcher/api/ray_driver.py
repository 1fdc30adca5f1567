"""Makes this process a driver of a cluster, with the Ray that the caller has installed."""

from __future__ import annotations

import os
import platform
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from launcher.errors import ClusterError, LauncherError, VersionError
from launcher.jobs.dashboard_proxy import Tunnel
from launcher.lifecycle.head import route_to_head
from launcher.node.protocol import ray_internals
from launcher.node.protocol.constants import FOLDER_TICKET, JOB_TICKET_VARIABLE, LOOPBACK
from launcher.node.protocol.wire import pipe, serve_forever
from launcher.state import head_client
from launcher.state.model import Node
from launcher.state.store import ClusterStore
from launcher.util.progress import log


@dataclass(eq=False)
class _Connection:
    cluster: str
    context: Any
    close: Callable[[], None]


_current: list[_Connection] = []  # this process's connection, if it has one
_disconnect_lock = threading.Lock()


def require_match(name: str, ray: str, python: str) -> None:
    """Raises VersionError if this process's Python or Ray differs from the cluster's.

    An empty version is unknown, and is not compared. Ray is not imported.
    """
    try:
        own_ray = metadata.version("ray")
    except metadata.PackageNotFoundError:
        own_ray = ""
    own_python = platform.python_version()
    install = f'pip install "ray[default]=={ray}"'
    ours = f"Python {own_python} and " + (f"Ray {own_ray}" if own_ray else "no Ray")
    mismatch = f"{name} runs Python {python} and Ray {ray}, and this process has {ours}"
    if python and _minor(python) != _minor(own_python):
        raise VersionError(
            mismatch,
            hint=f"a Python {_minor(python)} here, with {install}; or a cluster whose "
            f"environment.yaml has python={_minor(own_python)}",
        )
    if ray and ray != own_ray:
        hint = install
        if own_ray:
            hint += f"; or a cluster whose environment.yaml has ray[default]=={own_ray}"
        raise VersionError(mismatch, hint=hint)
    if ray and not find_spec("grpc"):
        raise VersionError("the Ray of this process lacks its `default` extra", hint=install)


def connect(
    store: ClusterStore, address: str, nodes: tuple[Node, ...], options: Mapping[str, Any]
) -> Any:
    """Calls `ray.init` with `options`, and returns its context.

    On one of the cluster's nodes this process becomes an ordinary driver. Anywhere else it uses
    Ray Client through a local port.
    """
    import ray

    if "address" in options:
        raise TypeError("connect() finds the address itself")
    if _current and _current[0].cluster == store.plan.job_name and ray.is_initialized():
        return _current[0].context
    disconnect()
    if ray.is_initialized():
        raise ClusterError("this process is connected to another Ray", hint="ray.shutdown() first")
    _use_token(store)
    here = _own_node(nodes)
    close: Callable[[], None] = lambda: None  # noqa: E731
    if here:
        options = {"_node_ip_address": here.address, **options}
    else:
        address, close = _forward_to_client_server(store)
        if store.plan.revision and "job_config" not in options:
            options = {**options, "runtime_env": _with_ticket(options.get("runtime_env") or {})}
    try:
        # Ray would also compare Python's patch version, which affects neither pickles nor bytecode.
        # A workbench may have RAY_USE_TLS set for another cluster.
        with (
            _environment_variables(**({} if here else {"RAY_USE_TLS": None})),
            _environment_variables(RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL="minor"),
            _pinned_address(here),
        ):
            context = ray.init(address, **options)
    except BaseException:
        close()
        raise
    connection = _Connection(store.plan.job_name, context, close)
    _current.append(connection)
    if here:
        watch = (store, connection)
        threading.Thread(target=_disconnect_when_ended, args=watch, daemon=True).start()
    return context


def _with_ticket(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    """Ray Client, unlike a driver on the head, would not let tasks import from its folder."""
    variables = {JOB_TICKET_VARIABLE: FOLDER_TICKET, **(runtime_env.get("env_vars") or {})}
    return {**runtime_env, "env_vars": variables}


def _own_node(nodes: tuple[Node, ...]) -> Node | None:
    """Returns the node that this process runs on, recognized by its uniquely named folder."""
    for node in nodes:
        if node.temp_dir and os.path.isdir(f"{node.temp_dir}/session_latest/sockets"):
            return node
    return None


def _disconnect_when_ended(store: ClusterStore, connection: _Connection) -> None:
    """Disconnects when the cluster ends. Otherwise Ray would kill this process a minute later."""
    while _current == [connection]:
        if store.read_state().outcome:
            log.warning("%s has ended, and this process is no longer connected", store.plan.name)
            disconnect(store)
        time.sleep(2)


def disconnect(store: ClusterStore | None = None) -> None:
    """Closes the connection that `connect` made. With `store`, only if it is to that cluster."""
    with _disconnect_lock:
        if _current and (not store or _current[0].cluster == store.plan.job_name):
            connection = _current.pop()
            try:
                sys.modules["ray"].shutdown()
            finally:
                connection.close()


def job_client(tunnel: Tunnel) -> Any:
    """Returns Ray's own JobSubmissionClient, connected through `tunnel`."""
    try:
        from ray.job_submission import JobSubmissionClient
    except ImportError:
        hint = 'pip install "ray[default]"; or open_jobs(), which needs no Ray'
        raise VersionError("Ray's JobSubmissionClient needs Ray here", hint=hint) from None
    # Either of these variables would override the address that is passed.
    with _environment_variables(RAY_ADDRESS=None, RAY_API_SERVER_ADDRESS=None):
        return JobSubmissionClient(tunnel.url, headers={"Authorization": f"Bearer {tunnel.token}"})


def _use_token(store: ClusterStore) -> None:
    """Gives Ray the cluster's token. Ray reads it from the environment only, and caches it."""
    os.environ["RAY_AUTH_MODE"] = "token" if store.plan.auth else "disabled"
    if store.plan.auth:
        os.environ["RAY_AUTH_TOKEN"] = store.secrets().token
    loader = "ray._raylet.AuthenticationTokenLoader"
    reload_config = "ray._raylet.Config.initialize"
    if ray_internals.require(
        f"{loader}.instance",
        f"{loader}.reset_cache",
        reload_config,
        otherwise="it may keep the token of an earlier connection",
        # A Ray without token authentication lacks these names too, and has nothing cached.
        report=log.warning if store.plan.auth else log.debug,
    ):
        ray_internals.get(reload_config)("")
        ray_internals.get(loader).instance().reset_cache()


def _forward_to_client_server(store: ClusterStore) -> tuple[str, Callable[[], None]]:
    """Forwards a local port to the Ray Client server. Returns its address and a close function."""
    route = route_to_head(store)
    head_client.relay(route, "client").close()  # starts the server, or raises the reason it cannot
    server = socket.create_server((LOOPBACK, 0))

    def serve(caller: socket.socket) -> None:
        with caller, suppress(OSError, LauncherError), head_client.relay(route, "client") as head:
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pipe, args=(caller, head), daemon=True).start()
            pipe(head, caller)

    def close() -> None:
        with server, suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=serve_forever, args=(server, serve), daemon=True).start()
    return f"ray://{LOOPBACK}:{server.getsockname()[1]}", close


@contextmanager
def _pinned_address(here: Node | None) -> Iterator[None]:
    """Makes Ray keep the address of the node that this process runs on, if it runs on one."""
    if not here:
        yield
        return
    restore = ray_internals.pin_address(here.address, log.warning)
    try:
        yield
    finally:
        restore()


@contextmanager
def _environment_variables(**values: str | None) -> Iterator[None]:
    """Sets environment variables for the length of a `with` block. None unsets a variable."""

    def put(wanted: Mapping[str, str | None]) -> None:
        for name, value in wanted.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    put(values)
    try:
        yield
    finally:
        put(before)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
