"""Solves the pip packages of an environment that has no lock of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from launcher.build.lock.lockfile import PipPackage
from launcher.build.lock.provided import Distribution, versions_of
from launcher.build.pip import projects, unlocked_project
from launcher.build.pip.all_indexes import from_best_index
from launcher.build.pip.failures import explained
from launcher.build.pip.indexes import Indexes
from launcher.build.pip.projects import Project
from launcher.build.pip.resolver import Question, Resolver
from launcher.build.pip.wheel_choice import from_indexes
from launcher.build.spec.pins import Pin
from launcher.build.spec.requirements import FORMAT_OPTIONS
from launcher.build.target import Target
from launcher.errors import BuildError, ConfigError

T = TypeVar("T")


class PipSolver:
    """Finds what pip must add to the conda packages, which it sees as empty wheels."""

    def __init__(self, resolver: Resolver, keep: Sequence[PipPackage]) -> None:
        self.resolver = resolver
        self.spec = resolver.spec
        self.added: list[str] = []  # what launcher needs itself
        self._keep = keep
        self._projects: dict[str, tuple[Project, str]] = {}  # by name, each with its `file:line`
        self._direct_requirements: list[str] = []
        self._overrides: list[str] = []
        self._further_inputs: list[str] = []
        self._formats = [o for o in self.spec.pip.options if o.split()[0] in FORMAT_OPTIONS]

    @property
    def own_projects(self) -> Collection[str]:
        """The names of the folders, commits and files that `examine_sources` has found."""
        return self._projects.keys()

    def examine_sources(self) -> None:
        """Fetches the folders, commits and files that the spec lists as requirements."""
        if self.spec.uv_project:  # uv finds out which of its sources are needed
            return
        for lines in self.spec.pip.sources().values():
            lines = [line for line in lines if self.resolver.target.applies(line.marker)]
            if not lines:
                continue
            before = projects.locked_before(lines[0], self._keep)
            project = projects.examine(self.resolver, lines[0], before.commit if before else "")
            name = project.package.name
            if name in self._projects:
                raise _duplicate_error(lines[0].where, name, self._projects[name][1])
            self._projects[name] = project, lines[0].where
            extras = ",".join(extra for line in lines for extra in line.extras)
            self._direct_requirements.append(f"{name}[{extras}] @ {project.path.as_uri()}")

    def versions(
        self,
        provided: Sequence[Distribution],
        loose: Collection[str] = (),
        pinned: Mapping[str, str] | None = None,
        target: Target | None = None,
    ) -> dict[str, str] | None:
        """Returns the versions that uv would choose, or None if there is no solution.

        uv may replace the conda packages that are named in `loose`. If `pinned` fixes the versions
        of the other packages, it replaces as few of them as it can.
        """
        question = self._question(provided, loose, target)
        if pinned is not None:
            exact = [f"{name}=={version}" for name, version in pinned.items() if version]
            conda_versions = {each.name: each.version for each in provided}
            question = replace(
                question, constraints=[*question.constraints, *exact], preferred=conda_versions
            )
        try:
            found = self._ask(self.resolver.versions, question)
        except BuildError:
            return None
        # A fixed conda package appears in uv's answer as the path of its stub, with no version.
        return found | {each.name: each.version for each in provided if found.get(each.name) == ""}

    def pins(
        self,
        provided: Sequence[Distribution],
        loose: Collection[str] = (),
        target: Target | None = None,
        excluded: Sequence[str] = (),
    ) -> list[Pin]:
        question = replace(self._question(provided, loose, target), excluded=tuple(excluded))
        return self._ask(self.resolver.pins, question)

    def packages(self, provided: Sequence[Distribution]) -> list[PipPackage]:
        """Returns the pip packages for the lock. None of them replaces a conda package."""
        spec = self.spec
        resolver = self.resolver
        from_conda = {each.name: each.origin for each in provided}
        for name in self._projects.keys() & from_conda.keys():
            raise _duplicate_error(self._projects[name][1], name, from_conda[name])
        try:
            pins = self.pins(provided)
            if spec.uv_project and (
                inputs := unlocked_project.sources_from_elsewhere(resolver, pins)
            ):
                self._further_inputs = inputs
                pins = self.pins(provided)
            if spec.uv_project and (stay := self._commits_to_keep(pins, provided)):
                self._overrides += stay
                pins = self.pins(provided)
            if "--prefer-binary" in spec.pip.options:
                pins = self._with_older_wheels(pins, provided)
        except BuildError as error:
            raise explained(error, spec, provided) from None
        pins = [pin for pin in pins if pin.name not in {*from_conda, *self._projects}]
        own = [project for project, _ in self._projects.values()]
        own += unlocked_project.examine_sources(resolver, pins, self._keep)
        pins = [pin for pin in pins if pin.index]
        if not spec.uv_project:
            pins = from_best_index(resolver, pins, self._formats)
        found = from_indexes(resolver, pins)
        installed = versions_of(provided, found)
        return found + [projects.with_build_tools(resolver, p, self._keep, installed) for p in own]

    def _with_older_wheels(self, pins: list[Pin], provided: Sequence[Distribution]) -> list[Pin]:
        """uv has no --prefer-binary, so it is asked for a wheel of each source package in turn."""
        tried = set()
        while name := next((p.name for p in pins if self._is_built(p) and p.name not in tried), ""):
            tried.add(name)
            self._formats.append(f"--only-binary {name}")
            try:
                found = self.pins(provided)
            except BuildError:
                found = []
            # uv may instead have gone back to a release that does not need the package.
            if any(pin.name == name for pin in found):
                pins = found
            else:
                self._formats.pop()
        return pins

    def _is_built(self, pin: Pin) -> bool:
        is_asked_for = pin.name in ",".join(self.spec.pip.values("--no-binary")).split(",")
        return bool(pin.index) and not (is_asked_for or pin.has_wheel_for(self.resolver.target))

    @cached_property
    def _synced_versions(self) -> dict[str, str]:
        """A first lock begins from what `uv sync` would install, which suits every platform."""
        is_first = self.spec.kind == "pyproject" and not (self._keep or self.spec.selection.base)
        return unlocked_project.synced_versions(self.resolver) if is_first else {}

    def _question(
        self, provided: Sequence[Distribution], loose: Collection[str], target: Target | None = None
    ) -> Question:
        section = self.spec.pip
        stubs = self.resolver.work / "stubs"
        fixed = [each for each in provided if each.name not in loose]
        formats = [*self._formats]
        if section.values("--no-binary"):  # conda's packages are wheels, as far as uv knows
            formats += [f"--only-binary {each.name}" for each in fixed]
        kept = {old.name: old.version for old in self._keep if not old.source}
        question = Question(
            wanted=[*formats, *section.requirements, *self._direct_requirements, *self.added],
            constraints=[*section.constraints, *(each.stub_in(stubs) for each in fixed)],
            preferred=kept if target else self._synced_versions | kept,
            target=target,
        )
        if self.spec.uv_project:
            question = unlocked_project.with_project(self.resolver, question)
            question = replace(question, arguments=[*question.arguments, *self._further_inputs])
        if not loose:
            return question
        # Conda's version becomes one candidate beside the index's. Only wheels are allowed, as
        # the index may have an unrelated package of that name, whose setup.py must not run.
        for each in provided:
            each.stub_in(stubs)
        arguments = [*question.arguments, *(f"--only-binary={name}" for name in loose)]
        indexes = question.indexes or Indexes.of(self.spec)
        indexes = replace(indexes, links=(*indexes.links, stubs.as_uri()))
        return replace(question, arguments=arguments, indexes=indexes)

    def _ask(self, ask: Callable[[Question], T], question: Question) -> T:
        try:
            return ask(replace(question, overrides=self._overrides))
        except BuildError as error:
            if (
                self._overrides
                or not self._direct_requirements
                or "conflicting URLs" not in error.detail
            ):
                raise
        # One project names another by its URL, and the spec says which commit that is to be.
        self._overrides = list(self._direct_requirements)
        return self._ask(ask, question)

    def _commits_to_keep(self, pins: Sequence[Pin], provided: Sequence[Distribution]) -> list[str]:
        moved = unlocked_project.moved_branches(self.spec, pins, self._keep)
        extras = self._ask(self.resolver.extras, self._question(provided, ())) if moved else {}
        return [f"{name}{extras.get(name, '')} @ {url}" for name, url in moved.items()]


def _duplicate_error(where: str, name: str, other: str) -> ConfigError:
    hint = "list it once, or drop the package that needs it"
    return ConfigError(f"{where}: {name} also comes from {other}", hint=hint)
