"""A cluster that has been planned and checked, but not yet built or submitted."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from launcher.config.plan import Origin, Plan
from launcher.config.request import Request
from launcher.inputs.delivery import Inputs
from launcher.staging.environment import Source
from launcher.staging.s3 import S3Storage
from launcher.staging.workdir import Workdir
from launcher.state.model import Secrets


@dataclass(frozen=True)
class Draft:
    """Everything that a backend needs to create a cluster."""

    request: Request
    plan: Plan  # lacks the values that come from the site, such as its folder
    source: Source
    workdir: Workdir
    variables: Mapping[str, str]  # from --setenv and --env-file
    storage: S3Storage
    inputs: Inputs

    def origin(self, cache: Path, format: str) -> Origin:
        workdir = self.workdir.projects.workdir
        left_out = dict.fromkeys([*self.source.left_out, *self.workdir.left_out])
        return Origin(
            folder=str(self.source.folder),
            workdir=str(workdir or ""),
            is_live=not (self.workdir.is_copied or self.workdir.is_frozen),
            cache=str(cache),
            copy_limit=self.request.site.snapshot_bytes,
            left_out=tuple(map(str, left_out)),
            choice=self.source.choice,
            format=format,
            build_on=self.request.options.build_on or "",
            registry=self.request.options.registry or "",
        )

    def new_secrets(self) -> Secrets:
        """Generates a token and a key, and bundles them with the user's secret variables."""
        return Secrets(
            token=secrets.token_hex(32),
            key=secrets.token_hex(32),
            environment={**self.variables, **self.storage.variables},
            storage_ca=self.storage.authority,
        )
