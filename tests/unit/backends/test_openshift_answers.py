"""What launcher makes of OpenShift's names, certificates and messages."""

from types import SimpleNamespace

import msgspec
import pytest
import yaml
from helpers import TESTS, needs, output_of
from packaging.requirements import Requirement
from stored_runs import store_bookmarks

from launcher.backends.kuberay.pod_reasons import FIX_FOLLOWS, _pull_reason
from launcher.backends.kuberay.pull_access import address_for_pods
from launcher.backends.kuberay.store import next_run_number
from launcher.node.protocol.certificates import names_address

ROUTE = "default-route-openshift-image-registry.apps.lab.example"


def test_pods_reach_the_internal_registry_by_its_service():
    service = "image-registry.openshift-image-registry.svc:5000"
    assert address_for_pods(ROUTE, "https://api.lab.example:6443") == service
    assert address_for_pods(ROUTE, "https://172.30.0.1:443") == service
    assert address_for_pods(ROUTE, "https://api.other.example:6443") == ROUTE
    assert address_for_pods("quay.example", "https://api.lab.example") == "quay.example"


@pytest.mark.parametrize(
    ("cause", "fix"),
    [
        ("unauthorized: access to the requested resource is not authorized", "oc secrets link"),
        ("x509: certificate signed by unknown authority", "pull_registry"),
        ("reading manifest 1: manifest unknown", "name and tag"),
        ("no match for platform in manifest: not found", "architecture"),
        ("toomanyrequests: slow down", ""),
        ("dial tcp: i/o timeout", ""),
    ],
)
def test_only_a_pull_that_will_fail_again_has_a_fix(cause, fix):
    reason = _pull_reason(f'Failed to pull image "r.example/denied": {cause}')
    found = reason.partition(FIX_FOLLOWS)[2]
    assert fix in found
    assert bool(found) == bool(fix)


def test_a_certificate_names_an_address_in_either_way(tmp_path):
    needs("openssl")
    request = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=10.0.0.9", "-newkey", "ed25519"]
    names = "subjectAltName=IP:10.0.0.1,DNS:10.0.0.22,IP:fd00::3"
    pem = output_of(*request, "-keyout", tmp_path / "key", "-addext", names)
    addresses = ["10.0.0.1", "10.0.0.22", "fd00::3", "10.0.0.2", "10.0.0.9"]
    assert [names_address(pem, each) for each in addresses] == [True, True, True, False, False]
    assert not names_address("", "10.0.0.1")


def test_the_broken_releases_of_the_client_are_excluded():
    project = msgspec.toml.decode((TESTS.parent / "pyproject.toml").read_bytes())["project"]
    needed = map(Requirement, project["dependencies"])
    allowed = next(each.specifier for each in needed if each.name == "kubernetes")
    assert list(allowed.filter(["33.1.0", "34.1.0", "35.0.0", "36.0.0"])) == ["33.1.0"]


def test_setup_prints_an_account_that_can_do_less_than_an_editor(cli):
    printed = cli("setup", "--site", "openshift", "--namespace", "team").stdout
    account, role, binding = yaml.safe_load_all(printed)
    assert account["metadata"] == {"name": "launcher-head", "namespace": "team"}
    kinds = [kind for rule in role["rules"] for kind in rule["resources"]]
    assert kinds == ["configmaps", "jobs", "rayclusters", "pods"]
    assert binding["subjects"][0]["name"] == "launcher-head"
    assert "slurm needs no setup" in cli("setup", "--site", "slurm", code=125).stderr


@pytest.mark.parametrize(("server", "number"), [("api.bed.test", 2), ("api.other.test", 1)])
def test_runs_are_numbered_for_each_server(server, number):
    store_bookmarks()
    login = SimpleNamespace(server=f"https://{server}:6443")
    api = SimpleNamespace(login=login, namespace="team", find=lambda *_, **__: [])
    assert next_run_number(api, "t-3b44c3") == number
