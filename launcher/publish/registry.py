"""Pushes an OCI archive straight to a registry. Going through an engine would change its digest."""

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

_MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        *("oci.image.index.v1", "oci.image.manifest.v1"),
        *("docker.distribution.manifest.list.v2", "docker.distribution.manifest.v2"),
    )
)


def push(path: Path, image: Reference) -> str:
    """Returns the name to pin. The tag moves last, so a push that fails changes nothing."""
    archive = OciArchive(path)
    with open_session(_authorities(image.registry)) as session:
        registry = _Registry(session, image)
        try:
            registry.connect()
            missing = [blob for blob in archive.blobs if not with_retries(registry.has, blob)]
            size = sum(blob["size"] for blob in missing)
            log.info(
                "%s has %d of %d parts",
                image.name,
                len(archive.blobs) - len(missing),
                len(archive.blobs),
            )
            with step(f"Pushing {show_size(size)}", size) as advance:
                for blob in missing:
                    with_retries(registry.upload, _Body(archive, blob, advance))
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
    """What its tag stands for now."""
    with open_session(_authorities(image.registry)) as session:
        session.headers["Accept"] = _MANIFESTS
        registry = _Registry(session, image, "pull")
        try:
            registry.connect()
            return registry.digest()
        except requests.RequestException as error:
            raise PublishError(f"cannot reach {image.registry}", detail=cause_of(error)) from None


def _authorities(registry: str) -> list[Path]:
    """Where Docker and podman keep a registry's own CA. glob passes over what it may not read."""
    folders = ("/etc/docker", "/etc/containers", Path.home() / ".config/containers")
    patterns = (glob.escape(f"{folder}/certs.d/{registry}") + "/*.crt" for folder in folders)
    return [Path(name) for pattern in patterns for name in glob.glob(pattern)]


def _sending(authorization: str) -> Callable[[requests.PreparedRequest], requests.PreparedRequest]:
    """As `auth`, because requests would replace a plain header with one from ~/.netrc."""

    def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.update({"Authorization": authorization} if authorization else {})
        return request

    return authorize


class _Body:
    """A blob that requests can measure and stream, again if it has to."""

    def __init__(
        self, archive: OciArchive, blob: dict[str, Any], advance: Callable[[int], None]
    ) -> None:
        self._archive, self.blob, self._advance, self._sent = archive, blob, advance, 0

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
    def __init__(
        self, session: requests.Session, image: Reference, actions: str = "pull,push"
    ) -> None:
        self._actions = actions
        self._session, self._image, self._login = session, image, image.login()
        self._host = f"registry-1.{HUB}" if image.registry == HUB else image.registry
        self._base = f"https://{self._host}/v2/"
        self._authorization = ""

    def connect(self) -> None:
        try:
            self._send("GET", self._base)
        except requests.exceptions.SSLError as error:
            # As with Docker, only this machine may be spoken to in the clear.
            here = re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", self._host)
            if is_untrusted(error) or not here:
                raise
            self._base = f"http://{self._host}/v2/"
        self._base += f"{self._image.repository}/"

    def has(self, blob: dict[str, Any]) -> bool:
        return self._call("HEAD", f"blobs/{blob['digest']}", also=404).status_code != 404

    def digest(self) -> str:
        answer = self._call("HEAD", f"manifests/{self._image.tag}", also=404)
        if not (digest := answer.headers.get("Docker-Content-Digest") if answer.ok else None):
            raise PublishError(f"{self._image.name} shows no tag {self._image.tag} to this machine")
        return str(digest)

    def upload(self, body: _Body) -> None:
        started = self._call("POST", "blobs/uploads/")
        location = urljoin(started.url, started.headers.get("Location", ""))
        location += f"{'&' if '?' in location else '?'}digest={body.blob['digest']}"
        self._call("PUT", location, body, "application/octet-stream")

    def put_manifest(self, archive: OciArchive) -> None:
        path, digest = f"manifests/{self._image.tag}", archive.entry["digest"]
        answer = self._call("PUT", path, archive.manifest_bytes, archive.entry["mediaType"])
        if (stored := answer.headers.get("Docker-Content-Digest", digest)) != digest:
            raise PublishError(f"{self._image.registry} stored the image as {stored}, not {digest}")

    def _call(
        self, method: str, path: str, data: Any = None, kind: str = "", also: int = 0
    ) -> requests.Response:
        url = urljoin(self._base, path)
        answer = self._send(method, url, data, kind)
        if answer.status_code == 401 and self._is_ours(answer.url):  # at first, and on expiry
            self._authenticate(answer.headers.get("WWW-Authenticate", ""))
            answer = self._send(method, url, data, kind)
        if answer.status_code != also:
            self._require_success(answer)
        return answer

    def _is_ours(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._base)[:2]

    def _send(self, method: str, url: str, data: Any = None, kind: str = "") -> requests.Response:
        # An upload may be handed to a storage host, which gets no login.
        authorize = _sending(self._authorization if self._is_ours(url) else "")
        headers = {"Content-Type": kind} if kind else {}
        return self._session.request(
            method,
            url,
            data=data,
            headers=headers,
            auth=authorize,
            # The first limit also holds for each write of a body, and a busy registry stalls.
            timeout=TIMEOUT[1] if data else TIMEOUT,
        )

    def _authenticate(self, challenge: str) -> None:
        login = self._login
        pair = f"{login.get('username', '')}:{login.get('password', '')}".encode()
        basic = f"Basic {base64.b64encode(pair).decode()}" if login else ""
        asked = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer"):
            self._authorization = basic
            return
        realm = asked.get("realm", "")
        if not realm.startswith(("https://", f"{urlsplit(self._base).scheme}://")):
            raise PublishError(
                f"{self._image.registry} asks for your login in the clear, at {realm}"
            )
        query = {
            "service": asked.get("service", ""),
            "scope": f"repository:{self._image.repository}:{self._actions}",
        }
        options: dict[str, Any] = {"timeout": TIMEOUT}
        if token := login.get("identitytoken"):
            query |= {
                "grant_type": "refresh_token",
                "refresh_token": token,
                "client_id": "launcher",
            }
            answer = self._session.post(realm, data=query, **options)
        else:
            answer = self._session.get(realm, params=query, auth=_sending(basic), **options)
        self._require_success(answer)
        granted = answer.json()
        self._authorization = f"Bearer {granted.get('token') or granted.get('access_token')}"

    def _require_success(self, answer: requests.Response) -> None:
        if answer.ok:
            return
        said = " ".join(f"{answer.status_code} {answer.reason} {answer.text}".split())[:400]
        if answer.status_code >= 500 or answer.status_code == 429:
            raise requests.HTTPError(said)  # worth another try
        registry = self._image.registry
        if answer.status_code in (401, 403):
            who = (
                self._login.get("username", "your login") if self._login else "a push with no login"
            )
            raise PublishError(
                f"{registry} refused {who} for {self._image.repository}",
                detail=said,
                hint=f"docker login {registry}, or podman login; and check the project's name",
            )
        raise PublishError(f"{registry} refused the image", detail=said)
