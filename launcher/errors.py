"""The errors that launcher raises on purpose. Any other exception is a bug."""

from __future__ import annotations

from collections.abc import Iterable

# The exit code for launcher's own failures. As in `docker run`, it is one that commands avoid.
FAILURE_CODE = 125


class LauncherError(Exception):
    """The base class of every error that launcher raises on purpose.

    `str(error)` joins the attributes into the text that the command line prints.

    Attributes:
        message: What went wrong, in one line.
        detail: The evidence, such as the end of a program's output. It may be empty.
        hint: What to try next. It may be empty.
        log: Where to find the full log. It may be empty.
    """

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
    """A file, a setting or an option is invalid."""


class BuildError(LauncherError):
    """An environment cannot be locked or built."""


class ArtifactError(LauncherError):
    """An artifact is missing, damaged or unusable."""


class PublishError(LauncherError):
    """A container engine or a registry did not accept an image."""


class RequestError(LauncherError):
    """The site cannot provide the resources or the features that were requested."""


class SchedulerError(LauncherError):
    """The scheduler refused a call or did not answer."""


class AccessError(LauncherError):
    """A site, a Kubernetes cluster or a dashboard is unreachable, or denies access."""


class TransientError(AccessError):
    """A connection failed in a way that a retry may fix."""


class JobError(LauncherError):
    """A Ray job does not exist, could not be submitted or started, or was stopped."""


class StorageError(LauncherError):
    """The S3 bucket cannot be written to."""


class SshError(AccessError):
    """The site's login host is unreachable over ssh, or refuses the login."""


class ClusterError(LauncherError):
    """A cluster failed, or does not exist."""


class VersionError(LauncherError):
    """The Python or Ray version of this process is incompatible with the cluster's."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a hint for a mistyped word: the closest choice, or else a list of them all."""
    import difflib

    known = sorted(choices)
    close = difflib.get_close_matches(word, known, n=1)
    return close[0] if close else "one of " + ", ".join(known)


def match_choice(word: str, choices: Iterable[str]) -> str:
    """Returns the one choice that equals `word` but for case or outer spaces, or else `word`."""
    known = list(choices)
    matches = [choice for choice in known if choice.lower() == word.strip().lower()]
    return matches[0] if word not in known and len(matches) == 1 else word


def validation_message(error: Exception) -> str:
    """Returns a msgspec validation message without its `$.` and `| null` notation."""
    return str(error).replace("$.", "").replace(" | null", "")


def last_lines(text: str, count: int = 15) -> str:
    """Returns the last `count` lines of `text` that are not blank."""
    return "\n".join([line for line in text.splitlines() if line.strip()][-count:])
