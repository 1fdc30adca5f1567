"""TLS trust, retries and error messages for every HTTP client."""

from __future__ import annotations

import ssl
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import requests
from requests.adapters import HTTPAdapter

from launcher.util.retry import backoff
from launcher.util.subprocess import without_credentials

T = TypeVar("T")
TIMEOUT = (20, 300)
_RETRIES = 3


def tls_context(authorities: Iterable[Path] = (), text: str = "") -> ssl.SSLContext:
    """Returns a TLS context that trusts this machine's CAs, and those given as files or PEM."""
    context = ssl.create_default_context()
    for path in authorities:
        context.load_verify_locations(path)
    if text:
        context.load_verify_locations(cadata=text)
    return context


def open_session(
    authorities: Iterable[Path] = (), context: ssl.SSLContext | None = None
) -> requests.Session:
    """Returns a session that trusts requests' own CAs, and `context` or else `authorities`."""
    context = context or tls_context(authorities)

    class ContextAdapter(HTTPAdapter):
        def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
            super().init_poolmanager(*arguments, ssl_context=context, **options)

        def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
            return super().proxy_manager_for(proxy, ssl_context=context, **options)

    session = requests.Session()
    session.mount("https://", ContextAdapter())
    return session


def with_retries(action: Callable[..., T], *arguments: Any) -> T:
    """Calls `action`, and retries a failed request three times with backoff.

    An untrusted certificate is not retried.
    """
    for pause in islice(backoff(0.5, 4, 5), _RETRIES):
        try:
            return action(*arguments)
        except requests.RequestException as error:
            if is_untrusted(error):
                raise
            time.sleep(pause)
    return action(*arguments)


def is_untrusted(error: BaseException) -> bool:
    """Returns whether a request failed because the server's certificate is not trusted."""
    return isinstance(_root_cause(error), ssl.SSLCertVerificationError)


def cause_of(error: BaseException) -> str:
    """Returns the root cause of a failed request as text, with no credentials in it."""
    return without_credentials(str(_root_cause(error)))


def _root_cause(error: BaseException) -> BaseException:
    """Unwraps an error. requests nests a cause such as `Connection refused` three deep."""
    while (inner := error.__cause__ or error.__context__) and str(inner):
        error = inner
    return error
