"""A client for one repository of a registry, by the OCI distribution API."""

from __future__ import annotations

import base64
import glob
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urljoin, urlsplit

import requests

from launcher.errors import ArtifactError, LauncherError, PublishError
from launcher.oci.logins import login_for
from launcher.oci.reference import HUB, Reference
from launcher.util.http import TIMEOUT, cause_of, is_untrusted, open_session

Purpose = Literal["pull", "push"]
_ERRORS: dict[Purpose, type[LauncherError]] = {"pull": ArtifactError, "push": PublishError}
# One challenge among several. Its parameters end where the name of another scheme stands.
_BEARER = re.compile(r'(?i)(?:^|,) *bearer +((?: *\w+=(?:"[^"]*"|[^,]*) *,?)*)')


@contextmanager
def connected(
    image: Reference, purpose: Purpose, anonymous: bool = False
) -> Iterator[RegistryClient]:
    """Yields a client, and turns a request that fails inside the block into a clear error.

    That is an ArtifactError for a pull, and a PublishError for a push.
    """
    with open_session(_ca_files(image.registry)) as session:
        client = RegistryClient(session, image, purpose, {} if anonymous else login_for(image))
        try:
            client.connect()
            yield client
        except requests.RequestException as error:
            action = "push to" if purpose == "push" else "pull from"
            hint = "for a private CA, name its file in REQUESTS_CA_BUNDLE"
            raise _ERRORS[purpose](
                f"cannot {action} {image.registry}",
                detail=cause_of(error),
                hint=hint if is_untrusted(error) else f"{purpose} again, where it can be reached",
            ) from None


def _ca_files(registry: str) -> list[Path]:
    """Returns the readable CA files that Docker and podman keep for this registry."""
    folders = ("/etc/docker", "/etc/containers", Path.home() / ".config/containers")
    patterns = (glob.escape(f"{folder}/certs.d/{registry}") + "/*.crt" for folder in folders)
    return [Path(name) for pattern in patterns for name in glob.glob(pattern)]


def _auth_header(
    authorization: str,
) -> Callable[[requests.PreparedRequest], requests.PreparedRequest]:
    """Returns an `auth` callable, because requests replaces a plain header from ~/.netrc."""

    def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
        if authorization:
            request.headers["Authorization"] = authorization
        return request

    return authorize


class RegistryClient:
    def __init__(
        self,
        session: requests.Session,
        image: Reference,
        purpose: Purpose,
        login: Mapping[str, str],
    ) -> None:
        self.image = image
        self._session = session
        self._purpose = purpose
        self._error = _ERRORS[purpose]
        self._login = login
        self._host = f"registry-1.{HUB}" if image.registry == HUB else image.registry
        self._base = f"https://{self._host}/v2/"
        self._authorization = ""

    def connect(self) -> None:
        """Chooses between HTTPS and HTTP. It must be called before the other methods."""
        try:
            self._send("GET", self._base)
        except requests.exceptions.SSLError as error:
            # As in Docker, plain HTTP is allowed only for a registry on this machine.
            is_local = re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", self._host)
            if is_untrusted(error) or not is_local:
                raise
            self._base = f"http://{self._host}/v2/"
        self._base += f"{self.image.repository}/"

    def call(
        self,
        method: str,
        path: str,
        data: Any = None,
        headers: Mapping[str, str] | None = None,
        allowed: Container[int] = (),
        stream: bool = False,
    ) -> requests.Response:
        """Sends a request, and logs in if challenged. `path` is relative to the repository.

        It raises unless the request succeeds or its status is `allowed`.
        """
        url = urljoin(self._base, path)
        response = self._send(method, url, data, headers, stream)
        # The registry sends a challenge on the first request, and when a token expires.
        if response.status_code == 401 and self._is_registry_url(response.url):
            response.close()
            self._authenticate(response.headers.get("WWW-Authenticate", ""))
            response = self._send(method, url, data, headers, stream)
        if response.status_code not in allowed:
            self._require_success(response)
        return response

    def _is_registry_url(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._base)[:2]

    def _send(
        self,
        method: str,
        url: str,
        data: Any = None,
        headers: Mapping[str, str] | None = None,
        stream: bool = False,
    ) -> requests.Response:
        # An upload may be handed to a storage host, which gets no login.
        authorize = _auth_header(self._authorization if self._is_registry_url(url) else "")
        return self._session.request(
            method,
            url,
            data=data,
            headers=headers,
            auth=authorize,
            stream=stream,
            # The connect timeout also applies to each write, and a busy registry stalls.
            timeout=TIMEOUT[1] if data else TIMEOUT,
        )

    def _authenticate(self, challenges: str) -> None:
        """Sets the Authorization header. A token is preferred, since it may need no login."""
        login = self._login
        pair = f"{login.get('username', '')}:{login.get('password', '')}".encode()
        basic = f"Basic {base64.b64encode(pair).decode()}" if login else ""
        bearer = _BEARER.search(challenges)
        if not bearer:
            self._authorization = basic
            return
        parameters = dict(re.findall(r'(\w+)="([^"]*)"', bearer[1]))
        realm = parameters.get("realm", "")
        if not realm.startswith(("https://", f"{urlsplit(self._base).scheme}://")):
            raise self._error(
                f"{self.image.registry} asks for your login without HTTPS, at {realm}"
            )
        actions = "pull,push" if self._purpose == "push" else "pull"
        query = {
            "service": parameters.get("service", ""),
            "scope": f"repository:{self.image.repository}:{actions}",
        }
        token = login.get("identitytoken")
        if token:
            query |= {
                "grant_type": "refresh_token",
                "refresh_token": token,
                "client_id": "launcher",
            }
            response = self._session.post(realm, data=query, timeout=TIMEOUT)
        else:
            response = self._session.get(
                realm, params=query, auth=_auth_header(basic), timeout=TIMEOUT
            )
        self._require_success(response)
        granted = response.json()
        self._authorization = f"Bearer {granted.get('token') or granted.get('access_token')}"

    def _require_success(self, response: requests.Response) -> None:
        if response.ok:
            return
        detail = " ".join(f"{response.status_code} {response.reason} {response.text}".split())[:400]
        if response.status_code >= 500 or response.status_code == 429:
            raise requests.HTTPError(detail, response=response)  # `with_retries` retries this
        registry = self.image.registry
        if response.status_code in (401, 403):
            who = f"a {self._purpose} with no login"
            if self._login:
                who = self._login.get("username", "your login")
            raise self._error(
                f"{registry} refused {who} for {self.image.repository}",
                detail=detail,
                hint=f"docker login {registry}, or podman login; and check the project's name",
            )
        raise self._error(f"{registry} refused the {self._purpose}", detail=detail)
