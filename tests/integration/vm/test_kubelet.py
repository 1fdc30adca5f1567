"""Pods on a real kubelet. Their image is private, and their user is unknown to it."""

import json
import shutil

import pytest
from helpers import from_conda_forge, give_to_user
from kube.bed import CONDA_PACKAGES
from kube.client import Client
from kube.layout import NAMESPACE, POD_USER_ID, REGISTRY
from registries import BASIC
from update_suite import Demo, go_through_rounds
from vm import kubelet

SMALL = ["--cpus", 1, "--memory", "3G"]
IDLE = ["--detach", "--", "sh", "-c", "echo begun; sleep 3600"]
HUNGRY_TASK = """
import time, ray
@ray.remote(max_retries=0)
def trial(blocks):
    held = []
    for _ in range(blocks):
        held.append(b"x" * (20 << 20))
        time.sleep(0.05)
    return len(held)
ray.init()
results = []
for blocks in (1, 500, 2):
    try:
        results.append(ray.get(trial.remote(blocks)))
    except (ray.exceptions.OutOfMemoryError, ray.exceptions.WorkerCrashedError):
        results.append("ended")
print(f"results: {results}")
"""
LOOK_AROUND = """stat -Lc %u /proc/self; stat -fc %T /dev/shm; cat /sys/fs/cgroup/memory.max
cat /var/run/secrets/kubernetes.io/serviceaccount/namespace"""


@pytest.fixture(scope="module")
def client(workspace, installed, built):
    tools = from_conda_forge(workspace / "kubelet", *CONDA_PACKAGES, *kubelet.CONDA_PACKAGES)
    bed = kubelet.KubeletBed(workspace / "kubelet-bed", tools)
    bed.open()
    try:
        yield logged_in(Client(bed, installed, built["oci"]))
    finally:
        bed.close()
        shutil.rmtree(bed.folder)
        shutil.rmtree(tools)


def logged_in(client):
    file = client.home / ".docker/config.json"
    file.parent.mkdir()
    file.write_text(json.dumps({"auths": {REGISTRY: {"auth": BASIC}}}))
    give_to_user(file.parent)
    source = f"--from-file=.dockerconfigjson={file}"
    client.bed.kubectl("create", "secret", "docker-registry", "pull", source)
    link_pull_secrets(client, "pull")
    client.note_objects()
    return client


def link_pull_secrets(client, *names):
    patch = json.dumps({"imagePullSecrets": [{"name": name} for name in names]})
    client.bed.kubectl("patch", "serviceaccount/default", "--type=merge", f"--patch={patch}")


@pytest.fixture
def openshift(client):
    yield client
    client.stop_everything()
    client.await_no_pods()


@pytest.fixture
def stubbed(openshift, monkeypatch):
    monkeypatch.setattr(openshift, "uses_stub_image", True)
    return openshift


def test_a_pod_with_no_pull_secret_says_so(stubbed, name):
    link_pull_secrets(stubbed)
    try:
        assert "needs a login" in stubbed.up(name, *SMALL, *IDLE).stderr
        said = stubbed.launcher("wait", name, code=125).stderr
        assert "401 Unauthorized" in said
        assert "oc secrets link" in said
    finally:
        link_pull_secrets(stubbed, "pull")


def test_a_jobs_results_from_both_pods_outlive_them_on_a_volume(stubbed, name):
    stubbed.up(name, *SMALL, nodes=2)
    for node in stubbed.status(name)["nodes"]:
        script = f'({LOOK_AROUND}) >"$LAUNCHER_OUTPUT_DIR/{node["id"]}"'
        stubbed.launcher("exec", name, "--node", node["name"], "--", "sh", "-c", script)
    stubbed.launcher("exec", name, "--", "sh", "-c", "head -c 2M /dev/urandom >too-large-to-move")
    assert "holds the results" in stubbed.launcher("down", name).stderr
    stubbed.await_no_pods()
    stubbed.launcher("pull", name, "--output", f"../{name}")
    seen = [(stubbed.home / name / file).read_text().split() for file in "01"]
    assert seen == [[str(POD_USER_ID), "tmpfs", str(3 << 30), NAMESPACE]] * 2


def test_a_worker_that_is_drained_off_its_node_is_named(stubbed, name):
    stubbed.up(name, *SMALL, *IDLE, nodes=2)
    worker = stubbed.await_output(name, "begun")["nodes"][1]["name"]
    workers = "--pod-selector=ray.io/node-type=worker"
    stubbed.bed.kubectl("drain", kubelet.NODE, workers, "--delete-emptydir-data", "--force")
    stubbed.bed.kubectl("uncordon", kubelet.NODE)
    said = stubbed.launcher("wait", name, code=125).stderr
    assert f"failed while running on {worker}" in said


@pytest.mark.parametrize("rank", [0, 1])
def test_a_pod_that_the_kubelet_evicts_for_its_disk_is_named_with_that_cause(stubbed, name, rank):
    limit = {"name": "ray", "resources": {"limits": {"ephemeral-storage": "100Mi"}}}
    # The stub fails its probes, and a kubelet drops the events of a pod that has had too many.
    limit |= {probe: {"periodSeconds": 600} for probe in ("readinessProbe", "livenessProbe")}
    patch = stubbed.write("../patch.yaml", json.dumps({"spec": {"containers": [limit]}}))
    stubbed.up(name, *SMALL, "--pod-patch", patch, *IDLE, nodes=2)
    pod = stubbed.await_output(name, "begun")["nodes"][rank]["name"]
    fill = ["sh", "-c", "head -c 200M /dev/zero >/tmp/large"]
    stubbed.launcher("exec", name, "--node", pod, "--", *fill, code=None)
    said = stubbed.launcher("wait", name, code=125).stderr
    assert f"on {pod}" in said
    assert "ephemeral local storage usage exceeds" in said


def test_a_real_ray_passes_its_probes_and_outlives_a_hungry_task(openshift, name):
    openshift.up(name, *SMALL)
    openshift.bed.kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=3m")
    done = openshift.launcher("exec", name, "--", "python", "-c", HUNGRY_TASK)
    assert "results: [1, 'ended', 2]" in done.stdout
    (pod,) = openshift.pods(name, "head")
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0


def test_the_pods_outlast_an_edit_an_added_package_and_a_changed_one(
    openshift, name, offline_builds
):
    demo = Demo(openshift, name, offline_builds)
    demo.up(*SMALL)
    go_through_rounds(demo, 1)
    shutil.rmtree(demo.folder)
