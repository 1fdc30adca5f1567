"""Whether a cluster restarts, and why it ended: one table for the client, the shell and the pod."""

import shutil
from typing import NamedTuple

import pytest
from ended_jobs import EndedJobs

from launcher.lifecycle.status import status_of
from launcher.lifecycle.watch import watch
from launcher.node.pod.record import PodRecord
from launcher.node.protocol.folders import ClusterFolder
from launcher.node.protocol.pod_layout import CLUSTER
from launcher.node.protocol.pod_state import key_of


class Case(NamedTuple):
    outcome: str | None  # what the job has recorded: kind, code, phase and rank
    event: str  # what its scheduler did to it
    reached: str  # how far it got
    restart: str  # why it starts again, if it may
    cause: str  # of its ending, if it does not
    code: int = 125
    in_group: bool = False  # whether the event and `reached` are those of a group's job


CASES = [
    # The command's own end stands, whatever the scheduler does while the nodes clear up.
    Case("exited 0 running 0", "", "started", "", "command", 0),
    Case("exited 7 running 0", "", "started", "", "command", 7),
    Case("exited 0 running 0", "memory", "started", "", "command", 0),
    Case("exited 7 running 0", "memory", "started", "", "command", 7),
    Case("exited 7 running 0", "cancelled", "signalled", "", "command", 7),
    Case("exited 0 running 0", "walltime", "signalled", "", "command", 0),
    Case("exited 0 running 0", "preempted", "signalled", "", "command", 0),
    Case("exited 137 running 0", "", "started", "", "command", 137),
    Case("exited 137 running 0", "memory", "started", "", "memory"),
    Case("exited 143 running 0", "walltime", "signalled", "", "walltime"),
    # The user's own limits and requests.
    Case("stopped 0 - -", "", "started", "", "down"),
    Case("stopped 0 - -", "cancelled", "queued", "", "down"),
    Case("stopped 0 - -", "memory", "started", "", "down"),
    Case("idle 0 running 0", "", "started", "", "idle", 0),
    Case("abandoned 0 running 0", "", "started", "", "lease"),
    Case("refused 125 - -", "cancelled", "queued", "", "request"),
    # Interruptions.
    Case("walltime 125 running 0", "", "started", "walltime", "walltime"),
    Case("walltime 125 running 0", "cancelled", "signalled", "", "walltime"),
    Case("signalled 125 running 0", "walltime", "signalled", "walltime", "walltime"),
    Case("signalled 125 running 0", "preempted", "signalled", "preempted", "preempted"),
    Case("signalled 125 running 0", "node-failure", "signalled", "lost", "node-failure"),
    Case("signalled 125 running 0", "cancelled", "signalled", "", "cancelled"),
    Case("signalled 125 running 0", "memory", "signalled", "", "memory"),
    Case("signalled 125 running 0", "", "signalled", "", "signal"),
    Case("lost 125 running 0", "", "started", "lost", "failure"),
    Case("lost 125 running 0", "node-failure", "started", "lost", "node-failure"),
    Case("lost 125 running 0", "memory", "started", "", "memory"),
    Case("lost 125 running 0", "cancelled", "signalled", "", "cancelled"),
    # A start that fails would fail again, unless the scheduler broke it off.
    Case("failed 125 staging 0", "", "started", "", "failure"),
    Case("failed 125 staging 0", "walltime", "signalled", "", "walltime"),
    Case("failed 125 staging 0", "preempted", "signalled", "preempted", "preempted"),
    Case("failed 125 staging 0", "node-failure", "started", "lost", "node-failure"),
    # The job died before it could record anything, or the record is damaged.
    Case(None, "", "started", "lost", "failure"),
    Case(None, "walltime", "started", "walltime", "walltime"),
    Case(None, "memory", "started", "", "memory"),
    Case(None, "", "queued", "", "failure"),
    Case(None, "node-failure", "queued", "lost", "node-failure"),
    Case(None, "cancelled", "queued", "", "cancelled"),
    Case("", "", "started", "", "failure"),
    Case("lost 125", "", "started", "", "failure"),
    # What ends a group's job counts as if it had ended the head's.
    Case("lost 125 running 1", "", "started", "lost", "failure", in_group=True),
    Case("lost 125 running 1", "memory", "started", "", "memory", in_group=True),
    Case("lost 125 running 1", "cancelled", "signalled", "", "cancelled", in_group=True),
    Case("lost 125 running 1", "preempted", "signalled", "preempted", "preempted", in_group=True),
    Case("lost 125 running 1", "node-failure", "started", "lost", "node-failure", in_group=True),
]
# Kubernetes gives no reasons, and a head pod always records an outcome.
POD_CASES = [c for c in CASES if c.outcome is not None and (c.event, c.reached) == ("", "started")]
STATES = {"down": "stopped", "idle": "stopped", "lease": "stopped"}


def _title(case):
    return f"{case.outcome}, {case.event or 'no reason'}, {case.reached}"


@pytest.fixture(params=["slurm-log", "slurm-queue", "pbs-log", "pbs-queue"])
def site(request, tmp_path, monkeypatch):
    """Each scheduler gives its reason either in the job's log, or while it still lists the job."""
    return EndedJobs(tmp_path, monkeypatch, *request.param.split("-"))


@pytest.mark.parametrize("case", CASES, ids=_title)
def test_the_client_and_the_shell_restart_alike(site, case):
    for_client, for_own_job, for_next_job = (site.cluster(case, restarts=1) for _ in range(3))
    status = status_of(for_client)
    site.shell(for_own_job, "may_go_again")
    site.shell(for_own_job, "goes_again")  # as the job may have left that to the next one
    site.shell(for_next_job, "goes_again")

    for store in (for_client, for_own_job, for_next_job):
        assert store.read_state().restart_cause == case.restart
    assert status.attempt == (2 if case.restart else 1)
    assert (status.ending and status.ending.cause) == (None if case.restart else case.cause)


@pytest.mark.parametrize("site", ["slurm-queue", "pbs-log"], indirect=True)
@pytest.mark.parametrize("case", CASES, ids=_title)
def test_the_ending_of_a_last_attempt(site, case):
    ending = status_of(site.cluster(case, restarts=0)).ending
    state = STATES.get(case.cause, "failed" if case.code else "succeeded")
    assert (ending.state, ending.cause, ending.exit_code) == (state, case.cause, case.code)
    if case.cause == "command":
        assert ("memory" in ending.note) == (case.code == 7 and case.event == "memory")


@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize("case", POD_CASES, ids=_title)
def test_a_head_pod_restarts_alike(case, restarts):
    config_map = {"metadata": {"resourceVersion": "1"}, "data": {}}

    def api(method, path, body=None):
        config_map["data"].update(body["data"] if body else {})
        return config_map

    attempt = ClusterFolder(CLUSTER).attempt(1)
    plan = {"name": "a", "max_restarts": restarts, "kube": {"stem": "a", "namespace": "team"}}
    goes_on = PodRecord(attempt, plan, api).finish({key_of(attempt.outcome): case.outcome})
    expected = case.restart if restarts else ""
    assert (config_map["data"].get(key_of(attempt.again), ""), goes_on) == (
        expected,
        bool(expected),
    )


@pytest.mark.parametrize("site", ["slurm-log", "pbs-log"], indirect=True)
def test_a_schedulers_words_count_only_on_a_line_of_its_own(site):
    case = Case("lost 125 running 0", "", "started", "lost", "failure")
    for_client, for_job = (site.cluster(case, restarts=1) for _ in range(2))
    for store in (for_client, for_job):
        store.attempt.log.write_text("hint: a job that is CANCELLED or Out Of Memory ends here\n")
    assert status_of(for_client).attempt == 2
    assert site.shell(for_job, "goes_again")


@pytest.mark.parametrize("site", ["pbs-queue"], indirect=True)
def test_a_killed_job_script_is_blamed_on_its_host_and_not_on_the_first_node_to_go(site):
    store = site.cluster(Case("lost 125 starting 2", "killed", "started", "", ""), restarts=0)
    store.attempt.node(0).name.unlink()
    store.attempt.host.write_text("n1\n")
    assert status_of(store).ending.node == "n1"


@pytest.mark.parametrize("site", ["slurm-queue"], indirect=True)
def test_a_success_whose_record_is_removed_unseen_is_not_called_a_failure(site):
    store = site.cluster(Case("exited 0 running 0", "", "started", "", ""), restarts=0)
    assert store.plan.name  # a client that follows the cluster has read this much
    shutil.rmtree(store.cluster.path)
    *_, status = watch(store)
    assert (status.state, status.ending.cause) == ("unknown", "removed")
    assert "it is not known how" in status.error().message
