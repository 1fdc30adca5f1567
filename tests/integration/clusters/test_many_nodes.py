"""A quick part of benchmarks/scale.py. Slurm is real and Ray is a stub."""

import re
import shutil

import pytest
from places import Slurm
from stubbed import counted_start


@pytest.fixture(scope="module")
def rack(workspace, installed, ray_cpu):
    place = Slurm(workspace / "many", installed, ray_cpu)
    place.open(nodes=8)
    yield place
    place.close()
    shutil.rmtree(place.folder)


def test_more_nodes_mean_no_more_calls_and_no_node_touches_anothers_files(rack):
    for nodes in (2, 8):
        calls, traces = counted_start(rack, f"n{nodes}", rack.stub, nodes)
        assert calls.keys() <= {"sbatch", "srun", "squeue", "scontrol"}
        assert (calls["sbatch"], calls["srun"], calls["scontrol"]) == (1, 1, 1)
        for rank, lines in enumerate(traces):
            own = [line for line in lines if "/nodes/" in line]
            assert own
            assert all(f"/nodes/{rank}" in line for line in own)


def test_sbcast_spares_the_shared_storage_and_leaves_no_copy(rack):
    site = rack.profile("[slurm]\nsbcast_nodes = 3")
    assert "sbcast" not in counted_start(rack, "few", rack.stub, 2, site)[0]
    assert counted_start(rack, "enough", rack.stub, 3, site)[0]["sbcast"] == 1
    assert "staging /tmp/launcher-" in rack.launcher("logs", "enough", "--node", "n3").stdout
    rack.assert_clean()


def test_sbcast_sends_an_artifact_that_the_site_keeps_in_pieces(slurm, name):
    """The node stops once it has staged, as Ray's start would add nothing."""
    site = slurm.profile("[slurm]\nsbcast_nodes = 1")
    stop = slurm.on_node(0, "ulimit -n 200")
    assert "ulimit -n" in slurm.up(name, site=site, env=stop, code=125).stderr
    log = slurm.launcher("logs", name, "--node", "n1").stdout
    assert re.search(r"staging /tmp/launcher-\w+/artifact\n.* staged to", log)
    slurm.assert_clean()
