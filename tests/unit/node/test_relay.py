"""A command's link, with a real agent at one end of a socket pair and the client at the other."""

import io
import itertools
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest
from helpers import eventually

from launcher.node.access.relay import INPUT_WINDOW, MOST_INPUT_HELD
from launcher.node.host.children import TICK, is_alive
from launcher.node.protocol.wire import CHUNK, STDIN, STDOUT, Link, encode_frame, take_frames
from launcher.state.head_client import HeadShell, RemoteCommand, execute
from launcher.state.terminal_client import run_on_terminal

# It has a process of its own, because an agent reaps every child of its process.
AGENT = """
import os, socket, sys, threading, types
from launcher.node.access.access import NodeAccess
from launcher.node.host.children import Children
from launcher.node.protocol.wire import Link
context = types.SimpleNamespace(plan={"lost_timeout": float(sys.argv[1])}, temp_dir=".")
children = Children()
notes = open("notes-of-work", "ab", buffering=0)
access = NodeAccess(context, children, None, lambda _: {**os.environ}, lambda: notes.write(b"."))
link = Link(socket.socket(fileno=0))
server = threading.Thread(target=access.serve, args=(link, link.receive_message()))
server.start()
while server.is_alive():
    children.wait(lambda: not server.is_alive(), 1)
"""
SHORT_TIMEOUT = 2
LINES = b"y\n" * (CHUNK // 2)  # a terminal would drop the excess of one long line
both_kinds = pytest.mark.parametrize("kind", ["exec", "terminal"])


class Agent:
    def __init__(self, folder, lost_timeout):
        self._folder = folder
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-c", AGENT, str(lost_timeout)]
            self._process = subprocess.Popen(argv, stdin=theirs, cwd=folder)
        self.link = Link(ours)

    def command_pid(self):
        file = self._folder / "pid"
        return int(eventually(lambda: file.exists() and file.read_text()))

    def notes_of_work(self):
        return (self._folder / "notes-of-work").stat().st_size

    def has_ended(self, seconds=180):
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds) == 0
        return False

    def close(self):
        self.link.close()
        if not self.has_ended():
            self._process.kill()
            pytest.fail("the agent failed, or outlived its client")


@pytest.fixture
def start_agent(tmp_path):
    with ExitStack() as stack:
        yield lambda lost_timeout=3600: stack.enter_context(closing(Agent(tmp_path, lost_timeout)))


def request(kind, script, is_shell=False):
    argv = ["sh", "-c", f"echo $$ >pid; {script}"]
    return {"do": kind, "argv": argv, "is_shell": is_shell, "term": "dumb", "size": (24, 80)}


def in_thread(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


@both_kinds
def test_a_client_that_leaves_with_unread_input_stops_its_command(start_agent, kind):
    agent = start_agent()
    command = RemoteCommand(agent.link, **request(kind, "echo begun; exec sleep 600"))
    next(command.output())
    is_window_full = threading.Event()

    def endless_input():
        for count in itertools.count():
            if count * CHUNK >= INPUT_WINDOW:
                is_window_full.set()
            yield LINES

    sender = in_thread(command.send_input, endless_input())
    eventually(is_window_full.is_set)
    command.close()
    assert agent.has_ended()
    assert not is_alive(agent.command_pid())
    eventually(lambda: not sender.is_alive())


@both_kinds
@pytest.mark.parametrize("program", ["sleep 600", "yes"])
def test_a_silent_client_with_unread_input_stops_its_command(start_agent, kind, program):
    agent = start_agent(SHORT_TIMEOUT)
    agent.link.send_message(**request(kind, f"exec {program}"))
    agent.link.send(STDIN, LINES * 16)
    pid = agent.command_pid()
    assert agent.has_ended()
    assert not is_alive(pid)


def test_a_lost_clients_input_is_not_taken_for_the_whole(start_agent, tmp_path):
    agent = start_agent()
    agent.link.send_message(**request("exec", "cat && touch whole"))
    agent.command_pid()
    agent.close()
    assert not (tmp_path / "whole").exists()


@both_kinds
def test_a_command_whose_output_is_not_read_goes_on_and_counts_as_work(start_agent, kind):
    agent = start_agent(SHORT_TIMEOUT)
    size = 1 << 22
    script = f"head -c {size} /dev/zero; exit 3"
    command = RemoteCommand(agent.link, **request(kind, script))
    output = io.BytesIO()
    output.write(next(command.output())[1])
    assert not agent.has_ended(SHORT_TIMEOUT)
    enough_notes = agent.notes_of_work() + 0.5 * SHORT_TIMEOUT / TICK
    eventually(lambda: agent.notes_of_work() > enough_notes)
    assert command.copy_output(output, output) == 3
    assert output.getvalue() == bytes(size)


def test_the_link_stays_open_until_a_slow_client_has_read_the_code(start_agent):
    """Over TCP, a heartbeat that met a closed socket would discard what is still on its way."""
    agent = start_agent(SHORT_TIMEOUT)
    command = RemoteCommand(agent.link, **request("exec", "echo begun; exit 3"))
    next(command.output())
    assert not agent.has_ended(1.5 * SHORT_TIMEOUT)
    assert command.copy_output(io.BytesIO(), io.BytesIO()) == 3


def test_heartbeats_keep_a_shell_at_its_prompt_open_but_are_not_work(start_agent):
    agent = start_agent(SHORT_TIMEOUT)
    command = RemoteCommand(agent.link, **request("terminal", "printf '$'; read x", is_shell=True))
    next(command.output())
    notes = eventually(agent.notes_of_work)
    assert not agent.has_ended(1.5 * SHORT_TIMEOUT)
    assert agent.notes_of_work() == notes


def test_a_client_that_ignores_the_limit_cannot_fill_the_agents_memory(start_agent):
    agent = start_agent()
    agent.link.send_message(**request("exec", "exec sleep 600"))
    agent.command_pid()
    agent.link.socket.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(2 * MOST_INPUT_HELD // CHUNK):
            agent.link.send(STDIN, LINES)


@pytest.mark.parametrize("script", ["cat", "cat >copy; cat copy"])
def test_input_of_many_windows_arrives_whole(start_agent, script):
    agent = start_agent()
    data = os.urandom(5 * INPUT_WINDOW + 1)
    shell = HeadShell(SimpleNamespace(open=lambda: agent.link))
    assert shell.check_output(script, data=data) == data


def test_input_that_has_no_reader_is_dropped(start_agent):
    agent = start_agent()
    script = "exec <&-; until [ -e go ]; do sleep .1; done"
    command = RemoteCommand(agent.link, **request("exec", script))
    in_thread(command.copy_output, io.BytesIO(), io.BytesIO())
    sender = in_thread(command.send_input, [LINES] * (2 * MOST_INPUT_HELD // CHUNK))
    eventually(lambda: not sender.is_alive())
    assert is_alive(agent.command_pid())


@both_kinds
def test_a_background_child_that_writes_for_ever_does_not_hold_the_code_back(start_agent, kind):
    command = RemoteCommand(start_agent().link, **request(kind, "yes & sleep .1; exit 3"))
    with open(os.devnull, "wb") as output:
        assert command.copy_output(output, output) == 3


def test_a_program_can_open_its_terminal_again(start_agent):
    script = "exec <&- >&- 2>&-; sleep .3; head -c 200000 /dev/zero >/dev/tty"
    output = io.BytesIO()
    assert run_on_terminal(start_agent().link, ["sh", "-c", script], False, None, output) == 0
    assert output.getvalue().count(0) == 200000


@both_kinds
def test_an_agent_that_does_not_speak_first_gets_all_the_input_and_nothing_else(tmp_path, kind):
    """Earlier releases grant no credit, and their terminal takes an empty frame for the end."""
    data = os.urandom(2 * INPUT_WINDOW)
    (tmp_path / "input").write_bytes(data)
    client, agent = map(Link, socket.socketpair())
    output = io.BytesIO()
    with ThreadPoolExecutor() as pool, closing(agent), open(tmp_path / "input", "rb") as stdin:
        if kind == "exec":
            code = pool.submit(execute, client, ["wc"], stdin.fileno(), output, output)
        else:
            code = pool.submit(run_on_terminal, client, ["wc"], False, stdin.fileno(), output)
        assert agent.receive_message()["do"] == kind
        frames = list(iter(agent.receive, (STDIN, b"")))
        agent.send(STDOUT, b"counted")
        agent.send_message(code=3)
        assert (code.result(), output.getvalue()) == (3, b"counted")
    assert {frame_kind for frame_kind, _ in frames} == {STDIN}
    assert b"".join(chunk for _, chunk in frames) == data


def test_frames_are_taken_whole_however_they_arrive():
    sent = [(STDIN, b"typed"), (STDIN, b""), (STDOUT, b"shown")]
    received = bytearray()
    taken = []
    for byte in b"".join(encode_frame(*frame) for frame in sent):
        received.append(byte)
        taken += take_frames(received)
    assert (taken, received) == (sent, b"")
