"""What a notebook user does: the example, and the functions of `ray_common`."""

import json

import pytest
from api_suite import Session
from helpers import eventually

EXECUTE = """
import json, nbclient, nbformat
book = nbclient.execute(nbformat.read("examples/notebook.ipynb", 4))
print(json.dumps({cell.id: cell.get("outputs") for cell in book.cells}))
"""


def test_the_example_notebook_runs_and_its_cluster_ends_with_the_kernel(local, driver_python):
    env = dict.fromkeys(("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"), local.work / "jupyter")
    env["LAUNCHER_ARTIFACT"] = local.artifact
    outputs = json.loads(local.run(driver_python, "-c", EXECUTE, env=env).stdout)
    printed = {
        cell: "".join(o.get("text", "") for o in found or ()) for cell, found in outputs.items()
    }
    assert "It ends once idle for 30m" in printed["up"]
    assert "pi is about 3.14" in printed["work"]
    assert "<td>local-1</td>" in outputs["scale"][-1]["data"]["text/html"]
    assert eventually(lambda: local.status("--site=local")["ending"])["cause"] == "down"
    local.assert_clean()


def test_ray_common(slurm, driver_python):
    with Session(slurm, driver_python, {"LAUNCHER_SITE": "delftblue"}) as first:
        assert first("from launcher import ray_common as rc\nrc.find_ray_workers()") == []
        assert "there is no live cluster" in first.error("rc.get_ray_cluster()")
        assert "try: medium" in first.error("rc.quickstart_ray(num_workers=4, size='mediun')")
        first("old = rc.quickstart_ray(num_workers=0, size='small')\nimport ray\n0")
        assert first("ray.cluster_resources()['CPU']") == 4

        shape = "cpu_core_per_worker=2, ram_gb_per_worker=3.5"
        first(f"new = rc.initialize_ray_cluster(num_workers=1, {shape}, n_gpus=0)\n0")
        assert first("old.status().state, ray.cluster_resources()['CPU']") == ["stopped", 4]
        # This one has no Ray, which costs it only the connection.
        with Session(slurm, "python", {"LAUNCHER_SITE": "delftblue"}) as second:
            second("from launcher import ray_common as rc\n0")
            again = "rc.initialize_ray_cluster(num_workers=0, {}, use_existing=True).name"
            assert second(again.format(shape)) == first("new.name")
            assert "cannot connect to it" in second.said()
            assert "has 2 CPUs, 0 GPUs and 3.5G" in second.error(
                again.format("cpu_core_per_worker=3")
            )
            second("rc.get_ray_cluster(extra_workers=1)")
        assert first("[(w.name, w.cpus) for w in rc.find_ray_workers()]") == [["n2", 2], ["n3", 2]]
        first("rc.stop_ray_cluster(new)")
        assert first("ray.is_initialized(), rc.find_ray_workers()") == [False, []]
    slurm.assert_clean()


@pytest.mark.extended
def test_a_native_driver_outlives_its_cluster_and_keeps_its_arrays(local, driver_python):
    with Session(local, driver_python) as user:
        user("import numpy, ray\ncluster = launcher.up(size='small')\ncluster.connect()\n0")
        user("kept = ray.get(ray.put(numpy.ones(10**6)))\n0")
        local.launcher("down")
        eventually(lambda: not user("ray.is_initialized()"))
        assert user("kept.sum()") == 10**6
