"""Sums an environment up, so that an update can tell how little of it a cluster lacks."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence

import msgspec

from launcher.build.builder import with_project_files
from launcher.build.lock.lockfile import Lock
from launcher.build.spec.environment import Spec
from launcher.config.plan import PlannedProject, Revision


def revision_of(
    spec: Spec, digest: str, built: Lock, projects: Sequence[PlannedProject], bound: Sequence[str]
) -> Revision:
    """`built` is the lock without the live projects, and `bound` the further folders they need."""
    packages = {
        package.name: _hash([package.source_hash, package.file, package.subdirectory])
        for package in with_project_files(spec, built).pip
    }
    conda = [package.sha256 for package in built.conda]
    base = built.base.digest if built.base else ""
    foundation = _hash([conda, base, built.glibc, spec.variables, spec.pip.project.build, bound])
    return Revision(
        key=_hash([foundation, packages, projects]),
        name=spec.name,
        lock=digest,
        foundation=foundation,
        packages=packages,
        projects=tuple(projects),
    )


def _hash(value: object) -> str:
    text = json.dumps(msgspec.to_builtins(value), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:20]
