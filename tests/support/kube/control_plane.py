"""The settings of the real control plane, and what it holds at the start."""

import base64
import os
from pathlib import Path

import yaml
from helpers import TESTS, output_of

from kube.layout import API_HOST, API_PORT, API_SERVICE, NAMESPACE, SERVER_NAMES, SERVERS

CRDS = Path(os.environ.get("KUBERAY_CRDS", TESTS.parent.parent / "shared/kuberay"))
# KubeRay's folder `ray-operator` after its `make build`, to run in place of the stand-in.
REAL_OPERATOR = os.environ.get("BED_KUBERAY") and Path(os.environ["BED_KUBERAY"]).resolve()
CRD_FILES = ("ray.io_rayclusters.yaml", "ray.io_rayjobs.yaml", "routes.crd.yaml")
GROUPS = {"admin": "system:masters", "alice": "users", "eve": "users"}
CONTROLLERS = """garbage-collector job ttl-after-finished serviceaccount serviceaccount-token
    root-ca-certificate-publisher resourcequota namespace persistentvolume-binder
    clusterrole-aggregation endpointslice""".split()  # noqa: SIM905
OBJECTS = f"""
apiVersion: v1
kind: Namespace
metadata:
  name: {NAMESPACE}
  labels: {{pod-security.kubernetes.io/enforce: restricted}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{name: ray, namespace: {NAMESPACE}}}
rules:
- apiGroups: [ray.io, route.openshift.io]
  resources: [rayclusters, rayjobs, routes]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
- {{apiGroups: [ray.io], resources: [rayclusters/status, rayjobs/status], verbs: [get]}}
"""


def make_certificates(state):
    request = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec"]
    request += ["-pkeyopt", "ec_paramgen_curve:P-256"]
    authority = ["-subj", "/CN=bed", "-keyout", "ca.key", "-out", "ca.crt"]
    output_of(*request, *authority, "-addext", "keyUsage=keyCertSign", cwd=state)
    addresses = [f"IP:{address}" for address in (SERVERS, API_SERVICE, "127.0.0.1")]
    names = ",".join([*addresses, *(f"DNS:{name}" for name in SERVER_NAMES)])
    server = ["-subj", "/CN=servers", "-keyout", "private.key", "-out", "public.crt"]
    server += ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"]
    output_of(*request, *server, "-CA", "ca.crt", "-CAkey", "ca.key", cwd=state)


def kubeconfig(user, token, authority, port=API_PORT):
    """Named as `oc login` names things."""
    cluster = f"{API_HOST.replace('.', '-')}:{port}"
    login, context = f"{user}/{cluster}", f"{NAMESPACE}/{cluster}/{user}"
    server = {"server": f"https://{API_HOST}:{port}"}
    server["certificate-authority-data"] = base64.b64encode(authority.read_bytes()).decode()
    chosen = {"cluster": cluster, "namespace": NAMESPACE, "user": login}
    config = {"apiVersion": "v1", "kind": "Config", "preferences": {}, "current-context": context}
    config["clusters"] = [{"name": cluster, "cluster": server}]
    config["users"] = [{"name": login, "user": {"token": token}}]
    config["contexts"] = [{"name": context, "context": chosen}]
    return yaml.safe_dump(config)


def crd(file, old):
    definition = yaml.load((CRDS / file).read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    if old and file == CRD_FILES[0]:
        for version in definition["spec"]["versions"]:
            fields = version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
            fields.pop("authOptions", None)
            for group in (fields["headGroupSpec"], fields["workerGroupSpecs"]["items"]):
                group["required"] = sorted({*group["required"], "rayStartParams"})
    return definition


ETCD = ["etcd", "--data-dir=etcd", "--unsafe-no-fsync", "--log-level=warn"]
API_SERVER = [
    "kube-apiserver",
    "--etcd-servers=http://127.0.0.1:2379",
    f"--advertise-address={SERVERS}",
    f"--secure-port={API_PORT}",
    "--endpoint-reconciler-type=none",
    f"--service-cluster-ip-range={API_SERVICE}/24",
    "--tls-cert-file=public.crt",
    "--tls-private-key-file=private.key",
    "--token-auth-file=tokens.csv",
    "--authorization-mode=RBAC",
    "--service-account-issuer=https://kubernetes.default.svc",
    "--service-account-key-file=ca.crt",
    "--service-account-signing-key-file=ca.key",
    "--enable-priority-and-fairness=false",
    "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
    # No controller here would remove the taints and finalizers that these add.
    "--disable-admission-plugins=TaintNodesByCondition,StorageObjectInUseProtection",
    "--kubelet-preferred-address-types=InternalIP",
    # A policy stands in for Kueue's webhook.
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
]
# The node stand-in speaks WebSocket, and these would turn it into SPDY.
NO_SPDY = "--feature-gates=TranslateStreamCloseWebsocketRequests=false,PortForwardWebsockets=false"
AS_ADMIN = ["--kubeconfig=../admin.kubeconfig", "--leader-elect=false", "--secure-port=0"]
SCHEDULER = ["kube-scheduler", *AS_ADMIN]
CONTROLLER_MANAGER = [
    "kube-controller-manager",
    *AS_ADMIN,
    f"--controllers={','.join(f'{name}-controller' for name in CONTROLLERS)}",
    "--root-ca-file=ca.crt",
    "--service-account-private-key-file=ca.key",
    "--kube-api-qps=200",
    "--kube-api-burst=400",
]
