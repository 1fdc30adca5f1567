import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from launcher import paths
from launcher.build import builder
from launcher.build.locking import checked_lock
from launcher.build.spec import find_spec, read_spec

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

# Downloads and the build of ray-cpu are shared with the developer's own runs.
DOWNLOADS = paths.cache_dir()


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as failed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", str(report.longrepr[-1])
    return report


@pytest.fixture(autouse=True)
def own_settings(tmp_path_factory, monkeypatch):
    """No test sees the developer's settings, clusters or allocation."""
    for name in list(os.environ):
        if name.startswith(("LAUNCHER_", "SLURM_", "SBATCH_", "RAY_")) or name == "SCRATCH":
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("xdg")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line outside any sandbox, so it is for commands that start no Ray."""
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0, **options):
        words = [str(word) for word in words]
        argv = [sys.executable, "-m", "launcher", *words]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=900, **options)
        assert done.returncode == code, done.stderr
        if code and "failed its check" not in done.stderr:
            assert "Traceback" not in done.stderr
            assert f"\n{done.stderr}".lower().count("\nerror: ") == 1
        return done

    return run


@pytest.fixture(scope="session")
def downloads():
    return DOWNLOADS


@pytest.fixture(scope="session")
def ray_cpu():
    spec = read_spec(find_spec("ray-cpu"))
    return builder.build(spec, checked_lock(spec), DOWNLOADS)


@pytest.fixture(scope="session")
def workspace():
    """Readable by the test user, and outside /tmp, which each test host replaces."""
    folder = Path(tempfile.mkdtemp(prefix="lt-", dir="/var/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)
