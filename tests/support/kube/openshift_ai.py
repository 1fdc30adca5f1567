"""What OpenShift AI 2.25, 3.4 and 3.5 do to a RayCluster, for the stand-in operator.

It follows the source of the CodeFlare operator and of Red Hat's KubeRay, and stands in for
cert-manager too. The proxy beside the head is left out, as its image cannot be had.
"""

import base64
import subprocess
import tempfile
from pathlib import Path

from kube import ray_pods
from kube.api import beside

TLS = "/home/ray/workspace/tls"
MUTUAL_TLS = "odh.ray.io/secure-trusted-network"
NO_LOGIN_YET = "FailedCreateHeadPod\nwaiting for AuthenticationReady condition: not reconciled"
POD_IP = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
REQUEST = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
LEAF = "-subj /CN=ray -addext basicConstraints=CA:FALSE"
# 2.25 lists addresses as DNS names.
CREATE_CERTIFICATE = f"""cd {TLS} && cp ../ca/ca.crt . && {REQUEST} {LEAF} -CA ca.crt \
-CAkey ../ca/ca.key -keyout server.key -out server.crt \
-addext "subjectAltName=DNS:127.0.0.1,DNS:localhost,DNS:$POD_IP${{FQ_RAY_IP:+,DNS:$FQ_RAY_IP}}"
"""
AWAIT_ADDRESS = f"""until openssl x509 -in {TLS}/tls.crt -noout -text |
grep -qE "IP Address:$POD_IP([^0-9.]|$)"; do sleep 1; done"""


class OpenShiftAi:
    """While the file `hold-certificates` exists, no certificate gains an address."""

    def __init__(self, api, state, version, cluster):
        self.api, self.state, self.version, self.cluster = api, state, version, cluster
        self.name = cluster["metadata"]["name"]
        self.account = f"{self.name}-oauth-proxy-sa"

    async def prepare(self, pods):
        """Makes what pods need. Gives the failure that the operator reports meanwhile, or ""."""
        is_first = await self._put("serviceaccounts", self.account, {})
        if self.version == "2.25":
            files = {name: (self.state / name).read_text() for name in ("ca.crt", "ca.key")}
            await self._put("secrets", f"{self.name}-ca", {"stringData": files})
            return ""
        if is_first:
            namespace = self.cluster["metadata"]["namespace"]
            path = f"/apis/ray.io/v1/namespaces/{namespace}/rayclusters/{self.name}"
            change = {"metadata": {"annotations": {MUTUAL_TLS: "true"}}}
            await self.api.call("PATCH", path, change, kind="merge-patch+json", unless=[404])
            return NO_LOGIN_YET
        for role in ("head", "worker"):
            await self._issue(role, pods)
        return ""

    def adapt(self, pod):
        spec, role = pod["spec"], pod["metadata"]["labels"]["ray.io/node-type"]
        ray = spec["containers"][0]
        if role == "head":
            spec["serviceAccountName"] = self.account
        stem = "server" if self.version == "2.25" else "tls"
        variables = {"RAY_USE_TLS": "1", "RAY_TLS_CA_CERT": f"{TLS}/ca.crt"}
        variables["RAY_TLS_SERVER_CERT"] = f"{TLS}/{stem}.crt"
        variables["RAY_TLS_SERVER_KEY"] = f"{TLS}/{stem}.key"
        mounts = [{"name": "tls", "mountPath": TLS}]
        volumes = [{"name": "tls", "secret": {"secretName": f"ray-{role}-secret-{self.name}"}}]
        if self.version == "2.25":
            mounts.append({"name": "ca", "mountPath": "/home/ray/workspace/ca"})
            volumes = [{"name": "tls", "emptyDir": {}}]
            volumes.append({"name": "ca", "secret": {"secretName": f"{self.name}-ca"}})
        spec["volumes"] += volumes
        for container in [ray, *spec.setdefault("initContainers", [])]:
            ray_pods.add_env(container, variables)
            container["volumeMounts"] += mounts
        if self.version != "3.4":
            script = CREATE_CERTIFICATE if self.version == "2.25" else AWAIT_ADDRESS
            first = {key: ray[key] for key in ("image", "securityContext", "resources")}
            first |= {"name": "certificate", "command": ["sh", "-c", script], "env": [POD_IP]}
            if role == "head":
                ray_pods.add_env(first, {"FQ_RAY_IP": self._service_names()[-1]})
            spec["initContainers"].insert(0, first | {"volumeMounts": mounts})

    def _service_names(self):
        service, namespace = f"{self.name}-head-svc", self.cluster["metadata"]["namespace"]
        return [service, *(f"{service}.{namespace}.svc{end}" for end in ("", ".cluster.local"))]

    def _is_due(self, pod):
        """3.4 does not watch pods, so it learns of an address only after the pod has started."""
        status = pod["status"]
        runs = any("running" in each["state"] for each in status.get("containerStatuses", []))
        is_held = (self.state / "hold-certificates").exists()
        return "podIP" in status and (runs or self.version != "3.4") and not is_held

    async def _issue(self, role, pods):
        own = [pod for pod in pods if pod["metadata"]["labels"]["ray.io/node-type"] == role]
        names = ["DNS:localhost", "IP:127.0.0.1"]
        names += [f"DNS:{name}" for name in self._service_names() if role == "head"]
        names += [f"IP:{pod['status']['podIP']}" for pod in own if self._is_due(pod)]
        name = f"ray-{role}-secret-{self.name}"
        before = await self.api.find(beside(self.cluster, "secrets", name))
        if before and set(names) <= set(base64.b64decode(before["data"]["names"]).decode().split()):
            return
        with tempfile.TemporaryDirectory(dir=self.state) as folder:
            argv = [*f"{REQUEST} {LEAF} -keyout tls.key -out tls.crt".split(), "-addext"]
            argv += [f"subjectAltName={','.join(names)}", "-CA", "../ca.crt", "-CAkey", "../ca.key"]
            subprocess.run(argv, cwd=folder, check=True, capture_output=True)
            files = {file.name: file.read_text() for file in Path(folder).iterdir()}
        files |= {"ca.crt": (self.state / "ca.crt").read_text(), "names": " ".join(names)}
        if not await self._put("secrets", name, {"stringData": files}):
            path = beside(self.cluster, "secrets", name)
            await self.api.call("PATCH", path, {"stringData": files}, kind="merge-patch+json")

    async def _put(self, resource, name, body):
        """Whether it was new."""
        body = {**body, "metadata": ray_pods.owned(self.cluster, name=name)}
        return bool(await self.api.call("POST", beside(self.cluster, resource), body, unless=[409]))
