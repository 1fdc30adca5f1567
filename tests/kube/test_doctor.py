"""`doctor` on a real Kubernetes API. No pod starts here."""

import json

from helpers import eventually


def doctor(openshift, *words, code=0, **options):
    done = openshift.launcher(
        "doctor", "--site", "openshift", "--json", *words, code=code, **options
    )
    return {c["name"]: f"{c['state']}: {c['seen']} -> {c['fix']}" for c in json.loads(done.stdout)}


def test_a_sound_namespace_passes_and_nothing_is_made(openshift):
    before = openshift.objects()
    found = doctor(openshift, "--deep", "--nodes", 2, "--registry", openshift.registry)
    assert [line for line in found.values() if not line.startswith(("ok", "skipped"))] == []
    assert found["login"].startswith("ok: alice on https://")
    assert found["manifests"].startswith("ok: the server accepts the RayCluster and its pods")
    assert found["job"].startswith("skipped: --deep is not available on Kubernetes")
    assert openshift.objects() <= before


def test_missing_rights_are_listed(openshift):
    found = doctor(openshift, "--namespace", "other", code=125)
    assert found["kuberay"].startswith("ok")
    assert "rayclusters: create, get, delete" in found["rights"]
    assert found["manifests"].startswith("skipped: the rights check failed")
    assert found["image"].startswith("warning: none is named")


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
    assert found["quota"].startswith("failed: tight has ")
    assert "of 5 requests.cpu left, and the cluster takes 6 -> fewer --nodes" in found["quota"]
    assert "violates PodSecurity" in found["manifests"]
    assert found["image"].startswith("warning")
