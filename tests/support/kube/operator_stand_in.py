"""A stand-in for the KubeRay operator, for RayClusters with no autoscaler or fault tolerance."""

import asyncio
import re
import secrets
import sys
from pathlib import Path

from kube import kueue_stand_in, ray_pods
from kube.api import Api, Refused, beside, set_condition
from kube.openshift_ai import OpenShiftAi

CLUSTERS = "/apis/ray.io/v1/rayclusters"
KEEP_HEAD_DOWN = "ray.io/disable-provisioned-head-restart"
PROVISIONED = "RayClusterProvisioned"
SUSPENDING, SUSPENDED = "RayClusterSuspending", "RayClusterSuspended"


def wanted(group):
    replicas = min(max(group["replicas"], group["minReplicas"]), group["maxReplicas"])
    return 0 if group.get("suspend") else replicas * group["numOfHosts"]


def has_ended(pod):
    phase, ray = pod["status"]["phase"], pod["spec"]["containers"][0]["name"]
    states = {each["name"]: each["state"] for each in pod["status"].get("containerStatuses", [])}
    if phase == "Running" and pod["spec"]["restartPolicy"] == "Never":
        return "terminated" in states[ray]
    return phase in ("Succeeded", "Failed")


def readiness(pod):
    """Whether the pod is ready, the reason and the message."""
    ready = next((c for c in pod["status"].get("conditions", []) if c["type"] == "Ready"), None)
    if not ready:
        return False, "Unknown", ""
    if ready["status"] == "True":
        return True, "HeadPodRunningAndReady", ""
    for each in pod["status"]["containerStatuses"]:
        if state := each["state"].get("waiting") or each["state"].get("terminated"):
            detail = f"{each['name']}: {state.get('message', '')}"
            return False, state["reason"], f"{ready.get('message', '')}; {detail}"
    return False, ready["reason"], ready.get("message", "")


class Reconciliation:
    def __init__(self, api, cluster, old, openshift_ai):
        self.api, self.cluster, self.old = api, cluster, old
        self.openshift_ai = openshift_ai
        self.name, self.spec = cluster["metadata"]["name"], cluster["spec"]
        self.groups = self.spec.get("workerGroupSpecs", [])
        self.conditions = {c["type"]: c for c in cluster.get("status", {}).get("conditions", [])}

    def holds(self, condition):
        return self.conditions.get(condition, {}).get("status") == "True"

    def fault(self):
        if self.old:
            return None
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,51}[a-z0-9])?", self.name):
            return "InvalidRayClusterMetadata", "the name is no DNS-1035 label of 53 or less"
        if not all(0 <= group["minReplicas"] <= group["maxReplicas"] for group in self.groups):
            return "InvalidRayClusterSpec", "minReplicas is negative or above maxReplicas"
        with_token = ray_pods.token_secret(self.cluster, self.old)
        if with_token and ray_pods.ray_version(self.cluster) < (2, 52):
            return "InvalidRayClusterSpec", "a token needs a rayVersion of 2.52.0 or later"
        return None

    async def pods(self, label=""):
        selector = f"ray.io/cluster={self.name}{label and ',ray.io/' + label}"
        return await self.api.items(beside(self.cluster, f"pods?labelSelector={selector}"))

    async def ensure(self, resource, body):
        if not await self.api.find(beside(self.cluster, resource, body["metadata"]["name"])):
            await self.api.call("POST", beside(self.cluster, resource), body)

    async def create(self, group):
        pod = ray_pods.ray_pod(self.cluster, group, self.old)
        if self.openshift_ai:
            self.openshift_ai.adapt(pod)
        try:
            await self.api.call("POST", beside(self.cluster, "pods"), pod)
        except Refused as refusal:
            reason = f"FailedCreate{'Worker' if 'groupName' in group else 'Head'}Pod"
            # Without the random suffix, or each new status would set off another attempt.
            stem = pod["metadata"]["generateName"]
            message = re.sub(
                rf'"{re.escape(stem[:58])}\w{{5}}"', f'"{stem}"', f"{reason}\n{refusal}"
            )
            set_condition(self.conditions, "ReplicaFailure", True, reason, message)
            raise

    async def delete(self, pods):
        for pod in pods:
            path = beside(pod, "pods", pod["metadata"]["name"])
            await self.api.call("DELETE", path, unless=[404])

    async def adjust(self):
        secret = ray_pods.token_secret(self.cluster, self.old)
        if secret and not self.spec["authOptions"].get("secretName"):
            body = {"stringData": {"auth_token": secrets.token_urlsafe(32)}}
            body["metadata"] = ray_pods.owned(self.cluster, name=secret)
            await self.ensure("secrets", body)
        await self.ensure("services", ray_pods.head_service(self.cluster, self.old))
        if self.openshift_ai and (failure := await self.openshift_ai.prepare(await self.pods())):
            set_condition(self.conditions, "ReplicaFailure", True, "FailedCreateHeadPod", failure)
            raise Refused({"message": failure, "code": 0})
        if self.holds(SUSPENDING):
            await self.delete(await self.pods())
        elif not (self.holds(SUSPENDED) or self.spec.get("suspend")) and await self.adjust_head():
            for group in self.groups:
                await self.adjust_workers(group)

    async def adjust_head(self):
        """Whether to go on to the workers."""
        if heads := await self.pods("node-type=head"):
            await self.delete(filter(has_ended, heads))
            return not has_ended(heads[0])
        keep_down = self.cluster["metadata"].get("annotations", {}).get(KEEP_HEAD_DOWN) == "true"
        if keep_down and self.holds(PROVISIONED) and not self.old:
            return False
        await self.create(self.spec["headGroupSpec"])
        return True

    async def adjust_workers(self, group):
        pods = await self.pods(f"group={group['groupName']}")
        if any(map(has_ended, pods)):
            await self.delete(filter(has_ended, pods))
            return
        named = group.get("scaleStrategy", {}).get("workersToDelete", [])
        await self.delete(pod for pod in pods if pod["metadata"]["name"] in named)
        pods = [pod for pod in pods if pod["metadata"]["name"] not in named]
        for _ in range(wanted(group) - len(pods)):
            await self.create(group)
        await self.delete(pods[: max(0, len(pods) - wanted(group))])

    def update_conditions(self, pods, head, all_ready):
        def note(kind, true, reason=None, message=""):
            set_condition(self.conditions, kind, true, reason or kind, message)

        note("HeadPodReady", *(readiness(head) if head else (False, "HeadPodNotFound")))
        if not self.holds(PROVISIONED) and not self.holds(SUSPENDED):
            reason = "AllPodRunningAndReadyFirstTime" if all_ready else "RayClusterPodsProvisioning"
            note(PROVISIONED, all_ready, reason)
        if self.holds(SUSPENDING):
            if not pods:
                note(PROVISIONED, False, "RayClusterPodsProvisioning")
                note(SUSPENDING, False)
                note(SUSPENDED, True)
        elif self.holds(SUSPENDED):
            note(SUSPENDED, self.spec.get("suspend") is not False)  # removing it does not resume
        else:
            note(SUSPENDED, False)
            note(SUSPENDING, self.spec.get("suspend"))

    async def report(self, failed):
        pods, before = await self.pods(), self.cluster.get("status", {})
        workers = [p for p in pods if p["metadata"]["labels"]["ray.io/node-type"] == "worker"]
        head = next((pod for pod in pods if pod not in workers), None)
        all_ready = pods and all(readiness(pod)[0] for pod in pods)
        self.update_conditions(pods, head, all_ready)
        desired, state = sum(map(wanted, self.groups)), before.get("state")
        if all_ready and not failed and len(pods) == desired + 1:
            state = "ready"
        elif self.spec.get("suspend") and not pods:
            state = "suspended"
        about_head = {"serviceName": ray_pods.service_name(self.cluster, self.old)}
        if head and (address := head["status"].get("podIP")):
            about_head |= {"podName": head["metadata"]["name"], "podIP": address}
        status = {
            "state": state,
            "head": about_head,
            "conditions": list(self.conditions.values()),
            "observedGeneration": self.cluster["metadata"]["generation"],
            "desiredWorkerReplicas": desired,
            "readyWorkerReplicas": sum(readiness(pod)[0] for pod in workers),
            "availableWorkerReplicas": sum(p["status"]["phase"] == "Running" for p in workers),
            "minWorkerReplicas": sum(group["minReplicas"] for group in self.groups),
            "maxWorkerReplicas": sum(group["maxReplicas"] for group in self.groups),
        }
        status = {key: value for key, value in status.items() if value}
        if status != before:
            namespace = self.cluster["metadata"]["namespace"]
            path = f"/apis/ray.io/v1/namespaces/{namespace}/rayclusters/{self.name}/status"
            await self.api.call("PUT", path, self.cluster | {"status": status}, unless=[404, 409])

    async def run(self):
        """Whether to try again."""
        failed = False
        try:
            await self.adjust()
            self.conditions.pop("ReplicaFailure", None)
        except Refused as refusal:
            print(self.name, refusal)
            failed = True
        await self.report(failed)
        return failed


async def main(state):
    api, warned = Api(state), set()

    async def reconcile_all():
        old, again = (state / "old-operator").exists(), False
        flavour = state / "openshift-ai"
        version = flavour.read_text() if flavour.exists() else ""
        for cluster in await api.items(CLUSTERS):
            openshift_ai = version and OpenShiftAi(api, state, version, cluster)
            metadata, work = cluster["metadata"], Reconciliation(api, cluster, old, openshift_ai)
            again |= (state / "hold-certificates").exists()
            if (state / "kueue").exists():
                await kueue_stand_in.reconcile(api, cluster)
            if (state / "real-operator").exists():
                continue
            if fault := work.fault():  # KubeRay writes no status for these, only an event
                if (metadata["uid"], fault) not in warned:
                    warned.add((metadata["uid"], fault))
                    await api.warn(cluster, "RayCluster", *fault)
            elif "deletionTimestamp" not in metadata:
                again |= await work.run()
        return again

    await api.follow([CLUSTERS, "/api/v1/pods", "/api/v1/services"], reconcile_all)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
