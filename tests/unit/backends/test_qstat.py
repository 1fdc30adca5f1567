"""Every recorded answer of a real qstat gives the right state."""

import json
import re

import pytest
from helpers import TESTS
from hypothesis import given
from hypothesis import strategies as st

from launcher import SchedulerError
from launcher.backends.pbs import qstat
from launcher.hosts import CommandResult
from launcher.node.protocol.patterns import first_match

# What was done to the job, as the recording's name tells it: its state, and PBS's verdict.
SITUATIONS = {
    "running": ("running", None),
    "queued": ("queued", None),
    "held": ("queued", None),
    "terminating": ("running", "cancelled"),
    "exiting": ("running", None),
    "exit0": ("ended", None),
    "exit7": ("ended", None),
    "unknown": ("ended", None),
    "purged": ("ended", None),
    "walltime": ("ended", "walltime"),
    **{f"deleted-{how}": ("ended", "cancelled") for how in ("queued", "running", "killed")},
    "deleted-force": ("running", "cancelled"),  # caught in state E, or still in R
}


def answer(entry):
    raw = re.sub(rb"\\x([0-9a-f]{2})", lambda m: bytes([int(m[1], 16)]), entry["stdout"].encode())
    return CommandResult(entry["exit"], raw, entry["stderr"])


@pytest.fixture(params=["v23.06.06", "master"])
def recorded(request):
    entries = json.loads((TESTS / f"support/pbs_recordings/{request.param}.json").read_text())
    return {entry["name"]: entry for entry in entries if entry["argv"][0] == "qstat"}


class Replay:
    """A stand-in for a host, whose qstat gives the recorded answer to each recorded call."""

    def __init__(self, entries):
        self.answers = {tuple(entry["argv"]): answer(entry) for entry in entries}

    def run(self, argv):
        return self.answers[tuple(argv)]


@pytest.mark.parametrize("history", ["history", "nohistory"])
def test_a_job_in_each_situation(recorded, history):
    for situation, (state, end_reason) in SITUATIONS.items():
        entries = [e for name, e in recorded.items() if name.startswith(f"{history}/{situation}/")]
        if situation == "purged":
            entries = [{**e, "argv": [w for w in e["argv"] if w != "-x"]} for e in entries]
        if situation == "purged" and history == "nohistory":
            continue
        job = qstat.job_from(qstat.look_up(Replay(entries), entries[0]["argv"][-1]))
        forgotten = history == "nohistory" and state == "ended"
        reason = first_match(qstat.END_REASONS, job.summary)
        assert (job.state, reason) == (state, None if forgotten else end_reason), situation
        assert not job.unschedulable
        assert bool(job.reason) or state != "queued"


def test_every_listing_gives_each_of_its_jobs_the_state_that_it_shows(recorded):
    invalid = 0
    for name, entry in recorded.items():
        text = entry["stdout"]
        jobs = re.findall(r'^(?:Job Id: |\s+")(\d+\.pbs01)\b(?:":|$)', text, re.M)
        states = re.findall(r'job_state(?:":\s*"| = )(\w)', text)
        found = [qstat.attributes_in(answer(entry), job)["job_state"] for job in jobs]
        assert found == states, name
        invalid += bool(jobs) and entry.get("json_valid") is False
    assert invalid >= 10 or recorded["json/V-nan"]["json_valid"]


def test_an_impossible_request_is_hopeless(recorded):
    for what in ("nodes", "ncpus", "type"):
        entry = recorded[f"impossible/{what}/qstat"]
        job = qstat.job_from(qstat.attributes_in(answer(entry), entry["argv"][-1]))
        assert (job.state, job.unschedulable) == ("queued", True)


def test_silence_is_not_an_ended_job(recorded):
    down = recorded["server-down/qstat"]
    with pytest.raises(SchedulerError, match="cannot connect to server"):
        qstat.look_up(Replay([down]), down["argv"][-1])
    for name in ("server-down/qstat-x", "nohistory/running/qstat-x-json", "empty/qstat-json"):
        assert qstat.attributes_in(answer(recorded[name]), "1.pbs01") is None
    another = recorded["nohistory/unknown/qstat-json"]
    assert qstat.attributes_in(answer(another), "9.pbs01") is None


@given(st.text(st.characters(exclude_characters="\n", codec="utf-8")), st.sampled_from("QRF"))
def test_no_variable_can_change_the_state(value, state):
    lines = ["{", '    "Jobs":{', '        "7.x":{', '            "Variable_List":{']
    lines += [f'                "job_state":{value},', '                "B":00', "            },"]
    lines += [f'            "job_state":"{state}"', "        }", "    }", "}"]
    found = qstat.attributes_in(CommandResult(0, "\n".join(lines).encode(), ""), "7.x")
    assert found["job_state"] == state
