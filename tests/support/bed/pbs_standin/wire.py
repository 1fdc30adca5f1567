"""One JSON request and one JSON answer for each connection to a host's socket."""

import json
import os
import socket

STATE = os.path.abspath(f"{__file__}/../../..")
SERVER, DOMAIN, USER, USER_ID = "login", "bed", "alice", 4242
PBS_HOME, JOB_TMP = "/run/pbs", "/run/local"


class Refusal(Exception):
    """Its arguments are a command's exit code and its message."""


def address(host):
    return f"{STATE}/sockets/{host}"


def encode(message):
    return json.dumps(message).encode() + b"\n"


def send(action, *arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address(SERVER))
    connection.sendall(encode([action, arguments]))
    return connection


def receive(connection):
    with connection, connection.makefile() as lines:
        answer = json.loads(lines.readline())
    if "refusal" in answer:
        raise Refusal(*answer["refusal"])
    return answer["result"]


def ask(action, *arguments):
    return receive(send(action, *arguments))
