"""A stand-in for Kueue, with quota for everything. It follows what Kueue 0.19 did on this bed."""

from kube.api import beside

QUEUE = "kueue.x-k8s.io/queue-name"
ADMITTED = "bed.test/admitted-workers"
_POLICY = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": "kueue"}}
# Kueue takes launcher's timer too, as a workload of no pods.
_RULE = {"apiGroups": ["ray.io", "batch"], "apiVersions": ["v1"]}
_RULE["resources"] = ["rayclusters", "jobs"]
_DEFAULT = f"""Object{{
  metadata: Object.metadata{{labels: {{"{QUEUE}": "default"}}}}, spec: Object.spec{{suspend: true}}
}}"""
# Kueue's webhook, in a namespace that has a LocalQueue named `default`.
DEFAULT_QUEUE = [
    _POLICY
    | {
        "kind": "MutatingAdmissionPolicy",
        "spec": {
            "matchConstraints": {"resourceRules": [_RULE | {"operations": ["CREATE"]}]},
            "reinvocationPolicy": "Never",
            "mutations": [
                {"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": _DEFAULT}}
            ],
        },
    },
    _POLICY | {"kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": "kueue"}},
]
_SCHEMA = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
# The kind Workload in Kueue's newer API alone, with no schema, and a role like Kueue's for it.
WORKLOADS = [
    {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "workloads.kueue.x-k8s.io"},
        "spec": {
            "group": "kueue.x-k8s.io",
            "scope": "Namespaced",
            "names": {"plural": "workloads", "kind": "Workload"},
            "versions": [{"name": "v1beta2", "served": True, "storage": True, "schema": _SCHEMA}],
        },
    },
    {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {
            "name": "workload-viewer",
            "labels": {"rbac.authorization.k8s.io/aggregate-to-view": "true"},
        },
        "rules": [{"apiGroups": ["kueue.x-k8s.io"], "resources": ["workloads"], "verbs": ["list"]}],
    },
]


def workload(owner, conditions, checks=()):
    """The Workload for the object `owner`. Each condition is a type, a status and a message."""
    metadata = {"name": f"of-{owner['metadata']['name']}"}
    metadata["labels"] = {"kueue.x-k8s.io/job-uid": owner["metadata"]["uid"]}
    keys = ("type", "status", "message")
    status = {"conditions": [dict(zip(keys, each, strict=True)) for each in conditions]}
    status["admissionChecks"] = list(checks)
    kind = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload"}
    return kind | {"metadata": metadata, "status": status}


async def reconcile(api, cluster):
    """Admits a suspended cluster. One whose size then changes is suspended, and admitted anew."""
    metadata, spec = cluster["metadata"], cluster["spec"]
    if QUEUE not in metadata.get("labels", {}):
        return
    timer = (
        f"/apis/batch/v1/namespaces/{metadata['namespace']}/jobs/"
        + metadata["ownerReferences"][0]["name"]
    )
    await api.call(
        "PATCH", timer, {"spec": {"suspend": False}}, kind="merge-patch+json", unless=[404]
    )
    workers = str([group["replicas"] for group in spec["workerGroupSpecs"]])
    if spec.get("suspend"):
        if await api.items(
            beside(cluster, f"pods?labelSelector=ray.io/cluster={metadata['name']}")
        ):
            return
        change = {"metadata": {"annotations": {ADMITTED: workers}}, "spec": {"suspend": False}}
    elif metadata["annotations"].get(ADMITTED) != workers:
        change = {"spec": {"suspend": True}}
    else:
        return
    path = f"/apis/ray.io/v1/namespaces/{metadata['namespace']}/rayclusters/{metadata['name']}"
    await api.call("PATCH", path, change, kind="merge-patch+json", unless=[404])
