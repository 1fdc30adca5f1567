"""Runs uv's resolver while locking, with the environment's own Python."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.build.pip import source_builds
from launcher.build.pip.indexes import Indexes, run_uv
from launcher.build.spec.environment import Spec
from launcher.build.spec.pins import File, Pin
from launcher.build.spec.pylock import pins_in
from launcher.build.target import Target
from launcher.errors import BuildError
from launcher.util.progress import said_if_slow

ALONE = ("--no-sources", "--no-deps")  # the arguments of a question about single packages
_NAME = r"^([\w.-]+)(?:\[.*?\])?"  # at the start of a line of uv's answer


@dataclass(frozen=True)
class Question:
    """The inputs of one run of `uv pip compile`."""

    wanted: Sequence[str]
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    excluded: Sequence[str] = ()
    preferred: Mapping[str, str] = field(default_factory=dict)  # versions to keep if they fit
    arguments: Sequence[str] = ("--no-sources",)
    indexes: Indexes | None = None  # by default, all of the spec's
    target: Target | None = None  # to ask what another Python or glibc would get


@dataclass
class Resolver:
    """Runs uv for one spec, and remembers its answers."""

    spec: Spec
    target: Target
    python: Path
    work: Path
    cache: Path
    # Installs the other packages and returns their prefix, for a setup.py that imports them.
    install_environment: Callable[[], Path] | None = None
    _environment: Path | None = None
    _answers: dict[str, str] = field(default_factory=dict)

    def versions(self, question: Question) -> dict[str, str]:
        """Returns each package's version, which is empty if it comes from a URL or a path."""
        answer = self._compile(question)
        return dict(re.findall(rf"{_NAME}(?:==(\S+)| @ )", answer, re.M))

    def extras(self, question: Question) -> dict[str, str]:
        """Returns the extras, written as `[a,b]`, of each package that has any."""
        return dict(re.findall(r"^([\w.-]+)(\[.*?\])", self._compile(question), re.M))

    def pins(self, question: Question) -> list[Pin]:
        """Returns the resolved packages with their files.

        uv runs twice: only its plain output names the indexes, and only pylock.toml lists the
        files.
        """
        answer = self._compile(question)
        exact = re.findall(rf"{_NAME}==(\S+).*(?:\n +# from (.+))?", answer, re.M)
        indexes = {name: index for name, _, index in exact}
        pinned = [*question.constraints, *(f"{name}=={version}" for name, version, _ in exact)]
        output = self.work / "pylock.toml"
        output.unlink(missing_ok=True)
        self._ask(replace(question, constraints=pinned), "--output-file", str(output))
        return [replace(pin, index=indexes.get(pin.name, "")) for pin in pins_in(output)]

    def find_file(self, requirement: str, name: str, indexes: Indexes) -> File | None:
        """Returns the file of that name, with its URL, among those of one release."""
        pins = self.pins(Question([requirement], arguments=ALONE, indexes=indexes))
        return next((file for pin in pins for file in pin.files if file.name == name), None)

    def run(self, arguments: Sequence[str], failure: str, indexes: Indexes | None = None) -> str:
        """Runs a uv command that may build a source package, and returns its output.

        If that build fails to import a module, this installs the environment and retries once.
        """
        try:
            return self._run(arguments, failure, indexes)
        except BuildError as error:
            install = self.install_environment
            if not install or not source_builds.missing_module(error):
                raise
            self.install_environment = None
            self._environment = install()
            return self._run(arguments, failure, indexes)

    def _run(self, arguments: Sequence[str], failure: str, indexes: Indexes | None) -> str:
        # uv would otherwise reuse metadata that was built for another Python or environment.
        uv_cache = self.cache / "uv" / f"python-{self.target.python_minor}"
        variables = {}
        if self._environment:
            uv_cache = self.work / "uv"
            variables = source_builds.import_variables(self._environment, self.work)
        arguments = [*arguments, "--python", str(self.python)]
        indexes = indexes or Indexes.of(self.spec)
        return run_uv(self.spec, indexes, arguments, self.work, uv_cache, failure, variables)

    def _compile(self, question: Question) -> str:
        if known := self._answers.get(repr(question)):
            return known
        output = self.work / "pins.txt"
        # uv prefers the versions that it finds in its output file.
        write_lines(output, (f"{name}=={version}" for name, version in question.preferred.items()))
        layout = ["--no-annotate", "--emit-index-annotation", "--no-strip-extras", "--no-header"]
        self._ask(question, "--output-file", str(output), *layout, "--no-generate-hashes")
        return self._answers.setdefault(repr(question), output.read_text(encoding="utf-8"))

    def _ask(self, question: Question, *output: str) -> None:
        section = self.spec.pip
        target = question.target or self.target
        write_lines(self.work / "wanted.in", question.wanted)
        command = [
            "pip",
            "compile",
            str(self.work / "wanted.in"),
            "--quiet",
            "--no-universal",
            "--deps",
            *question.arguments,
        ]
        command += ["--python-platform", target.uv_platform, "--python-version", target.python]
        if "--pre" in section.options and "--prerelease=allow" not in question.arguments:
            command += ["--prerelease", "allow"]
        for option, lines in (
            ("constraints", question.constraints),
            ("overrides", question.overrides),
            ("excludes", question.excluded),
        ):
            if lines:
                write_lines(self.work / f"{option}.in", lines)
                command += [f"--{option}", str(self.work / f"{option}.in")]
        failure = f"cannot resolve the pip packages in {self.spec.path}"
        about = f"Python {target.python_minor} and glibc 2.{target.glibc}"
        with said_if_slow(f"Resolving the pip packages for {about}"):
            self.run([*command, *output], failure, question.indexes)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
