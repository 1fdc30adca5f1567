"""A client for the Kubernetes API, which turns a refusal into an error that names the cause."""

from __future__ import annotations

import json
import re
import select
import socket
import threading
from collections.abc import Container
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

import urllib3
import websocket
from kubernetes.client.rest import RESTClientObject
from kubernetes.stream.ws_client import create_websocket

from launcher.backends.kuberay.login import LOG_IN, Login
from launcher.errors import AccessError, LauncherError, RequestError, TransientError
from launcher.node.protocol.wire import CHUNK
from launcher.util.http import cause_of, is_untrusted
from launcher.util.progress import log
from launcher.util.retry import Retrying

Object = dict[str, Any]
_KUEUE = "kueue.x-k8s.io/v1beta1"
GROUPS = {
    "configmaps": "v1",
    "secrets": "v1",
    "serviceaccounts": "v1",
    "pods": "v1",
    "events": "v1",
    "persistentvolumeclaims": "v1",
    "jobs": "batch/v1",
    "roles": "rbac.authorization.k8s.io/v1",
    "rolebindings": "rbac.authorization.k8s.io/v1",
    "rayclusters": "ray.io/v1",
    "routes": "route.openshift.io/v1",
    "httproutes": "gateway.networking.k8s.io/v1",
    "gateways": "gateway.networking.k8s.io/v1",
    "localqueues": _KUEUE,
    "workloads": _KUEUE,
}
_PING_SECONDS = 10
_TIMEOUT = urllib3.Timeout(connect=10, read=60)


class Api:
    """Calls the API in one namespace, and retries while the connection is down.

    A `kind` is a plural resource name from GROUPS. Calls raise AccessError if the server is
    unreachable or denies access, and RequestError if it rejects the request.
    """

    def __init__(self, login: Login, namespace: str) -> None:
        self.login = login
        self.namespace = namespace
        self._pool = RESTClientObject(login.settings).pool_manager
        self._has_worked = False
        self.retrying = Retrying(login.server, lambda: self._has_worked)

    @cached_property
    def user(self) -> str:
        """The user's name. Before Kubernetes 1.28 it is empty, except on OpenShift."""
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        review = self.call("POST", path, {}, absent=(403, 404))
        if review:
            return str(review["status"]["userInfo"].get("username", ""))
        found = self.call("GET", "/apis/user.openshift.io/v1/users/~", absent=(403, 404))
        return str(found["metadata"]["name"]) if found else ""

    @cached_property
    def _kueue_version(self) -> str:
        """Kueue's API is still in beta, and a server may have only its older or its newer form."""
        found = self.call("GET", f"/apis/{_KUEUE.partition('/')[0]}", absent=(403, 404))
        return str(found["preferredVersion"]["groupVersion"]) if found else _KUEUE

    def get(self, kind: str, name: str) -> Object | None:
        """Returns an object, or None if it does not exist."""
        return self.call("GET", self.path(kind, name), absent=(404,))

    def find(self, kind: str, namespace: str | None = None, **selectors: str) -> list[Object]:
        """Lists the objects that match `selectors`. A kind that is not installed has none."""
        return self._list(kind, namespace, (404,), selectors)

    def find_if_allowed(
        self, kind: str, namespace: str | None = None, **selectors: str
    ) -> list[Object]:
        """Lists objects as `find` does, but returns none if the user may not list them."""
        return self._list(kind, namespace, (403, 404), selectors)

    def create(self, body: Object, **options: str) -> Object | None:
        """Creates an object, or returns None if its name is taken. Unknown fields are errors."""
        path = self.path(f"{body['kind'].lower()}s")
        return self.call("POST", path, body, absent=(409,), fieldValidation="Strict", **options)

    def patch(self, kind: str, name: str, change: Object | list[Object]) -> Object | None:
        """Applies a merge patch, or a JSON patch if it is a list. Returns None for no object."""
        return self.call("PATCH", self.path(kind, name), change, absent=(404,))

    def patch_if_unchanged(self, kind: str, name: str, change: Object) -> bool:
        """Returns False if the object is gone, or no longer has the version that `change` names."""
        return bool(self.call("PATCH", self.path(kind, name), change, absent=(404, 409)))

    def delete(self, kind: str, name: str, **options: str) -> None:
        """Deletes an object if it exists, without waiting for its dependents."""
        path = self.path(kind, name)
        self.call("DELETE", path, None, (404,), propagationPolicy="Background", **options)

    def is_allowed(self, verb: str, resource: str) -> bool:
        """Returns whether RBAC lets the user do `verb` on a resource such as `pods/log`."""
        kind, _, subresource = resource.partition("/")
        attributes = {
            "namespace": self.namespace,
            "verb": verb,
            "resource": kind,
            "subresource": subresource,
            "group": GROUPS[kind].rpartition("/")[0],
        }
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        response = self.call("POST", path, {"spec": {"resourceAttributes": attributes}})
        return bool(response and response["status"]["allowed"])

    def path(self, kind: str, name: str = "", namespace: str | None = None) -> str:
        """Returns the URL path of an object or a collection. An empty `namespace` means all."""
        namespace = self.namespace if namespace is None else namespace
        version = self._kueue_version if GROUPS[kind] == _KUEUE else GROUPS[kind]
        group = "/api/v1" if version == "v1" else f"/apis/{version}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{group}{scope}/{kind}/{name}".rstrip("/")

    def call(
        self,
        method: str,
        path: str,
        body: Object | list[Object] | None = None,
        absent: Container[int] = (),
        **query: str,
    ) -> Object | None:
        """Sends a request, and returns its JSON response, or None for a status in `absent`."""
        url = f"{self.login.server}{path}?{urlencode(query)}"
        response = self.retrying.retry(lambda: self._send(method, url, body))
        if response.status in absent:
            return None
        if response.status >= 300:
            raise self._error_for(response.status, response.data)
        if method == "POST" and "dryRun" not in query:
            for warning in response.headers.getlist("Warning"):
                log.warning("%s says: %s", self.login.server, warning.partition('"')[2][:-1])
        try:
            found: Object = json.loads(response.data)
        except ValueError:
            raise AccessError(f"{self.login.server} is not a Kubernetes API", hint=LOG_IN) from None
        return found

    def forward(self, pod: str, port: int) -> socket.socket:
        """Opens a port-forward to a pod. The library's own relay can block and lose data."""
        url = f"{self.login.server}{self.path('pods', pod)}/portforward?ports={port}"
        headers = {**self.login.headers, "sec-websocket-protocol": "v4.channel.k8s.io"}
        try:
            stream = create_websocket(self.login.settings, re.sub("^http", "ws", url), headers)
        except websocket.WebSocketBadStatusException as error:
            if error.status_code in (401, 403):
                raise self._error_for(error.status_code, error.resp_body or b"") from None
            raise ConnectionError(f"the port-forward failed ({error.status_code})") from None
        except websocket.WebSocketException as error:
            raise ConnectionError(error) from None
        ours, theirs = socket.socketpair()
        threading.Thread(target=_relay, args=(stream, theirs), daemon=True).start()
        return ours

    def _list(
        self, kind: str, namespace: str | None, absent: Container[int], selectors: dict[str, str]
    ) -> list[Object]:
        found = self.call("GET", self.path(kind, "", namespace), None, absent, **selectors)
        return list(found["items"] or []) if found else []

    def _send(self, method: str, url: str, body: Object | list[Object] | None) -> Any:
        patch = "json-patch" if isinstance(body, list) else "merge-patch"
        content_type = f"application/{patch}+json" if method == "PATCH" else "application/json"
        headers = {**self.login.headers, "Content-Type": content_type, "User-Agent": "launcher"}
        data = None if body is None else json.dumps(body).encode()
        failure = f"cannot reach {self.login.server}"
        try:
            response = self._pool.request(
                method, url, body=data, headers=headers, timeout=_TIMEOUT, retries=False
            )
        except urllib3.exceptions.HTTPError as error:
            error_type = AccessError if is_untrusted(error) else TransientError
            raise error_type(failure, detail=cause_of(error), hint=LOG_IN) from None
        # A 500 for a POST often comes from an admission webhook, which would fail again.
        if response.status in (429, 502, 503, 504) or (response.status == 500 and method != "POST"):
            raise TransientError(failure, detail=_error_message(response.data))
        self._has_worked = True
        return response

    def _error_for(self, status: int, data: bytes) -> LauncherError:
        message = _error_message(data)
        server = self.login.server
        if status == 401 or "system:anonymous" in message:
            return AccessError(f"your login to {server} has expired or is not valid", hint=LOG_IN)
        if status == 403 and re.search(r"cannot \w+ (resource|path)|attempting to grant", message):
            hint = f"ask for the `edit` role in {self.namespace}, or give another --namespace"
            return AccessError(f"you lack a right in {self.namespace}", detail=message, hint=hint)
        return RequestError(f"{server} refused the request ({status})", detail=message)


def _error_message(data: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(data)["message"])[:1500]
    return " ".join(data.decode(errors="replace").split())[:300]


def _relay(stream: Any, local: socket.socket) -> None:
    """Copies between a port-forward's WebSocket and a local socket until either closes."""
    receiver = threading.Thread(target=_copy_from_pod, args=(stream, local), daemon=True)
    receiver.start()
    with local, stream.sock as connection:
        _copy_to_pod(stream, local)
        # TLS keeps using the descriptor's number, so close it only after the receiver has stopped.
        for each in (connection, local):
            with suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)
        receiver.join()


def _copy_from_pod(stream: Any, local: socket.socket) -> None:
    """Copies the pod's data to the local socket.

    A frame begins with its channel, which is 0 for data and 1 for errors. The first frame of each
    channel only names the port.
    """
    opened = set()
    with suppress(OSError, websocket.WebSocketException):
        while frame := stream.recv():
            channel = frame[0]
            if channel not in opened:
                opened.add(channel)
            elif channel != 0:
                break
            else:
                local.sendall(frame[1:])
    with suppress(OSError):
        local.shutdown(socket.SHUT_RDWR)


def _copy_to_pod(stream: Any, local: socket.socket) -> None:
    with suppress(OSError, websocket.WebSocketException):
        while True:
            # A load balancer in front of the API drops a connection that is idle for a minute.
            if not select.select([local], [], [], _PING_SECONDS)[0]:
                stream.ping()
                continue
            chunk = local.recv(CHUNK)
            if not chunk:
                break
            stream.send_binary(b"\0" + chunk)
        stream.send_close()
