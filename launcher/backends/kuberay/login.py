"""Loads Kubernetes credentials from a kubeconfig, or from the service account inside a pod."""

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
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_LOAD_ERRORS = (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError, KeyError)


@dataclass(frozen=True)
class Login:
    """The credentials for one Kubernetes API server.

    Attributes:
        settings: The client library's Configuration.
        context: The name of the kubeconfig context. It is empty inside a pod.
        namespace: The default namespace.
    """

    settings: Any
    context: str
    namespace: str

    @property
    def server(self) -> str:
        return str(self.settings.host).rstrip("/")

    @property
    def headers(self) -> dict[str, str]:
        """The authorization headers. They are not cached, since a plugin renews its token."""
        found = self.settings.auth_settings().values()
        return {each["key"]: each["value"] for each in found if each["value"]}

    @property
    def token(self) -> str:
        """The bearer token, or an empty string if the login uses none."""
        kind, _, token = self.headers.get("authorization", "").partition(" ")
        return token if kind.lower() == "bearer" else ""


def log_in(context: str | None = None) -> Login:
    """Loads a kubeconfig context, by default the current one.

    Raises AccessError if there is no usable kubeconfig, and ConfigError for an unknown context.
    """
    settings = Configuration()
    if not _kubeconfig_paths():
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            with suppress(*_LOAD_ERRORS):
                config.load_incluster_config(settings)
                return Login(settings, "", _POD_NAMESPACE_FILE.read_text().strip())
        raise AccessError("you are not logged in to a Kubernetes cluster", hint=LOG_IN)
    try:
        known, current = config.list_kube_config_contexts(_kubeconfig_paths())
        by_name = {each["name"]: each["context"] for each in known}
        name = context or current["name"]
        if name not in by_name:
            raise ConfigError(
                f"{_kubeconfig_paths()} has no context {name!r}", hint=suggest(name, by_name)
            )
        config.load_kube_config(_kubeconfig_paths(), name, settings)
    except (*_LOAD_ERRORS, AttributeError) as error:
        # YAML's own message would quote the line, which may hold the token.
        mark = getattr(error, "problem_mark", None)
        detail = f"line {mark.line + 1} is not valid YAML" if mark else str(error).split(" in {")[0]
        raise AccessError(
            f"cannot use {_kubeconfig_paths()}", detail=detail[:200], hint=LOG_IN
        ) from None
    return Login(settings, name, by_name[name].get("namespace") or "default")


def log_in_to(server: str, context: str, insist: bool) -> Login:
    """Returns a login for `server`, or raises AccessError.

    The current context is tried before `context`, because `oc login` sometimes creates a new one.
    With `insist`, the order is reversed.
    """
    candidates = (context, None) if insist else (None, context)
    for name in candidates:
        with suppress(ConfigError, AccessError):
            login = log_in(name)
            if login.server == server:
                return login
    raise AccessError(f"you are not logged in to {server}", hint=LOG_IN)


def current_namespace(context: str | None) -> str:
    """Returns a context's namespace without running a login plugin, as --dry-run requires."""
    with suppress(*_LOAD_ERRORS, AttributeError, StopIteration):
        known, current = config.list_kube_config_contexts(_kubeconfig_paths())
        chosen = next(each for each in known if each["name"] == (context or current["name"]))
        return str(chosen["context"].get("namespace") or "default")
    return "default"


def _kubeconfig_paths() -> str:
    """Returns the kubeconfig files that exist, joined as in KUBECONFIG."""
    named = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return os.pathsep.join(filter(os.path.isfile, map(os.path.expanduser, named)))
