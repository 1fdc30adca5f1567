"""Runs a client's command on this node, and carries its three streams over the connection."""

from __future__ import annotations

import os
import select
import subprocess
import threading
from contextlib import suppress
from typing import IO, Callable

from ..host.children import TICK, Child, Children
from ..protocol.wire import CHUNK, STDERR, STDIN, STDOUT, Link


def launch_error(argv: list[str], error: OSError) -> tuple[int, bytes]:
    """Returns the exit code and the message that a shell gives for a program that cannot start."""
    if isinstance(error, FileNotFoundError):
        return 127, os.fsencode(f"{argv[0]}: command not found\n")
    return 126, os.fsencode(f"{argv[0]}: {error.strerror}\n")


def serve_exec(
    link: Link,
    argv: list[str],
    env: dict[str, str],
    children: Children,
    note_work: Callable[[], None],
) -> None:
    """Runs the command for the client, and then sends its exit code."""
    pipe = subprocess.PIPE
    try:
        child = children.spawn(argv, env=env, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
    except OSError as error:
        code, message = launch_error(argv, error)
        link.send(STDERR, message)
        link.send_message(code=code)
        return
    assert child.popen and child.popen.stdin and child.popen.stdout and child.popen.stderr
    feeder = threading.Thread(target=_feed_stdin, args=(link, child.popen.stdin), daemon=True)
    feeder.start()
    with child.popen.stdout as out, child.popen.stderr as err:
        try:
            _relay_output(link, child, {out.fileno(): STDOUT, err.fileno(): STDERR}, note_work)
        except OSError:  # the client has disconnected, so its command ends too
            children.end_group(child, grace=4)
            return
    link.send_message(code=child.code)
    feeder.join(5)  # closing on unread input would reset the connection and lose the code


def _feed_stdin(link: Link, stdin: IO[bytes]) -> None:
    with suppress(OSError), stdin:
        while True:
            kind, data = link.receive()
            if kind == STDIN and not data:
                stdin.close()
            with suppress(BrokenPipeError):
                while data and not stdin.closed:
                    data = data[stdin.write(data) :]


def _relay_output(
    link: Link, child: Child, kinds: dict[int, int], note_work: Callable[[], None]
) -> None:
    """Sends the child's output until it exits. `kinds` gives each descriptor's frame kind."""
    poller = select.poll()
    for descriptor in kinds:
        poller.register(descriptor, select.POLLIN)
    poller.register(link.socket, select.POLLRDHUP)
    # Reads after the command has exited are limited, as a background child may write for ever.
    last_reads = 32
    while last_reads:
        note_work()
        ended = child.code is not None
        events = poller.poll(0 if ended else TICK * 1000)
        for descriptor, _ in events:
            if descriptor not in kinds:
                raise ConnectionError
            data = os.read(descriptor, CHUNK)
            if data:
                link.send(kinds[descriptor], data)
            else:
                poller.unregister(descriptor)
        if ended:
            last_reads = last_reads - 1 if events else 0
