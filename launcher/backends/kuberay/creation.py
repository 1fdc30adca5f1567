"""From a request to the objects of a cluster on Kubernetes."""

from __future__ import annotations

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from msgspec import structs

from launcher.backends.kuberay import image, login, manifests, patching, preflight
from launcher.backends.kuberay.api import Api, Object
from launcher.backends.kuberay.manifests import PIECE, Extras
from launcher.backends.kuberay.store import ConfigMapStore
from launcher.config.plan import KubePlan, Mount, Plan
from launcher.errors import ConfigError, RequestError
from launcher.lifecycle import cluster_index
from launcher.lifecycle.submit import Submission, now
from launcher.node.pod_layout import WORKDIR
from launcher.staging import env_defaults, node_bundle
from launcher.staging.environment import IN_PLACE
from launcher.staging.s3 import Storage
from launcher.state.folder_store import FolderStore
from launcher.util import paths
from launcher.util.units import MIB, parse_time, show_size

_MOST_PACKED = 16 * MIB
_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"


@dataclass(frozen=True)
class KubeSubmission(Submission):
    def __post_init__(self) -> None:
        options, name = self.request.options, self.plan.name
        if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
            fixed = re.sub(r"^(?=\d)", "ray-", re.sub("[^a-z0-9]+", "-", name.lower()).strip("-"))
            raise ConfigError(f"Kubernetes does not allow the name {name}", hint=f"--name {fixed}")
        named = (options.namespace, options.service_account, *(options.secrets or ()))
        for word in (*named, self.plan.resources.partition or None):
            if word is not None and not re.fullmatch(_NAME, word):
                raise ConfigError(f"{word!r} cannot name anything on Kubernetes")
        if options.route and not re.fullmatch(r"https://[^\s@]+", options.route):
            raise ConfigError("--route is not an address", hint="--route https://HOST/PATH")
        image.planned_image(self.source)

    def script(self, record: FolderStore | None = None) -> str:
        """The manifests, with each Secret's values left out."""
        options = self.request.options
        namespace = options.namespace or login.current_namespace(options.context)
        place = KubePlan(
            server="",
            context="",
            namespace=namespace,
            stem="",
            image=image.planned_image(self.source),
        )
        plan = self._planned(place, self.plan.resources.partition)
        objects = [*manifests.record(plan), *_live(plan, self._extras(plan, [b""]))]
        for each in objects:
            if each["kind"] == "Secret" and "data" in each:
                each["data"] = dict.fromkeys(each["data"], "")
        return yaml.dump_all(objects, Dumper=_Plain, sort_keys=False, width=100)

    def prepare(self) -> FolderStore:
        options = self.request.options
        who = login.log_in(options.context)
        api = Api(who, options.namespace or who.namespace)
        place = KubePlan(
            server=who.server,
            context=who.context,
            context_was_named=bool(options.context),
            owner=api.user,
            namespace=api.namespace,
            stem="",
            image="unknown",
        )
        queue = self.plan.resources.partition or preflight.default_queue(api)
        draft = self._planned(place, queue)
        preflight.require_fit(api, draft, self._extras(draft, []))
        chosen = self
        if self.storage.url and preflight.holds_storage_keys(api, options.secrets or ()):
            # The Secret was asked for, and the caller's own keys merely lie around.
            chosen = replace(self, storage=Storage.of(self.request, self.variables, ambient={}))
        chosen.storage.check()
        workdir = self._packed_workdir()
        plan = self._planned(structs.replace(place, image=image.pushed_image(self.source)), queue)
        preflight.take_name(api, plan.name)
        record = ConfigMapStore(plan, api)
        record.unsent = _live(plan, chosen._extras(plan, workdir))
        first, *others = manifests.record(plan)
        made = api.create(first) or api.get("configmaps", record.kube.stem)
        assert made
        cluster_index.remember(record)
        try:
            for body in others:
                api.create(manifests.owned_by(made, body))
        except BaseException:
            record.discard()
            cluster_index.forget(record)
            raise
        return record

    def _planned(self, place: KubePlan, queue: str) -> Plan:
        plan, site = self.plan, self.request.site
        stem = plan.job_name.replace(".", "-")
        claims = [m.target for m in plan.mounts if m.source.startswith("pvc:") and not m.read_only]
        variables = env_defaults.offline(self.variables) if site.offline else {}
        variables |= {"LAUNCHER_DATA_DIR": f"{claims[0]}/launcher/data"} if claims else {}
        kube = structs.replace(
            place,
            stem=stem,
            lasting=f"{claims[0]}/launcher/{stem}" if claims else "",
            open_dashboard=plan.auth
            and (site.kubernetes.routes or bool(self.request.options.route)),
            route=(self.request.options.route or "").rstrip("/"),
        )
        in_place = self.workdir.given.removeprefix(IN_PLACE)
        if not self.workdir.snapshot and not in_place.startswith("/"):
            raise ConfigError("on Kubernetes, --workdir site:PATH needs a whole path in the pod")
        return structs.replace(
            plan,
            created=now(),
            resources=structs.replace(plan.resources, partition=queue),
            workdir=str(WORKDIR) if self.workdir.snapshot else in_place,
            snapshot=bool(self.workdir.snapshot),
            variables=variables,
            kube=kube,
        )

    def _extras(self, plan: Plan, workdir: list[bytes]) -> Extras:
        options, rules = self.request.options, self.request.site.kubernetes
        patches = [patching.checked(rules.patch, f"`patch` of the site {plan.site}")]
        patches += (
            [patching.read_patch(paths.expand_user(options.pod_patch))] if options.pod_patch else []
        )
        # Kueue admits all pods or none. Without it, some may hold GPUs while others wait.
        wait = parse_time(str(rules.queue_timeout)) if plan.resources.partition else 0
        extras = Extras(
            agent=node_bundle.agent(),
            secrets=self.secrets(),
            deadline=wait + plan.start_timeout,
            gpu_resource=rules.gpus,
            user_secrets=options.secrets or (),
            service_account=options.service_account or "",
            patches=patches,
        )
        return replace(extras, workdir=workdir) if plan.snapshot else extras

    def _packed_workdir(self) -> list[bytes]:
        if not (snapshot := self.workdir.snapshot):
            return []
        with tempfile.TemporaryDirectory(prefix="launcher-snapshot-") as work:
            snapshot.write(archive := Path(work, "workdir.tar.gz"))
            if (size := archive.stat().st_size) > _MOST_PACKED:
                raise RequestError(
                    f"{snapshot.folder} packs to {show_size(size)}, and on Kubernetes the limit "
                    f"is {show_size(_MOST_PACKED)}",
                    hint="list what the job does not need in .launcherignore, and keep data on "
                    "a claim or in --storage",
                )
            packed = archive.read_bytes()
        return [packed[start : start + PIECE] for start in range(0, len(packed), PIECE)]


def parse_mount(text: str) -> Mount:
    match = re.fullmatch(rf"((?:pvc|secret|configmap):{_NAME}):(/[^:\0\n]+)(?::(ro|rw))?", text)
    if not match:
        hint = "--mount pvc:NAME:/PATH, also with :ro; or secret: or configmap: in place of pvc:"
        raise ConfigError(f"{text!r} is not a mount for a pod", hint=hint)
    return Mount(match[1], match[3].rstrip("/"), match[4] == "ro")


def _live(plan: Plan, extras: Extras) -> list[Object]:
    supports = manifests.supports(plan, extras)
    return [manifests.timer(plan, extras), *supports, manifests.ray_cluster(plan, extras)]


class _Plain(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Plain.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, style="|" if "\n" in text else None
    ),
)
