"""How a job's outcome and its scheduler's word make one ending."""

import shutil
from dataclasses import replace

import pytest
from helpers import TESTS

from launcher.backends.base import JobState
from launcher.backends.pbs.qstat import job_from
from launcher.backends.slurm.job_state import logged_end_reason
from launcher.lifecycle.reconcile import reconcile
from launcher.state.folder_store import FolderStore

OOM = "error: Detected 1 oom_kill event in StepId=1.0. Some of the step tasks have been OOM Killed."
LIMIT = "error: *** JOB 1 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"


@pytest.fixture
def record(tmp_path):
    return FolderStore(shutil.copytree(TESTS / "formats/v1/clusters/sample/1", tmp_path / "1"))


@pytest.mark.parametrize(
    ("outcome", "log", "expected"),
    [
        ("exited 0 running 0", OOM, ("succeeded", "command", 0)),
        ("exited 7 running 0", OOM, ("failed", "command", 7)),
        ("exited 137 running 0", OOM, ("failed", "memory", 125)),
        ("stopped 0 - -", OOM, ("stopped", "down", 125)),
        ("exited 143 running 0", LIMIT, ("failed", "walltime", 125)),
        ("signalled 125 running 0", "", ("failed", "signal", 125)),
        ("", "", ("failed", "failure", 125)),
    ],
)
def test_endings(record, outcome, log, expected):
    (record.attempt.folder / "outcome").write_text(outcome)
    record.attempt.job_log.write_text(log)
    ending = reconcile(
        record, JobState("ended", end_reason=logged_end_reason(record.host, record.attempt.job_log))
    ).ending
    assert (ending.state, ending.cause, ending.exit_code) == expected
    assert ("memory" in ending.note) == (ending.exit_code == 7)


def test_an_outcome_that_the_storage_showed_late_still_counts(record):
    """A stand-in for NFS's memory of a missing file: the first look finds nothing."""
    early = replace(record.read_state(), outcome=None)
    assert reconcile(record, JobState("ended", "COMPLETED"), early).ending.exit_code == 7


def test_a_killed_job_script_is_blamed_on_its_host_and_not_on_the_first_node_to_go(record):
    folder = record.attempt.folder
    (folder / "outcome").write_text("lost 125 starting 2\nthe head no longer hears from it")
    (folder / "finished").unlink()
    (folder / "nodes/0/name").unlink()
    (folder / "host").write_text("n1\n")
    job = job_from({"job_state": "F", "Exit_status": "137"})
    assert reconcile(record, job).ending.node == "n1"
