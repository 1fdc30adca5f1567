"""What `up` checks in a Kubernetes namespace before it builds or creates anything."""

from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

import launcher
from launcher.backends.kuberay import preflight
from launcher.backends.kuberay.quotas import require_quota

GPU = "nvidia.com/gpu"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Three pods that each request 1 CPU and are limited to 2, and may become nine."""
    monkeypatch.chdir(tmp_path)
    patch = {"spec": {"containers": [{"name": "ray", "resources": {"requests": {"cpu": 1}}}]}}
    (tmp_path / "patch.yaml").write_text(yaml.dump(patch))
    size = {"nodes": 3, "max_nodes": 9, "cpus": 2, "gpus": 1, "memory": "4G"}
    text = launcher.dry_run(site="kubernetes", image="a.test/b:1", pod_patch="patch.yaml", **size)
    return next(each for each in yaml.safe_load_all(text) if each["kind"] == "RayCluster")


def namespace_with(hard, used=None, **spec):
    quota = {"metadata": {"name": "small"}, "spec": {"hard": hard, **spec}}
    if used:
        quota["status"] = {"used": used}
    return SimpleNamespace(namespace="team", call=lambda *_, **__: {"items": [quota]})


@pytest.mark.parametrize(
    ("resource", "too_little", "enough", "shown"),
    [
        ("limits.cpu", "3", "6", "6"),
        ("requests.cpu", "2500m", "3", "3"),
        ("cpu", "2", "3", "3"),
        ("requests.memory", "11Gi", "12Gi", "12G"),
        (f"requests.{GPU}", "0", "3", "3"),
        ("pods", "2", "3", "3"),
        ("count/pods", "2", "3", "3"),
    ],
)
def test_only_a_quota_that_can_never_hold_it_refuses(cluster, resource, too_little, enough, shown):
    with pytest.raises(launcher.RequestError, match="can never hold this cluster") as raised:
        require_quota(namespace_with({resource: too_little}), cluster)
    assert raised.value.detail.endswith(f" {resource} left, and the cluster takes {shown}")

    (in_use,) = require_quota(namespace_with({resource: enough}, {resource: enough}), cluster)
    assert (in_use.left, in_use.needed) == (0, in_use.hard)


def test_a_quota_that_may_not_apply_or_cannot_be_listed_refuses_nothing(cluster):
    assert require_quota(namespace_with({"cpu": "1"}, scopes=["Terminating"]), cluster) == []
    assert require_quota(namespace_with({f"limits.{GPU}": "0"}), cluster) == []
    forbidden = SimpleNamespace(namespace="team", call=lambda *_, **__: None)
    assert require_quota(forbidden, cluster) is None


def test_taking_a_name_spares_a_cluster_that_was_made_after_the_check(monkeypatch):
    ended, newer = (mock.Mock(placement=SimpleNamespace(owner="alice")) for _ in range(2))
    namesakes = [ended]
    monkeypatch.setattr(preflight, "stores_in", lambda *_: list(namesakes))
    api = SimpleNamespace(user="alice", get=lambda *_: None)
    preflight.take_name(api, "train", lambda _: namesakes.append(newer))
    assert (ended.dispose.called, newer.dispose.called) == (True, False)
