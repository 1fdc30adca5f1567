"""Gives other code and another image to a RayCluster that Kueue holds back.

The new inputs go into new Secrets, and one patch points all the pod templates at them. Kueue then
changes the cluster's Workload in place, so that it keeps its place in the queue.
"""

from __future__ import annotations

import base64
import secrets
from contextlib import suppress

from msgspec.structs import replace

from launcher.backends.kuberay import image, manifests
from launcher.backends.kuberay.api import Object
from launcher.backends.kuberay.creation import in_secrets, keep_workdir
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.build.artifact import Artifact
from launcher.config.plan import Revision
from launcher.errors import AccessError
from launcher.staging.snapshot import Snapshot
from launcher.util.files import encode_json


def replace_inputs(
    store: ConfigMapStore, revision: Revision, snapshot: Snapshot | None, artifact: Artifact | None
) -> bool:
    """Returns False if Kueue has admitted the cluster first."""
    packed = snapshot.packed() if snapshot else b""
    workdir = in_secrets(packed, str(snapshot and snapshot.folder))
    pod_image = None
    if artifact:
        assert store.plan.origin
        pod_image = image.successor(store.placement.image, artifact, store.plan.origin.registry)
        revision = pod_image.noted_in(revision)
    inputs = _new_secrets(store, revision, workdir)
    replaced = _swap(store, inputs, pod_image)
    unused = _names_of(inputs) if replaced is None else replaced
    with suppress(AccessError):  # they go with the cluster anyway
        for name in unused:
            if name != store.prefix:  # the pods' token and the clients' key stay there
                store.api.delete("secrets", name)
    if replaced is not None:
        store.write_file(store.cluster.revision, encode_json(revision))
        keep_workdir(store, revision, packed)
    return replaced is not None


def _swap(
    store: ConfigMapStore, inputs: list[Object], pod_image: image.PodImage | None
) -> list[str] | None:
    """Returns the names of the Secrets that `inputs` have replaced, or None if it is too late."""
    while cluster := store.ray_cluster():
        present = _inputs_of(cluster)
        if present == _names_of(inputs):  # the answer to the patch was lost
            return []
        if not store.is_held_back(cluster):
            break
        for body in inputs:
            body["metadata"]["ownerReferences"] = cluster["metadata"]["ownerReferences"]
            store.api.create(body)
        for template, _ in manifests.pod_templates(cluster):
            _point(template["spec"], _names_of(inputs), pod_image)
        version = {"resourceVersion": cluster["metadata"]["resourceVersion"]}
        change = {"metadata": version, "spec": cluster["spec"]}
        if store.api.patch_if_unchanged("rayclusters", store.plan.name, change):
            return present
    return None


def _names_of(objects: list[Object]) -> list[str]:
    return [each["metadata"]["name"] for each in objects]


def _new_secrets(store: ConfigMapStore, revision: Revision, workdir: list[bytes]) -> list[Object]:
    """The agent and the keys stay those of `up`."""
    first = store.api.get("secrets", store.prefix) or {"data": {}}
    files = {name: base64.b64decode(data) for name, data in first["data"].items()}
    plan = replace(store.plan, revision=revision, projects=revision.projects)
    files["plan.json"] = encode_json(plan)
    return manifests.input_secrets(plan, files, workdir, f"-u{secrets.token_hex(3)}")


def _inputs_of(cluster: Object) -> list[str]:
    head = manifests.pod_templates(cluster)[0][0]["spec"]
    return [source["secret"]["name"] for source in _inputs_volume(head)["sources"]]


def _inputs_volume(pod: Object) -> Object:
    volume = next(each for each in pod["volumes"] if each["name"] == manifests.INPUTS_VOLUME)
    projected: Object = volume["projected"]
    return projected


def _point(pod: Object, names: list[str], pod_image: image.PodImage | None) -> None:
    _inputs_volume(pod)["sources"] = [{"secret": {"name": name}} for name in names]
    if pod_image and pod_image.settings:
        ray = next(each for each in pod["containers"] if each["name"] == "ray")
        role = "head" if ray["command"][-1].endswith("head-pod") else "worker"
        ray.update(image=pod_image.name, command=manifests.command(pod_image.settings, role))
