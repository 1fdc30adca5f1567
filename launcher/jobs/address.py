"""A dashboard that launcher did not start: its address, and where its tokens come from."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from launcher.errors import ConfigError
from launcher.jobs.endpoint import Endpoint
from launcher.util import paths
from launcher.util.files import read_authority, read_text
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
    # As copied from a browser, it ends in the page that was open.
    url = re.sub(r"/*([?#].*)?$", "", address.strip())
    url = url if "://" in url else f"{'http' if _is_local(f'//{url}') else 'https'}://{url}"
    if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url) or not _has_port_in_range(url):
        raise ConfigError(
            f"{re.sub('//.*@', '//', address)!r} is not a dashboard's address",
            hint="--address https://HOST/PATH, or http://127.0.0.1:8265",
        )
    bearer, origin = _bearer(login_token, token_file)
    ray_token = _ray_token(ray_token_file, url)
    if (bearer or ray_token) and url.startswith("http:") and not _is_local(url):
        log.warning("%s has no TLS, so your token travels in the clear", url)
    authority = read_authority(paths.expand_user(ca_file)) if ca_file else ""
    return Endpoint(url, bearer, ray_token, origin, authority)


def _bearer(login_token: Callable[[], str] | None, file: File) -> tuple[str, str]:
    if login_token and file:
        raise ConfigError("give --oc-token or --token-file, not both")
    if file:
        return _cleaned(read_text(paths.expand_user(file)), str(file)), str(file)
    if login_token:
        return login_token(), "your `oc login`"
    text = os.environ.get(_BEARER_VARIABLE, "")
    return text and _cleaned(text, _BEARER_VARIABLE), _BEARER_VARIABLE


def _ray_token(file: File, url: str) -> str:
    if not file and (text := os.environ.get("RAY_AUTH_TOKEN")):
        return _cleaned(text, "RAY_AUTH_TOKEN")
    file = file or os.environ.get("RAY_AUTH_TOKEN_PATH")
    # That one opens the user's local clusters, so it is not offered to other hosts.
    if not file and _is_local(url) and (usual := paths.home() / ".ray/auth_token").is_file():
        file = usual
    return _cleaned(read_text(paths.expand_user(file)), str(file)) if file else ""


def _cleaned(text: str, origin: str) -> str:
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
