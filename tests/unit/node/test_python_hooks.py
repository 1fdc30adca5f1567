"""A hook runs in every Python, whether or not its environment can be written to."""

import os
import subprocess
import sys
import time

import pytest

from launcher.node.host import python_hooks
from launcher.node.host.python_hooks import PythonHooks

SIGNALS_TUNE = """
import os, signal
def handler(*_): print("tune")
handler.__module__ = "ray.tune.tune"
signal.signal(signal.SIGUSR1, handler)
os.kill(os.getpid(), signal.SIGUSR1)
"""


@pytest.mark.parametrize(("seconds_left", "printed"), [(600, "theirs\ntune\n"), (-1, "theirs\n")])
def test_in_a_read_only_image_tune_gets_every_signal_but_the_warning(
    tmp_path, monkeypatch, seconds_left, printed
):
    monkeypatch.setattr(python_hooks.sysconfig, "get_path", lambda _: tmp_path / "read-only")
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    PythonHooks(tmp_path / "hooks", True).add(env, "tune_guard", time.time() + seconds_left)
    done = subprocess.run([sys.executable, "-c", SIGNALS_TUNE], env=env, capture_output=True)
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, printed, b"")
