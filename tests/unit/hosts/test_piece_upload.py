"""Only what a site lacks is sent to it, and what is there is checked."""

import hashlib
import random
import subprocess
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import ArtifactError
from launcher.hosts import HERE, transfer
from launcher.hosts.piece_upload import RemoteFile
from launcher.staging.snapshot import Snapshot
from launcher.util.pieces import Piece, Span, read_spans, spans_in_file, within

A, B, C = (random.Random(seed).randbytes(50_000) for seed in range(3))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def sent(monkeypatch):
    """The size of each chunk that is uploaded."""
    sizes = []
    real = type(HERE).check_output

    def counting(self, script, *arguments, data=b""):
        if script.startswith("dd "):
            sizes.append(len(data))
        return real(self, script, *arguments, data=data)

    monkeypatch.setattr(type(HERE), "check_output", counting)
    return sizes


@pytest.fixture
def upload(tmp_path, sent):
    """Sends a file of the given pieces, and gives the number of bytes that this took."""
    store = tmp_path / "it's a $site/pieces"

    def upload(*contents):
        sent.clear()
        whole = b"".join(contents)
        (tmp_path / "file").write_bytes(whole)
        pieces = [Piece(sha256(data), len(data)) for data in contents]
        copy = RemoteFile(HERE, store, pieces, sha256(whole), tmp_path / "cache")
        copy.upload(spans_in_file(pieces, tmp_path / "file"), "it")
        copy.join_into(tmp_path / "joined")
        assert (tmp_path / "joined").read_bytes() == whole
        assert not list(store.glob(".*"))
        return sum(sent)

    upload.store = store
    return upload


def test_each_piece_is_sent_once(upload):
    assert upload(A, B, A, b"") == len(A + B)
    assert upload(A, B, A, b"") == 0
    assert upload(B, C, A) == len(C)


@pytest.mark.parametrize("damage", [B[::-1], B[:10], b""], ids=["altered", "cut", "emptied"])
def test_a_damaged_piece_is_replaced(upload, damage):
    upload(A, B, C)
    (upload.store / sha256(B)).write_bytes(damage)
    assert upload(A, B, C) == len(B)


@pytest.mark.parametrize(("there", "again"), [(A[:999], len(A + B) - 999), (C, len(B + A))])
def test_an_interrupted_upload_goes_on_and_is_checked(upload, monkeypatch, there, again):
    def interrupted(host, spans, partial, what):
        partial.write_bytes(there)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(transfer, "put", interrupted)
        upload(A, B)
    assert upload(A, B) == again


def test_pieces_that_do_not_make_the_whole_are_refused(tmp_path):
    (tmp_path / "file").write_bytes(A)
    copy = RemoteFile(HERE, tmp_path / "pieces", [Piece(sha256(A), len(A))], sha256(B), tmp_path)
    with pytest.raises(ArtifactError, match="other bytes"):
        copy.upload([Span.whole(tmp_path / "file")], "it")


@given(st.sets(st.integers(0, 99)), st.integers(0, 120), st.integers(0, 120))
def test_spans_read_as_one_file(tmp_path_factory, cuts, offset, limit):
    file = tmp_path_factory.getbasetemp() / "spans"
    file.write_bytes(A[:100])
    spans = [Span(file, start, end - start) for start, end in pairwise(sorted({0, *cuts, 100}))]
    assert b"".join(read_spans(within(spans, offset, limit))) == A[:100][offset : offset + limit]


def test_a_snapshot_sends_what_was_edited_and_arrives_whole(tmp_path, sent):
    folder = tmp_path / "project"
    (folder / "empty").mkdir(parents=True)
    for number in range(1000):
        (folder / f"{number}.py").write_bytes(random.Random(number).randbytes(2000))
    (folder / "weights").write_bytes(random.Random(0).randbytes(9_000_001))
    (folder / "linked").hardlink_to(folder / "7.py")
    (folder / "odd \n'\udcff").symlink_to("7.py")

    def send(name):
        sent.clear()
        listing = Snapshot(folder, 1 << 30).send(HERE, tmp_path / "site")
        assert transfer.install(HERE, tmp_path / "site/runs" / name, {}, snapshot=listing)
        copy = tmp_path / "site/runs" / name / "workdir"
        subprocess.run(["diff", "-r", "--no-dereference", folder, copy], check=True)
        return sum(sent)

    everything = send("first")
    assert everything > 11_000_000
    assert send("unchanged") == 0
    (folder / "500.py").write_text("edited")
    (folder / "123a.py").write_text("new")
    assert 0 < send("edited") < everything / 15
