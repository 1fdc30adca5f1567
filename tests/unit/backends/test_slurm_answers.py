"""What Slurm's reasons mean, and which cluster a profile's directives choose."""

import pytest

from launcher.backends.slurm.commands import cluster_chosen_by
from launcher.backends.slurm.job_state import waiting_for
from launcher.errors import ConfigError

NEVER = """AssocMaxWallDurationPerJobLimit QOSMaxWallDurationPerJobLimit QOSMaxMemoryPerJob
QOSMinGRES QOSMinCpuNotSatisfied PartitionTimeLimit DependencyNeverSatisfied
AssocMaxCpuPerJobLimit QOSMaxNodePerJobLimit AssocMaxMemPerNode QOSMaxGRESPerJob"""
WAITS = """Priority Resources AssocMaxGRESPerJob QOSMaxJobsPerUserLimit QOSMaxGRESPerUser Dependency
AssocGrpCpuLimit QOSMaxMemoryPerUser AssocMaxJobsLimit PartitionDown PartitionConfig JobHeldUser"""


@pytest.mark.parametrize("reason", f"{NEVER} {WAITS}".split())
def test_only_a_limit_on_one_job_makes_it_unschedulable(reason):
    job = waiting_for(reason)
    assert job.reason.startswith(reason)
    assert job.unschedulable == (reason in NEVER.split())


@pytest.mark.parametrize(
    ("directives", "cluster"),
    [
        ([], ""),
        (["--clusters=cm4"], "cm4"),
        (["--clusters cm4", "--hold"], "cm4"),
        (["-M cm4"], "cm4"),
        (["-Mcm4"], "cm4"),
        (["--cluster='cm4'"], "cm4"),
        (["--clusters=a", "-M b"], "b"),
        (["--cluster-constraint=fast", "--mail-user=a-Mb"], ""),
    ],
)
def test_the_cluster_that_directives_choose(directives, cluster):
    assert cluster_chosen_by(directives) == cluster


@pytest.mark.parametrize("several", ["a,b", "all"])
def test_several_clusters_are_refused(several):
    with pytest.raises(ConfigError, match="different Slurm clusters"):
        cluster_chosen_by([f"--clusters={several}"])
