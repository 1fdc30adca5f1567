"""A host behind ssh does just what this machine does. tests/clusters has the real sshd."""

import os
import socket
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.hosts import HERE, transfer
from launcher.hosts.local import on_socket
from launcher.hosts.remote import SshHost, _read_until

WORDS = st.binary(max_size=30).map(lambda raw: os.fsdecode(raw.replace(b"\0", b"")))
SHELLISH = st.text(" '\"\\$`!\n;&|()<>*?#~%-a\x01\x7f", max_size=12)


class NoSsh:
    """A stand-in for the connection: the same bash, started here, after a talkative profile."""

    destination, has_worked, is_borrowed = "site", True, False

    def start(self, command, errors):
        return on_socket(["sh", "-c", f"echo Welcome; {command.replace(' -l ', ' ')}"])


@pytest.fixture(scope="module", params=["here", "remote"])
def host(request):
    host = HERE if request.param == "here" else SshHost(NoSsh())
    yield host
    for shell in getattr(host, "_idle", []):
        shell.close()


@given(words=st.lists(WORDS | SHELLISH, max_size=4), data=st.binary(max_size=200))
def test_words_and_data_arrive_as_they_are(host, words, data):
    done = host.shell('printf "%s\\0" "$@"; cat; echo said >&2; exit 3', "x", *words, data=data)
    assert done.stdout == b"".join(os.fsencode(word) + b"\0" for word in ["x", *words]) + data
    assert (done.code, done.stderr.strip()) == (3, "said")


def test_unread_input_and_broken_code_do_not_spoil_the_next_call(host):
    assert host.shell("exit 1", data=b"echo injected\n" * 100_000).code == 1
    assert host.shell("if 'unfinished").code
    assert host.check_output("echo next") == b"next\n"


@given(name=SHELLISH, text=st.text(st.characters(codec="ascii", exclude_characters="\0")))
def test_files(host, name, text):
    with tempfile.TemporaryDirectory() as work:
        path, data = Path(work, f"d{name}", f"f{name}"), text.encode()
        host.write(path, data)
        assert host.read(path.with_name("none"), path) == [None, data]
        assert host.glob(path.parent, "*") == [path]
        assert (host.read_from(path, 2, 3), host.read_from(path, -4, 9)) == (data[2:5], data[-4:])


@given(st.binary(max_size=40), st.integers(1, 9))
def test_the_end_of_an_answer_is_found_however_it_is_cut_up(data, size):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        sent = data + b"\xffMAR" + b"\xffMARK"
        for start in range(0, len(sent), size):
            theirs.send(sent[start : start + size])
        assert b"".join(_read_until(ours, b"\xffMARK")) == data + b"\xffMAR"


@pytest.mark.parametrize("there", [b"", b"0123", b"XXXX", b"0123456789" * 500_001])
def test_an_upload_goes_on_from_what_is_there_unless_that_is_wrong(host, tmp_path, there):
    (source := tmp_path / "source").write_bytes(b"0123456789" * 500_000)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/.copy.upload").write_bytes(there)
    transfer.upload(host, source, tmp_path / "site/copy", tmp_path)
    assert [path.read_bytes() for path in (tmp_path / "site").iterdir()] == [source.read_bytes()]


def test_of_two_who_make_one_folder_the_first_keeps_it(host, tmp_path):
    assert transfer.install(host, tmp_path / "a/1", {"secrets.json": b"first"})
    assert not transfer.install(host, tmp_path / "a/1", {"secrets.json": b"second"})
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["1"]
    assert (tmp_path / "a/1/secrets.json").read_bytes() == b"first"


def test_awaited_files_are_found_by_their_listings(host, tmp_path):
    log = tmp_path / "nodes/0/log"
    log.parent.mkdir(parents=True)
    log.write_text("four")
    absent = [tmp_path / "nodes/1/log", log / "inside"]
    found = host.stat(*absent, log, awaited_in=tmp_path)
    assert {path: facts.size for path, facts in found.items()} == {log: 4}
    assert host.glob(log.parent, "l*", awaited_in=tmp_path) == [log]
    assert [host.glob(path, "*", awaited_in=tmp_path) for path in absent] == [[], []]
