"""A pod's variables and volumes."""

import base64
import os
import re
import shutil
import time
from pathlib import Path

from kube import runtime, storage_stand_in
from kube.api import amount, beside
from kube.layout import API_PORT, SERVERS

CAPACITY = {"cpu": "48", "memory": "186Gi", "nvidia.com/gpu": "2", "pods": "110"}
CAPACITY["ephemeral-storage"] = "400Gi"
RESOURCES = {"secret": "secrets", "configMap": "configmaps"}


class Missing(Exception):
    pass


def expand(text, env):
    def value(found):
        return "$" if found[0] == "$$" else env.get(found[1], found[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", value, text)


class Inputs:
    def __init__(self, api, pod, folder):
        self.api, self.pod, self.folder = api, pod, folder
        self.in_memory, self.published, self.tokens = [], {}, {}

    async def data(self, kind, source, binary=True):
        name = source.get("name") or source["secretName"]
        found = await self.api.find(beside(self.pod, RESOURCES[kind], name))
        if not found and not source.get("optional"):
            raise Missing(f'{kind.lower()} "{name}" not found')
        data, binary_data = ((found or {}).get(key, {}) for key in ("data", "binaryData"))
        text, encoded = ({}, data) if kind == "secret" else (data, binary_data if binary else {})
        decoded = {key: base64.b64decode(value) for key, value in encoded.items()}
        return decoded | {key: value.encode() for key, value in text.items()}

    def downward(self, source, container=None):
        if reference := source.get("resourceFieldRef"):
            named = {each["name"]: each for each in self.pod["spec"]["containers"]}
            resources = named.get(reference.get("containerName"), container)["resources"]
            bound, name = reference["resource"].split(".", 1)
            given = resources.get(bound, {}).get(name, CAPACITY[name] if bound == "limits" else 0)
            return str(amount(given, reference.get("divisor", 1)))
        path, _, key = source["fieldRef"]["fieldPath"].partition("['")
        part, field = path.split(".")
        value = self.pod[part].get(field, {})
        return value.get(key[:-2], "") if key else str(value)

    async def variables(self, container):
        env = {"KUBERNETES_SERVICE_HOST": SERVERS, "KUBERNETES_SERVICE_PORT": str(API_PORT)}
        for source in container.get("envFrom", []):
            kind = "secret" if "secretRef" in source else "configMap"
            data = await self.data(kind, source[f"{kind}Ref"], binary=False)
            env |= {source.get("prefix", "") + k: os.fsdecode(v) for k, v in data.items()}
        for entry in container.get("env", []):
            source = entry.get("valueFrom", {})
            if kind := next((kind for kind in RESOURCES if f"{kind}KeyRef" in source), None):
                wanted = source[f"{kind}KeyRef"]
                data = await self.data(kind, wanted, binary=False)
                if wanted["key"] in data:
                    env[entry["name"]] = os.fsdecode(data[wanted["key"]])
                elif not wanted.get("optional"):
                    raise Missing(f"couldn't find key {wanted['key']} in {kind} {wanted['name']}")
            elif source:
                env[entry["name"]] = self.downward(source, container)
            else:
                env[entry["name"]] = expand(entry.get("value", ""), env)
        return env

    async def token(self, source):
        if (audience := source.get("audience")) not in self.tokens:
            bound = {key: self.pod["metadata"][key] for key in ("name", "uid")}
            spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", **bound}}
            spec |= {"expirationSeconds": 86400, "audiences": audience and [audience]}
            account = self.pod["spec"]["serviceAccountName"]
            path = beside(self.pod, "serviceaccounts", account, "token")
            answer = await self.api.call("POST", path, {"spec": spec})
            self.tokens[audience] = answer["status"]["token"].encode()
        return self.tokens[audience]

    async def files(self, kind, source, mode=0o644):
        """Contents and mode, by path."""
        mode, files = source.get("defaultMode", mode), {}
        if kind == "projected":
            for part in source["sources"]:
                files |= await self.files(*next(iter(part.items())), mode)
        elif kind == "serviceAccountToken":
            files[source["path"]] = await self.token(source), mode
        elif kind == "downwardAPI":
            files = {item["path"]: (self.downward(item).encode(), mode) for item in source["items"]}
        elif kind in RESOURCES:
            data = await self.data(kind, source)
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                if item["key"] in data:
                    files[item["path"]] = data[item["key"]], item.get("mode", mode)
                elif not source.get("optional"):
                    raise Missing(f"references non-existent {kind} key: {item['key']}")
        else:
            raise Missing(f"the node stand-in has no {kind} volumes")
        return files

    def publish(self, folder, files):
        """Links through `..data`, as on a real node, so that an update is atomic."""
        if self.published.get(folder) == files:
            return
        self.published[folder] = files
        version = folder / f"..{time.time_ns()}"
        version.mkdir(parents=True)
        for path, (content, mode) in files.items():
            (version / path).parent.mkdir(parents=True, exist_ok=True)
            (version / path).write_bytes(content)
            (version / path).chmod(mode | 0o440)  # as with the fsGroup that OpenShift assigns
        (folder / "..next").symlink_to(version.name)
        (folder / "..next").replace(folder / "..data")
        names = {Path(path).parts[0] for path in files}
        for name in names - set(os.listdir(folder)):
            (folder / name).symlink_to(f"..data/{name}")
        for name in set(os.listdir(folder)) - names - {"..data", version.name}:
            (os.unlink if (folder / name).is_symlink() else shutil.rmtree)(folder / name)

    def empty_dir(self, folder, source):
        if not folder.exists():
            folder.mkdir(parents=True)
            if source.get("medium") == "Memory":
                size = amount(source.get("sizeLimit", "1Gi"))
                runtime.mount("none", folder, "tmpfs", options=f"size={size}")
                self.in_memory.append(folder)
            folder.chmod(0o2777)
        return folder

    async def volumes(self):
        """Makes or updates them all. Gives each one's folder and whether it is read-only."""
        made = {}
        for volume in self.pod["spec"].get("volumes", []):
            name, kind = volume["name"], next(key for key in volume if key != "name")
            folder, source = self.folder / "volumes" / name, volume[kind]
            if kind == "emptyDir":
                made[name] = self.empty_dir(folder, source), False
            elif kind == "persistentVolumeClaim":
                path = beside(self.pod, "persistentvolumeclaims", source["claimName"])
                bound = (await self.api.call("GET", path))["spec"]["volumeName"]
                found = await self.api.call("GET", f"/api/v1/persistentvolumes/{bound}")
                if not storage_stand_in.attach(found, self.pod):
                    raise Missing(f'Multi-Attach error for volume "{bound}"')
                made[name] = Path(found["spec"]["hostPath"]["path"]), source.get("readOnly", False)
            else:
                self.publish(folder, await self.files(kind, source))
                made[name] = folder, True
        return made

    def mounts(self, container, volumes):
        shared = self.empty_dir(self.folder / "shm", {"medium": "Memory", "sizeLimit": "64Mi"})
        mounts = {f"/etc/{name}": (self.folder / name, True) for name in ("hosts", "resolv.conf")}
        mounts["/dev/shm"] = shared, False
        for wanted in container.get("volumeMounts", []):
            folder, read_only = volumes[wanted["name"]]
            if not (source := folder / wanted.get("subPath", "")).exists():
                self.empty_dir(source, {})
            mounts[wanted["mountPath"]] = source, read_only or wanted.get("readOnly", False)
        return mounts

    def remove(self):
        storage_stand_in.detach(self.pod)
        for folder in self.in_memory:
            runtime.unmount(folder)
        shutil.rmtree(self.folder)
