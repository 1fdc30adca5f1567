"""Clusters on a real Kubernetes API, whose pods a stand-in for KubeRay and a node runs."""

import json
import os
import re

import pytest
from helpers import eventually
from inside_suite import check_forward, check_terminal
from kube.kueue_stand_in import workload
from kube.layout import NAMESPACE

SECRET = "hunter2-not-in-any-log"
IDLE = ["--", "sh", "-c", "echo begun; sleep 600"]
UNSCHEDULED_POD = """
apiVersion: v1
kind: Pod
metadata: {name: occupant}
spec:
  schedulerName: none
  securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: unused
      image: unused.invalid/any:0
      resources: {requests: {cpu: 1}}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
"""


def test_pi_from_a_built_image_and_its_record_outlives_the_pods_until_down(openshift, name):
    (openshift.work / "two-pieces").write_bytes(os.urandom(1_000_000))
    script = "python jobs/chatty_tasks.py && python examples/pi.py"
    script += ' && wc -c two-pieces | tee "$LAUNCHER_OUTPUT_DIR/size" >&2'
    words = ["--site", "openshift", "--name", name, "--nodes", 2, "--setenv", f"KEY={SECRET}"]
    env = {"LAUNCHER_REGISTRY": openshift.registry}
    done = openshift.launcher("up", *words, "--", "sh", "-c", script, env=env)
    (openshift.work / "two-pieces").unlink()
    assert len(re.findall(rf"{name}-\S+ ran \d+ tasks from /opt/env", done.stdout)) == 2
    assert float(done.stdout.split()[-1]) == pytest.approx(3.1416, abs=0.01)
    assert "says:" not in done.stderr  # as Pod Security would

    openshift.await_no_pods()
    records = openshift.bed.kubectl("get", "configmaps", "-oyaml").stdout
    assert f"ray-cpu@{openshift.digest}" in records
    assert SECRET not in records
    elsewhere = {"XDG_STATE_HOME": "/tmp/another-machine"}
    again = openshift.launcher("wait", name, "--site", "openshift", env=elsewhere)
    assert again.stdout == done.stdout
    assert again.stderr.endswith("\n1000000 two-pieces\n")
    worker = openshift.status(name)["nodes"][1]["name"]
    assert f"--node-name={worker}" in openshift.launcher("logs", name, "--node", worker).stdout

    openshift.launcher("down", name)
    openshift.assert_clean()
    assert openshift.launcher("logs", name).stdout == done.stdout
    openshift.launcher("pull", name, "--output", "../pulled")
    assert (openshift.home / "pulled/size").read_text() == "1000000 two-pieces\n"
    assert list(openshift.home.glob("pulled/ray_results/experiment/*"))

    # The name's next run can never start, which makes it cheap.
    openshift.up(name, "--detach", "--gpus", 8)
    first, second = json.loads(openshift.launcher("ls", name, "--json").stdout)
    assert (first["reference"], second["run"], second["time_used"]) == (f"{name}/1", 2, 0)
    assert first["time_used"] > 0
    usage = json.loads(openshift.launcher("usage", f"{name}/1", "--json").stdout)
    assert [node["overall"]["peak_cpus"] > 0 for node in usage["nodes"]] == [True, True]
    assert openshift.status(second["job"])["run"] == 2
    for node in (node["name"] for node in first["nodes"]):
        printed = openshift.launcher("logs", f"{name}/1", "--node", node, "--workers").stdout
        assert re.findall(r"a task printed this on (\S+)", printed) == [node]
        assert f"a task complained on {node}" in printed


def test_the_command_waits_for_a_group_and_fails_with_its_pod(openshift, name):
    words = ["--head-cpus", 1, "--workers", "gpu:nodes=2,gpus=1,cpus=1,memory=3G", "--detach"]
    script = "python jobs/gpu_tasks.py && sleep 600"
    openshift.up(name, *words, "--", "sh", "-c", script)
    eventually(lambda: '"groups": ["gpu", "gpu"]' in openshift.launcher("logs", name).stdout)
    nodes = openshift.status(name)["nodes"]
    assert [(node["id"], node["gpus"]) for node in nodes] == [("0", 0), ("1", 1), ("2", 1)]
    check_terminal(openshift, name, nodes[1]["name"])
    check_forward(openshift, name, nodes[1]["name"])
    usage = json.loads(openshift.launcher("usage", name, "--json").stdout)
    assert [bool(node["intervals"]) for node in usage["nodes"]] == [True] * 3
    about = {"kind": "Pod", "name": nodes[2]["name"], "namespace": NAMESPACE}
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": name}}
    openshift.bed.apply(event | {"involvedObject": about, "reason": "Evicted", "message": "full "})
    openshift.bed.kubectl("delete", "pod", nodes[2]["name"], "--wait=false")
    said = openshift.launcher("wait", name, code=125).stderr
    assert f"failed while running on {nodes[2]['name']}" in said
    assert "Kubernetes says: full\n" in said
    openshift.launcher("down", name)
    openshift.assert_clean()


@pytest.mark.extended
def test_a_long_output_arrives_whole_and_its_end_is_kept_with_the_code(openshift, name):
    script = "head -c 3000000 /dev/urandom | base64"
    script += "; echo last; exit 7"
    done = openshift.up(name, "--", "sh", "-c", script, code=7)
    assert len(done.stdout) == 4052637
    again = openshift.launcher("wait", name, code=7)
    assert "of stdout were not kept" in again.stderr
    assert len(again.stdout) > 500_000
    assert done.stdout.endswith(again.stdout)


@pytest.mark.extended
def test_the_time_is_kept_with_no_client(openshift, name):
    openshift.up(name, "--time", "25s", "--detach", *IDLE)
    eventually(openshift.bed.pod_processes)
    openshift.await_no_pods()
    done = openshift.launcher("wait", name, code=125)
    assert "reached its walltime of 25s" in done.stderr


@pytest.mark.parametrize(
    ("role", "complaint"), [("worker", "its pod was deleted"), ("head", "its pod was restarted")]
)
@pytest.mark.extended
def test_a_lost_pod_is_named_and_the_command_does_not_run_twice(openshift, name, role, complaint):
    nodes = 2 if role == "worker" else 1
    client = openshift.start(*openshift.up_words(name, *IDLE, nodes=nodes))
    openshift.await_output(name, "begun")
    pod = openshift.pods(name, role)[0]["metadata"]["name"]
    if role == "worker":
        openshift.bed.kubectl("delete", "pod", pod, "--wait=false")
    else:
        openshift.bed.kill_in_pods("agent.pyz head-pod")
    done = client.finish()
    assert (done.returncode, done.stdout) == (125, "begun\n")
    assert complaint in done.stderr
    assert f"on {pod}" in done.stderr
    openshift.await_no_pods()


@pytest.mark.extended
def test_with_restarts_it_outlasts_its_head_pod(openshift, name):
    script = 'echo "attempt $LAUNCHER_ATTEMPT"; [ "$LAUNCHER_ATTEMPT" = 2 ] && exit 7; sleep 600'
    words = ["--max-restarts", 2, "--", "sh", "-c", script]
    client = openshift.start(*openshift.up_words(name, *words, nodes=2))
    openshift.await_output(name, "attempt 1")
    openshift.bed.kubectl("delete", "pod", "-lray.io/node-type=head", "--wait=false")
    done = client.finish()
    assert (done.returncode, done.stdout) == (7, "attempt 1\nattempt 2\n"), done.stderr
    assert "attempt 1 of 3 lost a node" in done.stderr
    openshift.await_no_pods()
    gc = ["gc", "--site", "openshift", "--older-than", "1s"]
    assert f"configmap/{name}-" in openshift.launcher(*gc, env={"XDG_CACHE_HOME": "/tmp/c"}).stdout
    openshift.assert_clean()
    assert openshift.launcher("logs", name).stdout == done.stdout


def test_a_cluster_that_a_quota_can_never_hold_is_refused_before_any_build(openshift, name):
    bed = openshift.bed
    size = ["--nodes", 3, "--cpus", 2]
    up = ["up", "--site", "openshift", "--name", name, *size, "--registry", openshift.registry]
    bed.kubectl("create", "quota", "small", "--hard=requests.cpu=3")
    try:
        said = openshift.launcher(*up, code=125).stderr
    finally:
        bed.kubectl("delete", "quota", "small")
    assert "can never hold this cluster\n  small has 3 of 3 requests.cpu left, and" in said
    assert "the cluster takes 6\n" in said
    assert "Pushing" not in said
    openshift.assert_clean()


def test_while_waiting_it_says_why_and_ctrl_c_leaves_nothing(openshift, name):
    bed, nowhere = openshift.bed, f"127.0.0.1:1/unreachable@sha256:{'0' * 64}"
    # This pod counts against the quota, although no node takes it.
    bed.kubectl("create", "--filename=-", stdin=UNSCHEDULED_POD)
    bed.kubectl("create", "quota", "small", "--hard=requests.cpu=2")
    eventually(lambda: bed.get("quota/small")["status"].get("used") == {"requests.cpu": "1"})
    up = ["up", "--site", "openshift", "--name", name, "--image", nowhere]
    client = openshift.start(*up, "--queue", "gpus")

    def await_reason(text):
        assert any(text in line for line in iter(client.process.stderr.readline, ""))

    await_reason("Waiting in the queue: quota small, requested: requests.cpu=2")
    assert (
        bed.get(f"raycluster/{name}")["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "gpus"
    )
    # Suspending and resuming is all that Kueue does to a RayCluster.
    suspend = ["patch", f"raycluster/{name}", "--type=merge", "--patch"]
    bed.kubectl(*suspend, '{"spec": {"suspend": true}}')
    await_reason("the Kueue queue gpus has not admitted it")
    bed.kubectl("delete", "quota/small", "pod/occupant")
    bed.kubectl(*suspend, '{"spec": {"suspend": false}}')
    await_reason("image pull")
    client.signal("INT")
    assert client.finish().returncode == 130
    openshift.assert_clean()


def test_status_gives_kueues_reason_for_a_wait(stubbed, name):
    bed = stubbed.bed
    stubbed.up(name, "--detach", "--gpus", 8, "--queue", "gpus")
    bed.kubectl("patch", f"raycluster/{name}", "--type=merge", '--patch={"spec":{"suspend":true}}')
    cluster = bed.get(f"raycluster/{name}")
    why = "couldn't assign flavors to pod set head: insufficient unused quota for nvidia.com/gpu"
    another = {"metadata": {"name": "another", "uid": "1234"}}
    with bed.serving_workloads():
        bed.apply(workload(another, [("QuotaReserved", "False", "LocalQueue x doesn't exist")]))
        bed.apply(workload(cluster, [("QuotaReserved", "False", why)]))
        status = stubbed.status(name)
    assert status["state"] == "queued"
    assert status["reason"] == f"the Kueue queue gpus has not admitted it: {why}"


def test_a_cluster_that_no_node_can_take_is_removed_by_kubernetes_itself(openshift, name):
    site = openshift.profile('start_timeout = "5s"')
    openshift.up(name, "--gpus", 8, "--detach", site=site)
    openshift.await_no_pods()
    said = openshift.launcher("wait", name, code=125).stderr
    assert "its RayCluster was deleted, or its time ran out" in said


def test_a_teammates_cluster_is_found_only_by_its_name(openshift, name):
    bed = openshift.bed
    openshift.up(name, "--detach", "--gpus", 8)
    no_node = "no node: 0/1 nodes are available: 1 Insufficient nvidia.com/gpu"
    eventually(lambda: no_node in openshift.status(name)["reason"])
    admin = openshift.write("admin.kubeconfig", bed.kubeconfig("admin").read_text())
    teammate = {
        "KUBECONFIG": admin,
        "XDG_STATE_HOME": "/tmp/teammate",
        "LAUNCHER_SITE": "openshift",
    }
    assert "there is no cluster" in openshift.launcher("down", env=teammate, code=125).stderr
    assert "queued" in openshift.launcher("status", name, env=teammate).stdout
    # The job id names its namespace, whichever one is the teammate's default.
    by_id = openshift.launcher(
        "status", f"team/{name}", env={**teammate, "LAUNCHER_NAMESPACE": "x"}
    )
    assert "queued" in by_id.stdout
    admin.unlink()


def test_a_machine_that_only_stops_a_cluster_finds_it_afterwards(stubbed, name):
    stubbed.up(name, "--detach", "--gpus", 8, env={"XDG_STATE_HOME": f"/tmp/first-of-{name}"})
    stubbed.launcher("down", name, "--site", "openshift")
    stubbed.assert_clean()
    assert stubbed.status(name)["state"] == "stopped"


def test_a_patch_is_judged_by_the_server(openshift, name):
    typo = openshift.write("typo.yaml", "spec:\n  nodeSelecter: {a: b}\n")
    assert "nodeSelecter" in openshift.up(name, "--pod-patch", typo, code=125).stderr
    openshift.assert_clean()
    host = openshift.write("host.yaml", "spec:\n  hostNetwork: true\n")
    assert "violates PodSecurity" in openshift.up(name, "--pod-patch", host, code=125).stderr


@pytest.mark.extended
def test_each_obstacle_is_named_before_anything_is_made(openshift, name):
    bed = openshift.bed
    text = bed.kubeconfig("alice").read_text().replace(bed.tokens["alice"], "sha256~expired")
    expired = openshift.write("expired.kubeconfig", text)
    for words, env, complaint in (
        ([], {"KUBECONFIG": expired}, "has expired or is not valid\n  try: `oc login`"),
        ([], {"KUBECONFIG": "/nonexistent"}, "you are not logged in"),
        ([], {"KUBECONFIG": bed.kubeconfig("eve")}, "rayclusters: create, get, delete"),
        (["--namespace", "other"], {}, "you lack rights in the namespace other"),
        (["--mount", "pvc:nosuch:/data"], {}, "team has no persistentvolumeclaim nosuch"),
        (["--secret", "nosuch"], {}, "team has no secret nosuch"),
    ):
        assert complaint in openshift.up(name, *words, env=env, code=125).stderr
    expired.unlink()

    head = {"rayStartParams": {}, "template": {}}
    theirs = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": name}}
    bed.apply(theirs | {"spec": {"suspend": True, "headGroupSpec": head}})
    assert "which launcher did not make" in openshift.up(name, code=125).stderr
    bed.kubectl("delete", "crd", "rayclusters.ray.io")
    try:
        eventually(lambda: "has no KubeRay" in openshift.up(name, code=125).stderr)
    finally:
        bed.install_kuberay()
    eventually(lambda: not openshift.leftovers())
    assert name not in openshift.launcher("ls", "--all").stdout


def test_a_teammates_cluster_is_changed_only_on_request_and_its_record_stays(stubbed, name):
    admin = stubbed.write("admin.kubeconfig", stubbed.bed.kubeconfig("admin").read_text())
    teammate = {"KUBECONFIG": admin, "XDG_STATE_HOME": f"/tmp/teammate-of-{name}"}
    newcomer = {"KUBECONFIG": admin, "XDG_STATE_HOME": f"/tmp/newcomer-to-{name}"}
    down = ["down", name, "--site", "openshift"]
    stubbed.up(name, "--detach", "--gpus", 8, env=teammate)
    stubbed.launcher(*down, env=teammate)
    stubbed.up(name, "--detach", "--gpus", 8)

    stubbed.launcher(*down, env=teammate)  # for the teammate, the name means the run that has ended
    assert f"{name} belongs to alice" in stubbed.launcher(*down, env=newcomer, code=125).stderr
    assert not stubbed.status(name)["ending"]
    assert f"{name} stopped" in stubbed.launcher(*down, "--yes", env=newcomer).stderr
    assert stubbed.status(name)["state"] == "stopped"
    admin.unlink()
    stubbed.launcher(*down)
    stubbed.assert_clean()


@pytest.mark.extended
def test_tasks_in_every_pod_know_the_deadline_and_see_the_warning(openshift, name):
    words = ["--time", "10m", "--warn-before", "599s", "--", "python", "jobs/warned_tasks.py"]
    seen = json.loads(openshift.up(name, *words, nodes=2).stdout)
    assert seen["tasks"] == [seen["command"]] * 2
