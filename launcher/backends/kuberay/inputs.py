"""Puts a new cluster's inputs on its volume, before any of its pods is made."""

from __future__ import annotations

from pathlib import Path

from launcher.backends.kuberay import claims, manifests
from launcher.backends.kuberay.api import Api
from launcher.backends.kuberay.placement import placement_of
from launcher.backends.kuberay.volume_pod import volume_shell
from launcher.config.options import IN_PLACE
from launcher.config.plan import Input, Plan
from launcher.errors import RequestError
from launcher.inputs.delivery import Inputs, in_pod
from launcher.inputs.site_store import SiteStore


def are_sent(inputs: Inputs) -> bool:
    return any(not each.source.startswith(IN_PLACE) for each in inputs.planned)


def require_volume(inputs: Inputs, plan: Plan, claim_size: int) -> None:
    resumes = plan.given and plan.given.resumes
    if (resumes or are_sent(inputs)) and not (claim_size or manifests.writable_pvcs(plan)):
        what = "the earlier results" if resumes else "the inputs"
        message = f"{plan.name} has no volume, through which its pods would get {what}"
        raise RequestError(message, hint=f"{claims.FIX}, or a --results-size")


def deliver(
    api: Api, plan: Plan, pod: manifests.PodInputs, inputs: Inputs, claim_size: int
) -> tuple[Input, ...]:
    """If any input is sent, this creates the cluster's own claim."""
    if not are_sent(inputs):
        return tuple(map(in_pod, inputs.planned))
    claim = manifests.claim(plan, claim_size) if placement_of(plan).claim else None
    patch = manifests.readers_patch(plan, pod)
    with volume_shell(api, plan, patch, writes=True, claim=claim) as shell:
        return inputs.deliver(SiteStore(shell, Path(plan.input_root)))
