"""Brings a node's ports to this machine's loopback address, through the head's one port."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from launcher.errors import ClusterError, ConfigError, LauncherError, TransientError
from launcher.node.protocol.channels import Channels
from launcher.node.protocol.wire import Link
from launcher.util.listener import Listener
from launcher.util.progress import log
from launcher.util.retry import Retrying

_SILENCE_SECONDS = 45


class NodePorts:
    """One link to a node for all its forwarded ports. It is made again when it is next needed."""

    def __init__(self, node: str, open_link: Callable[[], Link], require_alive: Callable[[], None]):
        """`require_alive` raises if the cluster has ended, and there is no use in retrying."""
        self._node = node
        self._open_link = open_link
        self._channels: Channels | None = None
        self._lock = threading.Lock()
        self._users = 0
        self._last_warning = ""
        self._retrying = Retrying(node, has_worked=lambda: self._channels is not None)
        self._retrying.on_break = require_alive

    def acquire(self) -> None:
        """Connects now, so that a failure is reported here and not in a browser."""
        self._connected()
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users and self._channels:
            self._channels.close()

    def carry(self, client: socket.socket, port: int) -> None:
        try:
            self._connected().carry(client, port)
        except LauncherError as error:
            self._warn(error.message)

    def _connected(self) -> Channels:
        with self._lock:
            if not self._channels or self._channels.is_closed:
                self._channels = self._retrying.retry(self._connect)
            return self._channels

    def _connect(self) -> Channels:
        try:
            link = self._open_link()
            link.send_message(do="ports")
        except (ClusterError, OSError) as error:
            if not self._channels:
                raise
            raise TransientError(f"cannot reach {self._node}", detail=str(error)) from None
        link.send_heartbeats(_SILENCE_SECONDS)  # a network that has gone sends no error
        channels = Channels(link, on_reset=lambda why: self._warn(f"{self._node}, {why}"))
        threading.Thread(target=channels.serve, daemon=True).start()
        return channels

    def _warn(self, text: str) -> None:
        """A page that keeps retrying must not fill the terminal."""
        if text != self._last_warning:
            self._last_warning = text
            log.warning("%s", text)


class Forward:
    """A local port that leads to a node's port. Use it in a `with` block, or call `close`.

    Attributes:
        node: The node's name.
        remote_port: The port there.
        port: The port on 127.0.0.1.
        url: That port's address, for a server that speaks HTTP.
        link: The address to open in a browser. For JupyterLab it holds the token.
    """

    def __init__(self, ports: NodePorts, node: str, remote_port: int, port: int | None) -> None:
        """Starts listening, and serves connections in background threads.

        Args:
            ports: The link to the node.
            node: The node's name.
            remote_port: The port there.
            port: The local port. With 0 a free one is chosen, and with None the same as the
                node's if that is free.
        """
        self._listener = _listen(remote_port, port)
        try:
            ports.acquire()
        except BaseException:
            self._listener.close()
            raise
        self._ports: NodePorts | None = ports
        self.node = node
        self.remote_port = remote_port
        self.port = self._listener.port
        self.url = self._listener.url
        self.link = self.url
        self._listener.start(lambda client: ports.carry(client, remote_port))

    def close(self) -> None:
        """Stops listening and drops every open connection. The cluster keeps running."""
        self._listener.close()
        if self._ports:
            self._ports.release()
        self._ports = None

    def __enter__(self) -> Forward:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_port(port: object, lowest: int) -> None:
    if type(port) is not int or not lowest <= port <= 65535:
        raise ConfigError(f"{port!r:.40} is not a port", hint="a number from 1 to 65535")


def _listen(remote_port: int, port: int | None) -> Listener:
    hint = "another local port, or 0 for a free one"
    if port is None:
        with suppress(ConfigError):
            return Listener(remote_port, hint)
    return Listener(port or 0, hint)
