"""The folder that started a cluster, as it is now."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from launcher.build.file_listing import Listing
from launcher.build.file_tree import FileTree
from launcher.config.plan import Input, Origin, Plan, Revision
from launcher.lifecycle.request import secret_files_in_settings
from launcher.node.protocol.trees import is_settled, stamp_of
from launcher.util.files import write_json
from launcher.util.hashing import hash_entry

if TYPE_CHECKING:  # these take longer to import than a whole update of the code does
    from launcher.build.lock.lockfile import Lock
    from launcher.build.spec.environment import Spec
    from launcher.build.spec.finding import Found
    from launcher.inputs.delivery import Inputs
    from launcher.staging.projects import Projects

_MAY_DECIDE_ENVIRONMENT = re.compile(
    r".*\.(toml|lock|txt|in|cfg|whl|tar\.gz|zip)|environment\.ya?ml|setup\.py|\.python-version"
)


class Environment(NamedTuple):
    found: Found
    built: Lock  # without the projects that run live
    revision: Revision


class Project:
    """Each property is worked out once, so make a new one to look again."""

    def __init__(self, plan: Plan, inputs: Sequence[Input]) -> None:
        assert plan.origin
        self._planned_inputs = inputs
        self.plan = plan
        self.origin = plan.origin
        self.cache = Path(self.origin.cache)
        self._known_key = hash_entry(("key", self.origin, plan.snapshot), self.cache)

    @cached_property
    def files(self) -> FileTree | None:
        """Its working folder, if the cluster has a copy of that."""
        if not self.plan.snapshot:
            return None
        listing = Listing(Path(self.origin.workdir), self.origin.copy_limit, self.left_out)
        return FileTree.of_listing(listing, self.cache)

    @property
    def left_out(self) -> list[Path]:
        """What a copy of its working folder lacks."""
        return left_out_for(self.origin, self._planned_inputs)

    @cached_property
    def inputs(self) -> Inputs | None:
        if not self._planned_inputs:
            return None
        from launcher.inputs.delivery import Inputs

        return Inputs(self._planned_inputs, self.cache, left_out_for(self.origin), "cluster")

    @cached_property
    def key(self) -> str:
        """The key of its environment, which is empty for an artifact or an image."""
        return (
            (self.remembered_key() or self.environment.revision.key) if self.origin.choice else ""
        )

    def remembered_key(self) -> str:
        """Returns "" if a file has changed since that may decide the environment."""
        with suppress(OSError, ValueError, KeyError):
            known = json.loads(self._known_key.read_bytes())
            if known["stamps"] == _stamps(known["places"], time.time()):
                return str(known["key"])
        return ""

    @cached_property
    def environment(self) -> Environment:
        """Locks the project if it has changed."""
        from launcher.build.lock.locking import ensure_lock

        began = time.time()
        found = self.find()
        lock = ensure_lock(found.spec, self.cache)
        projects = self.new_projects()
        built = projects.without_live(found.spec, lock, self.cache, left_out_for(self.origin))
        # What is built from a folder or a file of this machine depends on all of that.
        if not any(package.source and not package.commit for package in built.pip):
            self._remember(found.spec, projects.revision, began)
        return Environment(found, built, projects.revision)

    def forget_files(self) -> None:
        vars(self).pop("files", None)

    def new_projects(self) -> Projects:
        from launcher.staging.projects import Projects

        copied = frozenset(map(Path, self.files.tree)) if self.files else None
        workdir = Path(self.origin.workdir) if self.origin.workdir else None
        return Projects(workdir, copied, is_quiet=True)

    def find(self) -> Found:
        from launcher.staging.environment import find_chosen

        assert self.origin.choice
        return find_chosen(self.origin.choice, Path(self.origin.folder))

    def _remember(self, spec: Spec, revision: Revision, began: float) -> None:
        files = [spec.path, spec.lock_path, *spec.pip.included_files]
        files += [spec.project_lock.path] if spec.project_lock else []
        tops = [self.origin.folder, *(each.folder for each in revision.projects)]
        folders = [*tops, *(file.parent for file in files), *spec.pip.local_folders()]
        folders += [f"{top}/requirements" for top in tops]
        places = sorted(set(map(str, [*files, *folders])))
        with suppress(OSError):  # the cache is only an optimization
            stamps = _stamps(places, began)
            if all(stamps.values()):
                write_json(
                    self._known_key, {"key": revision.key, "places": places, "stamps": stamps}
                )


def left_out_for(origin: Origin | None, inputs: Sequence[Input] = ()) -> list[Path]:
    """Returns what `up` has left out of its copy, and any file of secrets that was named since."""
    left_out = [*map(Path, origin.left_out if origin else ()), *secret_files_in_settings()]
    if origin and inputs:
        from launcher.inputs.sources import places_in

        left_out += places_in(Path(origin.workdir), inputs)
    return left_out


def _stamps(places: list[str], moment: float) -> dict[str, str]:
    """Returns a stamp for each file, and for those of each folder that may decide the environment.

    It is empty for a file that may have changed since `moment`.
    """
    paths = [place for place in places if os.path.isfile(place)]
    for folder in filter(os.path.isdir, places):
        names = filter(_MAY_DECIDE_ENVIRONMENT.fullmatch, os.listdir(folder))
        paths += filter(os.path.isfile, (os.path.join(folder, name) for name in names))
    facts = {path: os.stat(path) for path in paths}
    return {
        path: stamp_of(each) if is_settled(each, moment) else "" for path, each in facts.items()
    }
