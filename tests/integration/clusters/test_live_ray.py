"""Who can reach a real Ray that is up. The tests of this file share one for each backend."""

import json
import re
import stat

import pytest
from helpers import eventually
from submit_suite import JOB_SECRET, check_pulled_jobs, submit_two_jobs

pytestmark = pytest.mark.extended("local_host", "pbs_host")

NAME, SECRET = "live", "hunter2-not-in-any-log"
HTTP_STATUS = """
import sys, urllib.request, urllib.error
headers = {"Authorization": "Bearer " + sys.argv[2]} if sys.argv[2:] else {}
try:
    print(urllib.request.urlopen(urllib.request.Request(sys.argv[1], headers=headers)).status)
except urllib.error.HTTPError as error:
    print(error.code)
"""
ASK_GCS = """
import os, grpc, sys
from ray.core.generated import gcs_service_pb2 as messages, gcs_service_pb2_grpc as services
stub = services.NodeInfoGcsServiceStub(grpc.insecure_channel(os.environ["RAY_ADDRESS"]))
for token in (None, "0" * 64, open(os.environ["RAY_AUTH_TOKEN_PATH"]).read()):
    try:
        metadata = [("authorization", "Bearer " + token)] if token else []
        stub.GetClusterId(messages.GetClusterIdRequest(), metadata=metadata, timeout=60)
        print("OK")
    except grpc.RpcError as error:
        print(error.code().name)
"""
# It is given each secret in two halves, or it would find its own command line. Of the run's folder
# in /var/tmp, which has gigabytes, it reads only the user's folders in this bed.
SNOOP = """bed=$1; shift
cat /proc/[0-9]*/{cmdline,environ} 2>/dev/null | grep -acF -f <(printf '%s%s\\n' "$@")
grep -rlsF -D skip --exclude-dir='lt-*' -f <(printf '%s%s\\n' "$@") /tmp /dev/shm /var/tmp \\
  /scratch/alice/launcher/clusters "$bed"/{home,work,xdg/state}
"""
FETCH = 'exec 3<>"/dev/tcp/$1/$2" && printf "GET $3 HTTP/1.0\\r\\n\\r\\n" >&3 && cat <&3'


@pytest.fixture(scope="module", params=["local_host", "slurm_host", "pbs_host"])
def live(request):
    place = request.getfixturevalue(request.param)
    place.up(NAME, "--setenv", f"API_KEY={SECRET}", nodes=2)
    yield place
    place.launcher("down", NAME)
    place.assert_clean()


def secrets_of(place):
    return json.loads((place.outside(place.status(NAME)["folder"]) / "secrets.json").read_text())


def test_the_jobs_api_needs_the_token(live):
    url = live.status(NAME)["dashboard"] + "/api/jobs/"
    assert url.startswith("http://127.0.0.1:")
    ask = ["exec", "--", "python", "-c", HTTP_STATUS, url]
    tokens = ([], ["0" * 64], [secrets_of(live)["token"]])
    assert [live.launcher(*ask, *token).stdout for token in tokens] == ["401\n", "403\n", "200\n"]


def test_a_submitted_job_has_the_real_home(live):
    done = live.launcher("exec", "--", "ray", "job", "submit", "--", "printenv", "HOME")
    assert f"\n{live.home}\n" in done.stdout


def test_each_submitted_job_keeps_its_own_files_and_its_log(live):
    check_pulled_jobs(live, NAME, submit_two_jobs(live, NAME))


def test_the_gcs_needs_the_token(live):
    answers = live.launcher("exec", "--", "python", "-c", ASK_GCS).stdout.split()
    assert answers == ["UNAUTHENTICATED", "UNAUTHENTICATED", "OK"]


@pytest.mark.parametrize("live", ["slurm_host"], indirect=True)
def test_a_second_user_reads_no_secret_and_reaches_nothing(live):
    def as_other(host, script, *arguments):
        user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        return live.as_root(host, *user, "bash", "-c", f"{script}\nexit 0", "-", *arguments)

    server = "python -u -m http.server --bind 127.0.0.1 18080 & python jobs/held_actor.py"
    submit = [
        "submit",
        NAME,
        "--setenv",
        "KEY",
        "--submission-id",
        "held",
        "--",
        "sh",
        "-c",
        server,
    ]
    job = live.start(*submit, env={"KEY": JOB_SECRET})
    assert "held\n" in iter(job.process.stdout.readline, ""), job.finish().stderr
    forward = live.start("forward", NAME, "18080:0")
    port = re.search(r":(\d+) ->", forward.process.stdout.readline())[1]
    login, *_ = live.hosts
    assert "200 OK" in live.run("bash", "-c", FETCH, "-", "127.0.0.1", port, "/").stdout
    assert "200 OK" not in as_other(login, FETCH, "127.0.0.1", port, "/")

    secrets = [SECRET, JOB_SECRET, secrets_of(live)["token"], secrets_of(live)["key"]]
    status = live.status(NAME)
    dashboard = status["dashboard"].rpartition(":")[2]
    halves = [half for each in secrets for half in (each[:5], each[5:])]
    assert not as_other(login, SNOOP, live.folder, *halves, "held_", "actor").startswith("0\n")
    for host in live.hosts:
        assert as_other(host, SNOOP, live.folder, *halves) == "0\n"
        for address in ("127.0.0.1", status["nodes"][0]["address"]):
            assert "200 OK" not in as_other(host, FETCH, address, dashboard, "/api/jobs/")
    assert " 401 " in as_other(
        status["nodes"][0]["name"], FETCH, "127.0.0.1", dashboard, "/api/jobs/"
    )
    for client in (forward, job):
        client.signal("INT")
        client.finish()


def test_secrets_are_in_one_private_file_and_no_argument_or_log(live):
    folder = live.outside(live.status(NAME)["folder"])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert stat.S_IMODE((folder / "secrets.json").stat().st_mode) == 0o600
    eventually((folder / "attempts/1/nodes/1/ray/raylet.out").exists)  # copied while it runs
    texts = [p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != "secrets.json"]
    texts += [json.dumps(live.survey(host)).encode() for host in live.hosts]
    for secret in (SECRET, JOB_SECRET, secrets_of(live)["token"], secrets_of(live)["key"]):
        assert not any(secret.encode() in text for text in texts)


@pytest.mark.parametrize("live", ["local_host"], indirect=True)
def test_a_local_cluster_listens_on_loopback_alone(live):
    table = live.run("cat", "/proc/net/tcp", "/proc/net/tcp6").stdout
    listening = set(re.findall(r": (\w+):\w+ \w+:\w+ 0A ", table))
    assert listening
    assert listening <= {"0100007F", "0000000000000000FFFF00000100007F", "0" * 24 + "01000000"}
