"""The Jobs API's client against a stand-in for a dashboard. tests/kube has the real Ray."""

import io
import json
import shlex
from http.server import BaseHTTPRequestHandler

import pytest
from helpers import serving
from hypothesis import given
from hypothesis import strategies as st

import launcher
from launcher.jobs.client import JobCluster, Jobs
from launcher.jobs.endpoint import Endpoint
from launcher.jobs.output import JobOutput


@pytest.fixture
def dashboard():
    class Dashboard(BaseHTTPRequestHandler):
        unavailable, jobs, posts = 0, {}, 0

        def do_GET(self):
            job = self.jobs.get(self.path.split("/")[3]) if "/jobs/" in self.path else None
            Dashboard.unavailable -= 1
            if Dashboard.unavailable >= 0:
                self.answer(503, "Application is not available")
            elif self.path.endswith("/tail") or ("/jobs/" in self.path and not job):
                self.answer(404, "")
            else:
                self.answer(200, {"ray_version": "2", "logs": "é\n", **(job or {})})

        def do_POST(self):
            job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            Dashboard.posts += 1
            if job["submission_id"] in self.jobs:
                return self.answer(400, "exists")
            self.jobs[job["submission_id"]] = {**job, "status": "FAILED", "driver_exit_code": -9}
            self.close_connection = True  # the answer is lost
            return None

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with serving(Dashboard) as address:
        Dashboard.address = address
        yield Dashboard


def test_ready_means_that_the_api_answers(dashboard):
    dashboard.unavailable = 3
    launcher.jobs_at(dashboard.address).close()
    assert dashboard.unavailable == -1


def test_a_lost_answer_makes_no_second_job_and_logs_need_no_websocket(dashboard):
    command, output = ["echo", "a b", "$c"], io.BytesIO()
    with launcher.jobs_at(dashboard.address) as jobs:
        job = jobs.submit(command, workdir="site:/my folder")
        assert jobs.wait(job, output) == 137
    assert (len(dashboard.jobs), dashboard.posts, output.getvalue()) == (1, 2, "é\n".encode())
    assert shlex.split(dashboard.jobs[job]["entrypoint"]) == ["cd", "/my folder", "&&", *command]


def test_what_cannot_work_is_refused_before_any_call():
    cluster = JobCluster()
    cluster.is_offline = True
    with Jobs(lambda: Endpoint("http://127.0.0.1:1", "", ""), cluster) as jobs:
        for amount in (-1, 1.5, float("nan"), float("inf"), "2"):
            with pytest.raises(launcher.ConfigError, match="gpus must be a whole number or a"):
                jobs.submit(["true"], gpus=amount)
        with pytest.raises(launcher.RequestError, match="nodes have no internet"):
            jobs.submit(["true"], pip="requirements.txt")
        with pytest.raises(launcher.ConfigError, match=r"take the \$ in A"):
            jobs.submit(["true"], setenv={"A": "pa$$word"})
        with pytest.raises(launcher.ConfigError, match="cannot be a job's id"):
            jobs.status("../version")


@pytest.mark.parametrize(
    "address", ["ray://head:10001", "https://me:secret@host", "host:99999", ""]
)
def test_an_address_that_is_none(address):
    with pytest.raises(launcher.ConfigError, match="not a dashboard's address") as caught:
        launcher.jobs_at(address)
    assert "secret" not in str(caught.value)


@given(
    st.text(st.characters(codec="utf-8")),
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 40))),
)
def test_a_log_that_is_read_again_and_again_is_shown_once(text, readings):
    output = JobOutput(None, "", sink := io.BytesIO())
    for size, cut_at in [*readings, (5, len(text))]:
        for start in range(0, cut_at, size):
            output._add(start, text[start : start + size])
    assert sink.getvalue().decode() == text
