"""A stand-in for a default storage class of block devices, such as a cloud's disks.

A volume has the size that was asked for, and belongs to root until an fsGroup opens it. Each pod
counts as being on a node of its own, so only one at a time can have it.
"""

import os
from pathlib import Path

from kube import runtime
from kube.api import amount
from kube.layout import POD_USER_ID

CLASS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "disk"},
    "provisioner": "bed.test/disk",
}
IS_DEFAULT = "storageclass.kubernetes.io/is-default-class"
VOLUMES = "/api/v1/persistentvolumes"
CLAIMS = "/api/v1/persistentvolumeclaims"
_attached = {}  # the pod that has each volume


async def provision(api, state):
    volumes = {volume["metadata"]["name"]: volume for volume in await api.items(VOLUMES)}
    for claim in await api.items(CLAIMS):
        spec, uid = claim["spec"], claim["metadata"]["uid"]
        is_ours = spec.get("storageClassName") == "disk" and spec["accessModes"] == [
            "ReadWriteOnce"
        ]
        if not is_ours or volumes.pop(f"disk-{uid}", None):
            continue
        folder = state / "disks" / uid
        folder.mkdir(parents=True)
        size = spec["resources"]["requests"]
        runtime.mount("none", folder, "tmpfs", options=f"size={amount(size['storage'])},mode=755")
        (folder / "lost+found").mkdir(0o700)
        volume = {key: spec[key] for key in ("storageClassName", "accessModes")}
        volume["claimRef"] = {key: claim["metadata"][key] for key in ("name", "namespace", "uid")}
        volume |= {"capacity": size, "hostPath": {"path": str(folder)}}
        await api.call("POST", VOLUMES, {"metadata": {"name": f"disk-{uid}"}, "spec": volume})
    for name, volume in volumes.items():
        if name.startswith("disk-"):  # its claim has been deleted
            runtime.unmount(volume["spec"]["hostPath"]["path"])
            await api.call("DELETE", f"{VOLUMES}/{name}")


def attach(volume, pod):
    """Returns False while another pod has it."""
    name, uid = volume["metadata"]["name"], pod["metadata"]["uid"]
    if not name.startswith("disk-"):
        return True
    if _attached.setdefault(name, uid) != uid:
        return False
    if "fsGroup" in pod["spec"].get("securityContext", {}):
        folder = Path(volume["spec"]["hostPath"]["path"])
        os.chown(folder, 0, POD_USER_ID)  # the node gives every pod that group
        folder.chmod(0o2775)
    return True


def detach(pod):
    for name in [name for name, uid in _attached.items() if uid == pod["metadata"]["uid"]]:
        del _attached[name]
