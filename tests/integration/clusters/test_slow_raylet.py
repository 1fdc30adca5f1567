"""Ray gives up on a raylet after 30 seconds, and is started again until the start timeout."""

import re

import pytest

pytestmark = pytest.mark.stub_ray


def faults(*of_each_start):
    return ["--setenv", f"RAY_STUB_FAULTS={' '.join(of_each_start)}"]


def test_each_node_starts_again_and_the_worker_joins_only_the_last_gcs(local, name):
    local.up(name, *faults("slow", "slow-agent"), "--detach", nodes=2)
    status = local.await_state(name, "running")
    head_log, worker_log = (
        local.launcher("logs", name, "--node", node).stdout for node in local.node_names(2)
    )
    assert [log.count("starting Ray again") for log in (head_log, worker_log)] == [2, 2]
    # The stub's failed starts have their GCS on port 2.
    assert re.findall(r"--address=(\S+)", worker_log) == ["127.0.0.1:1"]
    processes = " ".join(local.survey("login")["processes"].values())
    assert (processes.count("/raylet/raylet"), processes.count("/gcs_server/gcs_server")) == (2, 1)
    notice = "Ray timed out on this slow node, and was started again"
    assert [node["notices"].count(notice) for node in status["nodes"]] == [1, 1]
    local.launcher("down", name)
    local.assert_clean()


def test_the_start_timeout_ends_the_starts(local, name):
    site = local.profile('start_timeout = "10s"')
    said = local.up(name, *faults(*["slow"] * 99), "--", "true", site=site, code=125).stderr
    assert "after 10 s, Ray has not started" in said
    local.assert_clean()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crash", "Ray's raylet ended as it started\n  Check failed: bad luck"),
        ("slow-gcs", "Ray's GCS stopped answering"),
    ],
    ids=["crash", "slow-gcs"],
)
def test_a_start_that_another_cannot_mend_fails_with_its_cause(local, name, fault, cause):
    assert cause in local.up(name, *faults(fault), "--", "true", code=125).stderr
    local.assert_clean()
