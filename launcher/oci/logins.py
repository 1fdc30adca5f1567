"""Finds the user's login for a registry, where podman, `oc`, Docker and Apptainer keep it."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

import docker.auth
import docker.errors

from launcher.errors import ConfigError
from launcher.oci.reference import Reference
from launcher.util.progress import log

Login = dict[str, str]


def login_for(image: Reference) -> Login:
    """Returns the first login that is found. It may be empty."""
    try:
        for path in _podman_files():
            if login := _in_file(path, image):
                return login
        if login := _in_config(docker.auth.load_config(), image.registry):
            return login
        return _of_apptainer(image)
    except (docker.errors.DockerException, ValueError, AttributeError) as error:
        message = f"cannot read your login for {image.registry}"
        raise ConfigError(message, detail=str(error), hint="log in again") from None


def _podman_files() -> list[str]:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    runtime_folder = f"{runtime}/containers" if runtime else f"/run/containers/{os.getuid()}"
    named = os.environ.get("REGISTRY_AUTH_FILE", "")
    return [named, f"{runtime_folder}/auth.json", f"{config}/containers/auth.json"]


def _of_apptainer(image: Reference) -> Login:
    for program in ("APPTAINER", "SINGULARITY"):
        if password := os.environ.get(f"{program}_DOCKER_PASSWORD"):
            username = os.environ.get(f"{program}_DOCKER_USERNAME", "")
            return {"username": username, "password": password}
        folder = os.environ.get(f"{program}_CONFIGDIR") or Path.home() / f".{program.lower()}"
        if login := _in_file(f"{folder}/docker-config.json", image):
            return login
    return {}


def _in_file(path: str, image: Reference) -> Login:
    config = json.loads(Path(path).read_bytes()) if os.access(path, os.R_OK) else {}
    # podman also keeps logins for a part of a registry, and the longest match wins.
    keys = [key for key in config.get("auths", {}) if f"{image.name}/".startswith(f"{key}/")]
    if keys:
        config["auths"] = {image.registry: config["auths"][max(keys, key=len)]}
    return _in_config(docker.auth.load_config(config_dict=config), image.registry) if config else {}


def _in_config(config: docker.auth.AuthConfig, registry: str) -> Login:
    store = config.get_credential_store(registry)
    if store and not shutil.which(helper := f"docker-credential-{store}"):
        # Such settings are often copied from a laptop, and a public image needs no login.
        log.warning("Your settings for %s name %s, which is not installed", registry, helper)
        config = docker.auth.AuthConfig({"auths": config.auths})
    found = config.resolve_authconfig(registry) or {}
    login = {key.lower(): value for key, value in found.items() if value}
    return login if "password" in login or "identitytoken" in login else {}
