"""A dashboard's address, with up to two tokens: a proxy's in front, and Ray's own behind it.

Ray's own client needs Ray installed, lets RAY_ADDRESS override its address, and takes every
refusal for Ray's.
"""

from __future__ import annotations

import re
import socket
import ssl
import time
from typing import Any
from urllib.parse import urlsplit

import requests

from launcher.errors import AccessError, TransientError
from launcher.util.http import cause_of, is_untrusted, open_session, trusting
from launcher.util.retry import Retrying

_TIMEOUT = (10, 120)
_WARMING_SECONDS = 20
_UNAVAILABLE = (502, 503, 504)
_RAY_MISSES, _RAY_REFUSES = "Missing authentication token", "Invalid authentication token"
_RAY_WANTS_NONE = "token authentication disabled"


class Endpoint:
    def __init__(
        self,
        url: str,
        bearer: str,
        ray_token: str,
        origin: str = "",
        authority: str = "",
        peer: str = "",
    ) -> None:
        """`origin` says where the bearer token is from. `authority` is a private CA, as PEM."""
        self.url, self._bearer, self._ray_token, self._origin = url, bearer, ray_token, origin
        self.trust: ssl.SSLContext = trusting(text=authority)
        self.is_local = urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost")
        self._session = open_session(context=self.trust)
        self._session.trust_env = not self.is_local  # a proxy would not reach our tunnel
        self._has_worked = False
        self.retrying = Retrying(peer or urlsplit(url).netloc, lambda: self._has_worked)

    @property
    def headers(self) -> dict[str, str]:
        """Ray reads its second header only if a proxy has removed the first."""
        tokens = [f"Bearer {token}" for token in (self._bearer, self._ray_token) if token]
        return dict(zip(("Authorization", "X-Ray-Authorization"), tokens, strict=False))

    def connect(self) -> None:
        """Returns once the API answers. A new route says 503 for a while."""
        deadline, pause = time.monotonic() + _WARMING_SECONDS, 0.25
        while True:
            answer = self._send("GET", "/api/version")
            if answer.status_code not in _UNAVAILABLE or time.monotonic() > deadline:
                break
            time.sleep(pause := min(pause * 1.5, 2))
        if _RAY_WANTS_NONE in answer.text and self._ray_token:
            self._ray_token = ""  # one that lay around, from another cluster
            answer = self._send("GET", "/api/version")
        self._check(answer)
        if not answer.ok or "ray_version" not in answer.text:
            raise AccessError(
                f"{self.url} is not a Ray dashboard",
                detail=f"/api/version answers {answer.status_code} {answer.reason}",
                hint="its whole address, with any path that a gateway puts in front",
            )
        self._has_worked = True

    def call(self, method: str, path: str, **options: Any) -> requests.Response:
        """It may be sent twice, if the connection breaks."""
        return self.retrying.retry(lambda: self._check(self._send(method, path, **options)))

    def dial(self) -> socket.socket:
        """A bare TLS connection to its host."""
        place = urlsplit(self.url)
        with socket.create_connection((place.hostname, place.port or 443), _TIMEOUT[0]) as plain:
            secure = self.trust.wrap_socket(plain, server_hostname=place.hostname)
        secure.settimeout(None)
        return secure

    def close(self) -> None:
        self._session.close()

    def _send(
        self, method: str, path: str, headers: dict[str, str] | None = None, **options: Any
    ) -> requests.Response:
        try:
            return self._session.request(
                method,
                self.url + path,
                headers=self.headers if headers is None else headers,
                auth=lambda request: request,  # or ~/.netrc would replace the header
                allow_redirects=False,
                timeout=_TIMEOUT,
                **options,
            )
        except requests.RequestException as error:
            if is_untrusted(error):
                raise AccessError(
                    f"the certificate of {self.url} is not trusted",
                    detail=cause_of(error),
                    hint="--ca-file with the file of its CA",
                ) from None
            raise TransientError(f"cannot reach {self.url}", detail=cause_of(error)) from None

    def _check(self, answer: requests.Response) -> requests.Response:
        if answer.status_code in _UNAVAILABLE:
            said = " ".join(re.sub("<[^>]*>", " ", answer.text).split())[:300]
            raise TransientError(f"{self.url} answers {answer.status_code}", detail=said)
        if answer.status_code in (401, 403) or answer.is_redirect:
            raise self._refusal(answer)
        return answer

    def _refusal(self, answer: requests.Response) -> AccessError:
        said, status = answer.text, f"{answer.status_code} {answer.reason}"
        ray_hint = "--ray-token-file, or RAY_AUTH_TOKEN"
        if not any(words in said for words in (_RAY_MISSES, _RAY_REFUSES, _RAY_WANTS_NONE)):
            if not self._bearer:
                hint = "--oc-token, --token-file, or LAUNCHER_BEARER_TOKEN"
                return AccessError(f"the proxy at {self.url} wants a token ({status})", hint=hint)
            return AccessError(
                f"the proxy at {self.url} refused the bearer token from {self._origin} ({status})",
                hint="log in again, or get a token that may reach this dashboard",
            )
        if _RAY_MISSES in said:
            return AccessError(f"Ray at {self.url} wants its own token ({status})", hint=ray_hint)
        if _RAY_WANTS_NONE in said or (self._bearer and self._ray_token and self._collides()):
            return AccessError(
                f"the two tokens collide at {self.url}: Ray gets an Authorization header that is "
                f"not its own ({status})",
                hint="a port-forward to the head, and --address with that and no bearer token",
            )
        which = "Ray's token" if self._ray_token else f"the bearer token from {self._origin}"
        return AccessError(f"Ray at {self.url} refused {which} ({status})", hint=ray_hint)

    def _collides(self) -> bool:
        """If the proxy removes its own header, Ray now finds no token at all."""
        alone = {"Authorization": f"Bearer {self._bearer}"}
        return _RAY_MISSES not in self._send("GET", "/api/version", alone).text
