"""Asks git which paths of a repository it ignores, and which commit that is at."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import ConfigError
from launcher.util import paths

# A git hook that calls launcher would otherwise pass on the place of its own repository.
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_LITERAL_PATHSPECS")


class Repository:
    """One running `git check-ignore`, so that a walk can stop at a limit and skip whole folders."""

    def __init__(self, top: Path, tracked: set[bytes], checker: subprocess.Popen[bytes]) -> None:
        self._top = top
        self._prefix = os.path.join(os.fsencode(top), b"")
        self._tracked = tracked
        self._checker = checker

    def tracks(self, path: str | Path) -> bool:
        """Returns whether git tracks this file, or any file in this folder."""
        return self._relative(path) in self._tracked

    def ignores(self, path: str | Path) -> bool:
        if self.tracks(path):
            return False
        assert self._checker.stdin and self._checker.stdout
        # Without the dot, a name that begins with a colon would be read as a pathspec's option.
        self._checker.stdin.write(b"./%s\0" % self._relative(path))
        answer = b""
        while answer.count(b"\0") < 4:
            part = self._checker.stdout.read(1 << 16)
            if not part:
                hint = f"git -C {self._top} status"
                raise ConfigError(f"git cannot say whether it ignores {path}", hint=hint)
            answer += part
        _file, _line, pattern, *_ = answer.split(b"\0")
        return bool(pattern) and not pattern.startswith(b"!")

    def _relative(self, path: str | Path) -> bytes:
        return os.fsencode(path).removeprefix(self._prefix)


@contextmanager
def repository_at(top: Path) -> Iterator[Repository | None]:
    """Yields None if git is not installed or refuses the repository, as it does another user's."""
    listed = _git(top, "ls-files", "-z")
    if listed is None:
        yield None
        return
    tracked = set()
    for name in listed.split(b"\0"):
        while name and name not in tracked:
            tracked.add(name)
            name = name.rpartition(b"/")[0]
    # With the index, git would compare each path with every tracked one.
    words = ["git", "check-ignore", "--stdin", "-z", "--no-index", "--verbose", "--non-matching"]
    pipe = subprocess.PIPE
    with subprocess.Popen(words, 0, cwd=top, env=_env(), stdin=pipe, stdout=pipe) as checker:
        yield Repository(top, tracked, checker)


def global_ignore_file(folder: Path) -> Path:
    """Returns the path of the user's own ignore file for all repositories."""
    configured = _git(folder, "config", "--path", "--null", "core.excludesFile")
    if configured:
        return folder / os.fsdecode(configured.rstrip(b"\0"))
    return Path(os.environ.get("XDG_CONFIG_HOME") or paths.home() / ".config", "git/ignore")


def checked_out(folder: Path) -> tuple[str, bool]:
    """Returns the commit of the repository around a folder, if any, and whether it has changes."""
    status = _git(folder, "--no-optional-locks", "status", "--porcelain=v2", "--branch") or b""
    commit = re.match(rb"# branch.oid ([0-9a-f]+)\n", status)
    if not commit:
        return "", False
    return commit[1].decode(), any(not line.startswith(b"#") for line in status.splitlines())


def _git(folder: Path, *words: str) -> bytes | None:
    if not shutil.which("git"):
        return None
    done = subprocess.run(["git", *words], cwd=folder, env=_env(), capture_output=True)
    return None if done.returncode else done.stdout


def _env() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
    return {**kept, "GIT_FLUSH": "1"}
