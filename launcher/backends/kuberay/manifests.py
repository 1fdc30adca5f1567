"""Renders a plan as Kubernetes objects. Every function here is pure.

The "timer" is a Kubernetes Job with no pods, and it owns every object that the cluster needs. When
the head deletes it or its deadline passes, Kubernetes garbage-collects those objects. The
ConfigMaps have no owner, so they stay until `down`.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from launcher.backends.kuberay.patching import apply_patch
from launcher.backends.kuberay.placement import placement_of
from launcher.config.plan import Mount, NodeGroup, NodeShape, Plan
from launcher.config.platform import ACCELERATORS
from launcher.node.pod_layout import HOME, INPUTS, PORTS
from launcher.state.model import Secrets
from launcher.util.files import encode_json
from launcher.util.units import MIB, ceil_div

Object = dict[str, Any]
OBJECT_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
CLUSTER_LABEL = "launcher/cluster"
ID_LABEL = "launcher/id"
PART_LABEL = "launcher/part"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
ROLE_LABEL = "ray.io/node-type"
RECORD_SUFFIXES = ("", "-logs", "-results")
SECRET_CAPACITY = 900_000  # a Secret holds 1 MiB
_RBAC = "rbac.authorization.k8s.io"
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    # No user or group: OpenShift assigns both, and the image names a user for everywhere else.
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


@dataclass(frozen=True)
class PodInputs:
    """What goes into the objects besides the plan."""

    agent: bytes
    secrets: Secrets
    deadline: int  # the seconds after which a cluster whose head never started is removed
    gpu_resource: str
    workdir: Sequence[bytes] = ()
    user_secrets: Sequence[str] = ()
    service_account: str = ""
    patches: Sequence[Object] = ()


def config_maps(plan: Plan) -> list[Object]:
    """Returns the ConfigMaps for the cluster's state, its logs and its results."""
    first, *others = (_object(plan, "v1", "ConfigMap", suffix) for suffix in RECORD_SUFFIXES)
    first["metadata"]["labels"][PART_LABEL] = "record"
    first["data"] = {"plan.json": encode_json(plan).decode()}
    return [first, *others]


def timer(plan: Plan, inputs: PodInputs) -> Object:
    """Returns the Job that owns the cluster's objects, and deletes itself at the deadline."""
    unused = {"name": "unused", "image": placement_of(plan).image, "securityContext": _RESTRICTED}
    job = _object(plan, "batch/v1", "Job")
    job["spec"] = {
        "parallelism": 0,
        "activeDeadlineSeconds": inputs.deadline,
        "ttlSecondsAfterFinished": 0,
        "template": {"spec": {"restartPolicy": "Never", "containers": [unused]}},
    }
    return job


def supports(plan: Plan, inputs: PodInputs) -> list[Object]:
    """Returns the head's service account and role, and the Secrets that hold the pods' inputs."""
    prefix = placement_of(plan).resource_prefix
    # The head's token is a Secret, since the user or OpenShift AI may choose the pod's own account.
    token = _object(plan, "v1", "Secret", "-api")
    token["type"] = "kubernetes.io/service-account-token"
    token["metadata"]["annotations"] = {"kubernetes.io/service-account.name": prefix}

    # The head may write the cluster's state, and end the cluster by deleting the timer.
    role = _object(plan, f"{_RBAC}/v1", "Role")
    role["rules"] = [
        _rule("", "configmaps", [prefix + suffix for suffix in RECORD_SUFFIXES], ["get", "patch"]),
        _rule("batch", "jobs", [prefix], ["get", "patch", "delete"]),
    ]
    binding = _object(plan, f"{_RBAC}/v1", "RoleBinding")
    binding["roleRef"] = {"apiGroup": _RBAC, "kind": "Role", "name": prefix}
    binding["subjects"] = [{"kind": "ServiceAccount", "name": prefix}]

    files = {
        "agent.pyz": inputs.agent,
        "plan.json": encode_json(plan),
        "secrets.json": encode_json(inputs.secrets),
        "token": inputs.secrets.token.encode(),
    }
    secrets = [_secret(plan, "", files)]
    for number, piece in enumerate(inputs.workdir):
        secrets.append(_secret(plan, f"-{number}", {f"workdir.{number:03}": piece}))
    return [_object(plan, "v1", "ServiceAccount"), token, role, binding, *secrets]


def ray_cluster(plan: Plan, inputs: PodInputs) -> Object:
    """Returns the RayCluster, whose pods run launcher's agent."""
    asked = plan.resources
    cluster = _object(plan, "ray.io/v1", "RayCluster")
    cluster["metadata"]["name"] = plan.name
    # The agent starts Ray. The operator's own `ray start` would contact outside addresses.
    cluster["metadata"]["annotations"] = {"ray.io/overwrite-container-cmd": "true"}
    if asked.partition:
        cluster["metadata"]["labels"][QUEUE_LABEL] = asked.partition
    head = _pod_template(plan, inputs, "head", asked.head_group.shape)
    cluster["spec"] = {
        "headGroupSpec": {"rayStartParams": {}, "template": head},
        "workerGroupSpecs": [_worker_group(plan, inputs, group) for group in asked.worker_groups],
    }
    return cluster


def owned_by(owner: Object, body: Object) -> Object:
    """Returns a copy of `body` that Kubernetes deletes together with `owner`."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return body | {"metadata": body["metadata"] | {"ownerReferences": [reference]}}


def as_yaml(objects: Sequence[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_ReadableDumper, sort_keys=False, width=100)


def _worker_group(plan: Plan, inputs: PodInputs, group: NodeGroup) -> Object:
    return {
        "groupName": group.name,
        "replicas": group.count,
        "minReplicas": group.count,
        "maxReplicas": group.count,
        "rayStartParams": {},
        "template": _pod_template(plan, inputs, "worker", group.shape),
    }


def _pod_template(plan: Plan, inputs: PodInputs, role: str, shape: NodeShape) -> Object:
    amounts = {"cpu": str(shape.cpus), "memory": f"{ceil_div(shape.memory, MIB)}Mi"}
    if shape.gpus:
        amounts[inputs.gpu_resource] = str(shape.gpus)
    volumes, mounts = _volumes(plan, inputs, role)
    container: Object = {
        "name": "ray",
        "image": placement_of(plan).image,
        # Starting through bash activates the image's environment.
        "command": ["/bin/bash", "-c", f"exec python -I {INPUTS}/inputs/agent.pyz {role}-pod"],
        "env": _variables(plan, shape),
        "envFrom": [{"secretRef": {"name": name}} for name in inputs.user_secrets],
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": _RESTRICTED,
        "volumeMounts": mounts,
    }
    if role == "head":  # these become the ports of its Service
        ports = {"gcs-server": PORTS.gcs, "dashboard": PORTS.dashboard, "launcher": PORTS.agent}
        container["ports"] = [{"name": name, "containerPort": port} for name, port in ports.items()]
    spec: Object = {
        "containers": [container],
        "volumes": volumes,
        "enableServiceLinks": False,
        # KubeRay's init container ignores SIGTERM, and holds a worker's GPUs for this long.
        "terminationGracePeriodSeconds": 30 if role == "head" else 8,
    }
    if inputs.service_account:
        spec["serviceAccountName"] = inputs.service_account
    template = {"metadata": {"labels": _labels(plan)}, "spec": spec}
    for patch in inputs.patches:
        template = apply_patch(template, patch)
    return template


def _variables(plan: Plan, shape: NodeShape) -> list[Object]:
    variables: list[Object] = [
        {"name": "LAUNCHER_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        # Use environment variables, because KubeRay before 1.5.1 has no `authOptions`.
        {"name": "RAY_AUTH_MODE", "value": "token" if plan.auth else "disabled"},
    ]
    if plan.auth:
        token = {"secretKeyRef": {"name": placement_of(plan).resource_prefix, "key": "token"}}
        variables.append({"name": "RAY_AUTH_TOKEN", "valueFrom": token})
    if not shape.gpus:
        for accelerator in ACCELERATORS.values():
            for name, value in accelerator.hiding_variables:
                variables.append({"name": name, "value": value})
    return variables


def _volumes(plan: Plan, inputs: PodInputs, role: str) -> tuple[list[Object], list[Object]]:
    """Returns a pod's volumes, and its container's volume mounts."""
    prefix = placement_of(plan).resource_prefix
    secrets = [prefix, *(f"{prefix}-{number}" for number in range(len(inputs.workdir)))]
    sources = [{"secret": {"name": name}} for name in secrets]
    volumes: list[Object] = [
        {"name": "launcher", "emptyDir": {}},
        {"name": "tmp", "emptyDir": {}},
        {"name": "launcher-inputs", "projected": {"sources": sources}},
    ]
    mounts: list[Object] = [
        {"name": "launcher", "mountPath": str(HOME)},
        {"name": "tmp", "mountPath": "/tmp"},
        {"name": "launcher-inputs", "mountPath": str(INPUTS / "inputs"), "readOnly": True},
    ]
    if role == "head":
        volumes.append({"name": "launcher-api", "secret": {"secretName": f"{prefix}-api"}})
        mounts.append({"name": "launcher-api", "mountPath": str(INPUTS / "api"), "readOnly": True})
    # A pod that names one PVC twice can hang, so each source is one volume.
    names: dict[str, str] = {}
    for mount in plan.mounts:
        if mount.source not in names:
            names[mount.source] = f"mount-{len(names)}"
            volumes.append({"name": names[mount.source], **_volume_source(mount)})
        name = names[mount.source]
        mounts.append({"name": name, "mountPath": mount.target, "readOnly": mount.read_only})
    return volumes, mounts


def _volume_source(mount: Mount) -> Object:
    kind, _, name = mount.source.partition(":")
    return {
        "pvc": {"persistentVolumeClaim": {"claimName": name}},
        "secret": {"secret": {"secretName": name}},
        "configmap": {"configMap": {"name": name}},
    }[kind]


def _rule(group: str, resource: str, names: list[str], verbs: list[str]) -> Object:
    return {"apiGroups": [group], "resources": [resource], "resourceNames": names, "verbs": verbs}


def _secret(plan: Plan, suffix: str, files: Mapping[str, bytes]) -> Object:
    data = {name: base64.b64encode(contents).decode() for name, contents in files.items()}
    return _object(plan, "v1", "Secret", suffix) | {"immutable": True, "data": data}


def _object(plan: Plan, version: str, kind: str, suffix: str = "") -> Object:
    placement = placement_of(plan)
    metadata = {
        "name": placement.resource_prefix + suffix,
        "namespace": placement.namespace,
        "labels": _labels(plan),
    }
    return {"apiVersion": version, "kind": kind, "metadata": metadata}


def _labels(plan: Plan) -> dict[str, str]:
    return {
        "app.kubernetes.io/managed-by": "launcher",
        CLUSTER_LABEL: plan.name,
        ID_LABEL: placement_of(plan).resource_prefix,
    }


class _ReadableDumper(yaml.SafeDumper):
    """Writes no anchors, and writes a text of several lines as a block."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_ReadableDumper.add_representer(str, _ReadableDumper.represent_text)
