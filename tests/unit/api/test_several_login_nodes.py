"""Login nodes share files, but neither their processes nor, on BeeGFS, their locks."""

import subprocess

from launcher.api import login_node
from launcher.build import build_cache
from launcher.hosts import HERE


def test_a_build_on_another_host_keeps_its_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.node", lambda: "login1")
    with build_cache.scratch_folder(tmp_path / "work") as first:
        (first / "file").touch()
        monkeypatch.setattr("platform.node", lambda: "login2")
        with build_cache.scratch_folder(tmp_path / "work") as second:
            assert list(second.iterdir()) == []
        assert (first / "file").exists()
    assert list(tmp_path.iterdir()) == []


def test_a_run_that_began_on_another_host_is_named_and_its_pid_is_not_killed(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated:
        (tmp_path / "pid").write_text(f"{unrelated.pid}\n")
        (tmp_path / "host").write_text("login2\n")
        answer = HERE.shell(login_node._CLEAN_UP, tmp_path).text.split()
    assert answer == ["none", "0", "login2", str(unrelated.pid)]
    assert unrelated.returncode == 0
