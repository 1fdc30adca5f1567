"""OpenShift AI's own way to a cluster's dashboard: a Route in 2.x, a Gateway in 3.x."""

from __future__ import annotations

from collections.abc import Iterator

from launcher.backends.kuberay.api import Api
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.errors import AccessError
from launcher.jobs.endpoint import Endpoint
from launcher.util.progress import log

_PLATFORM_NAMESPACES = ("redhat-ods-applications", "opendatahub")


def working_route(store: ConfigMapStore) -> Endpoint | None:
    """The dashboard behind a Route or a Gateway. It is None if a port-forward must be used."""
    if not store.placement.open_dashboard:
        return None
    api = store.api
    if not (url := store.placement.route or next(_found(api, store.plan.name), "")):
        return None
    endpoint = Endpoint(url, api.login.token, store.secrets().token, "your OpenShift login")
    try:
        endpoint.connect()
    except AccessError as error:
        log.info("%s; using a port-forward", error.message)
        return None
    log.info("Using %s", url)
    return endpoint


def _found(api: Api, name: str) -> Iterator[str]:
    selector = f"ray.io/cluster-name={name},ray.io/cluster-namespace={api.namespace}"
    for namespace in ("", api.namespace, *_PLATFORM_NAMESPACES):
        for route in api.find_if_allowed("httproutes", namespace, labelSelector=selector):
            for host in _hosts_of_gateways(api, route["spec"], route["metadata"]["namespace"]):
                yield f"https://{host}/ray/{api.namespace}/{name}"
    for route in api.find_if_allowed("routes", fieldSelector=f"metadata.name=ray-dashboard-{name}"):
        # Without TLS, both tokens would travel in the clear.
        if route["spec"].get("host") and route["spec"].get("tls"):
            yield f"https://{route['spec']['host']}"


def _hosts_of_gateways(
    api: Api, route: dict[str, list[dict[str, str]]], home: str
) -> Iterator[str]:
    hosts = [str(host) for host in route.get("hostnames", [])]
    for parent in route.get("parentRefs", []):
        namespace, named = parent.get("namespace", home), f"metadata.name={parent['name']}"
        for gateway in api.find_if_allowed("gateways", namespace, fieldSelector=named):
            hosts += [each.get("hostname", "") for each in gateway["spec"].get("listeners", [])]
        hosts += [
            r["spec"].get("host", "")
            for r in api.find_if_allowed("routes", namespace, fieldSelector=named)
        ]
    return (host for host in hosts if host and "*" not in host)
