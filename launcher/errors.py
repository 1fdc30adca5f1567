"""The errors that launcher raises on purpose. Any other exception is a bug."""

from __future__ import annotations

from collections.abc import Iterable

# As with `env` and `docker run`, this keeps our failures apart from the command's own codes.
FAILURE_CODE = 125


class LauncherError(Exception):
    """A failure with its cause, the evidence for it, and what to do next."""

    def __init__(self, message: str, *, detail: str = "", hint: str = "", log: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.detail = detail
        self.hint = hint
        self.log = log

    def __str__(self) -> str:
        lines = self.detail.strip("\n").splitlines()
        if self.hint:
            lines.append(f"try: {self.hint}")
        if self.log:
            lines.append(f"log: {self.log}")
        return "\n  ".join([self.message, *lines])


class ConfigError(LauncherError):
    """A file, a setting or an option cannot be understood."""


class BuildError(LauncherError):
    """An environment cannot be locked or built."""


class ArtifactError(LauncherError):
    """An artifact is missing, damaged or unusable."""


class PublishError(LauncherError):
    """An engine or a registry did not take an image."""


class RequestError(LauncherError):
    """The site cannot give what was asked for."""


class SchedulerError(LauncherError):
    """The scheduler refused a call or did not answer."""


class AccessError(LauncherError):
    """A site, a Kubernetes cluster or a dashboard cannot be reached, or does not let us in."""


class TransientError(AccessError):
    """There was no answer, and trying again may help."""


class JobError(LauncherError):
    """A Ray job could not be submitted or started, or is not there."""


class StorageError(LauncherError):
    """The bucket cannot be written to."""


class SshError(AccessError):
    """The site's login host cannot be reached, or does not let us in."""


class ClusterError(LauncherError):
    """A cluster failed, or is not there."""


class VersionError(LauncherError):
    """This process's Python or Ray cannot work with the cluster's."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint for a mistyped word: its nearest match, or else every choice."""
    import difflib

    known = sorted(choices)
    close = difflib.get_close_matches(word, known, n=1)
    return close[0] if close else "one of " + ", ".join(known)


def as_listed(word: str, choices: Iterable[str]) -> str:
    """The one choice that differs from `word` only in case or outer spaces, or else `word`."""
    known = list(choices)
    alike = [choice for choice in known if choice.lower() == word.strip().lower()]
    return alike[0] if word not in known and len(alike) == 1 else word


def in_plain_words(error: Exception) -> str:
    """What msgspec says of a value, without the notation for one that may be left out."""
    return str(error).replace("$.", "").replace(" | null", "")


def last_lines(text: str, count: int = 15) -> str:
    return "\n".join([line for line in text.splitlines() if line.strip()][-count:])
