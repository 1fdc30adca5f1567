"""A stand-in for the API server, behind launcher's own client."""

import itertools
import json
from datetime import datetime, timezone
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from launcher.backends.kuberay.api import Api
from launcher.util.retry import Retrying

SERVER = "https://simulated"


def timestamp(moment):
    return datetime.fromtimestamp(int(moment), timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


class Server:
    """`cluster` hears of each change before it is made, and acts as the controllers would."""

    def __init__(self, world, cluster):
        self._world, self._cluster = world, cluster
        self.objects = {}  # by kind and name
        self._versions = itertools.count(1)

    def send(self, method, url, body):
        """Returns the status and the JSON of the answer."""
        self._world.lag()
        parts = urlsplit(url)
        kind, _, name = parts.path.partition("/namespaces/sim/")[2].partition("/")
        query = dict(parse_qsl(parts.query))
        status, answer = getattr(self, f"_{method.lower()}")(kind, name, query, _copy(body))
        text = json.dumps(answer).encode()
        self._world.lag()
        return status, text

    def add(self, kind, body):
        version = str(next(self._versions))
        body["metadata"] |= {"uid": version, "resourceVersion": version, "generation": 1}
        body["metadata"]["creationTimestamp"] = timestamp(self._world.now)
        self.objects[kind, body["metadata"]["name"]] = body
        self._world.changed()

    def of_kind(self, kind):
        return [body for (each, _), body in self.objects.items() if each == kind]

    def _get(self, kind, name, query, body):
        if name:
            return (200, self.objects[kind, name]) if (kind, name) in self.objects else (404, {})
        wanted = [each.partition("=") for each in query.get("labelSelector", "").split(",") if each]

        def matches(labels):
            return all(key in labels and value in ("", labels[key]) for key, _, value in wanted)

        items = [each for each in self.of_kind(kind) if matches(each["metadata"]["labels"])]
        return 200, {"items": items}

    def _post(self, kind, name, query, body):
        if (kind, body["metadata"]["name"]) in self.objects:
            return 409, {}
        self.add(kind, body)
        self._cluster.on_create(kind, body)
        return 201, body

    def _patch(self, kind, name, query, change):
        body = self.objects.get((kind, name))
        if not body:
            return 404, {}
        if isinstance(change, list):
            for step in change:
                if step["op"] == "test":
                    if body["metadata"][step["path"].removeprefix("/metadata/")] != step["value"]:
                        return 422, {"message": "the server rejected our request"}
                    continue
                *_, index, key = step["path"].split("/")
                body["spec"]["workerGroupSpecs"][int(index)][key] = step["value"]
            body["metadata"]["generation"] += 1
            self._world.note("changes the replicas", "adding")
        else:
            version = change.pop("metadata", {}).get("resourceVersion")
            if version not in (None, body["metadata"]["resourceVersion"]):
                return 409, {"message": "the object has been modified"}
            self._cluster.on_patch(kind, body, change)
            for key, values in change.items():
                merged = {**body.get(key, {}), **values}
                body[key] = {each: value for each, value in merged.items() if value is not None}
        body["metadata"]["resourceVersion"] = str(next(self._versions))
        self._world.changed()
        return 200, body

    def _delete(self, kind, name, query, body):
        if (kind, name) not in self.objects:
            return 404, {}
        self._cluster.on_delete(kind, self.objects[kind, name], "gracePeriodSeconds" in query)
        return 200, {}


class SimulatedApi(Api):
    user = "me"
    _kueue_version = "kueue.x-k8s.io/v1beta1"

    def __init__(self, server):
        self.login = SimpleNamespace(server=SERVER, context="")
        self.namespace = "sim"
        self.retrying = Retrying(SERVER, lambda: True)
        self._server = server

    def _send(self, method, url, body):
        status, data = self._server.send(method, url, body)
        return SimpleNamespace(
            status=status, data=data, headers=SimpleNamespace(getlist=lambda _: ())
        )


def _copy(body):
    return body and json.loads(json.dumps(body))
