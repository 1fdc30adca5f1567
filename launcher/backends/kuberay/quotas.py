"""Compares the pods that a cluster starts with to its namespace's ResourceQuotas."""

from __future__ import annotations

from collections import defaultdict
from decimal import Decimal
from typing import NamedTuple

from kubernetes.utils import parse_quantity

from launcher.backends.kuberay.api import Api, Object
from launcher.backends.kuberay.manifests import pod_templates
from launcher.errors import RequestError
from launcher.util.units import show_size

# A quota counts any other resource, such as a GPU, only as `requests.NAME`.
_STANDARD_RESOURCES = ("cpu", "memory", "ephemeral-storage")


class QuotaLimit(NamedTuple):
    """One limit of one quota, and how much of it the cluster needs."""

    quota: str
    resource: str
    hard: Decimal
    left: Decimal
    needed: Decimal

    def __str__(self) -> str:
        return (
            f"{self.quota} has {self._show(self.left)} of {self._show(self.hard)} {self.resource} "
            f"left, and the cluster takes {self._show(self.needed)}"
        )

    def _show(self, amount: Decimal) -> str:
        is_size = self.resource.endswith(("memory", "storage"))
        return show_size(int(amount)) if is_size else f"{float(amount):g}"


def require_quota(api: Api, ray_cluster: Object) -> list[QuotaLimit] | None:
    """Raises RequestError if a quota could not hold the cluster even with nothing else in it.

    Returns the limits that apply to the cluster, or None if the user may not list the quotas.
    """
    listed = api.call("GET", f"/api/v1/namespaces/{api.namespace}/resourcequotas", absent=(403,))
    if listed is None:
        return None
    needed = _total_use(ray_cluster)
    limits = [limit for quota in listed["items"] or [] for limit in _limits_of(quota, needed)]
    for limit in limits:
        if limit.needed > limit.hard:
            raise RequestError(
                f"a quota of the namespace {api.namespace} can never hold this cluster",
                detail=str(limit),
                hint="fewer --nodes, smaller nodes, or a larger quota",
            )
    return limits


def _limits_of(quota: Object, needed: dict[str, Decimal]) -> list[QuotaLimit]:
    spec = quota["spec"]
    if spec.get("scopes") or spec.get("scopeSelector"):
        return []  # only the server knows which pods such a quota counts
    used = quota.get("status", {}).get("used", {})
    limits = []
    for resource, amount in spec.get("hard", {}).items():
        if needed.get(resource):
            hard = parse_quantity(amount)
            left = hard - parse_quantity(used.get(resource, 0))
            name = quota["metadata"]["name"]
            limits.append(QuotaLimit(name, resource, hard, left, needed[resource]))
    return limits


def _total_use(ray_cluster: Object) -> dict[str, Decimal]:
    """Returns what the cluster's pods take, under each name by which a quota can limit it."""
    total: dict[str, Decimal] = defaultdict(Decimal)
    for template, count in pod_templates(ray_cluster):
        total["pods"] += count
        total["count/pods"] += count
        for container in template["spec"]["containers"]:
            for name, amount in _use_of(container).items():
                total[name] += count * parse_quantity(amount)
    return total


def _use_of(container: Object) -> dict[str, str]:
    resources = container.get("resources", {})
    limits = resources.get("limits", {})
    requests = limits | resources.get("requests", {})  # a request defaults to its limit
    use = {f"requests.{name}": amount for name, amount in requests.items()}
    for name in _STANDARD_RESOURCES:
        use[name] = requests.get(name, 0)
        use[f"limits.{name}"] = limits.get(name, 0)
    return use
