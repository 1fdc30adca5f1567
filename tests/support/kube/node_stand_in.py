"""A stand-in for a node: it runs the pods that the scheduler binds to it.

Whatever a pod asks for, it gets one UID and a read-only root. Limits, liveness and startup
probes, lifecycle hooks, sidecar init containers, terminals and pull secrets are not supported.
"""

import asyncio
import itertools
import ssl
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from kube import storage_stand_in, streams
from kube.api import Api, Refused
from kube.layout import HOSTS, NODE, NODE_IS_DEAD, NODE_PORT, POD_NETWORK
from kube.pod_inputs import CAPACITY, Missing
from kube.pods import Pod

OWN_PODS = f"/api/v1/pods?fieldSelector=spec.nodeName={NODE}"


class Node:
    def __init__(self, state):
        self.api, self.state, self.pods, self.lives = Api(state), state, {}, set()
        self.addresses = (f"{POD_NETWORK}.{1 + n // 250}.{1 + n % 250}" for n in itertools.count())

    async def live(self, pod):
        try:
            await pod.live()
        except Exception:
            traceback.print_exc()

    def write_hosts(self, pod, services):
        """A Service's name leads straight to its pods, so its ports are not mapped."""
        text = f"{HOSTS}{pod.address} {pod.hostname}\n"
        for service, other in itertools.product(services, self.pods.values()):
            spec, (name, space) = (
                service["spec"],
                map(service["metadata"].get, ("name", "namespace")),
            )
            metadata = other.object["metadata"]
            if other.ended or not spec.get("selector") or metadata["namespace"] != space:
                continue
            listed = spec.get("publishNotReadyAddresses") or all(c.ready for c in other.mains)
            if listed and spec["selector"].items() <= metadata.get("labels", {}).items():
                names = [f"{name}.{space}{end}" for end in (".svc.cluster.local", ".svc", "")]
                names += [name] * (space == pod.object["metadata"]["namespace"])
                text += f"{other.address} {' '.join(names)}\n"
        with (pod.folder / "hosts").open("r+") as file:  # mounted and in use, so never emptied
            file.write(text)
            file.truncate()

    async def synchronize(self):
        await storage_stand_in.provision(self.api, self.state)
        services = await self.api.items("/api/v1/services")
        present = {pod["metadata"]["uid"]: pod for pod in await self.api.items(OWN_PODS)}
        for uid in self.pods.keys() - present.keys():
            self.pods[uid].stop(0)
            self.pods.pop(uid).deleted.set()
        for uid, found in present.items():
            if uid not in self.pods:
                self.pods[uid] = Pod(self.api, found, self.state, next(self.addresses))
                self.lives.add(life := asyncio.create_task(self.live(self.pods[uid])))
                life.add_done_callback(self.lives.discard)
            self.pods[uid].object = found
            if NODE_IS_DEAD in found["metadata"].get("annotations", {}):
                self.pods[uid].die()
            if "deletionTimestamp" in found["metadata"]:
                self.pods[uid].stop(found["metadata"]["deletionGracePeriodSeconds"])
                self.pods[uid].deleted.set()
        for pod in self.pods.values():
            if not pod.ended:
                self.write_hosts(pod, services)
        for pod in self.pods.values():
            if pod.volumes and not pod.stopping.is_set() and not pod.ended:
                with suppress(Missing, Refused):  # a volume outlives its source
                    await pod.inputs.volumes()

    async def run(self):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.state / "public.crt", self.state / "private.key")
        server = web.AppRunner(streams.application(self.pods), handler_cancellation=True)
        await server.setup()
        await web.TCPSite(server, "127.0.0.1", NODE_PORT, ssl_context=tls).start()
        labels = {"hostname": NODE, "os": "linux", "arch": "amd64"}
        labels = {f"kubernetes.io/{key}": value for key, value in labels.items()}
        status = {
            "capacity": CAPACITY,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": NODE_PORT}},
        }
        node = {"metadata": {"name": NODE, "labels": labels}, "status": status}
        await self.api.call("POST", "/api/v1/nodes", node)
        kinds = ("pods", "services", "secrets", "configmaps", "persistentvolumeclaims")
        await self.api.follow([f"/api/v1/{kind}" for kind in kinds], self.synchronize)


async def main(state):
    await Node(state).run()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
