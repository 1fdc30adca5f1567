import json

import pytest
from helpers import needs, output_of
from registries import BASIC, PASSWORD, USER, free_address, registry_command, running_registry


@pytest.fixture(scope="module")
def registry_folder(tmp_path_factory):
    """It has the registry's `log` and its storage."""
    return tmp_path_factory.mktemp("registry")


@pytest.fixture(scope="module")
def registry(registry_folder):
    """Debian's docker-registry on loopback, which asks for a login."""
    needs("htpasswd", "skopeo")
    address = free_address()
    users = registry_folder / "users"
    users.write_text(output_of("htpasswd", "-BbnC4", USER, PASSWORD))
    auth = {"htpasswd": {"realm": "tests", "path": str(users)}}
    with running_registry(registry_command(registry_folder, address, auth=auth), registry_folder):
        yield address


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "podman.json"))

    def write(key, auth=BASIC, file="config.json"):
        (tmp_path / file).write_text(json.dumps({"auths": {key: {"auth": auth}}}))

    return write
