"""The Kubernetes bed with a real node: a kubelet and containerd, in the virtual machine.

The control plane and CoreDNS stay outside at full speed, and reach the guest through a tap.
"""

import json
import shutil
from contextlib import ExitStack

from foreign import system_layer, write_image
from helpers import output_of
from kube import control_plane
from kube.bed import KubeBed
from kube.layout import API_PORT, API_SERVICE, GATEWAY, HOSTS, POD_NETWORK, POD_USER_ID, SERVERS
from registries import PASSWORD, USER

from vm.guest import Guest
from vm.image import guest_image

CONDA_PACKAGES = ("kubernetes-node=1.34", "cni-plugins", "coredns")
NODE, NODE_ADDRESS, PODS = "guest", f"{POD_NETWORK}.0.2", "10.87.0.0/24"
VOLUMES = 16  # each serves one cluster
TAP = f"""ip tuntap add guest mode tap; ip link set guest master pods up
ip route add {PODS} via {NODE_ADDRESS}"""
COREFILE = """. {
  kubernetes cluster.local {
    kubeconfig ../admin.kubeconfig
  }
}"""
CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
disable_apparmor = true
cni.bin_dir = "/opt/cni"
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": PODS, "routes": [{"dst": "0.0.0.0/0"}]},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [SERVERS],
    "clusterDomain": "cluster.local",
    "cpuCFSQuota": False,  # an emulated pod needs all the time that it can get
    "runtimeRequestTimeout": "10m",
}
# One rule takes the place of kube-proxy, since the API's is the only Service with an address.
START = f"""modprobe -a 9p 9pnet_virtio overlay veth
mount -t 9p -o trans=virtio,msize=512000,ro node /mnt
ip address add {NODE_ADDRESS}/16 dev eth1; ip link set eth1 up; ip route add default via {GATEWAY}
iptables -t nat -A PREROUTING -d {API_SERVICE} -p tcp -j DNAT --to {SERVERS}:{API_PORT}
mkdir -p /opt/cni /etc/cni/net.d /volumes/{{1..{VOLUMES}}}
cd /mnt; cp kubelet /usr/bin; cp ptp host-local loopback /opt/cni; cp pods.conf /etc/cni/net.d
cat hosts >>/etc/hosts; cp config.toml /etc/containerd
install -D ca.crt /etc/ssl/certs/ca-certificates.crt
systemctl restart containerd
ctr -n k8s.io images import --index-name localhost/pause:1 pause.tar
systemd-run --unit=kubelet kubelet --config=/mnt/kubelet.json --kubeconfig=/mnt/admin.kubeconfig \\
  --node-ip={NODE_ADDRESS}
"""
_POLICY = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": "any-uid"}}
_PODS = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
_UID = (
    f"Object{{spec: Object.spec{{securityContext: "
    f"Object.spec.securityContext{{runAsUser: {POD_USER_ID}}}}}}}"
)
# It gives each pod a user that the image does not know, as OpenShift does.
ANY_UID = [
    _POLICY
    | {
        "kind": "MutatingAdmissionPolicy",
        "spec": {
            "matchConstraints": {"resourceRules": [_PODS]},
            "reinvocationPolicy": "Never",
            "mutations": [
                {"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": _UID}}
            ],
        },
    },
    _POLICY | {"kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": "any-uid"}},
]


def local_volume(number):
    """A volume of the default class. The kubelet applies an fsGroup to this kind."""
    anywhere = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}
    spec = {"storageClassName": "disk", "accessModes": ["ReadWriteOnce"]}
    spec |= {"capacity": {"storage": "1Ti"}, "local": {"path": f"/volumes/{number}"}}
    spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [anywhere]}}
    kind = {"apiVersion": "v1", "kind": "PersistentVolume"}
    return kind | {"metadata": {"name": f"local-{number}"}, "spec": spec}


class KubeletBed(KubeBed):
    api_server = control_plane.API_SERVER

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._stack = ExitStack()

    def close(self):
        self._stack.close()
        super().close()

    def registry_settings(self):
        """It asks for a login, so that a node can pull only with a pod's secret."""
        output_of("htpasswd", "-Bbc", self.state / "htpasswd", USER, PASSWORD)
        return {"auth": {"htpasswd": {"realm": "bed", "path": "htpasswd"}}}

    def pod_processes(self):
        listing = self.guest.shell(f"ps -o args= -u {POD_USER_ID} || true")
        return listing.splitlines()

    def start_node(self):
        self.apply(*ANY_UID, *map(local_volume, range(1, VOLUMES + 1)))
        (self.state / "Corefile").write_text(COREFILE)
        self.start_server("dns", "coredns")
        self.on_servers("sh", "-ec", TAP)
        guest = Guest(guest_image("containerd", "iptables"), self.folder / "guest")
        network = f"/proc/{self._server_host}/ns/net"
        running = guest.running({"node": self._write_nodes_files()}, "apparmor=0", network)
        self.guest = self._stack.enter_context(running)
        guest.shell(START)
        self._await_success("wait", "--for=condition=Ready", f"node/{NODE}")

    def _write_nodes_files(self):
        folder = self.state / "node"
        folder.mkdir()
        plugins = [self.tools / "../lib/cni" / name for name in ("ptp", "host-local", "loopback")]
        for file in (*plugins, self.tools / "kubelet", self.authority, self.kubeconfig("admin")):
            shutil.copy(file, folder)
        texts = {"hosts": HOSTS, "config.toml": CONTAINERD}
        texts |= {"pods.conf": json.dumps(NETWORK), "kubelet.json": json.dumps(KUBELET)}
        for name, text in texts.items():
            (folder / name).write_text(text)
        pause = {"Entrypoint": ["/usr/bin/sleep", "infinity"]}
        write_image(folder / "pause.tar", [system_layer()], pause)
        return folder
