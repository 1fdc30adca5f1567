"""`doctor` on a real Kubernetes API."""

import json
import re

import pytest
from helpers import eventually

# A stand-in, for there is no GPU here.
NVIDIA_SMI = """#!/bin/sh
[ $# = 0 ] && echo "| Driver Version: 535.1   CUDA Version: 12.2 |" || echo "Stand-in A100, 8.0"
"""
WITH_TOOLS = """
[kubernetes.patch.spec]
volumes = [{name = "tools", configMap = {name = "tools", defaultMode = 0o755}}]
containers = [{name = "ray", volumeMounts = [{name = "tools", mountPath = "/usr/local/bin"}]}]
"""


def doctor(openshift, *words, code=0, **options):
    done = openshift.launcher(
        "doctor", "--site", "openshift", "--json", *words, code=code, **options
    )
    return {c["name"]: f"{c['state']}: {c['seen']} -> {c['fix']}" for c in json.loads(done.stdout)}


def test_a_sound_namespace_passes_and_nothing_is_made(openshift):
    before = openshift.objects()
    found = doctor(openshift, "--deep", "--nodes", 2, "--registry", f"{openshift.registry}/empty")
    assert [line for line in found.values() if not line.startswith(("ok", "skipped"))] == []
    assert found["login"].startswith("ok: alice on https://")
    assert found["manifests"].startswith("ok: the server accepts the RayCluster and its pods")
    assert found["job"].startswith("skipped: the image is not in a registry")
    assert openshift.objects() <= before


@pytest.mark.extended
def test_deep_runs_the_pushed_image_on_two_pods_and_leaves_nothing(openshift):
    bed, tag = openshift.bed, openshift.digest[7:19]
    openshift.launcher("push", openshift.archive, "--image", f"{openshift.registry}/ray-cpu:{tag}")
    words = ["--site", openshift.profile(WITH_TOOLS), "--env", "ray-cpu", "--gpus", 1]
    words += ["--registry", openshift.registry]
    bed.kubectl("create", "configmap", "tools", f"--from-literal=nvidia-smi={NVIDIA_SMI}")
    try:
        found = doctor(openshift, "--deep", *words, env={"LAUNCHER_HEAD_GPUS": 0})
    finally:
        bed.kubectl("delete", "configmap", "tools")
    assert f"@{openshift.digest} has been pushed" in found["image"]
    head, worker = re.match(r"ok: Ray ran on (\S+), (\S+) ", found["job"]).groups()
    assert f"{worker}: fetches an object from {head}" in found["network"]
    assert [found[name][:3] for name in ("ramdisk", "disk", "network", "limits")] == ["ok:"] * 4
    seen = "Stand-in A100, with a driver for CUDA 12.2, but the image holds no CUDA"
    assert found["gpu"].startswith(f"warning: {worker}: {seen}")
    openshift.assert_clean()
    assert "doctor-" not in openshift.launcher("ls", "--all").stdout


def test_deep_does_not_wait_for_an_image_that_cannot_be_pulled(openshift):
    nowhere = f"{openshift.registry}/nosuch@sha256:{'0' * 64}"
    found = doctor(openshift, "--deep", "--image", nowhere, "--nodes", 1, code=125)
    assert re.match("failed: image pull: .* -> check the image's name", found["job"])
    assert found["gpu"].startswith("skipped: the job check failed")
    openshift.assert_clean()


def test_missing_rights_are_listed(openshift):
    found = doctor(openshift, "--namespace", "other", code=125)
    assert found["kuberay"].startswith("ok")
    assert "rayclusters: create, get, delete" in found["rights"]
    assert found["manifests"].startswith("skipped: the rights check failed")
    assert found["image"].startswith("warning: no image or registry is named")


def test_a_quota_and_pod_security_are_heard_before_any_wait(openshift):
    bed = openshift.bed
    site = openshift.profile("[kubernetes.patch.spec]\nhostNetwork = true")
    bed.kubectl("create", "quota", "tight", "--hard=requests.cpu=5")
    try:
        eventually(lambda: bed.get("quota/tight")["status"])
        image = f"{openshift.registry}/nosuch:1"
        found = doctor(openshift, "--site", site, "--nodes", 3, "--image", image, code=125)
    finally:
        bed.kubectl("delete", "quota", "tight")
    assert found["quota"].startswith("failed: a quota of the namespace team can never hold")
    assert "of 5 requests.cpu left, and the cluster takes 6 -> fewer --nodes" in found["quota"]
    assert "violates PodSecurity" in found["manifests"]
    assert found["image"].startswith("warning")
