import base64
import json

import pytest

from launcher.oci.logins import login_for
from launcher.oci.reference import Reference

IMAGE = Reference.parse_source("registry.test/team/ray")
SAVED = {"auths": {"registry.test": {"auth": base64.b64encode(b"me:saved").decode()}}}


@pytest.fixture
def save(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "APPTAINER_CONFIGDIR"):
        monkeypatch.delenv(name, raising=False)

    def write(name, config):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(config))

    return write


@pytest.mark.parametrize("program", ["apptainer", "singularity"])
def test_apptainers_logins_count_where_there_is_no_other(save, monkeypatch, program):
    assert login_for(IMAGE) == {}
    save(f".{program}/docker-config.json", SAVED)
    assert login_for(IMAGE)["password"] == "saved"
    assert login_for(Reference.parse_source("other.test/ray")) == {}
    monkeypatch.setenv(f"{program.upper()}_DOCKER_USERNAME", "$oauthtoken")
    monkeypatch.setenv(f"{program.upper()}_DOCKER_PASSWORD", "key")
    assert login_for(IMAGE) == {"username": "$oauthtoken", "password": "key"}
    save(".docker/config.json", SAVED)
    assert login_for(IMAGE)["password"] == "saved"


@pytest.mark.parametrize(("config", "password"), [({}, None), (SAVED, "saved")])
def test_a_helper_that_is_missing_is_named_and_passed_over(save, caplog, config, password):
    save(".docker/config.json", {**config, "credsStore": "absent"})
    assert login_for(IMAGE).get("password") == password
    assert "docker-credential-absent, which is not installed" in caplog.text
