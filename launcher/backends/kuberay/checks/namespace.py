"""The checks that `doctor` makes of a Kubernetes namespace. Only --deep creates anything."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial

from launcher.backends.kuberay import claims, creation, image, login, preflight, quotas, rights
from launcher.backends.kuberay.api import Api, Object
from launcher.backends.kuberay.checks import pod_checks
from launcher.backends.kuberay.checks.trial import Trial
from launcher.backends.kuberay.manifests import SHARED_ACCOUNT, pod_templates
from launcher.diagnostics.all_reduce import check_all_reduce
from launcher.diagnostics.checklist import Finding, NamedCheck
from launcher.diagnostics.context import CheckContext
from launcher.errors import ArtifactError, RequestError, suggest
from launcher.oci import pull
from launcher.oci.reference import Reference
from launcher.util.units import show_size


def namespace_checks(context: CheckContext) -> Iterator[NamedCheck]:
    """Yields the checks in order. Each must be run before the next is requested."""
    namespace = Namespace(context)
    yield NamedCheck("login", namespace.check_login, fix=login.LOG_IN)
    yield NamedCheck("kuberay", namespace.check_kuberay, after=["login"])
    yield NamedCheck("rights", namespace.check_rights, after=["login"])
    yield context.request_check()
    yield NamedCheck("queue", namespace.check_queue, after=["rights", "request"])
    yield NamedCheck("quota", namespace.check_quota, after=["rights", "request"])
    yield NamedCheck("results", namespace.check_results, after=["rights", "request"])
    fix = "`launcher up --dry-run` shows them; a pod patch or other options change them"
    yield NamedCheck("manifests", namespace.check_manifests, ["kuberay", "rights", "request"], fix)
    if not context.request.options.image:
        yield context.environment_check()
        yield context.gpu_support_check()
    fix = "another --image or --registry"
    yield NamedCheck("image", namespace.check_image, ["environment"], fix)
    if context.deep:
        fix = "`launcher up -- true` with these options fails in the same way, and keeps the logs"
        yield NamedCheck("job", namespace.check_job, ["queue", "quota", "manifests", "image"], fix)
        for name, judge in pod_checks.JUDGES.items():
            after = [] if namespace.trial.reports else ["job"]
            yield NamedCheck(name, partial(namespace.trial.judge, judge), after)
        yield NamedCheck("all-reduce", namespace.check_all_reduce, ["job", *pod_checks.JUDGES])


class Namespace:
    """The checks of one namespace, which share a login and the rendered manifests."""

    def __init__(self, context: CheckContext) -> None:
        self.context = context
        self.trial = Trial(context)
        self._options = context.request.options

    @cached_property
    def _image(self) -> str:
        """An image that pods can pull now, or "" if `up` has yet to build or push one."""
        if self._options.image or not self._options.registry:
            return self._options.image or ""
        found = self.context.environment
        return found.image_digest and image.pushed_before(
            self.context.source, found.built_as, found.image_digest
        )

    @cached_property
    def _api(self) -> Api:
        credentials = login.log_in(self._options.context)
        return Api(credentials, self._options.namespace or credentials.namespace)

    @cached_property
    def _objects(self) -> dict[str, Object]:
        """What `up --dry-run` prints, by kind."""
        objects = creation.preview(self.context.draft, self._api.namespace)
        return {each["kind"]: each for each in objects}

    def check_login(self) -> Finding:
        # Some servers do not report the user's name, so test the login with a request of its own.
        self._api.call("GET", "/apis")
        return Finding("ok", f"{self._api.user or 'logged in'} on {self._api.login.server}")

    def check_kuberay(self) -> Finding:
        preflight.require_kuberay(self._api)
        return Finding("ok", "the CRD for ray.io/v1 RayClusters is installed")

    def check_rights(self) -> Finding:
        seen = f"you have the permissions that a cluster needs in {self._api.namespace}"
        if rights.require_rights(self._api):
            seen += f", with the account {SHARED_ACCOUNT} that an admin has set up"
        return Finding("ok", seen)

    def check_queue(self) -> Finding:
        named = self.context.plan.resources.partition
        known = [queue["metadata"]["name"] for queue in self._api.find_if_allowed("localqueues")]
        if named and known and named not in known:
            return Finding(
                "failed", f"Kueue has no queue {named}", f"--queue {suggest(named, known)}"
            )
        if named and not known:
            seen = f"cannot confirm {named}: no Kueue queue is visible in {self._api.namespace}"
            return Finding("warning", seen, "leave out --queue, unless the site gave you this one")
        if chosen := named or preflight.default_queue(self._api):
            return Finding("ok", f"Kueue's {chosen}")
        if known:
            fix = f"--queue {' or '.join(known)}"
            return Finding("warning", "Kueue has queues here, and none is the default", fix)
        return Finding("skipped", "no Kueue queue is visible, and --queue was not given")

    def check_quota(self) -> Finding:
        limits = quotas.require_quota(self._api, self._objects["RayCluster"])
        if limits is None:
            return Finding("skipped", "you may not list the namespace's quotas")
        for limit in limits:
            if limit.needed > limit.left:
                return Finding("warning", str(limit), "wait for other pods to end, or ask for less")
        return Finding("ok", "; ".join(map(str, limits)) or "no quota limits its pods")

    def check_results(self) -> Finding:
        plan = self.context.plan
        size = claims.wanted_size(self._options, plan)
        if not size:
            return Finding("skipped", "the cluster asks for no volume of its own")
        if obstacle := claims.obstacle(self._api, self._objects["PersistentVolumeClaim"]):
            return Finding("warning", f"{obstacle}, so {claims.WITHOUT_CLAIM}", claims.FIX)
        return Finding("ok", f"the namespace allows a volume of {show_size(size)} for them")

    def check_manifests(self) -> Finding:
        api = self._api
        options = self._options
        preflight.require_referenced_objects(
            api, options.secrets or (), options.service_account or "", ()
        )
        for kind in ("Job", "RayCluster"):
            api.create(self._objects[kind], dryRun="All")
        if not api.is_allowed("create", "pods"):
            return Finding(
                "ok", "the server accepts the RayCluster; you lack permission to test its pods"
            )
        # Try the pods too. In `up`, Pod Security or a LimitRange rejects them only during the wait.
        for template, _ in pod_templates(self._objects["RayCluster"]):
            metadata = template["metadata"] | {"name": self.context.plan.name}
            pod = {"apiVersion": "v1", "kind": "Pod", **template, "metadata": metadata}
            try:
                api.create(pod, dryRun="All")
            except RequestError as error:
                # The server tests quotas last, and check_quota reports them.
                if "exceeded quota" not in error.detail:
                    raise
        return Finding("ok", "the server accepts the RayCluster and its pods")

    def check_image(self) -> Finding:
        if not self._options.image and not self._options.registry:
            fix = "--registry HOST/PROJECT to build and push one, or --image"
            return Finding("warning", "no image or registry is named, and `up` needs one", fix)
        planned = image.planned_image(self.context.source)
        if not self._options.image and self._image:
            return Finding("ok", f"{self._image} has been pushed")
        if not self._options.image:
            name = planned.partition("@")[0]
            return Finding("skipped", f"`up` pushes to {name}, which was not tried")
        if "@" in planned:
            return Finding("skipped", f"{planned} is pinned, and `up` takes it as it is")
        try:
            digest = pull.digest_of(Reference.parse_source(planned))
            return Finding("ok", f"{planned} is {digest}")
        except ArtifactError as error:
            fix = "check its name; the nodes may be able to pull it even if this machine cannot"
            return Finding("warning", error.message, fix)

    def check_job(self) -> Finding:
        if not self._image:
            fix = "--image REF; or run this again after an `up` with this --registry"
            return Finding(
                "skipped", "the image is not in a registry, and doctor does not push", fix
            )
        return self.trial.run(self._image)

    def check_all_reduce(self) -> Finding:
        if not self.trial.reports:
            return Finding("skipped", "no pod was started")
        if not self.trial.reports[0].has("collectives"):
            return Finding("skipped", "the image has no PyTorch")
        return check_all_reduce(self.context, image=self._image)
