"""Pushes an OCI archive straight to a registry, because an engine would change its digest."""

from __future__ import annotations

import base64
import glob
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from launcher.build.formats.oci_archive import OciArchive
from launcher.errors import PublishError
from launcher.publish.reference import HUB, Reference
from launcher.util.http import TIMEOUT, cause_of, is_untrusted, open_session, with_retries
from launcher.util.progress import log, step
from launcher.util.units import show_size

_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


def push(path: Path, image: Reference) -> str:
    """Pushes the archive at `path`, and returns the image's name with its digest.

    The tag is set last, so a failed push leaves it as it was. Raises PublishError on failure.
    """
    archive = OciArchive(path)
    with open_session(_ca_files(image.registry)) as session:
        registry = _Registry(session, image)
        try:
            registry.connect()
            missing = [blob for blob in archive.blobs if not with_retries(registry.has_blob, blob)]
            size = sum(blob["size"] for blob in missing)
            log.info(
                "%s has %d of %d parts",
                image.name,
                len(archive.blobs) - len(missing),
                len(archive.blobs),
            )
            with step(f"Pushing {show_size(size)}", size) as advance:
                for blob in missing:
                    with_retries(registry.upload, _BlobBody(archive, blob, advance))
            with_retries(registry.put_manifest, archive)
        except requests.RequestException as error:
            hint = "for a private CA, name its file in REQUESTS_CA_BUNDLE"
            raise PublishError(
                f"cannot push to {image.registry}",
                detail=cause_of(error),
                hint=hint if is_untrusted(error) else "push again",
            ) from None
    return f"{image.name}@{archive.entry['digest']}"


def digest_of(image: Reference) -> str:
    """Returns the digest that the image's tag points to now. Raises PublishError on failure."""
    with open_session(_ca_files(image.registry)) as session:
        session.headers["Accept"] = ", ".join(_MANIFEST_TYPES)
        registry = _Registry(session, image, "pull")
        try:
            registry.connect()
            return registry.digest()
        except requests.RequestException as error:
            raise PublishError(f"cannot reach {image.registry}", detail=cause_of(error)) from None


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


class _BlobBody:
    """A blob as a request body that has a length, and can be streamed again for a retry."""

    def __init__(
        self, archive: OciArchive, blob: dict[str, Any], advance: Callable[[int], None]
    ) -> None:
        self.blob = blob
        self._archive = archive
        self._advance = advance
        self._sent = 0

    def __len__(self) -> int:
        return int(self.blob["size"])

    def __iter__(self) -> Iterator[bytes]:
        self._advance(-self._sent)
        self._sent = 0
        for chunk in self._archive.blob(self.blob):
            yield chunk
            self._sent += len(chunk)
            self._advance(len(chunk))


class _Registry:
    """A client for one repository, by the OCI distribution API."""

    def __init__(
        self, session: requests.Session, image: Reference, actions: str = "pull,push"
    ) -> None:
        self._actions = actions
        self._session = session
        self._image = image
        self._login = image.login()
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
        self._base += f"{self._image.repository}/"

    def has_blob(self, blob: dict[str, Any]) -> bool:
        return self._call("HEAD", f"blobs/{blob['digest']}", allowed_status=404).status_code != 404

    def digest(self) -> str:
        response = self._call("HEAD", f"manifests/{self._image.tag}", allowed_status=404)
        digest = response.headers.get("Docker-Content-Digest")
        if not response.ok or not digest:
            raise PublishError(
                f"{self._image.name} has no tag {self._image.tag} that this machine can see"
            )
        return str(digest)

    def upload(self, body: _BlobBody) -> None:
        started = self._call("POST", "blobs/uploads/")
        location = urljoin(started.url, started.headers.get("Location", ""))
        location += f"{'&' if '?' in location else '?'}digest={body.blob['digest']}"
        self._call("PUT", location, body, "application/octet-stream")

    def put_manifest(self, archive: OciArchive) -> None:
        path = f"manifests/{self._image.tag}"
        digest = archive.entry["digest"]
        response = self._call("PUT", path, archive.manifest_bytes, archive.entry["mediaType"])
        stored = response.headers.get("Docker-Content-Digest", digest)
        if stored != digest:
            raise PublishError(f"{self._image.registry} stored the image as {stored}, not {digest}")

    def _call(
        self,
        method: str,
        path: str,
        data: Any = None,
        content_type: str = "",
        allowed_status: int = 0,
    ) -> requests.Response:
        """Sends a request, logs in if challenged, and raises unless the request succeeds."""
        url = urljoin(self._base, path)
        response = self._send(method, url, data, content_type)
        # The registry sends a challenge on the first request, and when a token expires.
        if response.status_code == 401 and self._is_registry_url(response.url):
            self._authenticate(response.headers.get("WWW-Authenticate", ""))
            response = self._send(method, url, data, content_type)
        if response.status_code != allowed_status:
            self._require_success(response)
        return response

    def _is_registry_url(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._base)[:2]

    def _send(
        self, method: str, url: str, data: Any = None, content_type: str = ""
    ) -> requests.Response:
        # An upload may be handed to a storage host, which gets no login.
        authorize = _auth_header(self._authorization if self._is_registry_url(url) else "")
        headers = {"Content-Type": content_type} if content_type else {}
        return self._session.request(
            method,
            url,
            data=data,
            headers=headers,
            auth=authorize,
            # The connect timeout also applies to each write, and a busy registry stalls.
            timeout=TIMEOUT[1] if data else TIMEOUT,
        )

    def _authenticate(self, challenge: str) -> None:
        """Sets the Authorization header that a WWW-Authenticate challenge asks for."""
        login = self._login
        pair = f"{login.get('username', '')}:{login.get('password', '')}".encode()
        basic = f"Basic {base64.b64encode(pair).decode()}" if login else ""
        parameters = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer"):
            self._authorization = basic
            return
        realm = parameters.get("realm", "")
        if not realm.startswith(("https://", f"{urlsplit(self._base).scheme}://")):
            raise PublishError(
                f"{self._image.registry} asks for your login without HTTPS, at {realm}"
            )
        query = {
            "service": parameters.get("service", ""),
            "scope": f"repository:{self._image.repository}:{self._actions}",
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
            raise requests.HTTPError(detail)  # `with_retries` retries this
        registry = self._image.registry
        if response.status_code in (401, 403):
            who = "a push with no login"
            if self._login:
                who = self._login.get("username", "your login")
            raise PublishError(
                f"{registry} refused {who} for {self._image.repository}",
                detail=detail,
                hint=f"docker login {registry}, or podman login; and check the project's name",
            )
        raise PublishError(f"{registry} refused the image", detail=detail)
