"""What every transfer over HTTP shares."""

from __future__ import annotations

import ssl
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import requests
from requests.adapters import HTTPAdapter

from launcher.util.subprocess import without_credentials

T = TypeVar("T")
TIMEOUT = (20, 300)
_PAUSES = (0.5, 2, 5)


def trusting(authorities: Iterable[Path] = (), text: str = "") -> ssl.SSLContext:
    """Trusts this machine's certificate authorities, and those given as files or as PEM."""
    context = ssl.create_default_context()
    for path in authorities:
        context.load_verify_locations(path)
    if text:
        context.load_verify_locations(cadata=text)
    return context


def open_session(
    authorities: Iterable[Path] = (), context: ssl.SSLContext | None = None
) -> requests.Session:
    """Its trust is that of `trusting`, besides requests' own."""
    context = context or trusting(authorities)

    class Trusting(HTTPAdapter):
        def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
            super().init_poolmanager(*arguments, ssl_context=context, **options)

        def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
            return super().proxy_manager_for(proxy, ssl_context=context, **options)

    session = requests.Session()
    session.mount("https://", Trusting())
    return session


def with_retries(action: Callable[..., T], *arguments: Any) -> T:
    for pause in _PAUSES:
        try:
            return action(*arguments)
        except requests.RequestException as error:
            if is_untrusted(error):
                raise
            time.sleep(pause)
    return action(*arguments)


def is_untrusted(error: BaseException) -> bool:
    return isinstance(_innermost(error), ssl.SSLCertVerificationError)


def cause_of(error: BaseException) -> str:
    return without_credentials(str(_innermost(error)))


def _innermost(error: BaseException) -> BaseException:
    """requests wraps a cause such as `Connection refused` three deep."""
    while (inner := error.__cause__ or error.__context__) and str(inner):
        error = inner
    return error
