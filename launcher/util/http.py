"""TLS trust, retries and error messages for every HTTP client."""

from __future__ import annotations

import math
import ssl
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import requests
import urllib3
from requests.adapters import HTTPAdapter

from launcher.util.hashing import CHUNK
from launcher.util.progress import Advance, log
from launcher.util.retry import backoff
from launcher.util.subprocess import without_credentials
from launcher.util.units import show_time

T = TypeVar("T")
TIMEOUT = (20, 300)
_RETRIES = 3
_LONGEST_WAIT_SECONDS = 600  # for a server that says when to come back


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

    It waits as long as a `Retry-After` header asks, up to ten minutes. An untrusted certificate is
    not retried.
    """
    for pause in islice(backoff(0.5, 4, 5), _RETRIES):
        try:
            return action(*arguments)
        except requests.RequestException as error:
            asked = _retry_after(error)
            if is_untrusted(error) or asked > _LONGEST_WAIT_SECONDS:
                raise
            if asked > pause:
                log.info("The server asks for a pause of %s", show_time(math.ceil(asked)))
            time.sleep(max(pause, asked))
    return action(*arguments)


def _retry_after(error: requests.RequestException) -> float:
    """Returns the seconds that the response asks a client to wait, or 0."""
    headers = {} if error.response is None else error.response.headers
    try:
        return urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0"))
    except urllib3.exceptions.InvalidHeader:
        return 0


def download(
    get: Callable[[dict[str, str]], requests.Response],
    file: BinaryIO,
    most_bytes: float,
    advance: Advance = lambda _: None,
) -> None:
    """Appends a response to `file`, with retries that resume if the server supports ranges.

    `get` sends the request with the headers that it is given, and streams the response. Reading
    stops soon after `most_bytes`, so the caller must check what has arrived.
    """
    start = file.tell()

    def fetch_rest() -> None:
        done = file.tell() - start
        headers = {"Accept-Encoding": "identity"}
        if done:
            headers["Range"] = f"bytes={done}-"
        with get(headers) as response:
            if response.status_code != 206:
                advance(-done)
                file.seek(start)
                file.truncate()
            for chunk in response.iter_content(CHUNK):
                advance(file.write(chunk))
                if file.tell() - start > most_bytes:
                    return

    with_retries(fetch_rest)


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
