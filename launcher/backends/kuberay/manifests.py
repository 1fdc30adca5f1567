"""Renders a plan as Kubernetes objects. Every function here is pure.

The timer, a Job with no pods, owns all that the cluster needs. When the head deletes it, or its
deadline passes, Kubernetes removes the rest. The record has no owner, and stays until `down`.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.backends.kuberay.patching import patched
from launcher.config.plan import KubePlan, Mount, Plan, Share
from launcher.node.pod_layout import HOME, INPUTS, PORTS
from launcher.util.files import encode_json

Object = dict[str, Any]
CLUSTER_LABEL, STEM_LABEL, PART_LABEL = "launcher/cluster", "launcher/id", "launcher/part"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
RECORD_SUFFIXES = ("", "-logs", "-results")
PIECE = 900_000  # a Secret holds 1 MiB
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    # No user or group: OpenShift assigns both, and the image names a user for everywhere else.
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


@dataclass(frozen=True)
class Extras:
    """What goes into the objects, and need not be kept with the plan."""

    agent: bytes
    secrets: Mapping[str, Any]
    deadline: int
    gpu_resource: str
    workdir: Sequence[bytes] = ()
    user_secrets: Sequence[str] = ()
    service_account: str = ""
    patches: Sequence[Object] = field(default_factory=list)


def record(plan: Plan) -> list[Object]:
    first, *others = (_object(plan, "v1", "ConfigMap", suffix) for suffix in RECORD_SUFFIXES)
    first["metadata"]["labels"][PART_LABEL] = "record"
    return [first | {"data": {"plan.json": encode_json(plan).decode()}}, *others]


def timer(plan: Plan, extras: Extras) -> Object:
    unused = {"name": "unused", "image": _kube(plan).image, "securityContext": _RESTRICTED}
    return _object(plan, "batch/v1", "Job") | {
        "spec": {
            "parallelism": 0,
            "activeDeadlineSeconds": extras.deadline,
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": {"restartPolicy": "Never", "containers": [unused]}},
        }
    }


def supports(plan: Plan, extras: Extras) -> list[Object]:
    """The pods' inputs, and the account with which the head writes the record and ends itself."""
    stem, rbac = _kube(plan).stem, "rbac.authorization.k8s.io"
    inputs = {
        "agent.pyz": extras.agent,
        "plan.json": encode_json(plan),
        "secrets.json": encode_json(extras.secrets),
        "token": extras.secrets["token"].encode(),
    }
    rules = [
        ("", "configmaps", [stem + suffix for suffix in RECORD_SUFFIXES], ["get", "patch"]),
        ("batch", "jobs", [stem], ["get", "patch", "delete"]),
    ]
    keys = ("apiGroups", "resources", "resourceNames", "verbs")
    # A Secret, and not the pod's own account, which the user or OpenShift AI may have chosen.
    token: Object = _object(plan, "v1", "Secret", "-api") | {
        "type": "kubernetes.io/service-account-token"
    }
    token["metadata"]["annotations"] = {"kubernetes.io/service-account.name": stem}
    return [
        _object(plan, "v1", "ServiceAccount"),
        token,
        _object(plan, f"{rbac}/v1", "Role")
        | {"rules": [dict(zip(keys, ([g], [r], n, v), strict=True)) for g, r, n, v in rules]},
        _object(plan, f"{rbac}/v1", "RoleBinding")
        | {
            "roleRef": {"apiGroup": rbac, "kind": "Role", "name": stem},
            "subjects": [{"kind": "ServiceAccount", "name": stem}],
        },
        _secret(plan, "", inputs),
        *(_secret(plan, f"-{n}", {f"workdir.{n:03}": p}) for n, p in enumerate(extras.workdir)),
    ]


def ray_cluster(plan: Plan, extras: Extras) -> Object:
    asked, count = plan.resources, plan.resources.nodes - 1
    each = Share(asked.cpus, asked.gpus, asked.memory)
    head = {"rayStartParams": {}, "template": _pod(plan, extras, "head", asked.head or each)}
    workers = {
        "groupName": "workers",
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), count),
        "rayStartParams": {},
        "template": _pod(plan, extras, "worker", each),
    }
    cluster = _object(plan, "ray.io/v1", "RayCluster")
    # The agent starts Ray, as on every site. The operator's own `ray start` would call out.
    cluster["metadata"] |= {
        "name": plan.name,
        "annotations": {"ray.io/overwrite-container-cmd": "true"},
    }
    cluster["metadata"]["labels"] |= {QUEUE_LABEL: asked.partition} if asked.partition else {}
    return cluster | {"spec": {"headGroupSpec": head, "workerGroupSpecs": [workers]}}


def owned_by(owner: Object, body: Object) -> Object:
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return body | {"metadata": body["metadata"] | {"ownerReferences": [reference]}}


def _pod(plan: Plan, extras: Extras, role: str, share: Share) -> Object:
    stem = _kube(plan).stem
    amounts = {"cpu": str(share.cpus), "memory": f"{-(-share.memory >> 20)}Mi"}
    amounts |= {extras.gpu_resource: str(share.gpus)} if share.gpus else {}
    variables: list[Object] = [
        {"name": "LAUNCHER_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        # By variables and not `authOptions`, which operators before 1.5.1 do not have.
        {"name": "RAY_AUTH_MODE", "value": "token" if plan.auth else "disabled"},
    ]
    if plan.auth:
        token = {"secretKeyRef": {"name": stem, "key": "token"}}
        variables.append({"name": "RAY_AUTH_TOKEN", "valueFrom": token})
    if not share.gpus:  # or NVIDIA's runtime would show it every GPU of its node
        variables.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})

    secrets = [stem, *(f"{stem}-{n}" for n in range(len(extras.workdir)))]
    volumes: dict[str, tuple[Object, Object]] = {
        "launcher": ({"mountPath": str(HOME)}, {"emptyDir": {}}),
        "tmp": ({"mountPath": "/tmp"}, {"emptyDir": {}}),
        "launcher-inputs": (
            {"mountPath": str(INPUTS / "inputs"), "readOnly": True},
            {"projected": {"sources": [{"secret": {"name": name}} for name in secrets]}},
        ),
    }
    if role == "head":
        place = {"mountPath": str(INPUTS / "api"), "readOnly": True}
        volumes["launcher-api"] = (place, {"secret": {"secretName": f"{stem}-api"}})
    mounts = [{"name": name, **place} for name, (place, _) in volumes.items()]
    sources = {name: source for name, (_, source) in volumes.items()}
    # A claim that a pod names twice can hang it, so each source is one volume.
    own = {source: f"mount-{n}" for n, source in enumerate({m.source: 0 for m in plan.mounts})}
    for mount in plan.mounts:
        name = own[mount.source]
        mounts.append({"name": name, "mountPath": mount.target, "readOnly": mount.read_only})
        sources[name] = _volume(mount)

    container: Object = {
        "name": "ray",
        "image": _kube(plan).image,
        # Through bash, which activates the image's environment.
        "command": ["/bin/bash", "-c", f"exec python -I {INPUTS}/inputs/agent.pyz {role}-pod"],
        "env": variables,
        "envFrom": [{"secretRef": {"name": name}} for name in extras.user_secrets],
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": _RESTRICTED,
        "volumeMounts": mounts,
    }
    if role == "head":  # they become the ports of its Service
        named = {"gcs-server": PORTS.gcs, "dashboard": PORTS.dashboard, "launcher": PORTS.agent}
        container["ports"] = [{"name": name, "containerPort": n} for name, n in named.items()]
    spec: Object = {
        "containers": [container],
        "volumes": [{"name": name, **source} for name, source in sources.items()],
        "enableServiceLinks": False,
        # KubeRay's init container ignores SIGTERM, and holds a worker's GPUs for this long.
        "terminationGracePeriodSeconds": 30 if role == "head" else 8,
    }
    spec |= {"serviceAccountName": extras.service_account} if extras.service_account else {}
    template = {"metadata": {"labels": _labels(plan)}, "spec": spec}
    for patch in extras.patches:
        template = patched(template, patch)
    return template


def _volume(mount: Mount) -> Object:
    kind, _, name = mount.source.partition(":")
    return {
        "pvc": {"persistentVolumeClaim": {"claimName": name}},
        "secret": {"secret": {"secretName": name}},
        "configmap": {"configMap": {"name": name}},
    }[kind]


def _secret(plan: Plan, suffix: str, files: Mapping[str, bytes]) -> Object:
    data = {name: base64.b64encode(contents).decode() for name, contents in files.items()}
    return _object(plan, "v1", "Secret", suffix) | {"immutable": True, "data": data}


def _object(plan: Plan, version: str, kind: str, suffix: str = "") -> Object:
    kube = _kube(plan)
    metadata = {"name": kube.stem + suffix, "namespace": kube.namespace, "labels": _labels(plan)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata}


def _labels(plan: Plan) -> dict[str, str]:
    ours = {CLUSTER_LABEL: plan.name, STEM_LABEL: _kube(plan).stem}
    return {"app.kubernetes.io/managed-by": "launcher", **ours}


def _kube(plan: Plan) -> KubePlan:
    assert plan.kube
    return plan.kube
