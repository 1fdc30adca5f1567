"""Compares what launcher has said about a run with what really happened."""

from helpers import eventually

from kube.chaos.scenario import MOMENTS


def assert_all_is_true(run):
    _assert_command_ran_once_an_attempt(run)
    _assert_ending_is_true(run)
    _assert_client_agrees(run)
    _assert_observers_agree(run)
    eventually(lambda: not run.leftovers(), 60)


def _assert_command_ran_once_an_attempt(run):
    begun = run.attempts_that("begun")
    assert begun == sorted(set(begun)), begun
    assert max(begun, default=1) <= run.status["attempt"], run.status
    assert run.harmed or run.status["attempt"] == 1, run.status


def _assert_ending_is_true(run):
    scenario = run.scenario
    ending = run.status["ending"]
    assert ending, run.status
    had_exited = run.before_fault.get(MOMENTS["stopping"], "").startswith("exited")
    if ending["cause"] == "command":
        assert run.status["attempt"] in run.attempts_that("done"), run.status
        assert not had_exited or run.status["attempt"] == 1, run.status
        assert ending["exit_code"] == scenario.exit_code, ending
        assert ending["state"] == ("failed" if scenario.exit_code else "succeeded"), ending
        return

    assert ending["exit_code"] == 125, ending
    assert not had_exited, ending
    if scenario.fault == "down" or run.was_abandoned:
        assert ending["cause"] == "down", ending
        return
    assert ending["cause"] == "failure", ending
    assert ending["node"] in run.harmed, ending
    assert not scenario.restarts, ending


def _assert_client_agrees(run):
    result = run.client_result
    assert "Traceback" not in result.stderr, result.stderr
    if run.scenario.fault == "kill client":
        return
    assert result.returncode == run.status["ending"]["exit_code"], result.stderr
    # A head that dies takes with it the output that it has not saved yet.
    if run.status["ending"]["cause"] == "command" and not run.harmed:
        assert result.stdout == "begun\n", result.stdout


def _assert_observers_agree(run):
    for number, answer in enumerate(run.answers()):
        assert "crash" not in answer, answer["crash"]
        if "error" in answer:  # before `up` has made it, and after `down`
            assert "there is no cluster" in answer["error"], answer
            continue
        ending = answer["status"]["ending"]
        # `down` removes the record. Another machine that has not seen the ending can only say so.
        if ending and number >= run.answers_before_down and ending["state"] == "unknown":
            continue
        assert answer["status"]["state"] != "unknown", answer
        assert ending in (None, run.status["ending"]), (ending, run.status["ending"])
