import queue
import socket
import threading
from contextlib import ExitStack, closing, suppress

import pytest
from helpers import eventually

from launcher.node.protocol.channels import Channels
from launcher.node.protocol.wire import Link
from launcher.util.listener import Listener


@pytest.fixture
def forwarded():
    """Gives a function that opens a connection, and returns its client's and its server's ends."""
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        near_link, far_link = map(Link, socket.socketpair())
        far = Channels(far_link, lambda port: socket.create_connection(("127.0.0.1", port)))
        near = stack.enter_context(closing(Channels(near_link)))
        for end in (near, far):
            threading.Thread(target=end.serve, daemon=True).start()
        listener = stack.enter_context(closing(Listener(0, "")))
        port = server.getsockname()[1]
        listener.start(lambda client: near.carry(client, port))

        def connect():
            client = socket.create_connection(("127.0.0.1", listener.port), timeout=60)
            return stack.enter_context(client), stack.enter_context(server.accept()[0])

        connect.ends = near, far
        yield connect
    eventually(lambda: not near._open and not far._open)


def test_a_client_that_stops_reading_holds_up_nobody_else_and_fills_no_memory(forwarded):
    _, flooding = forwarded()
    flooding.settimeout(0.5)
    sent = 0
    with suppress(TimeoutError):
        while sent < 1 << 28:
            sent += flooding.send(bytes(1 << 16))
    assert sent < 1 << 26
    client, server = forwarded()
    server.sendall(b"still here")
    assert client.recv(99) == b"still here"


def test_a_client_that_leaves_ends_its_servers_connection(forwarded):
    client, server = forwarded()
    client.close()
    with pytest.raises(ConnectionError):
        while True:
            server.sendall(bytes(1 << 16))


def test_all_that_a_server_sent_before_it_closed_arrives(forwarded):
    client, server = forwarded()
    received = queue.SimpleQueue()
    with client.makefile("rb") as stream:
        threading.Thread(target=lambda: received.put(stream.read())).start()
        server.sendall(bytes(range(256)) * 20_000)
        server.close()
        assert received.get(timeout=60) == bytes(range(256)) * 20_000


def test_a_broken_link_ends_every_connection(forwarded):
    pairs = [forwarded() for _ in range(3)]
    forwarded.ends[1].close()
    for end in (end for pair in pairs for end in pair):
        with pytest.raises(ConnectionResetError):  # so that nobody takes it for a whole answer
            end.recv(1)
    assert forwarded.ends[0].is_closed
