"""HTTP calls to a Ray dashboard, with up to two tokens: one for a proxy and one for Ray.

Ray's own client is not used, because it needs Ray installed, lets RAY_ADDRESS override its address,
and reports a proxy's refusal as Ray's.
"""

from __future__ import annotations

import re
import socket
import ssl
from typing import Any
from urllib.parse import urlsplit

import requests

from launcher.errors import AccessError, JobError, TransientError, last_lines
from launcher.util.http import cause_of, is_untrusted, open_session, tls_context
from launcher.util.retry import Retrying, backoff, polling

_TIMEOUT = (10, 120)
_STARTUP_SECONDS = 20
_UNAVAILABLE = (502, 503, 504)
# These phrases tell a refusal by Ray from one by a proxy.
_TOKEN_MISSING = "Missing authentication token"
_TOKEN_INVALID = "Invalid authentication token"
_AUTH_DISABLED = "token authentication disabled"


class Endpoint:
    """A dashboard's URL, with the credentials and the HTTP session for calling it."""

    def __init__(
        self,
        url: str,
        bearer: str,
        ray_token: str,
        origin: str = "",
        authority: str = "",
        peer: str = "",
    ) -> None:
        """Prepares the session without connecting.

        Args:
            url: The dashboard's address, with no slash at the end.
            bearer: The token for a proxy in front of the dashboard, or an empty string.
            ray_token: Ray's own token, or an empty string.
            origin: Where the bearer token came from, for error messages.
            authority: A private CA to trust, as PEM.
            peer: The dashboard's name in messages. The default is its host.
        """
        self.url = url
        self._bearer = bearer
        self._ray_token = ray_token
        self._origin = origin
        self.is_local = urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost")
        if self.is_local and urlsplit(url).scheme == "http":  # loading the CAs takes a while
            self.trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        else:
            self.trust = tls_context(text=authority)
        self._session = open_session(context=self.trust)
        self._session.trust_env = not self.is_local  # a proxy would not reach our tunnel
        self.has_worked = False
        self.retrying = Retrying(peer or urlsplit(url).netloc, lambda: self.has_worked)

    @property
    def headers(self) -> dict[str, str]:
        """The authorization headers. Ray reads the second only if a proxy removed the first."""
        tokens = [f"Bearer {token}" for token in (self._bearer, self._ray_token) if token]
        return dict(zip(("Authorization", "X-Ray-Authorization"), tokens, strict=False))

    def connect(self) -> None:
        """Waits until the API answers, since a new route returns 503 for a while.

        Raises AccessError if the address is unreachable, refuses the tokens or is not a dashboard.
        """
        for _ in polling(backoff(0.375, 1.5, 2), _STARTUP_SECONDS):
            response = self._send("GET", "/api/version")
            if response.status_code not in _UNAVAILABLE:
                break
        if _AUTH_DISABLED in response.text and self._ray_token:
            self._ray_token = ""  # it was left over from another cluster
            response = self._send("GET", "/api/version")
        self._check(response)
        if not response.ok or "ray_version" not in response.text:
            raise AccessError(
                f"{self.url} is not a Ray dashboard",
                detail=f"/api/version answers {response.status_code} {response.reason}",
                hint="its whole address, with any path that a gateway puts in front",
            )
        self.has_worked = True

    def call(self, method: str, path: str, **options: Any) -> requests.Response:
        """Sends a request, and sends it again if the connection breaks. It must be idempotent."""
        return self.retrying.retry(lambda: self._check(self._send(method, path, **options)))

    def get(self, path: str, may_lack: bool = False) -> Any:
        """Returns the JSON at a path, or None if it may be lacking. Raises JobError otherwise."""
        response = self.call("GET", path)
        if response.status_code == 404 and may_lack:
            return None
        if not response.ok:
            detail = last_lines(response.text, 3)
            raise JobError(f"Ray answers {response.status_code} for {path}", detail=detail)
        return response.json()

    def dial(self) -> socket.socket:
        """Opens a plain TLS connection to the dashboard's host."""
        address = urlsplit(self.url)
        with socket.create_connection(
            (address.hostname, address.port or 443), _TIMEOUT[0]
        ) as plain:
            secure = self.trust.wrap_socket(plain, server_hostname=address.hostname)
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

    def _check(self, response: requests.Response) -> requests.Response:
        """Returns the response, or raises if the dashboard is unavailable or denies access."""
        if response.status_code in _UNAVAILABLE:
            body = " ".join(re.sub("<[^>]*>", " ", response.text).split())[:300]
            raise TransientError(f"{self.url} answers {response.status_code}", detail=body)
        if response.status_code in (401, 403) or response.is_redirect:
            raise self._access_error(response)
        return response

    def _access_error(self, response: requests.Response) -> AccessError:
        """Works out whether the proxy or Ray refused a request, and which token is at fault."""
        body = response.text
        status = f"{response.status_code} {response.reason}"
        ray_hint = "--ray-token-file, or RAY_AUTH_TOKEN"
        if not any(words in body for words in (_TOKEN_MISSING, _TOKEN_INVALID, _AUTH_DISABLED)):
            if not self._bearer:
                hint = "--oc-token, --token-file, or LAUNCHER_BEARER_TOKEN"
                return AccessError(f"the proxy at {self.url} wants a token ({status})", hint=hint)
            return AccessError(
                f"the proxy at {self.url} refused the bearer token from {self._origin} ({status})",
                hint="log in again, or get a token that may reach this dashboard",
            )
        if _TOKEN_MISSING in body:
            return AccessError(f"Ray at {self.url} wants its own token ({status})", hint=ray_hint)
        if _AUTH_DISABLED in body or (self._bearer and self._ray_token and self._tokens_collide()):
            return AccessError(
                f"the two tokens collide at {self.url}: Ray gets an Authorization header that is "
                f"not its own ({status})",
                hint="a port-forward to the head, and --address with that and no bearer token",
            )
        which = "Ray's token" if self._ray_token else f"the bearer token from {self._origin}"
        return AccessError(f"Ray at {self.url} refused {which} ({status})", hint=ray_hint)

    def _tokens_collide(self) -> bool:
        """Returns whether the proxy passes its own Authorization header on to Ray.

        If the proxy removes it, Ray finds no token at all in a request with the bearer token only.
        """
        bearer_only = {"Authorization": f"Bearer {self._bearer}"}
        return _TOKEN_MISSING not in self._send("GET", "/api/version", bearer_only).text
