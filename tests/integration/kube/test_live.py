"""One cluster with every option, under an operator that has no authOptions, and its Jobs API."""

import base64
import json
import re
import zipfile

import pytest
from helpers import eventually
from kube.layout import ROUTER_HOST
from submit_suite import check_pulled_jobs, submit_two_jobs

pytestmark = pytest.mark.extended

NAME, SECRET = "live", "hunter2-not-in-any-log"
PATCH = """
metadata: {annotations: {team: ours}}
spec:
  containers:
    - name: ray
      env: [{name: PATCHED, value: "yes"}]
"""
GET = """
import sys, urllib.request
opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
opener.open(sys.argv[1])
print(opener.open(sys.argv[1].partition("/launcher")[0] + "/api/v0/nodes").read().decode())
"""


@pytest.fixture(scope="module")
def live(client):
    bed = client.bed
    bed.install_kuberay(old=True)
    client.claim = bed.make_claim("data")
    bed.kubectl("create", "secret", "generic", "own", "--from-literal=OWN=from a secret")
    bed.kubectl("create", "serviceaccount", "own")
    keys = dict(zip(("MINIO_ACCESS_KEY", "MINIO_SECRET_ACCESS_KEY"), bed.minio_keys, strict=True))
    words = ["--gpus", 2, "--head-gpus", 0, "--head-cpus", 1, "--head-memory", "3G"]
    words += ["--mount", "pvc:data:/data", "--secret", "own", "--service-account", "own"]
    words += ["--pod-patch", client.write("patch.yaml", PATCH), "--setenv", f"KEY={SECRET}"]
    words += ["--storage", "s3://bucket/runs", "--storage-ca", bed.authority]
    site = client.profile("[kubernetes]\nroutes = true")
    env = {**keys, "MINIO_URL": bed.start_minio("bucket", tls=True)}
    client.up(NAME, *words, site=site, nodes=2, env=env)
    client.proxy = client.start_proxy(NAME)
    yield client
    client.launcher("down", NAME)
    bed.kubectl("delete", "secret/own", "serviceaccount/own")
    client.assert_clean()
    bed.install_kuberay()


@pytest.fixture(scope="module")
def ray_token(live):
    stem = live.bed.get(f"raycluster/{NAME}")["metadata"]["labels"]["launcher/id"]
    return base64.b64decode(live.bed.get(f"secret/{stem}")["data"]["token"]).decode()


@pytest.fixture
def through_proxy(live, ray_token):
    """As a user of somebody else's cluster, whose only trust in its CA is --ca-file."""
    way = ["--address", f"{live.proxy}/ray/team/{NAME}/#/jobs", "--ca-file", live.bed.authority]
    env = {"RAY_AUTH_TOKEN": ray_token, "RAY_ADDRESS": "http://127.0.0.1:1", "SSL_CERT_FILE": ""}
    return [*way, "--oc-token"], env


def test_every_option_reaches_the_pods(live):
    seen = json.loads(live.launcher("exec", "--", "python", "jobs/report.py", "a $b").stdout)
    head, worker = (seen["nodes"][node["name"]] for node in live.status(NAME)["nodes"])
    assert seen["argv"] == ["a $b"]
    assert (head["resources"]["CPU"], head["resources"].get("GPU")) == (1, None)
    assert (worker["resources"]["CPU"], worker["resources"]["GPU"]) == (2, 2)
    expected = {"OWN": "from a secret", "PATCHED": "yes", "KEY": SECRET, "USER": "ray"}
    expected |= {"LAUNCHER_STORAGE": "s3://bucket/runs", "AWS_ACCESS_KEY_ID": "bed-access-key"}
    for node in (head, worker):
        assert node["env"].items() >= expected.items()
        assert node["cwd"] == "/launcher/workdir"
    pod = live.pods(NAME, "worker")[0]
    assert pod["spec"]["serviceAccountName"] == "own"
    assert pod["metadata"]["annotations"]["team"] == "ours"
    assert pod["spec"]["containers"][0]["image"].endswith(live.digest)


def test_the_probes_pass_and_need_no_wget(live):
    eventually(lambda: live.bed.get(f"raycluster/{NAME}")["status"].get("readyWorkerReplicas"))
    assert "wget" not in json.dumps(live.pods(NAME, "worker")[0]["spec"]["containers"][0])


def test_ls_status_logs_and_a_taken_name(live):
    assert re.search(rf"^{NAME} +\S+ +running +2 ", live.launcher("ls").stdout, re.M)
    assert (
        "a head with 1 CPU, 3G and 1 worker with 2 CPUs, 2 GPUs" in live.launcher("status").stdout
    )
    assert "the cluster is ready" in live.launcher("logs").stdout
    assert "named live already (running)" in live.up(NAME, code=125).stderr


def test_exec_carries_streams_and_results_are_on_the_claim(live):
    text = "0123456789\n" * 500_000
    script = 'tee "$LAUNCHER_OUTPUT_DIR/copy"; exit 3'
    assert live.launcher("exec", "--", "sh", "-c", script, stdin=text, code=3).stdout == text
    assert [path.read_text() for path in live.claim.rglob("copy")] == [text]
    live.launcher("pull", "--output", "../live")
    assert (live.home / "live/copy").read_text() == text


def test_no_secret_is_in_an_argument_a_log_or_an_object_but_a_secret(live, ray_token):
    bed = live.bed
    texts = [bed.kubectl("get", "rayclusters,pods,jobs,configmaps", "-oyaml").stdout]
    texts += [*bed.pod_processes(), bed.kubectl("logs", f"-lray.io/cluster={NAME}").stdout]
    eventually(lambda: list(live.claim.rglob("raylet.out")))
    texts += [p.read_text(errors="replace") for p in live.claim.rglob("*") if p.is_file()]
    texts += [p.read_text() for p in (live.home / "xdg/state").rglob("*.json")]
    for secret in (SECRET, ray_token, bed.minio_keys[1], bed.tokens["alice"]):
        assert not any(secret in text for text in texts)


def test_a_route_whose_proxy_collides_gives_way_to_the_port_forward(live):
    spec = {"host": ROUTER_HOST, "tls": {"termination": "reencrypt"}}
    spec["to"] = {"kind": "Service", "name": f"{NAME}-oauth"}
    route = {"apiVersion": "route.openshift.io/v1", "kind": "Route", "spec": spec}
    live.bed.apply(route | {"metadata": {"name": f"ray-dashboard-{NAME}"}})
    try:
        tunnel = live.start("dashboard")
        nodes = live.run("python", "-c", GET, tunnel.process.stdout.readline().strip()).stdout
        tunnel.signal("INT")
        said = tunnel.finish().stderr
    finally:
        live.bed.kubectl("delete", "routes", "--all")
    assert nodes.count('"state": "ALIVE"') == 2
    assert re.search("the two tokens collide at .*; using a port-forward", said)


def test_a_gateway_is_found_and_used(live):
    """The Gateway API's own CRD is not at hand, so this one is a stand-in with no schema."""
    group = "gateway.networking.k8s.io"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    spec = {"group": group, "scope": "Namespaced", "versions": versions}
    spec["names"] = {"plural": "httproutes", "kind": "HTTPRoute"}
    about = {
        "name": f"httproutes.{group}",
        "annotations": {"api-approved.kubernetes.io": "unapproved"},
    }
    crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    live.bed.apply(crd | {"metadata": about, "spec": spec})
    labels = {"ray.io/cluster-name": NAME, "ray.io/cluster-namespace": "team"}
    route = {"apiVersion": f"{group}/v1", "kind": "HTTPRoute", "spec": {"hostnames": [ROUTER_HOST]}}
    route["metadata"] = {"name": f"team-{NAME}", "labels": labels}
    eventually(lambda: not live.bed.apply(route, code=None).returncode)
    rule = json.dumps({"apiGroups": [group], "resources": ["httproutes"], "verbs": ["list"]})
    add = f'[{{"op": "add", "path": "/rules/-", "value": {rule}}}]'
    live.bed.kubectl("patch", "role/ray", "--type=json", "--patch", add)
    try:
        assert f"Using {live.proxy}/ray/team/{NAME}" in live.launcher("job", "ls").stderr
        tunnel = live.start("dashboard")
        nodes = live.run("python", "-c", GET, tunnel.process.stdout.readline().strip()).stdout
        tunnel.signal("INT")
        assert "Using https://" in tunnel.finish().stderr
    finally:
        live.bed.kubectl("delete", "httproutes", "--all")
    assert nodes.count('"state": "ALIVE"') == 2


def test_submit_behind_a_proxy_survives_a_break_and_reattaches(live, through_proxy):
    way, env = through_proxy
    live.write("sent", "from the folder\n")
    # After so long a line the client stops polling, so what follows must come as a stream.
    script = """printf '%0100001d\\n' 0; until [ -e /data/more ]; do sleep .1; done
    cat sent; echo "$A" "$0"; until [ -e /data/go ]; do sleep .1; done; seq 3; exit 7"""
    words = [*way, "--submission-id", "one", "--setenv", "A=b 'c'", "--", "sh", "-c", script, "$x;"]
    client = live.start("submit", *words, env=env)
    seen = ""
    while "b 'c' $x;\n" not in seen:
        seen += (line := client.process.stdout.readline())
        assert line, client.finish().stderr
        if line.endswith("0" * 100 + "\n"):
            (live.claim / "more").touch()
    calls = (live.bed.state / "nginx-access.log").read_text()
    assert len(re.findall(r'/one/logs HTTP/1.1" 200 \d{6}', calls)) == 1
    live.break_proxys_connections()
    (live.claim / "go").touch()
    seen += client.process.stdout.read()
    assert client.finish().returncode == 7
    assert seen.endswith("from the folder\nb 'c' $x;\n1\n2\n3\n")

    again = live.launcher("submit", *words, env=env, code=7)
    assert (again.stdout, "attaches to it" in again.stderr) == (seen, True)
    other = live.launcher("submit", *way, "--submission-id", "one", "--", "true", env=env, code=125)
    assert "exists, with another command" in other.stderr
    assert re.search(r"^one +failed +7 ", live.launcher("job", "ls", *way, env=env).stdout, re.M)
    assert live.launcher("job", "logs", "one").stdout == seen


def test_each_submitted_job_keeps_its_own_files_and_its_log(live):
    check_pulled_jobs(live, NAME, submit_two_jobs(live, NAME))


def test_a_refusal_says_whose_token_it_was(live, through_proxy):
    way, env = through_proxy
    old = live.write("old-token", "sha256~old\r\n")
    for words, variables, complaint in (
        (way[:-1], env, "the proxy at .* wants a token"),
        (
            [*way[:-1], "--token-file", old],
            env,
            f"the proxy .* refused the bearer token from {old}",
        ),
        (way, {**env, "RAY_AUTH_TOKEN": ""}, "Ray at .* wants its own token"),
        (way, {**env, "RAY_AUTH_TOKEN": "wrong"}, "Ray at .* refused Ray's token"),
        ([*way, "--address", live.proxy], env, "the two tokens collide"),
        ([*way[:2], "--oc-token"], env, "certificate of .* is not trusted"),
    ):
        said = live.launcher("job", "ls", *words, env=variables, code=125).stderr
        assert re.search(complaint, said)


def test_pip_and_stopping_a_job(live):
    with zipfile.ZipFile(live.work / "extra-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "import time; print('installed', flush=True); time.sleep(600)")
        wheel.writestr("extra-1.0.dist-info/METADATA", "Name: extra\nVersion: 1.0\n")
        wheel.writestr("extra-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        wheel.writestr("extra-1.0.dist-info/RECORD", "")
    live.write("more.txt", "extra==1.0  # ours\r\n")
    links = "--no-index\n--find-links ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}\n"
    live.write("requirements.txt", f"\ufeff{links}-r more.txt\n")
    words = ["--pip", "requirements.txt", "--submission-id", "two", "--", "python", "-m", "extra"]
    client = live.start("submit", *words)
    assert "installed\n" in iter(client.process.stdout.readline, ""), client.finish().stderr
    client.signal("INT")
    assert client.finish().returncode == 130
    assert json.loads(live.launcher("job", "status", "two", "--json").stdout)["state"] == "stopped"
    assert "there is no job three" in live.launcher("job", "stop", "three", code=125).stderr
