"""Finds the URL and the tokens for a dashboard that launcher did not start."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from launcher.errors import ConfigError
from launcher.jobs.endpoint import Endpoint
from launcher.util import paths
from launcher.util.files import read_ca_file, read_text
from launcher.util.progress import log

_BEARER_VARIABLE = "LAUNCHER_BEARER_TOKEN"
File = str | Path | None


def endpoint_at(
    address: str,
    login_token: Callable[[], str] | None,
    token_file: File,
    ray_token_file: File,
    ca_file: File,
) -> Endpoint:
    """Returns the endpoint for an address as a user typed it, without connecting.

    Raises ConfigError if the address, a token or the CA file is invalid.
    """
    # An address copied from a browser ends with the page that was open.
    url = re.sub(r"/*([?#].*)?$", "", address.strip())
    if "://" not in url:
        scheme = "http" if _is_local(f"//{url}") else "https"
        url = f"{scheme}://{url}"
    if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url) or not _has_port_in_range(url):
        raise ConfigError(
            f"{re.sub('//.*@', '//', address)!r} is not a dashboard's address",
            hint="--address https://HOST/PATH, or http://127.0.0.1:8265",
        )
    bearer, origin = _bearer_token(login_token, token_file)
    ray_token = _ray_token(ray_token_file, url)
    if (bearer or ray_token) and url.startswith("http:") and not _is_local(url):
        log.warning("%s has no TLS, so your token travels in the clear", url)
    authority = read_ca_file(paths.expand_user(ca_file)) if ca_file else ""
    return Endpoint(url, bearer, ray_token, origin, authority)


def _bearer_token(login_token: Callable[[], str] | None, file: File) -> tuple[str, str]:
    """Returns the token for a proxy, which may be empty, and where it came from."""
    if login_token and file:
        raise ConfigError("give --oc-token or --token-file, not both")
    if file:
        return _parse_token(read_text(paths.expand_user(file)), str(file)), str(file)
    if login_token:
        return login_token(), "your `oc login`"
    text = os.environ.get(_BEARER_VARIABLE, "")
    token = _parse_token(text, _BEARER_VARIABLE) if text else ""
    return token, _BEARER_VARIABLE


def _ray_token(file: File, url: str) -> str:
    """Returns Ray's token from `file` or from where Ray looks for it, or an empty string."""
    text = os.environ.get("RAY_AUTH_TOKEN")
    if text and not file:
        return _parse_token(text, "RAY_AUTH_TOKEN")
    file = file or os.environ.get("RAY_AUTH_TOKEN_PATH")
    # Ray's default token opens the user's local clusters, so it is never sent to another host.
    if not file and _is_local(url):
        default = paths.home() / ".ray/auth_token"
        file = default if default.is_file() else None
    return _parse_token(read_text(paths.expand_user(file)), str(file)) if file else ""


def _parse_token(text: str, origin: str) -> str:
    token = re.sub(r"(?i)^bearer\s+", "", text.strip())
    if not re.fullmatch(r"[!-~]+", token):
        raise ConfigError(f"{origin} does not hold a token", hint="the token alone, on one line")
    return token


def _is_local(url: str) -> bool:
    return bool(re.match(r"(\w+:)?//(127\.0\.0\.1|localhost|\[::1\])([:/]|$)", url))


def _has_port_in_range(url: str) -> bool:
    try:
        return urlsplit(url).port != 0
    except ValueError:
        return False
