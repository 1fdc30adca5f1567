"""Runs a client's command on the head, carrying its three streams over a link."""

from __future__ import annotations

import os
import select
import subprocess
import threading
from contextlib import suppress
from typing import IO

from .children import TICK, Child, Children
from .wire import CHUNK, STDERR, STDIN, STDOUT, Link


def launch_error(argv: list[str], error: OSError) -> tuple[int, bytes]:
    """The code and the complaint that a shell would give for a program that cannot start."""
    missing = isinstance(error, FileNotFoundError)
    cause = "command not found" if missing else error.strerror
    return 127 if missing else 126, os.fsencode(f"{argv[0]}: {cause}\n")


def serve_exec(link: Link, argv: list[str], env: dict[str, str], children: Children) -> None:
    pipe = subprocess.PIPE
    try:
        child = children.spawn(argv, env=env, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
    except OSError as error:
        code, complaint = launch_error(argv, error)
        link.send(STDERR, complaint)
        link.send_message(code=code)
        return
    assert child.popen and child.popen.stdin and child.popen.stdout and child.popen.stderr
    feeder = threading.Thread(target=_feed, args=(link, child.popen.stdin), daemon=True)
    feeder.start()
    with child.popen.stdout as out, child.popen.stderr as err:
        try:
            _relay(link, child, {out.fileno(): STDOUT, err.fileno(): STDERR})
        except OSError:  # the client has gone, and its command goes with it
            children.end_group(child, grace=4)
            return
    link.send_message(code=child.code)
    feeder.join(5)  # closing on unread input would reset the link, and lose the code


def _feed(link: Link, stdin: IO[bytes]) -> None:
    with suppress(OSError), stdin:
        while True:
            kind, data = link.receive()
            if kind == STDIN and not data:
                stdin.close()
            with suppress(BrokenPipeError):
                while data and not stdin.closed:
                    data = data[stdin.write(data) :]


def _relay(link: Link, child: Child, kinds: dict[int, int]) -> None:
    poller = select.poll()
    for descriptor in kinds:
        poller.register(descriptor, select.POLLIN)
    poller.register(link.socket, select.POLLRDHUP)
    # After the command, only what its pipes already hold: a background child may write for ever.
    last_reads = 32
    while last_reads:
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
