"""Variables that a site sets for the user's programs, unless the user has set them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from launcher.hosts import Host
from launcher.sites import Site

_FOLLOW_THE_HUB = ("TRANSFORMERS_OFFLINE", "HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE")


def offline(own: Mapping[str, str]) -> dict[str, str]:
    hub = own.get("HF_HUB_OFFLINE", own.get("TRANSFORMERS_OFFLINE", "1"))
    return {**dict.fromkeys(("HF_HUB_OFFLINE", *_FOLLOW_THE_HUB), hub), "WANDB_MODE": "offline"}


def defaults(
    site: Site, host: Host, root: Path, given: Mapping[str, str], *, on_node: bool
) -> dict[str, str]:
    """`on_node` is false for the login node, which is where downloads are made."""
    data = root / "data"
    variables = {"LAUNCHER_DATA_DIR": str(data)}
    if not site.offline:
        return variables
    own = {**host.environ, **given}
    variables |= offline(own) if on_node else {}
    variables["WANDB_DIR"] = str(data)
    if own.get("XDG_CACHE_HOME"):  # the user has moved every cache already
        return variables

    # Models would fill the home. But nodes cannot download again what is there now, so it stays.
    home = Path(own.get("HOME", "/")) / ".cache"
    for variable, name in (("HF_HOME", "huggingface"), ("TORCH_HOME", "torch")):
        if variable not in own and (host.glob(data, name) or not host.glob(home / name, "hub")):
            variables[variable] = str(data / name)
    if "HF_HOME" in variables:
        variables["HF_TOKEN_PATH"] = str(home / "huggingface/token")
    return variables
