"""Checks out one commit, with the system's git and the user's credentials."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from launcher.build.spec.direct import Direct
from launcher.build.spec.placeholders import filled, redact
from launcher.errors import BuildError
from launcher.util.subprocess import run_program

_HELPER = """!f() { printf 'username=%s\\npassword=%s\\n' "$URL_USER" "$URL_PASSWORD"; }; f"""
# The files must be the same whichever machine checks them out.
_SETTINGS = ("core.autocrlf=false", "core.eol=lf", f"core.hooksPath={os.devnull}")


def check_out(direct: Direct, folder: Path) -> None:
    """Checks out `direct.revision`. A branch or a tag is taken as it stands now."""
    url = filled(direct.location, direct.where)
    env = environment()
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    parts = urlsplit(url)
    if parts.username and parts.scheme in ("http", "https"):
        # Other users can read a command's arguments, so the login goes in the environment.
        host = parts.netloc.rpartition("@")[2]
        url = parts._replace(netloc=host).geturl()
        env["URL_USER"] = unquote(parts.username)
        env["URL_PASSWORD"] = unquote(parts.password or "")
        helper = f"credential.{parts.scheme}://{host}"
        settings += ["-c", f"{helper}.helper=", "-c", f"{helper}.helper={_HELPER}"]

    def git(failure: str, hint: str, *words: str) -> None:
        argv = ["git", *settings, *words]
        try:
            run_program(argv, error=BuildError, failure=failure, env=env, cwd=folder)
        except BuildError as error:
            detail = redact(error.detail, [direct.location])
            raise BuildError(f"{direct.where}: {failure}", detail=detail, hint=hint) from None

    folder.mkdir()
    unreachable = "check the URL, and that `git clone` can fetch it here without asking anything"
    git(f"cannot fetch {direct.shown}", unreachable, "clone", "-qn", "--", url, ".")
    revision = direct.revision
    if direct.can_move:
        missing = f"{direct.shown} has no branch or tag {revision}"
        hint = "`git ls-remote` lists them"
    else:
        missing = f"{direct.shown} has no commit {revision}"
        hint = "the full hash of a pushed commit"
    try:
        git(missing, hint, "checkout", "-q", "--detach", f"{revision}^{{commit}}")
    except BuildError:  # a clone has one branch under its plain name, and no pull requests
        git(missing, hint, "fetch", "-q", "origin", revision)
        git(missing, hint, "checkout", "-q", "--detach", "FETCH_HEAD")
    if (folder / ".gitmodules").exists():
        failure = f"cannot fetch the submodules of {direct.shown}"
        git(failure, unreachable, "submodule", "update", "-q", "--init", "--recursive")


def check_out_head(repository: Path, folder: Path) -> None:
    """Makes a clean checkout of a local repository, with its tags, and copies no history."""
    argv: list[str | Path] = [
        "git",
        "-c",
        f"core.hooksPath={os.devnull}",
        "clone",
        "-q",
        "--shared",
    ]
    failure = f"git cannot check out {repository}"
    env = environment() | {"GIT_LFS_SKIP_SMUDGE": "1"}
    run_program([*argv, "--", repository, folder], error=BuildError, failure=failure, env=env)


def commit_in(folder: Path) -> str:
    argv = ["git", "rev-parse", "HEAD"]
    failure = "git cannot name the commit that it checked out"
    done = run_program(argv, error=BuildError, failure=failure, env=environment(), cwd=folder)
    return done.stdout.strip()


def track_all(folder: Path, failure: str) -> None:
    """Makes a repository of a folder, for build tools that ask git which files to include."""
    for words in (["init", "-q"], ["add", "--all", "--force"]):
        run_program(
            ["git", *words], error=BuildError, failure=failure, env=environment(), cwd=folder
        )


def environment() -> dict[str, str]:
    # In a git hook, these point at the user's own repository.
    kept = os.environ.keys() - {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}
    return {name: os.environ[name] for name in kept} | {"GIT_TERMINAL_PROMPT": "0"}
