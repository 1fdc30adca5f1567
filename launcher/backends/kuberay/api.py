"""Calls to one namespace of a Kubernetes API, whose refusals become errors that name the cause."""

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
from launcher.node.wire import CHUNK
from launcher.util.http import cause_of, is_untrusted
from launcher.util.progress import log
from launcher.util.retry import Retrying

Object = dict[str, Any]
GROUPS = {
    **dict.fromkeys(("configmaps", "secrets", "serviceaccounts", "pods", "events"), "v1"),
    "persistentvolumeclaims": "v1",
    "jobs": "batch/v1",
    **dict.fromkeys(("roles", "rolebindings"), "rbac.authorization.k8s.io/v1"),
    "rayclusters": "ray.io/v1",
    "routes": "route.openshift.io/v1",
    **dict.fromkeys(("httproutes", "gateways"), "gateway.networking.k8s.io/v1"),
    **dict.fromkeys(("localqueues", "workloads"), "kueue.x-k8s.io/v1beta1"),
}
_PING_SECONDS = 10
_TIMEOUT = urllib3.Timeout(connect=10, read=60)


class Api:
    def __init__(self, login: Login, namespace: str) -> None:
        self.login, self.namespace = login, namespace
        self._pool = RESTClientObject(login.settings).pool_manager
        self._has_worked = False
        self.retrying = Retrying(login.server, lambda: self._has_worked)

    @cached_property
    def user(self) -> str:
        """Who the server takes us for. Before Kubernetes 1.28, only OpenShift will say."""
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        if review := self.call("POST", path, {}, (403, 404)):
            return str(review["status"]["userInfo"].get("username", ""))
        found = self.call("GET", "/apis/user.openshift.io/v1/users/~", None, (403, 404))
        return str(found["metadata"]["name"]) if found else ""

    def get(self, kind: str, name: str) -> Object | None:
        return self.call("GET", self.path(kind, name), absent=(404,))

    def find(self, kind: str, namespace: str | None = None, **selectors: str) -> list[Object]:
        found = self.call("GET", self.path(kind, "", namespace), None, (404,), **selectors)
        return list(found["items"] or []) if found else []

    def peek(self, kind: str, namespace: str | None = None, **selectors: str) -> list[Object]:
        """As `find`, for what is only a help, and which many users may not list."""
        path = self.path(kind, "", namespace)
        found = self.call("GET", path, None, (403, 404), **selectors)
        return list(found["items"] or []) if found else []

    def create(self, body: Object, **options: str) -> Object | None:
        """None if the name is taken. A field that the server does not know is an error."""
        path = self.path(f"{body['kind'].lower()}s")
        return self.call("POST", path, body, absent=(409,), fieldValidation="Strict", **options)

    def patch(self, kind: str, name: str, change: Object | list[Object]) -> Object | None:
        """A list is a JSON patch, which can change one item of a list."""
        return self.call("PATCH", self.path(kind, name), change, absent=(404,))

    def delete(self, kind: str, name: str) -> None:
        self.call("DELETE", self.path(kind, name), absent=(404,), propagationPolicy="Background")

    def may(self, verb: str, resource: str) -> bool:
        kind, _, part = resource.partition("/")
        asked = {"namespace": self.namespace, "verb": verb, "resource": kind, "subresource": part}
        asked["group"] = GROUPS[kind].rpartition("/")[0]
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        answer = self.call("POST", path, {"spec": {"resourceAttributes": asked}})
        return bool(answer and answer["status"]["allowed"])

    def path(self, kind: str, name: str = "", namespace: str | None = None) -> str:
        """An empty `namespace` is all of them."""
        namespace = self.namespace if namespace is None else namespace
        group = "/api/v1" if GROUPS[kind] == "v1" else f"/apis/{GROUPS[kind]}"
        return f"{group}{namespace and f'/namespaces/{namespace}'}/{kind}/{name}".rstrip("/")

    def call(
        self,
        method: str,
        path: str,
        body: Object | list[Object] | None = None,
        absent: Container[int] = (),
        **query: str,
    ) -> Object | None:
        """None for a status in `absent`."""
        url = f"{self.login.server}{path}?{urlencode(query)}"
        answer = self.retrying.retry(lambda: self._send(method, url, body))
        if answer.status in absent:
            return None
        if answer.status >= 300:
            raise self._refusal(answer.status, answer.data)
        if method == "POST" and "dryRun" not in query:
            for warning in answer.headers.getlist("Warning"):
                log.warning("%s says: %s", self.login.server, warning.partition('"')[2][:-1])
        try:
            found: Object = json.loads(answer.data)
        except ValueError:
            raise AccessError(f"{self.login.server} is not a Kubernetes API", hint=LOG_IN) from None
        return found

    def forward(self, pod: str, port: int) -> socket.socket:
        """A connection to a pod's port. The library's own pump can block and can lose data."""
        url = f"{self.login.server}{self.path('pods', pod)}/portforward?ports={port}"
        headers = {**self.login.headers, "sec-websocket-protocol": "v4.channel.k8s.io"}
        try:
            stream = create_websocket(self.login.settings, re.sub("^http", "ws", url), headers)
        except websocket.WebSocketBadStatusException as error:
            if error.status_code in (401, 403):
                raise self._refusal(error.status_code, error.resp_body or b"") from None
            raise ConnectionError(f"the port-forward failed ({error.status_code})") from None
        except websocket.WebSocketException as error:
            raise ConnectionError(error) from None
        ours, theirs = socket.socketpair()
        threading.Thread(target=_pump, args=(stream, theirs), daemon=True).start()
        return ours

    def _send(self, method: str, url: str, body: Object | list[Object] | None) -> Any:
        patch = "json-patch" if isinstance(body, list) else "merge-patch"
        kind = f"application/{patch}+json" if method == "PATCH" else "application/json"
        headers = {**self.login.headers, "Content-Type": kind, "User-Agent": "launcher"}
        data = None if body is None else json.dumps(body).encode()
        failure = f"cannot reach {self.login.server}"
        try:
            answer = self._pool.request(
                method, url, body=data, headers=headers, timeout=_TIMEOUT, retries=False
            )
        except urllib3.exceptions.HTTPError as error:
            kind_of_error = AccessError if is_untrusted(error) else TransientError
            raise kind_of_error(failure, detail=cause_of(error), hint=LOG_IN) from None
        # A 500 to a POST is as likely a webhook that will fail again.
        if answer.status in (429, 502, 503, 504) or (answer.status == 500 and method != "POST"):
            raise TransientError(failure, detail=_message(answer.data))
        self._has_worked = True
        return answer

    def _refusal(self, status: int, data: bytes) -> LauncherError:
        said, server = _message(data), self.login.server
        if status == 401 or "system:anonymous" in said:
            return AccessError(f"your login to {server} has expired or is not valid", hint=LOG_IN)
        if status == 403 and re.search(r"cannot \w+ (resource|path)|attempting to grant", said):
            hint = f"ask for the `admin` role in {self.namespace}, or give another --namespace"
            return AccessError(f"you lack a right in {self.namespace}", detail=said, hint=hint)
        return RequestError(f"{server} refused the request ({status})", detail=said)


def _message(data: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(data)["message"])[:1500]
    return " ".join(data.decode(errors="replace").split())[:300]


def _pump(stream: Any, local: socket.socket) -> None:
    inward = threading.Thread(target=_pump_in, args=(stream, local), daemon=True)
    inward.start()
    with local, stream.sock as connection:
        _pump_out(stream, local)
        # TLS holds on to the descriptor's number, so it is closed only once nothing reads it.
        for each in (connection, local):
            with suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)
        inward.join()


def _pump_in(stream: Any, local: socket.socket) -> None:
    """Each frame begins with its channel: 0 for data, 1 for an error. The first names the port."""
    opened = set()
    with suppress(OSError, websocket.WebSocketException):
        while frame := stream.recv():
            if frame[0] not in opened:
                opened.add(frame[0])
            elif frame[0]:
                break
            else:
                local.sendall(frame[1:])
    with suppress(OSError):
        local.shutdown(socket.SHUT_RDWR)


def _pump_out(stream: Any, local: socket.socket) -> None:
    with suppress(OSError, websocket.WebSocketException):
        while True:
            # A load balancer before the API cuts a connection that is silent for a minute.
            if not select.select([local], [], [], _PING_SECONDS)[0]:
                stream.ping()
            elif chunk := local.recv(CHUNK):
                stream.send_binary(b"\0" + chunk)
            else:
                break
        stream.send_close()
