"""Finds the dashboard URL that OpenShift AI provides: a Route in 2.x, or a Gateway in 3.x."""

from __future__ import annotations

from collections.abc import Iterator

from launcher.backends.kuberay.api import Api
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.errors import AccessError
from launcher.jobs.endpoint import Endpoint
from launcher.util.progress import log

_PLATFORM_NAMESPACES = ("redhat-ods-applications", "opendatahub")


def working_route(store: ConfigMapStore) -> Endpoint | None:
    """Returns the dashboard behind a Route or a Gateway, or None if a port-forward is needed."""
    if not store.placement.open_dashboard:
        return None
    api = store.api
    if not (url := store.placement.route or next(_dashboard_urls(api, store.plan.name), "")):
        return None
    endpoint = Endpoint(url, api.login.token, store.secrets().token, "your OpenShift login")
    try:
        endpoint.connect()
    except AccessError as error:
        log.info("%s; using a port-forward", error.message)
        return None
    log.info("Using %s", url)
    return endpoint


def _dashboard_urls(api: Api, name: str) -> Iterator[str]:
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
    api: Api, route: dict[str, list[dict[str, str]]], route_namespace: str
) -> Iterator[str]:
    hosts = [str(host) for host in route.get("hostnames", [])]
    for parent in route.get("parentRefs", []):
        namespace = parent.get("namespace", route_namespace)
        selector = f"metadata.name={parent['name']}"
        for gateway in api.find_if_allowed("gateways", namespace, fieldSelector=selector):
            hosts += [each.get("hostname", "") for each in gateway["spec"].get("listeners", [])]
        for openshift_route in api.find_if_allowed("routes", namespace, fieldSelector=selector):
            hosts.append(openshift_route["spec"].get("host", ""))
    return (host for host in hosts if host and "*" not in host)
