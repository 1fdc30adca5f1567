"""The pods and the Service that KubeRay 1.7 derives from a RayCluster; with `old`, 1.3."""

import copy
import re

from kube.api import amount

OVERWRITE = "ray.io/overwrite-container-cmd"
MADE_BY = {"app.kubernetes.io/name": "kuberay", "app.kubernetes.io/created-by": "kuberay-operator"}
PORTS = {"client": 10001, "dashboard": 8265, "gcs-server": 6379, "serve": 8000}
BOOLEANS_WITH_A_VALUE = ("log-color", "include-dashboard", "include-log-monitor")
AWAIT_GCS = """until ray health-check --address {} >/dev/null 2>&1
do echo "No GCS after $SECONDS s"; sleep 5; done; echo "GCS is ready."
"""


def shortened(name):
    return re.sub("^[^a-z]", "r", name[-50:])


def service_name(cluster, old):
    name = f"{cluster['metadata']['name']}-head-svc"
    return shortened(name) if old else name


def owned(cluster, role="head", **metadata):
    name = cluster["metadata"]["name"]
    owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": name}
    owner |= {"uid": cluster["metadata"]["uid"], "controller": True, "blockOwnerDeletion": True}
    labels = {"ray.io/cluster": name, "ray.io/node-type": role}
    labels |= {"ray.io/identifier": f"{name}-{role}", **MADE_BY}
    return {"ownerReferences": [owner], "labels": labels, **metadata}


def head_service(cluster, old):
    declared = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0].get("ports")
    ports = {
        p.get("name", f"{p['containerPort']}-port"): p["containerPort"] for p in declared or []
    }
    ports = {"metrics": 8080} | (ports or PORTS)
    metadata = owned(cluster, name=service_name(cluster, old))
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": metadata["labels"]}
    spec["ports"] = [{"name": name, "port": port} for name, port in sorted(ports.items())]
    return {"metadata": metadata, "spec": spec}


def token_secret(cluster, old):
    options = {} if old else cluster["spec"].get("authOptions", {})
    if options.get("mode") == "token":
        return options.get("secretName") or shortened(cluster["metadata"]["name"])
    return None


def ray_version(cluster):
    return tuple(map(int, re.findall(r"\d+", cluster["spec"].get("rayVersion", ""))))


def start_command(head, params, resources):
    limits, requests = resources.get("limits", {}), resources.get("requests", {})
    gpus = [n for key, n in sorted(limits.items()) if re.search(r"gpu$|nvidia.com/mig-", key)]
    derived = {"num-cpus": limits.get("cpu") or requests.get("cpu"), "memory": limits.get("memory")}
    derived["num-gpus"] = next(filter(amount, gpus), None)
    params = {key: str(amount(n)) for key, n in derived.items() if n and amount(n)} | params
    flags = ""
    for key, value in sorted(params.items()):
        if value.lower() not in ("true", "false") or key in BOOLEANS_WITH_A_VALUE:
            flags += f" --{key}={value} "
        elif value.lower() == "true":
            flags += f" --{key} "
    return f"ray start {'--head ' if head else ''}{flags}"


def add_probes(ray, head, params, version, old):
    agent = int(params["dashboard-agent-listen-port"])
    if not old and version >= (2, 53):
        action = {"httpGet": {"path": "/api/healthz", "port": agent}}
    else:
        wget = "wget " if old else "wget --tries 1 "
        wget += "-T {} -q -O- http://localhost:{}/api/{}_healthz | grep success"
        checks = [wget.format(2, agent, "local_raylet")]
        checks += [wget.format(10, params.get("dashboard-port", 8265), "gcs")] * head
        action = {"exec": {"command": ["bash", "-c", " && ".join(checks)]}}
    action |= {"periodSeconds": 5, "timeoutSeconds": 5 if head else 2}
    ray.setdefault("readinessProbe", action | {"initialDelaySeconds": 10, "failureThreshold": 10})
    ray.setdefault("livenessProbe", action | {"initialDelaySeconds": 30, "failureThreshold": 120})


def add_env(container, variables, *, unless_set=False):
    env = container.setdefault("env", [])
    for name, value in variables.items():
        if not (unless_set and any(entry["name"] == name for entry in env)):
            env.append({"name": name, "value" if isinstance(value, str) else "valueFrom": value})


def add_shared_memory(spec, ray):
    mounts = ray.setdefault("volumeMounts", [])
    if all(mount["mountPath"] != "/dev/shm" for mount in mounts):
        resources = ray.get("resources", {})
        size = (resources.get("requests", {}) | resources.get("limits", {})).get("memory")
        volume = {"name": "shared-mem", "emptyDir": {"medium": "Memory", "sizeLimit": size}}
        spec.setdefault("volumes", []).append(volume)
        mounts.append({"name": "shared-mem", "mountPath": "/dev/shm"})


def pod_metadata(cluster, group):
    name, given = cluster["metadata"]["name"], group["template"].get("metadata", {})
    role = "worker" if "groupName" in group else "head"
    prefix = f"{name}-{group['groupName']}" if role == "worker" else name
    metadata = owned(cluster, role, generateName=f"{prefix[:50]}-{role}-".lower())
    fixed = {"ray.io/cluster": name, "ray.io/node-type": role}
    fixed["ray.io/group"] = group.get("groupName", "headgroup")
    metadata["labels"] |= {"ray.io/is-ray-node": "yes"} | given.get("labels", {}) | fixed
    metadata["annotations"] = dict(given.get("annotations", {}))
    if cluster["metadata"].get("annotations", {}).get(OVERWRITE, "").lower() == "true":
        metadata["annotations"][OVERWRITE] = "true"
    return metadata


def ray_pod(cluster, group, old):
    head, metadata = "groupName" not in group, pod_metadata(cluster, group)
    spec = copy.deepcopy(group["template"]["spec"])
    ray, shell = spec["containers"][0], ["/bin/bash", "-lc" if old else "-c", "--"]
    service = service_name(cluster, old)
    host = f"{service}.{cluster['metadata']['namespace']}.svc.cluster.local"
    port = cluster["spec"]["headGroupSpec"].get("rayStartParams", {}).get("port", "6379")
    params = {"dashboard-host": "0.0.0.0"} if head else {"address": f"{host}:{port}"}
    params |= {"metrics-export-port": "8080", "dashboard-agent-listen-port": "52365"}
    params |= group.get("rayStartParams", {}) | {"block": "true"}
    start = start_command(head, params, ray.get("resources", {}))

    with_token = [ray]
    if not head:
        inherited = ("image", "imagePullPolicy", "securityContext", "env", "volumeMounts")
        waiter = {key: copy.deepcopy(ray[key]) for key in inherited if key in ray}
        small = {"cpu": "200m", "memory": "256Mi"}
        waiter |= {"name": "wait-gcs-ready", "resources": {"limits": small, "requests": small}}
        waiter |= {"command": shell, "args": [AWAIT_GCS.format(f"{host}:{port}")]}
        spec.setdefault("initContainers", []).append(waiter)
        with_token.append(waiter)
    if secret := token_secret(cluster, old):
        token = {"secretKeyRef": {"name": secret, "key": "auth_token"}}
        for container in with_token:
            add_env(container, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}, unless_set=True)

    own = "".join(f" {word} " for word in ray.get("command", []) + ray.get("args", []))
    if metadata["annotations"].get(OVERWRITE, "").lower() != "true" and "ray start" not in own:
        limit = "65536" if old else "${RAY_START_ULIMIT_OPEN_FILES:-65536}"
        ray["command"], ray["args"] = shell, [f"{own and own + ' && '}ulimit -n {limit}; {start}"]

    where = {"FQ_RAY_IP": "", "RAY_IP": ""} if head else {"FQ_RAY_IP": host, "RAY_IP": service}
    for container in spec.get("initContainers", []) + [ray] * (not head):
        add_env(container, where)
    fields = {"RAY_CLUSTER_NAME": "labels['ray.io/cluster']", "RAY_CLOUD_INSTANCE_ID": "name"}
    fields["RAY_NODE_TYPE_NAME"] = "labels['ray.io/group']"
    fields |= {} if old else {"RAY_CLUSTER_NAMESPACE": "namespace"}
    add_env(ray, {k: {"fieldRef": {"fieldPath": f"metadata.{v}"}} for k, v in fields.items()})
    add_env(ray, {"KUBERAY_GEN_RAY_START_CMD": start})
    defaults = {"RAY_PORT": port, "RAY_ADDRESS": f"{'127.0.0.1' if head else host}:{port}"}
    defaults |= {"RAY_USAGE_STATS_KUBERAY_IN_USE": "1", "RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE": "1"}
    add_env(ray, defaults, unless_set=True)
    if head:
        tags = f"kuberay_version={'v1.3.2' if old else 'v1.7.0'};kuberay_crd=RayCluster"
        add_env(ray, {"RAY_USAGE_STATS_EXTRA_TAGS": tags})

    if all(declared.get("name") != "metrics" for declared in ray.setdefault("ports", [])):
        ray["ports"].append({"name": "metrics", "containerPort": 8080})
    if "plasma-directory" not in params:
        add_shared_memory(spec, ray)
    add_probes(ray, head, params, ray_version(cluster), old)
    return {"metadata": metadata, "spec": spec}
