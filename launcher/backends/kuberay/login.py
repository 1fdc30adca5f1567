"""Finds the user's login: the kubeconfig of `oc login` or any other, or a pod's own account."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from kubernetes import config
from kubernetes.client import Configuration

from launcher.errors import AccessError, ConfigError, suggest

LOG_IN = "`oc login`, or a current kubeconfig in KUBECONFIG"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_UNREADABLE = (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError, KeyError)


@dataclass(frozen=True)
class Login:
    settings: Any  # the client library's Configuration
    context: str
    namespace: str

    @property
    def server(self) -> str:
        return str(self.settings.host).rstrip("/")

    @property
    def headers(self) -> dict[str, str]:
        """Asked for each time, since a plugin's token is renewed."""
        found = self.settings.auth_settings().values()
        return {each["key"]: each["value"] for each in found if each["value"]}

    @property
    def token(self) -> str:
        kind, _, token = self.headers.get("authorization", "").partition(" ")
        return token if kind.lower() == "bearer" else ""


def log_in(context: str | None = None) -> Login:
    settings = Configuration()
    if not _files():
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            with suppress(*_UNREADABLE):
                config.load_incluster_config(settings)
                return Login(settings, "", _OWN_NAMESPACE.read_text().strip())
        raise AccessError("you are not logged in to a Kubernetes cluster", hint=LOG_IN)
    try:
        known, current = config.list_kube_config_contexts(_files())
        by_name = {each["name"]: each["context"] for each in known}
        if (name := context or current["name"]) not in by_name:
            raise ConfigError(f"{_files()} has no context {name!r}", hint=suggest(name, by_name))
        config.load_kube_config(_files(), name, settings)
    except (*_UNREADABLE, AttributeError) as error:
        # YAML's own message would quote the line, which may hold the token.
        mark = getattr(error, "problem_mark", None)
        detail = f"line {mark.line + 1} is not valid YAML" if mark else str(error).split(" in {")[0]
        raise AccessError(f"cannot use {_files()}", detail=detail[:200], hint=LOG_IN) from None
    return Login(settings, name, by_name[name].get("namespace") or "default")


def log_in_to(server: str, context: str, insist: bool) -> Login:
    """The current login if it is for that server, as `oc login` names a new context at times."""
    for name in (context, None) if insist else (None, context):
        with suppress(ConfigError, AccessError):
            if (login := log_in(name)).server == server:
                return login
    raise AccessError(f"you are not logged in to {server}", hint=LOG_IN)


def current_namespace(context: str | None) -> str:
    """For --dry-run, which must not run a login plugin."""
    with suppress(*_UNREADABLE, AttributeError, StopIteration):
        known, current = config.list_kube_config_contexts(_files())
        chosen = next(each for each in known if each["name"] == (context or current["name"]))
        return str(chosen["context"].get("namespace") or "default")
    return "default"


def _files() -> str:
    named = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return os.pathsep.join(filter(os.path.isfile, map(os.path.expanduser, named)))
