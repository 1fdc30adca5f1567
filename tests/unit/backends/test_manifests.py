"""From options to Kubernetes objects, or to a refusal."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from launcher.backends.kuberay.patching import apply_patch, read_patch
from launcher.lifecycle.request import resolve_request
from launcher.util import paths

UP = ["up", "--site", "openshift", "--dry-run"]
IMAGE = ["--image", "registry.example/team/ray:1"]
VALUES = st.recursive(
    st.integers() | st.text(max_size=3),
    lambda inner: st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


def test_a_dry_run_shows_no_secret_and_keeps_text_as_text(cli, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "key-secret")
    command = ["$(HOME)", "a: b\n---", "'\""]
    words = ["--setenv", "A=hunter2", "--storage", "s3://bucket/x", "--nodes", 3, "--gpus", 1]
    done = cli(*UP, "--registry", "registry.example/team", *words, "--", *command)
    assert not any(
        text in done.stdout + done.stderr for text in ("hunter2", "key-id", "key-secret")
    )
    objects = list(yaml.safe_load_all(done.stdout))
    assert json.loads(objects[0]["data"]["plan.json"])["command"] == command
    secrets = [each.get("data", {}) for each in objects if each["kind"] == "Secret"]
    assert {value for data in secrets for value in data.values()} == {""}
    workers = objects[-1]["spec"]["workerGroupSpecs"][0]
    container = workers["template"]["spec"]["containers"][0]
    assert workers["replicas"] == 2
    assert container["resources"]["limits"] == {
        "cpu": "4",
        "memory": "8192Mi",
        "nvidia.com/gpu": "1",
    }
    assert container["image"].startswith("registry.example/team/ray-cuda@sha256:")
    assert "runAsUser" not in done.stdout
    assert not paths.state_dir().exists()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([], "--registry HOST/PROJECT"),
        (["--registry", "https://registry.example"], "is not a valid registry path"),
        ([*IMAGE, "--name", "1_Big.Run"], "try: --name ray-1-big-run"),
        ([*IMAGE, "--mount", "/data:/data"], "--mount pvc:NAME:/PATH"),
        ([*IMAGE, "--account", "a"], "--account has no meaning on Kubernetes"),
        ([*IMAGE, "--namespace", "a/b"], "cannot name anything"),
        ([*IMAGE, "--head-memory", "1G"], "--head-memory 1.5G or more"),
        ([*IMAGE, "--ssh", "host"], "has no login host"),
        (
            [*IMAGE, "--storage", "s3://key:secret@bucket"],
            "'s3://bucket' is not a valid S3 location",
        ),
        (["--registry", "r.example/a", "--site", "slurm"], "--registry has no meaning on slurm"),
        ([*IMAGE, "--site", "slurm", "--format", "pack"], "an image cannot become a tarball"),
        (["--image", "dist/Own.sif"], "try: --artifact, for a file"),
    ],
)
def test_what_cannot_be_honoured_is_refused(cli, words, complaint):
    assert complaint in cli(*UP, *words, code=125).stderr


def test_standing_kubernetes_settings_do_not_trouble_other_sites(cli, tmp_path):
    (tmp_path / "launcher.toml").write_text('image = "registry.example/a/b"\nsecrets = ["s"]')
    assert cli("up", "--site", "slurm", "--dry-run").stdout.startswith("#!/bin/bash")
    assert "registry.example/a/b" in cli(*UP).stdout


def test_off_kubernetes_an_image_counts_only_for_its_own_site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAUNCHER_IMAGE", "r.example/variable")
    settings = 'image = "r.example/top"\n[sites.pbs]\nimage = "r.example/pbs"'
    (tmp_path / "launcher.toml").write_text(settings)
    found = [resolve_request(site).options.image for site in ("slurm", "pbs", "openshift")]
    assert found == [None, "r.example/pbs", "r.example/variable"]
    assert resolve_request("slurm", image="r.example/given").options.image == "r.example/given"


def test_a_patch_merges_by_name_and_null_removes(tmp_path):
    text = (
        "\ufeff---\r\nspec:\r\n  a: null\r\n  containers:\r\n  - {name: ray, env: [{name: B}]}\r\n"
    )
    (tmp_path / "patch.yaml").write_text(text, newline="")
    base = {"spec": {"a": 1, "containers": [{"name": "ray", "env": [{"name": "A"}]}]}}
    merged = {"containers": [{"name": "ray", "env": [{"name": "A"}, {"name": "B"}]}]}
    assert apply_patch(base, read_patch(tmp_path / "patch.yaml")) == {"spec": merged}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("tolerations: []", "not a pod template"),
        ("sepc: {}", "try: spec"),
        ("spec:\n  containers: [{name: ray-head}]", "`name: ray` is the one"),
        ("spec:\n  volumes: [7]", "needs its `name`"),
        ("spec:\n\tx: 1", "patch.yaml:2: not valid YAML"),
        ("metadata:\n  labels:\n    a:\N{NO-BREAK SPACE}b", "retype the spaces on line 3"),
        ("", "0 documents"),
    ],
)
def test_a_patch_that_is_none(cli, tmp_path, text, complaint):
    (tmp_path / "patch.yaml").write_text(text)
    assert complaint in cli(*UP, *IMAGE, "--pod-patch", "patch.yaml", code=125).stderr


@given(VALUES, VALUES)
def test_a_patch_applied_twice_changes_nothing_more(base, patch):
    once = apply_patch(base, patch)
    assert apply_patch(once, patch) == once
