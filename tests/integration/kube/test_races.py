"""Races in a cluster's life cycle, each brought about on purpose while observers poll."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import eventually
from kube.chaos.checks import assert_all_is_true
from kube.chaos.run import Run
from kube.chaos.scenario import Scenario


def head_of(run):
    return run.user.pods(run.name, "head")[0]


def end_command_and_await_heads_notice(run):
    run.let_command_end()
    head = head_of(run)["metadata"]["name"]
    eventually(lambda: "exited: 0" in run.bed.kubectl("logs", head).stdout)


def kill_heads_raylet(run):
    head = head_of(run)
    assert run.bed.kill_in_pods("/src/ray/raylet", head)
    run.harmed = [head["metadata"]["name"]]


def assert_it_succeeds(run, attempt):
    run.finish()
    assert (run.status["state"], run.status["attempt"]) == ("succeeded", attempt)
    assert_all_is_true(run)


def test_a_slow_submission_is_observed_and_an_exit_outlasts_an_outage_of_the_api(stage):
    with Run(Scenario(is_far_away=True), stage) as run:
        run.await_moment()
        with run.bed.cut_off_from_api(head_of(run)):
            end_command_and_await_heads_notice(run)
            time.sleep(8)
            assert "attempts.1.outcome" not in run.record()
        assert_it_succeeds(run, attempt=1)


def test_an_exit_stands_although_down_gets_to_the_record_first(stage):
    with Run(Scenario(), stage) as run, ThreadPoolExecutor() as pool:
        run.await_moment()
        with run.bed.cut_off_from_api(head_of(run)):
            end_command_and_await_heads_notice(run)
            down = pool.submit(run.down)
            eventually(lambda: "claim" in run.record())
        down.result()
        assert_it_succeeds(run, attempt=1)


@pytest.mark.extended
def test_two_scales_at_once_agree_and_a_restart_awaits_no_node_that_was_sent_away(stage):
    # Over the slow link, each is likely to have read the size before the other changes it.
    with Run(Scenario(nodes=2, restarts=1, is_far_away=True), stage) as run:
        run.await_moment()
        both = [run.user.start("scale", run.name, "--nodes", 3, env=run.env) for _ in range(2)]
        for done in [each.finish() for each in both]:
            assert done.returncode == 0, done.stderr
        assert len(run.pods()) == 3
        run.launcher("scale", "--nodes", 1)
        kill_heads_raylet(run)
        assert_it_succeeds(run, attempt=2)
        assert len(run.status["nodes"]) == 1


@pytest.mark.extended
def test_a_watched_restart_may_come_later_than_the_start_timeout(stage):
    with Run(Scenario(restarts=1), stage, start_timeout=20) as run:
        run.await_moment()
        time.sleep(run.start_timeout + 1)
        kill_heads_raylet(run)  # the next attempt runs in the same pod, which is old by now
        assert_it_succeeds(run, attempt=2)


@pytest.mark.extended
@pytest.mark.parametrize("role", ["head", "worker"])
def test_looking_restarts_a_cluster_whose_pod_is_stuck_terminating(stage, role):
    with Run(Scenario(nodes=2, restarts=1, fault="kill client"), stage) as run:
        run.await_moment()
        run.client.signal("KILL")  # so that the observer's `ls` and `status` are the only clients
        pod = run.user.pods(run.name, role)[0]
        run.harmed = [pod["metadata"]["name"]]
        run.kill_node_of(pod)
        assert_it_succeeds(run, attempt=2)


@pytest.mark.extended
def test_the_head_that_was_lost_is_named_and_not_the_pod_that_replaces_it(stage):
    with Run(Scenario(fault="lose pod"), stage) as run:
        run.play()
        assert [run.status["ending"]["node"]] == run.harmed
        assert run.status["ending"]["phase"] == "running"
        assert_all_is_true(run)


@pytest.mark.extended
def test_down_ends_a_cluster_whose_heads_node_is_dead(stage):
    with Run(Scenario(nodes=2, restarts=1, fault="down"), stage) as run:
        run.await_moment()
        run.kill_node_of(head_of(run))
        run.down()
        run.finish()
        assert run.status["state"] == "stopped"
        assert_all_is_true(run)
