"""A real Kubernetes control plane with stand-ins for KubeRay and a node, and no route out.

One set of namespaces holds the servers and the pods' bridge; the client host is nested in it.
Everything ends when the first process of that set loses its standard input.
"""

import http.client
import json
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

import pytest
from helpers import AS_USER, SYSTEM_PATH, TESTS, USER_ID, eventually, give_to_user, needs

from kube import control_plane, kueue_stand_in, storage_stand_in
from kube.layout import (
    CLIENT,
    GATEWAY,
    HOSTS,
    MINIO_HOST,
    NAMESPACE,
    NODE,
    NODE_IS_DEAD,
    POD_USER_ID,
    REGISTRY,
    SERVERS,
    SLOW_API_PORT,
)

CONDA_PACKAGES = ("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd", "minio-server")
SERVER_HOST = f"""
hostname servers; mount -t tmpfs -o mode=755 none /run; mount --bind hosts /etc/hosts
ip link set lo up
ip link add pods address 02:00:00:00:00:01 type bridge
ip addr add {GATEWAY}/16 dev pods; ip link set pods up
ip netns add client; ip link add client type veth peer name eth0 netns client
ip addr add {SERVERS}/24 dev client; ip link set client up
"""
CLIENT_HOST = f"""
hostname client; mount --bind passwd /etc/passwd; mount --bind tmp /tmp
mount -t tmpfs -o mode=1777 none /dev/shm
ip link set lo up; ip addr add {CLIENT}/24 dev eth0; ip link set eth0 up
"""


class KubeBed:
    """`folder` is outside /tmp and open to the test user. `python` has aiohttp."""

    api_server = (*control_plane.API_SERVER, control_plane.NO_SPDY)

    def __init__(self, folder, tools_prefix, python=sys.executable):
        self.folder, self.tools, self.python = Path(folder), Path(tools_prefix) / "bin", python
        self.state, self.home = self.folder / "state", self.folder / "home"
        self.authority = self.folder / "ca.crt"
        self.tokens = {user: f"sha256~{secrets.token_urlsafe(32)}" for user in control_plane.GROUPS}
        self.minio_keys = "bed-access-key", secrets.token_hex(16)
        self._holders, self._servers = [], {}

    def open(self):
        needs("ip", "openssl", "skopeo", "umoci", root=True)
        if not control_plane.CRDS.is_dir():
            pytest.skip(f"needs KubeRay's CRDs in {control_plane.CRDS}, or set KUBERAY_CRDS")
        try:
            self._write_files()
            self._server_host = self._hold([], "-n", SERVER_HOST)
            inside = [*self._on(self._server_host), "nsenter", "--net=/run/netns/client"]
            self._client_host = self._hold(inside, "-i", CLIENT_HOST)
            self._start_cluster()
        except BaseException:
            self.close()
            raise

    def close(self):
        while self._holders:
            self._holders.pop().communicate()
        while self._servers:
            self._servers.popitem()[1].wait()

    def enter(self, root=False):
        """What runs a command on the client host, as the test user, logged in as alice."""
        variables = [f"PATH={SYSTEM_PATH}", "LANG=C.UTF-8", f"HOME={self.home}"]
        variables += [f"KUBECONFIG={self.kubeconfig('alice')}"]
        user = [] if root else AS_USER
        return [*self._on(self._client_host, self.home), *user, "env", "-i", *variables]

    def kubeconfig(self, user):
        return self.folder / f"{user}.kubeconfig"

    def kubectl(self, *words, user="admin", stdin="", code=0):
        argv = [*self._on(self._server_host), self.tools / "kubectl", "--cache-dir=kubectl"]
        argv += [f"--kubeconfig={self.kubeconfig(user)}", *words]
        done = subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=400)
        assert code is None or done.returncode == code, done.stderr + done.stdout
        return done

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json").stdout)

    def items(self, kind, selector):
        """Lists a kind of the core API. Unlike `get` it starts no program, so it can be polled."""
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self.state / "api.socket"))
            path = f"/api/v1/namespaces/{NAMESPACE}/{kind}?labelSelector={selector}"
            connection.request("GET", path)
            return json.load(connection.getresponse())["items"]

    def apply(self, *objects, **options):
        listed = "\n".join(map(json.dumps, objects))
        return self.kubectl("apply", "--server-side", "--filename=-", stdin=listed, **options)

    def install_kuberay(self, old=False):
        """The CRDs and the operator stand-in's behaviour: version 1.7, or with `old` 1.3."""
        if old:
            self._need_operator_stand_in()
        marker = self.state / "old-operator"
        marker.touch() if old else marker.unlink(missing_ok=True)
        self.apply(*(control_plane.crd(file, old) for file in control_plane.CRD_FILES))
        eventually(lambda: (found := self._probe()) and old != ("authOptions" in found["spec"]))

    def _probe(self):
        """What the server makes of a RayCluster in a dry run, or None if it refuses it."""
        head = {"rayStartParams": {}, "template": {}}
        probe = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "probe"}}
        probe["spec"] = {"authOptions": {"mode": "token"}, "headGroupSpec": head}
        path = f"/apis/ray.io/v1/namespaces/{NAMESPACE}/rayclusters?dryRun=All"
        done = self.kubectl("create", "--raw", path, "-f-", stdin=json.dumps(probe), code=None)
        return None if done.returncode else json.loads(done.stdout)

    @contextmanager
    def marked(self, name, text=""):
        """The stand-ins read such a file each time that they act."""
        (self.state / name).write_text(text)
        try:
            yield
        finally:
            (self.state / name).unlink()

    def openshift_ai(self, version):
        self._need_operator_stand_in()
        return self.marked("openshift-ai", version)

    def _need_operator_stand_in(self):
        if control_plane.REAL_OPERATOR:
            pytest.skip("needs the operator's stand-in, which can play other versions")

    @contextmanager
    def default_queue(self, admits=True):
        """Kueue puts each new RayCluster in a queue that the user cannot list."""

        def is_in_force():
            return (self._probe() or {}).get("spec", {}).get("suspend")

        self.apply(*kueue_stand_in.DEFAULT_QUEUE)
        try:
            eventually(is_in_force)
            with self.marked("kueue") if admits else nullcontext():
                yield
        finally:
            self.kubectl("delete", "mutatingadmissionpolicybinding", "kueue")
            eventually(lambda: not is_in_force())

    @contextmanager
    def serving_workloads(self):
        """Installs Kueue's kind Workload, which a namespace's users may then list."""
        self.apply(*kueue_stand_in.WORKLOADS)
        try:
            self._await_success("get", "workloads", user="alice")
            yield
        finally:
            self.kubectl("delete", "-f-", stdin="".join(map(json.dumps, kueue_stand_in.WORKLOADS)))

    def give_role(self, role):
        """Makes alice an `admin` of the namespace, or gives her `edit` in place of that."""
        self.kubectl("delete", "rolebinding", "alice-admin")
        self.kubectl("create", "rolebinding", "alice-admin", "--clusterrole", role, "--user=alice")
        wanted = "roles" if role == "admin" else "jobs"
        self._await_success("auth", "can-i", "create", wanted, user="alice")

    @contextmanager
    def without_default_storage_class(self):
        self._mark_storage_class(is_default=False)
        try:
            yield
        finally:
            self._mark_storage_class(is_default=True)

    def _mark_storage_class(self, is_default):
        mark = f"{storage_stand_in.IS_DEFAULT}={str(is_default).lower()}"
        self.kubectl("annotate", "--overwrite", "storageclass/disk", mark)
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": spec}
        text = json.dumps(claim | {"metadata": {"name": "probe"}})
        probe = ["create", "--dry-run=server", "--filename=-", "--output=json"]
        self._await(lambda: is_default == ('"disk"' in self.kubectl(*probe, stdin=text).stdout))

    def make_claim(self, name):
        """A bound PersistentVolumeClaim. Gives the folder behind it."""
        folder = self.folder / "claims" / name
        folder.mkdir(parents=True)
        folder.chmod(0o2777)
        common = {"apiVersion": "v1", "metadata": {"name": name}}
        size, access = {"storage": "100Gi"}, {"accessModes": ["ReadWriteMany"]}
        volume = access | {"capacity": size, "hostPath": {"path": str(folder)}}
        claim = access | {"resources": {"requests": size}, "volumeName": name}
        claim["storageClassName"] = ""
        self.apply(common | {"kind": "PersistentVolume", "spec": volume})
        self.apply(common | {"kind": "PersistentVolumeClaim", "spec": claim})
        self._await(lambda: self.get("pvc", name)["status"]["phase"] == "Bound")
        return folder

    def start_registry(self):
        """Gives HOST:PORT. It serves TLS under `authority`."""
        needs("docker-registry")
        http = {"addr": REGISTRY, "tls": {"certificate": "public.crt", "key": "private.key"}}
        storage = {"filesystem": {"rootdirectory": str(self.state / "registry")}}
        settings = {"version": "0.1", "http": http, "storage": storage, **self.registry_settings()}
        (self.state / "registry.yml").write_text(json.dumps(settings))
        self.start_server("registry", "docker-registry", "serve", "registry.yml")
        self._await(lambda: "listening on" in self.log("registry"))
        return REGISTRY

    def registry_settings(self):
        return {}

    def start_minio(self, *buckets, tls=False):
        """Gives the URL; the keys are `minio_keys`. With `tls` it is a second server."""
        name, port = ("minio-tls", 9443) if tls else ("minio", 9000)
        for bucket in buckets:
            (self.state / name / bucket).mkdir(parents=True, exist_ok=True)
        settings = ["MINIO_BROWSER=off", "MINIO_UPDATE=off"]
        settings += map("MINIO_ROOT_{}={}".format, ("USER", "PASSWORD"), self.minio_keys)
        options = [f"--address={SERVERS}:{port}", f"--certs-dir={'.' if tls else 'no-certs'}"]
        self.start_server(name, *settings, "minio", "server", *options, name)
        self._await(lambda: "API:" in self.log(name))
        return f"{'https' if tls else 'http'}://{MINIO_HOST}:{port}"

    def start_slow_link(self):
        """Gives a kubeconfig for alice whose calls take 150 ms longer on average."""
        self._start_module("slow-link", "slow_link")
        self._await(lambda: "listening" in self.log("slow-link"))
        file = self.kubeconfig("alice-far-away")
        token = self.tokens["alice"]
        file.write_text(control_plane.kubeconfig("alice", token, self.authority, SLOW_API_PORT))
        file.chmod(0o600)
        give_to_user(file)
        return file

    @contextmanager
    def cut_off_from_api(self, pod):
        """Other pods, and port-forwards, still reach the pod. Gives whether it was running."""
        route = ["ip", "-netns", pod["metadata"]["uid"], "route"]
        was_running = not self.on_servers(*route, "delete", SERVERS, check=False).returncode
        try:
            yield was_running
        finally:
            self.on_servers(*route, "add", SERVERS, "via", GATEWAY, check=False)

    def kill_node_of(self, pod):
        """The pod dies without a word. It is evicted, and stays Terminating until it is forced."""
        name = pod["metadata"]["name"]
        self.kubectl("annotate", "pod", name, f"{NODE_IS_DEAD}=true", code=None)
        self.kubectl("delete", "pod", name, "--grace-period=1", "--wait=false", code=None)

    def pod_processes(self):
        """The command line of each process in any pod."""
        return list(self._pod_processes().values())

    def kill_in_pods(self, sign, pod=None):
        """Kills what shows `sign`, in one pod or in all. Returns whether there was any."""
        pids = [pid for pid, line in self._pod_processes(pod).items() if sign in line]
        self.on_servers("bash", "-c", 'kill -KILL "$@"', "-", *pids, check=False)
        return bool(pids)

    def on_servers(self, *words, check=True):
        argv = [*self._on(self._server_host), *words]
        return subprocess.run(argv, check=check, stderr=None if check else subprocess.DEVNULL)

    def _pod_processes(self, pod=None):
        root = Path(f"/proc/{self._server_host}/root")
        network = pod and root / "run/netns" / pod["metadata"]["uid"]
        lines = {}
        for process in (root / "proc").glob("[0-9]*"):
            with suppress(OSError):
                if network and not network.samefile(process / "ns/net"):
                    continue
                if f"\nUid:\t{POD_USER_ID}\t" in (process / "status").read_text():
                    words = (process / "cmdline").read_text().replace("\0", " ")
                    lines[process.name] = words.strip()
        return lines

    def log(self, server):
        return (self.state / f"{server}.log").read_text()

    def _write_files(self):
        for folder in (self.state / "images", self.state / "tmp", self.home):
            folder.mkdir(parents=True, exist_ok=True)
        for folder, mode in (
            (self.folder, 0o755),
            (self.state, 0o700),
            (self.state / "tmp", 0o1777),
        ):
            folder.chmod(mode)
        control_plane.make_certificates(self.state)
        shutil.copy(self.state / "ca.crt", self.authority)
        account = f"alice:x:{USER_ID}:{USER_ID}::{self.home}:/bin/bash\n"
        users = [f"{t},{u},{u},{control_plane.GROUPS[u]}\n" for u, t in self.tokens.items()]
        files = {"hosts": f"{HOSTS}{CLIENT} client\n", "admin.token": self.tokens["admin"]}
        files |= {"passwd": Path("/etc/passwd").read_text() + account, "tokens.csv": "".join(users)}
        for name, text in files.items():
            (self.state / name).write_text(text)
        for user, token in self.tokens.items():
            self.kubeconfig(user).write_text(control_plane.kubeconfig(user, token, self.authority))
            self.kubeconfig(user).chmod(0o600)
        for path in (self.home, self.kubeconfig("alice"), self.kubeconfig("eve")):
            give_to_user(path)

    def _on(self, host, folder=None):
        enter = ["nsenter", "-t", host, "-n", "-m", "-p", "-u", f"--wdns={folder or self.state}"]
        return [*enter, "env", "-i", "--default-signal", f"PATH={self.tools}:{SYSTEM_PATH}"]

    def _hold(self, prefix, option, script):
        """Gives the first process of new namespaces, which also collects their orphans."""
        argv = [*prefix, "unshare", option, "-mpuf", "--mount-proc", "--kill-child", "bash", "-ec"]
        pipe = subprocess.PIPE
        argv.append(f"{script}echo ready; read")
        holder = subprocess.Popen(argv, cwd=self.state, stdin=pipe, stdout=pipe)
        self._holders.append(holder)
        assert holder.stdout.readline() == b"ready\n"
        pid = str(holder.pid)
        while child := Path(f"/proc/{pid}/task/{pid}/children").read_text().strip():
            pid = child
        return pid

    def start_server(self, name, *argv):
        if name not in self._servers:
            argv = [*self._on(self._server_host), f"HOME={self.state}", *argv]
            with (self.state / f"{name}.log").open("w") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self._servers[name] = subprocess.Popen(argv, umask=0o022, **streams)

    def _start_module(self, name, module):
        python = [f"PYTHONPATH={TESTS}/support", self.python, "-u", "-B", "-m"]
        self.start_server(name, *python, f"kube.{module}", self.state)

    def _await(self, condition):
        def holds():
            for name, server in self._servers.items():
                assert server.poll() is None, self.log(name)[-3000:]
            return condition()

        eventually(holds)

    def _await_success(self, *words, **options):
        self._await(lambda: not self.kubectl(*words, code=None, **options).returncode)

    def start_node(self):
        self._start_module("node", "node_stand_in")
        self._await_success("get", f"node/{NODE}")

    def _start_operator(self):
        self._start_module("operator", "operator_stand_in")
        if real := control_plane.REAL_OPERATOR:
            (self.state / "real-operator").touch()  # the stand-in then plays only Kueue
            self.kubectl("apply", "--server-side", f"--filename={real}/config/crd/bases")
            options = [f"--kubeconfig={self.kubeconfig('admin')}", "--enable-leader-election=false"]
            self.start_server("kuberay", real / "bin/manager", *options)

    def _start_cluster(self):
        self.start_server("etcd", *control_plane.ETCD)
        self.start_server("api-server", *self.api_server)
        self._await_success("get", "--raw=/readyz")
        self.kubectl("apply", "--filename=-", stdin=control_plane.OBJECTS)
        for name, role in (("admin", "--clusterrole"), ("ray", "--role")):
            self.kubectl("create", "rolebinding", f"alice-{name}", role, name, "--user=alice")
        self.install_kuberay()  # first, or the garbage collector takes 30 s to learn of the CRDs
        self.apply(storage_stand_in.CLASS)
        self._mark_storage_class(is_default=True)
        self.start_server("controllers", *control_plane.CONTROLLER_MANAGER)
        self.start_server("scheduler", *control_plane.SCHEDULER)
        self._start_operator()
        as_admin = f"--kubeconfig={self.kubeconfig('admin')}"
        self.start_server("proxy", "kubectl", as_admin, "proxy", "--unix-socket=api.socket")
        self._await((self.state / "api.socket").exists)
        self.start_node()
        made = ("serviceaccount/default", "configmap/kube-root-ca.crt")
        self._await_success("get", *made, user="alice")
        self._await_success("auth", "can-i", "create", "rolebindings", user="alice")
