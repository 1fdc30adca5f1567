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
    words = ["--partition", "compute,unfiltered", "--time", "1h", "--min-time", "2m"]
    show = ["sh", "-c", "echo $SLURM_JOB_PARTITION $LAUNCHER_DEADLINE"]
    try:
        with slurm.holding_jobs():
            partition, deadline = slurm.up(name, *words, "--", *show, site=site).stdout.split()
    finally:
        slurm.as_root("login", "scontrol", "delete", f"ReservationName={name}")
    assert partition.split(",")[0] == "unfiltered"  # Slurm 22.05 lists the others after it
    # Slurm counts in whole minutes. The minimum alone would end two minutes after the start.
    assert gap_ends - 130 < float(deadline) <= gap_ends
