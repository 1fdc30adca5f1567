import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import uv
from helpers import (
    DOWNLOADS,
    TESTS,
    build_ray_cpu,
    from_conda_forge,
    give_to_user,
    install_launcher,
    output_of,
    unpack,
)
from hypothesis import settings

from launcher.build import builder

RELEASED_COMMIT = "03d07fc"

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as failed")
    parser.addoption("--extended", action="store_true", help="the tests marked so, too")
    parser.addoption("--all-faults", action="store_true", help="every fault in every phase")
    parser.addoption("--chaos-runs", type=int, default=12, help="how many runs test_chaos makes")
    parser.addoption("--chaos-seed", type=int, default=0, help="the seed of its first run")


def wants_extended(config):
    by_name = config.getoption("-k") or any("::" in word for word in config.args)
    return by_name or config.getoption("--extended") or config.getoption("--all-faults")


def is_extended(item):
    mark = item.get_closest_marker("extended")
    if mark and mark.args:
        return any(value in mark.args for value in item.callspec.params.values())
    return bool(mark)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A file's tests stay on one worker, as do all of Kubernetes'. The longest start first."""
    if not config.getoption("--all-faults"):
        items[:] = [item for item in items if not item.name.startswith("test_thirty_starts")]
    if not wants_extended(config):
        items[:] = [item for item in items if not is_extended(item)]
    for item in items:
        group = "kube" if item.path.parent.name == "kube" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    slowest_first = {"kube": 0, "clusters": 1, "images": 2, "build": 3, "pbs": 4}
    items.sort(key=lambda item: slowest_first.get(item.path.parent.name, len(slowest_first)))


def slurm_of_the_bed():
    slurmd = Path(os.environ.get("BED_SLURM") or "/usr", "sbin/slurmd")
    if not slurmd.exists():
        return f"none, as there is no {slurmd}"
    return f"{output_of(slurmd, '-V').split()[-1]} in {slurmd.parents[1]}"


def pytest_report_header(config):
    real = shutil.which("pbs_server") or shutil.which("qsub")
    return [
        f"Slurm: {slurm_of_the_bed()}",
        f"PBS: {f'the real one beside {real}' if real else 'a stand-in, as none is on PATH'}",
        f"extended tests: {'included' if wants_extended(config) else 'left to `make test-all`'}",
    ]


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
        if (
            name.startswith(
                ("LAUNCHER_", "SLURM_", "PBS_", "AWS_", "MINIO_", "KUBERNETES_", "SBATCH_", "RAY_")
            )
            or name == "SCRATCH"
        ):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("xdg")
    monkeypatch.setenv("KUBECONFIG", str(home / "no-kubeconfig"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    # The shipped profiles name real hosts, so outside the beds there is no working ssh.
    (home / "ssh").write_text("#!/bin/sh\necho 'ssh is for the test beds only' >&2; exit 255\n")
    (home / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")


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


@pytest.fixture
def warm_cache(tmp_path, monkeypatch):
    """A cache with the downloads and no builds."""
    cache = tmp_path / "cache/launcher"
    cache.mkdir(parents=True)
    for name in ("conda", "uv", "tools"):
        (DOWNLOADS / name).mkdir(parents=True, exist_ok=True)
        (cache / name).symlink_to(DOWNLOADS / name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache.parent))
    return cache


@pytest.fixture(scope="session")
def built():
    return build_ray_cpu(list(builder.SUFFIXES))


@pytest.fixture(scope="session")
def ray_cpu(built):
    return built["pack"]


@pytest.fixture(scope="session")
def workspace():
    """Readable by the test user, and outside /tmp, which each test host replaces."""
    folder = Path(tempfile.mkdtemp(prefix="lt-", dir="/var/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def conda_tools(workspace):
    """A folder for PATH with Apptainer and actionlint, and not the zstd that comes with them."""
    prefix = from_conda_forge(workspace / "tools", "apptainer", "actionlint")
    for program in prefix.glob("bin/*zstd*"):
        program.unlink()
    return prefix / "bin"


@pytest.fixture(scope="session")
def pixi(workspace):
    """Runs the real pixi in a folder, as a project's author would."""
    program = from_conda_forge(workspace / "pixi", "pixi") / "bin/pixi"

    def run(folder, *words):
        # Unless it is given a map of conda's names to pip's, it fetches one from its own site.
        (folder / "names.json").write_text("{}")
        env = {**os.environ, "PIXI_CACHE_DIR": f"{folder}.pixi-cache"}
        return output_of(program, *words, cwd=folder, env=env)

    return run


@pytest.fixture(scope="session")
def driver_python(workspace, installed, ray_cpu):
    """A notebook user's Python: the cluster's own version and Ray, with launcher and Jupyter."""
    python = unpack(ray_cpu.path, workspace / "driver") / "bin/python"
    install = ["pip", "install", "--python", python, "--link-mode=copy", "ipykernel", "nbclient"]
    subprocess.run([uv.find_uv_bin(), "--quiet", *install, *installed.glob("*.whl")], check=True)
    give_to_user(python.parents[1])
    return python


@pytest.fixture(scope="session")
def installed(workspace):
    return install_launcher(workspace / "installed")


@pytest.fixture(scope="session")
def released(workspace):
    """The `launcher` program of the last release, built from this repository's history."""
    source = workspace / "released-source"
    output_of("git", "-c", "safe.directory=*", "clone", "--quiet", TESTS.parent, source)
    output_of("git", "-C", source, "checkout", "--quiet", RELEASED_COMMIT)
    return install_launcher(workspace / "released", source) / "venv/bin/launcher"
