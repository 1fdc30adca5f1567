"""A cache of Hugging Face's for one cluster, in which `from_pretrained` finds its hf:// inputs.

The user's own cache is not changed, or one run's commit would become that of all the others.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Mapping

from ..protocol.files import publish_link, publish_text
from ..protocol.inputs import Input

_OWN_VARIABLE = "HF_HUB_CACHE"
# Some libraries prefer one of these, if it is set.
_OTHER_VARIABLES = ("HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "SENTENCE_TRANSFORMERS_HOME")


def variables(cache: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Online, a library would ask the Hub for the latest commit, and not take the recorded one."""
    names = [_OWN_VARIABLE, *filter(env.get, _OTHER_VARIABLES)]
    return {**dict.fromkeys(names, str(cache)), "HF_HUB_OFFLINE": env.get("HF_HUB_OFFLINE", "1")}


def link_users_cache(cache: Path, env: Mapping[str, str]) -> None:
    """Keeps what the user has downloaded at the site within reach."""
    all_caches = env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = env.get("HF_HOME") or f"{all_caches}/huggingface"
    usual = next(filter(None, map(env.get, (_OWN_VARIABLE, *_OTHER_VARIABLES))), f"{home}/hub")
    cache.mkdir(exist_ok=True)
    for repository in Path(usual).expanduser().glob("*--*"):
        with suppress(FileExistsError):
            (cache / repository.name).symlink_to(repository)


def add(cache: Path, item: Input, files: Path) -> None:
    repository = cache / item["hub_folder"]
    if repository.is_symlink():  # into the user's own cache
        repository.unlink()
    publish_link(repository / "snapshots" / item["commit"], files)
    for name in {"main", item["hub_revision"]}:
        reference = repository / "refs" / name
        reference.parent.mkdir(parents=True, exist_ok=True)
        publish_text(reference, item["commit"])
