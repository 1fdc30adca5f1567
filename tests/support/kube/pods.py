"""The life of one pod on the node stand-in."""

import asyncio
import json
import signal
import subprocess
import time
from contextlib import suppress

import aiohttp

from kube import images
from kube.api import Refused, beside, now, set_condition
from kube.layout import GATEWAY, SERVERS
from kube.pod_inputs import Inputs, Missing, expand
from kube.runtime import Process

ONE_PULL_AT_A_TIME = asyncio.Lock()


def ip(*commands, network=None):
    argv = ["ip", *(["-netns", network] if network else []), "-batch", "-"]
    subprocess.run(argv, input="\n".join(commands), text=True, check=True)


class Log:
    """The output of one run of a container, as lines with their time in nanoseconds."""

    def __init__(self):
        self.lines, self.open = [], True

    async def record(self, chunks):
        rest = b""
        async for chunk in chunks:
            *lines, rest = (rest + chunk).split(b"\n")
            self.lines += [(time.time_ns(), line + b"\n") for line in lines]
        if rest:
            self.lines.append((time.time_ns(), rest))


class Container:
    def __init__(self, pod, spec, init):
        self.pod, self.spec, self.init, self.name = pod, spec, init, spec["name"]
        self.process, self.logs, self.ready, self.last_state, self.image_id = (
            None,
            [],
            False,
            {},
            "",
        )
        reason = "PodInitializing" if "initContainers" in pod.spec else "ContainerCreating"
        self.state = {"waiting": {"reason": reason}}

    def status(self):
        return {
            "name": self.name,
            "image": self.spec["image"],
            "imageID": self.image_id,
            "state": self.state,
            "lastState": self.last_state,
            "ready": self.ready,
            "started": "running" in self.state,
            "restartCount": max(0, len(self.logs) - 1),
        }

    def succeeded(self):
        return self.state.get("terminated", {}).get("exitCode") == 0

    async def wait(self, reason, message, seconds):
        self.state = {"waiting": {"reason": reason, "message": message}}
        await self.pod.report()
        await self.pod.pause(seconds)

    async def run(self):
        policy, delay = self.pod.spec["restartPolicy"], 0
        while not self.pod.stopping.is_set():
            name = self.spec["image"]
            try:
                async with ONE_PULL_AT_A_TIME:
                    image = await asyncio.to_thread(images.pull, self.pod.images, name)
                env = await self.pod.inputs.variables(self.spec)
            except images.PullError as error:
                await self.pod.warn("Failed", f'Failed to pull image "{name}": {error}')
                await self.wait("ErrImagePull", str(error), 2)
                await self.wait("ImagePullBackOff", f'Back-off pulling image "{name}"', 10)
                continue
            except Missing as error:
                await self.wait("CreateContainerConfigError", str(error), 2)
                continue
            if self.pod.stopping.is_set():
                return
            await self.run_once(image, env)
            done = self.succeeded() and (self.init or policy == "OnFailure")
            if done or policy == "Never" or self.pod.stopping.is_set():
                return
            self.last_state = self.state
            await self.wait("CrashLoopBackOff", f"back-off {delay}s restarting {self.name}", delay)
            delay = min(300, 2 * delay or 10)

    def start(self, image, env, note):
        pod, config = self.pod, json.loads((image / "image.json").read_text())
        command, args = (
            [expand(w, env) for w in self.spec.get(k, [])] for k in ("command", "args")
        )
        if not command:
            command, args = config.get("Entrypoint", []), args or config.get("Cmd", [])
        from_image = dict(entry.split("=", 1) for entry in config.get("Env", []))
        mounts = pod.inputs.mounts(self.spec, pod.volumes)
        return Process.container(
            command + args,
            {"HOME": "/", "HOSTNAME": pod.hostname} | from_image | env,
            self.spec.get("workingDir") or config.get("WorkingDir") or "/",
            network=pod.network,
            hostname=pod.hostname,
            scratch=pod.inputs.empty_dir(pod.folder / "scratch", {}),
            image=image / "rootfs",
            mounts=mounts | {self.spec["terminationMessagePath"]: (note, False)},
        )

    async def run_once(self, image, env):
        note, log, since = self.pod.folder / f"{self.name}.ending", Log(), now()
        note.write_text("")
        note.chmod(0o666)
        self.logs.append(log)
        self.image_id = f"{self.spec['image'].split('@')[0]}@sha256:{image.name}"
        try:
            self.process = self.start(image, env, note)
        except OSError as error:
            code, reason, message = 128, "StartError", str(error)
        else:
            self.state = {"running": {"startedAt": since}}
            probing = asyncio.create_task(self.keep_probing())
            await asyncio.gather(
                *(log.record(self.process.output(s)) for s in ("stdout", "stderr"))
            )
            code = await self.process.code
            probing.cancel()
            reason = "Error" if code else "Completed"
            message = note.read_bytes()[-4096:].decode(errors="replace")
            if code and not message and self.spec["terminationMessagePolicy"] != "File":
                message = b"".join(line for _, line in log.lines[-80:])[-2048:]
                message = message.decode(errors="replace")
        log.open, self.process, self.ready = False, None, self.init and not code
        ending = {"exitCode": code, "reason": reason, "message": message}
        self.state = {"terminated": ending | {"startedAt": since, "finishedAt": now()}}
        await self.pod.report()

    async def keep_probing(self):
        probe, failures = self.spec.get("readinessProbe"), 0
        self.ready = not probe and not self.init
        await self.pod.report()
        await asyncio.sleep(probe.get("initialDelaySeconds", 0) if probe else 0)
        while probe:
            try:
                passed = await asyncio.wait_for(self.passes(probe), probe["timeoutSeconds"])
            except (OSError, asyncio.TimeoutError, aiohttp.ClientError):
                passed = False
            failures = 0 if passed else failures + 1
            self.ready = passed or (self.ready and failures < probe["failureThreshold"])
            await self.pod.report()
            await asyncio.sleep(probe["periodSeconds"])

    async def passes(self, probe):
        if "exec" in probe:
            process = self.process.beside(probe["exec"]["command"])
            process.child.stdin.close()
            try:
                return await asyncio.shield(process.code) == 0
            finally:
                process.child.kill()
        action = probe.get("httpGet") or probe["tcpSocket"]
        named = {port.get("name"): port["containerPort"] for port in self.spec.get("ports", [])}
        port = named.get(action["port"], action["port"])
        if "tcpSocket" in probe:
            (await asyncio.open_connection(self.pod.address, port))[1].close()
            return True
        url = f"http://{self.pod.address}:{port}/{action['path'].lstrip('/')}"
        async with aiohttp.request("GET", url, allow_redirects=False) as response:
            return response.ok


class Pod:
    def __init__(self, api, pod, state, address):
        self.api, self.object, self.spec, self.address = api, pod, pod["spec"], address
        self.name, self.uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        self.path, self.network = beside(pod, "pods", self.name), f"/run/netns/{self.uid}"
        self.hostname = self.spec.get("hostname", self.name[:63])
        self.folder, self.images = state / "pods" / self.uid, state / "images"
        self.folder.mkdir(parents=True)
        (self.folder / "hosts").touch()
        (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self.placement = {"podIP": address, "hostIP": GATEWAY, "startTime": now()}
        self.inputs = Inputs(api, pod | {"status": self.placement}, self.folder)
        self.inits = [Container(self, spec, True) for spec in self.spec.get("initContainers", [])]
        self.mains = [Container(self, spec, False) for spec in self.spec["containers"]]
        self.containers = {each.name: each for each in self.inits + self.mains}
        self.stopping, self.deleted = asyncio.Event(), asyncio.Event()
        self.reporting, self.reported, self.conditions = asyncio.Lock(), None, {}
        self.volumes, self.ended, self.failure = None, False, {}
        self.link = f"pod{self.uid[:8]}"
        self.is_dead = False

    async def pause(self, seconds):
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.stopping.wait(), seconds)

    async def warn(self, reason, message):
        await self.api.warn(self.object, "Pod", reason, message)

    def send(self, number):
        for container in self.containers.values():
            if container.process:
                container.process.child.send_signal(number)

    def stop(self, grace):
        if not self.stopping.is_set():
            self.stopping.set()
            self.send(signal.SIGTERM)
        asyncio.get_running_loop().call_later(max(grace, 2), self.send, signal.SIGKILL)

    def die(self):
        """Plays the death of this pod's node: it falls silent, and confirms no deletion."""
        if self.is_dead or self.ended:
            return
        self.is_dead = True
        with suppress(subprocess.CalledProcessError):  # it may have no network yet
            ip(f"link set {self.link} down")
        self.stopping.set()
        self.send(signal.SIGKILL)

    def expire(self):
        if not self.ended and not self.stopping.is_set():
            message = "Pod was active on the node longer than the specified deadline"
            self.failure = {"reason": "DeadlineExceeded", "message": message}
            self.stop(self.spec["terminationGracePeriodSeconds"])

    def status(self):
        phase = "Running" if all(each.logs for each in self.mains) else "Pending"
        if self.ended or (all("terminated" in c.state for c in self.mains) and self.final()):
            good = not self.failure and all(each.succeeded() for each in self.mains)
            phase = "Succeeded" if good else "Failed"
        initialized = all(each.succeeded() for each in self.inits)
        reason = "" if initialized else "ContainersNotInitialized"
        set_condition(self.conditions, "Initialized", initialized, reason)
        unready = " ".join(each.name for each in self.mains if not each.ready)
        why = ("ContainersNotReady", f"containers with unready status: [{unready}]")
        for kind in ("ContainersReady", "Ready"):
            set_condition(self.conditions, kind, not unready, *(why if unready else ()))
        return {
            **self.placement,
            **self.failure,
            "phase": phase,
            "conditions": list(self.conditions.values()),
            "initContainerStatuses": [each.status() for each in self.inits],
            "containerStatuses": [each.status() for each in self.mains],
        }

    def final(self):
        return self.spec["restartPolicy"] == "Never" or self.stopping.is_set()

    async def report(self):
        async with self.reporting:
            if not self.is_dead and (status := self.status()) != self.reported:
                body = {"metadata": {"uid": self.uid}, "status": status}
                path, kind = f"{self.path}/status", "strategic-merge-patch+json"
                await self.api.call("PATCH", path, body, kind=kind, unless=[404, 409])
                self.reported = status

    async def run_containers(self):
        while self.volumes is None and not self.stopping.is_set():
            try:
                self.volumes = await self.inputs.volumes()
            except (Missing, Refused) as error:
                await self.warn("FailedMount", f"MountVolume.SetUp failed: {error}")
                await self.pause(2)
        for container in self.inits:
            await container.run()
            if not container.succeeded():
                return
        await asyncio.gather(*(container.run() for container in self.mains))

    async def live(self):
        link = self.link
        veth = f"link add {link} type veth peer name eth0 netns {self.uid}"
        ip(f"netns add {self.uid}", veth, f"link set {link} master pods up")
        inside = ["link set lo up", f"addr add {self.address}/16 dev eth0", "link set eth0 up"]
        ip(*inside, f"route add {SERVERS} via {GATEWAY}", network=self.uid)
        if deadline := self.spec.get("activeDeadlineSeconds"):
            asyncio.get_running_loop().call_later(deadline, self.expire)
        await self.report()
        await self.run_containers()
        self.ended = True
        ip(f"link delete {link}", f"netns delete {self.uid}")
        await self.report()
        await self.deleted.wait()
        self.volumes = None
        self.inputs.remove()
        if self.is_dead:
            return
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}}
        await self.api.call("DELETE", self.path, options, unless=[404, 409])
