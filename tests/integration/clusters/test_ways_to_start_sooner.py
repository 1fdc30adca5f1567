"""A list of partitions, and a walltime that Slurm may shorten."""

import time

import pytest

pytestmark = pytest.mark.stub_ray


def test_a_job_takes_the_partition_that_is_free_and_a_gap_that_is_shorter_than_its_time(
    slurm, name
):
    site = slurm.profile("[partitions.unfiltered]\nautomatic = false")
    reservation = ["StartTime=now+6minutes", "Duration=60", "Nodes=ALL", "Users=root"]
    slurm.as_root("login", "scontrol", "create", "reservation", f"Reservation={name}", *reservation)
    gap_ends = time.time() + 6 * 60
    words = ["--partition", "compute,unfiltered", "--time", "1h", "--min-time", "61s"]
    ask = 'SLURM_TIME_FORMAT=%s squeue -hj $SLURM_JOB_ID -o "%P %e $LAUNCHER_DEADLINE"'
    try:
        with slurm.holding_jobs():
            seen = slurm.up(name, *words, "--", "sh", "-c", ask, site=site).stdout
    finally:
        slurm.as_root("login", "scontrol", "delete", f"ReservationName={name}")
    partition, end, deadline = seen.split()
    assert partition == "unfiltered"
    assert float(deadline) == int(end) <= gap_ends
