"""The shipped environments for Spark, vLLM and RAPIDS, each from its SIF on the Slurm bed.

vLLM's and RAPIDS's builds each need about 20 GB of disk, so run these one at a time.
"""

import json
import re
import shutil

import pytest
from helpers import SYSTEM_PATH, from_conda_forge, give_to_user, output_of

from launcher.build import builder
from launcher.build.lock.locking import checked_lock
from launcher.build.spec.finding import Search
from launcher.build.tree import check, gaps
from launcher.util.subprocess import run_program

pytestmark = pytest.mark.extended

NO_DRIVER = "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory"


@pytest.fixture
def apptainer_for_java(slurm, workspace, installed, name):
    """The variables of a user whose Apptainer can run Java.

    conda-forge's libfuse 3.18 never answers a statx that asks for a file's time of birth.
    """
    prefix = from_conda_forge(workspace / f"older-fuse-{name}", "apptainer", "libfuse3<3.18")
    yield {"PATH": f"{installed}/venv/bin:{SYSTEM_PATH}:{prefix}/bin"}
    # The Apptainer that goes with the older libfuse always makes this folder.
    shutil.rmtree(slurm.home / ".apptainer", ignore_errors=True)


@pytest.fixture
def artifact_of(slurm, downloads, monkeypatch):
    """Builds a shipped environment into the bed, for the length of a test."""

    def with_no_network(argv, **options):
        return run_program(["unshare", "--net", *argv], **options)

    # A build's checks import the packages, and the build itself must reach the indexes.
    for module in (check, gaps):
        monkeypatch.setattr(module, "run_program", with_no_network)
    folder = slurm.work / "frameworks"

    def build(name, format="sif"):
        spec = Search().find(name).spec
        (artifact,) = builder.build_all(spec, checked_lock(spec), [format], downloads, folder)
        give_to_user(folder)
        return artifact.path

    yield build
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def inside(slurm, apptainer):
    """Runs a command in a SIF on the login host, with its own home and /tmp. Gives its output."""
    home = slurm.work / "frameworks/home"

    def run(sif, *words):
        slurm.run("mkdir", "-p", home)
        binds = ["--bind", f"{slurm.work},{home}:/tmp"]
        start = ["apptainer", "--quiet", "exec", *binds, "--pwd", slurm.work, sif]
        env = {**apptainer, "APPTAINER_CONFIGDIR": home}
        return output_of(
            *slurm.argv([*start, "env", f"HOME={home}", *words], env=env), timeout=1500
        )

    return run


def last_json(output):
    return json.loads(output.splitlines()[-1])


def run_cluster(slurm, name, sif, *words, env, nodes=1):
    """Gives the command's output. The walltime is its deadline, as Java is slow on a busy bed."""
    options = ["--artifact", f"site:{sif}", "--time", "20m", *words]
    return output_of(
        *slurm.argv(["launcher", *slurm.up_words(name, *options, nodes=nodes)], env=env)
    )


@pytest.mark.parametrize("format", ["sif", "pack"])
def test_spark_aggregates_on_two_nodes_and_hands_over_to_ray_data(
    slurm, name, artifact_of, apptainer_for_java, format
):
    rows = 100_003
    script = f"printenv RAY_AUTH_MODE && python examples/spark.py --allow-open-ports --rows {rows}"
    words = ["--memory", "7G", "--", "sh", "-c", script]
    output = run_cluster(
        slurm, name, artifact_of("ray-spark", format), *words, nodes=2, env=apptainer_for_java
    )
    lines = output.splitlines()
    assert lines[0] == "token"
    assert "Spark runs on n1, n2" in lines
    groups = [range(remainder, rows, 5) for remainder in range(5)]
    assert [line for line in lines if line.startswith("remainder")] == [
        f"remainder {group.start}: {len(group)} rows add up to {sum(group)}" for group in groups
    ]
    assert f"Ray Data adds the groups up to {sum(range(rows))}" in lines
    slurm.assert_clean()


def test_vllm_imports_from_its_sif_and_accepts_the_examples_command(artifact_of, inside):
    sif = artifact_of("ray-vllm")
    expected = {
        "torch": None,
        "triton": None,
        "vllm.entrypoints.llm": None,
        "vllm.entrypoints.openai.api_server": None,
        "vllm.v1.executor.ray_executor_v2": None,
        "vllm.v1.worker.gpu_worker": None,
        "vllm.model_executor.models.llama": None,
        "vllm._C_stable_libtorch": NO_DRIVER,
    }
    assert last_json(inside(sif, "python", "jobs/try_imports.py", *expected)) == expected

    # The parser's defaults need a device, and vLLM finds none by itself.
    parse = ["VLLM_TARGET_DEVICE=cpu", "python", "jobs/parse_vllm_command.py"]
    parsed = last_json(inside(sif, *parse))
    assert parsed["model_tag"] == "org/model"
    assert parsed["middleware"] == ["serve_vllm.RequireKey"]
    assert parsed["distributed_executor_backend"] == "ray"
    assert (parsed["tensor_parallel_size"], parsed["pipeline_parallel_size"]) == (4, 3)
    assert (parsed["host"], parsed["port"]) == ("127.0.0.1", 8123)

    # Triton compiles C against Python's headers, and NCCL loads libibverbs by this name.
    script = """
cd; printf '#include <Python.h>\\nint minor(void) { return PY_MINOR_VERSION; }' > m.c
gcc -shared -fPIC -I /opt/env/include/python3.12 m.c -o m.so
python -c 'from ctypes import CDLL; CDLL("libibverbs.so.1"); print(CDLL("./m.so").minor())'
printenv VLLM_NO_USAGE_STATS
"""
    assert inside(sif, "sh", "-ec", script).split() == ["12", "1"]


def test_rapids_imports_from_its_sif_and_its_example_runs_on_stand_ins(
    slurm, name, artifact_of, inside, apptainer
):
    sif = artifact_of("ray-rapids")
    expected = dict.fromkeys(["cupy", "rmm", "pylibcudf", "cudf", "cuml", "ray.data"])
    assert last_json(inside(sif, "python", "jobs/try_imports.py", *expected)) == expected

    # Ray Data and its cuDF batch format are real. The SIF is too large for the bed's ramdisk.
    words = ["--site", slurm.profile('ramdisk = ["/var/tmp"]'), "--gpus", 2, "--cpus", 4]
    words += ["--setenv", f"PYTHONPATH={slurm.work}/jobs/rapids_on_cpu"]
    words += ["--", "python", "examples/rapids.py", "--rows", 600_001]
    output = run_cluster(slurm, name, sif, *words, env=apptainer)
    assert re.findall(r"^(\d+) points lie around (.*)", output, re.M) == [
        ("200001", "(0.0, 0.0)"),
        ("200000", "(10.0, 20.0)"),
        ("200000", "(20.0, 10.0)"),
    ]
