"""What OpenShift AI and Kueue do to a cluster, by stand-ins that follow their source."""

import json
import shutil

import pytest
from helpers import eventually, give_to_user

GET = """
import sys, urllib.request
opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
opener.open(sys.argv[1])
print(opener.open(sys.argv[1].partition("/launcher")[0] + "/api/v0/nodes").read().decode())
"""
TASK = """
import ray
ray.init()
print(ray.get(ray.remote(lambda: __import__("{}").__name__).remote()))
"""


def await_line(client, text):
    assert any(text in line for line in iter(client.process.stderr.readline, "")), text


def test_pi_runs_for_an_editor_in_the_default_queue_once_the_certificates_are_right(
    openshift, name
):
    bed = openshift.bed
    script = "python examples/pi.py && until [ -e /tmp/go ]; do sleep 0.1; done"
    words = openshift.up_words(name, "--", "sh", "-c", script, nodes=3)
    with bed.openshift_ai("3.4"), bed.default_queue(), openshift.as_editor(set_up=False):
        said = openshift.launcher(*words, code=125).stderr
        assert "launcher setup --site openshift --namespace team | oc apply -f -" in said
        openshift.set_up_for_editors()
        with bed.marked("hold-certificates"):
            client = openshift.start(*words)
            await_line(client, "Using the namespace's default queue, default")
            await_line(client, "has yet to add the pods' addresses to their certificates")
            records = bed.get("configmaps", "-llauncher/part=record")["items"]
            plans = [json.loads(record["data"]["plan.json"]) for record in records]
            assert [(plan["name"], plan["resources"]["partition"]) for plan in plans] == [
                (name, "default")
            ]
            eventually(
                lambda: "waiting, because" in openshift.launcher("logs", name, "--job").stdout
            )
            first = openshift.pods(name, "head")[0]["metadata"]["name"]
            bed.kubectl("delete", "pod", first)  # as 2.x does to one that lacks a pull secret
        await_line(client, "is ready on")
        said = openshift.launcher("scale", name, "--nodes", 2, code=125).stderr
        assert "is in the Kueue queue default, so its size is fixed" in said
        openshift.launcher("exec", name, "--", "touch", "/tmp/go")
        done = client.finish()
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("tasks from /opt/env") == 3
        assert first not in done.stdout
        openshift.launcher("down", name)
    openshift.assert_clean()


@pytest.mark.extended
@pytest.mark.parametrize("version", ["2.25", "3.4", "3.5"])
def test_exec_submit_and_the_dashboard(openshift, name, version):
    with openshift.bed.openshift_ai(version), openshift.as_editor():
        openshift.up(name, nodes=2)
        task = ["--", "python", "-c", TASK.format("json")]
        assert openshift.launcher("exec", name, *task).stdout == "json\n"
        assert "json\n" in openshift.launcher("submit", name, *task).stdout
        tunnel = openshift.start("dashboard", name)
        nodes = openshift.run("python", "-c", GET, tunnel.process.stdout.readline().strip()).stdout
        tunnel.signal("INT")
        tunnel.finish()
        assert nodes.count('"state": "ALIVE"') == 2
        openshift.launcher("down", name)
    openshift.assert_clean()


def test_the_accounts_pull_secrets_reach_the_head_and_a_failed_pull_ends_with_its_fix(
    openshift, name
):
    bed = openshift.bed
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "puller"}}
    bed.apply(account | {"imagePullSecrets": [{"name": "quay"}]})
    up = ["up", "--site", "openshift", "--name", name, "--service-account", "puller"]
    try:
        with bed.openshift_ai("3.4"):
            client = openshift.start(*up, "--image", f"{openshift.registry}/nosuch:1")
            head = eventually(lambda: openshift.pods(name, "head"))[0]["spec"]
            done = client.finish()
    finally:
        bed.kubectl("delete", "serviceaccount/puller")
    assert head["serviceAccountName"] == f"{name}-oauth-proxy-sa"
    assert head["imagePullSecrets"] == [{"name": "quay"}]
    assert done.returncode == 125
    assert "try: check the image's name and tag" in done.stderr.partition("error: ")[2]
    assert "a pod was refused" not in done.stderr


@pytest.mark.extended
def test_a_connections_secret_names_the_endpoint(openshift, name):
    bed = openshift.bed
    data = dict(zip(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), bed.minio_keys, strict=True))
    data |= {"AWS_S3_ENDPOINT": bed.start_minio("models"), "AWS_DEFAULT_REGION": ""}
    bed.apply(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}, "stringData": data}
    )
    words = ["--secret", "s3", "--storage", "s3://models", "--", "printenv", "AWS_ENDPOINT_URL"]
    try:
        done = openshift.up(name, *words, env={"AWS_ENDPOINT_URL": "http://127.0.0.1:1"})
    finally:
        bed.kubectl("delete", "secret/s3")
    assert done.stdout.strip() == data["AWS_S3_ENDPOINT"]


@pytest.mark.extended
def test_debian_runs_as_an_image_and_as_a_base(openshift, name, debian_image, on_debian):
    for source, file in (("debian", debian_image), ("built", on_debian["pip"]["oci"])):
        give_to_user(shutil.copy(file, openshift.home / f"{source}.oci.tar"))
    image = f"{openshift.registry}/debian:12"
    openshift.launcher("push", "../debian.oci.tar", "--image", image)
    up = ["up", "--site", "openshift", "--name", name, "--nodes", 2]
    done = openshift.launcher(*up, "--image", image, "--", "python", "examples/pi.py")
    assert done.stdout.count("tasks from /usr") == 2
    built = ["--artifact", "../built.oci.tar", "--registry", openshift.registry]
    openshift.launcher(*up, *built)
    for module in ("only_in_base", "tqdm"):
        task = ["python", "-c", TASK.format(module)]
        assert openshift.launcher("exec", name, "--", *task).stdout == f"{module}\n"
    # The image has no wget, which KubeRay's own probes would need, and names no user.
    eventually(lambda: openshift.bed.get(f"raycluster/{name}")["status"].get("readyWorkerReplicas"))
    assert '"runAsUser": 1000' in json.dumps(openshift.pods(name, "worker")[0]["spec"])
