"""Solves and installs the conda half of an environment, through py-rattler."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import rattler
from rattler import exceptions

from launcher.build.lockfile import CondaPackage
from launcher.build.spec import Line, Spec
from launcher.errors import BuildError, ConfigError
from launcher.tools import without_credentials

T = TypeVar("T")
PLATFORM = "linux-64"
GLIBC_MINOR = 28  # RHEL 8, the oldest system in common use at HPC centres
CUDA = "12.9"  # CUDA 13 dropped the V100
_NETWORK_HINT = "check the network; CONDA_CHANNEL_ALIAS names a mirror"


def solve(spec: Spec, keep: Sequence[CondaPackage], cache: Path) -> tuple[CondaPackage, ...]:
    """The packages for `spec`, staying with those in `keep` where it allows."""
    channels = Channels(spec)
    wanted = [_match_spec(line) for line in spec.conda]
    if spec.pip.requirements:
        wanted.append(rattler.MatchSpec("python"))
    try:
        records = complete(
            rattler.solve(
                list(channels.by_alias.values()),
                wanted,
                gateway=rattler.Gateway(cache / "repodata", client=client()),
                platforms=["linux-64", "noarch"],
                virtual_packages=_target_machine(spec),
                locked_packages=[
                    channels.record(p) for p in keep if p.channel in channels.by_alias
                ],
                channel_priority=rattler.ChannelPriority.Flexible,
            )
        )
    except exceptions.SolverError as error:
        raise BuildError(
            f"the conda packages in {spec.path} cannot be installed together on {PLATFORM}",
            detail=explain(error),
            hint="check the names, loosen the pins, and drop build strings from another platform",
        ) from None
    except exceptions.GatewayError as error:
        raise BuildError(
            "cannot read the conda channels", detail=explain(error), hint=_NETWORK_HINT
        ) from None
    return tuple(sorted((channels.package(record) for record in records), key=lambda p: p.name))


def install(
    spec: Spec, packages: Sequence[CondaPackage], folder: Path, prefix: str, cache: Path
) -> None:
    """Installs into `folder` the files that belong at `prefix`. Each download's hash is checked."""
    channels = Channels(spec)
    try:
        complete(
            rattler.install(
                [channels.record(package) for package in packages],
                folder,
                cache_dir=cache / "conda",
                platform=rattler.Subdir(PLATFORM),
                alternative_target_prefix=prefix,
                execute_link_scripts=False,
                show_progress=False,
                client=client(),
            )
        )
    except (exceptions.InstallerError, exceptions.IoError, exceptions.LinkError) as error:
        raise BuildError("cannot install the conda packages", detail=explain(error)) from None


def client() -> rattler.Client:
    return rattler.Client.default_client()


def explain(error: Exception) -> str:
    lines = without_credentials(str(error)).splitlines()
    return "\n".join(line[:300] for line in lines[:25])


def complete(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(work)
    # A notebook already runs a loop in this thread.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()


class Channels:
    """Turns the lock's channel names into this machine's URLs, and back."""

    def __init__(self, spec: Spec) -> None:
        mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
        config = rattler.ChannelConfig(mirror.rstrip("/") + "/") if mirror else None
        inline = [line.text.partition("::")[0] for line in spec.conda if "::" in line.text]
        names = [re.sub(f"/({PLATFORM}|noarch)$", "", name) for name in inline]
        self.by_alias: dict[str, rattler.Channel] = {}
        for position, name in enumerate(dict.fromkeys([*spec.channels, *names]), 1):
            alias = name = "main" if name == "defaults" else name
            if "://" in name or name.startswith(("/", ".")):
                alias = f"channel-{position}"
                name = name if "://" in name else (spec.path.parent / name).resolve().as_uri()
            try:
                self.by_alias[alias] = rattler.Channel(name, config)
            except exceptions.InvalidChannelError as error:
                message = f"{spec.path}: {without_credentials(name)!r} is not a channel"
                raise ConfigError(message, detail=explain(error)) from None

    def url(self, package: CondaPackage) -> str:
        return f"{self._base(package.channel)}/{package.subdir}/{package.file}"

    def _base(self, alias: str) -> str:
        if alias not in self.by_alias:
            raise BuildError(
                f"the lock names the channel {alias!r}, and its spec does not",
                hint="launcher lock --upgrade",
            )
        return self.by_alias[alias].base_url.rstrip("/")

    def record(self, package: CondaPackage) -> rattler.RepoDataRecord:
        record = rattler.PackageRecord(
            name=package.name,
            version=package.version,
            build=rattler.BuildString(package.build),
            build_number=package.build_number,
            subdir=package.subdir,
            noarch=rattler.NoArchType(package.noarch or None),  # type: ignore[arg-type]
            depends=list(package.depends),
            sha256=bytes.fromhex(package.sha256),
            size=package.size,
            license=package.license or None,
            python_site_packages_path=package.site_packages or None,
        )
        base = self._base(package.channel) + "/"
        return rattler.RepoDataRecord(record, package.file, self.url(package), base)

    def package(self, record: rattler.RepoDataRecord) -> CondaPackage:
        source = without_credentials(record.channel or "").rstrip("/")
        alias = next((a for a in self.by_alias if without_credentials(self._base(a)) == source), "")
        if not alias:
            message = f"{record.file_name} comes from {source}"
            raise BuildError(message, hint="add that channel under `channels`")
        if not record.sha256:
            message = f"the channel gives no SHA-256 for {record.file_name}"
            raise BuildError(message, hint="ask for a newer version of it")
        return CondaPackage(
            name=record.name.normalized,
            version=str(record.version),
            build=str(record.build),
            build_number=record.build_number,
            channel=alias,
            subdir=record.subdir,
            file=record.file_name,
            sha256=record.sha256.hex(),
            size=record.size or 0,
            depends=tuple(record.depends),
            noarch="python" if record.noarch.python else "generic" if record.noarch.generic else "",
            license=record.license or "",
            site_packages=record.python_site_packages_path or "",
        )


def _match_spec(line: Line) -> rattler.MatchSpec:
    try:
        return rattler.MatchSpec(re.sub(r"^defaults::", "main::", line.text))
    except (exceptions.InvalidMatchSpecError, exceptions.PackageNameMatcherParseError) as error:
        raise ConfigError(
            f"{line.where}: {without_credentials(line.text)!r} is not a conda package",
            detail=explain(error),
        ) from None


def _target_machine(spec: Spec) -> list[rattler.GenericVirtualPackage]:
    """Describes a compute node, so that the lock is the same whichever machine makes it."""
    cuda = CUDA
    for line in spec.conda:
        match = re.search(r"\bcuda-version[ =>]+(\d+)", line.text)
        if match and int(match[1]) > float(CUDA):
            cuda = f"{match[1]}.99"
    facts = [
        ("__unix", "0", "0"),
        ("__linux", "4.18", "0"),
        ("__glibc", f"2.{GLIBC_MINOR}", "0"),
        ("__archspec", "1", "x86_64"),
        ("__cuda", cuda, "0"),
    ]
    return [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString(build)
        )
        for name, version, build in facts
    ]
