"""A local port serves the user who opened it, and no other user of the machine."""

import subprocess
from contextlib import closing

import pytest
from helpers import AS_USER, needs

from launcher.util import listener
from launcher.util.listener import Listener

READS = 'exec 3<>"/dev/tcp/$0/$1"; cat <&3'


def received(address, *as_user):
    with closing(Listener(0, "")) as opened:
        opened.start(lambda client: client.sendall(b"private"))
        argv = [*as_user, "bash", "-c", READS, address, str(opened.port)]
        return subprocess.run(argv, capture_output=True, check=True).stdout


@pytest.mark.parametrize("address", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_only_the_same_user_is_served(address):
    needs("setpriv", root=True)
    assert received(address) == b"private"
    assert received(address, *AS_USER) == b""


def test_a_user_who_sends_and_hangs_up_at_once_is_not_taken_for_root():
    needs("setpriv", root=True)
    with closing(Listener(0, "")) as opened:
        sends = f"echo request >/dev/tcp/127.0.0.1/{opened.port}"
        subprocess.run([*AS_USER, "bash", "-c", sends], check=True)
        with opened._server.accept()[0] as client:
            assert not listener._is_from_this_user(client)
