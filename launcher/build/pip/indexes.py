"""Turns the lock's index aliases into this machine's URLs, and back, and runs uv with them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from launcher.build import uv_command
from launcher.build.formats.tarball import EPOCH
from launcher.build.lock.lockfile import FROM_PROJECT
from launcher.build.mirrors import pip_settings
from launcher.build.spec.environment import Spec
from launcher.build.spec.placeholders import redact
from launcher.build.spec.requirements import INDEX_OPTIONS
from launcher.errors import BuildError
from launcher.util.hashing import CHUNK
from launcher.util.progress import log
from launcher.util.subprocess import plain_url

if TYPE_CHECKING:
    from requests import Response

FROM_SETTINGS = "settings"  # the alias of the extra indexes in pip's own settings
_UV_MAIN = ("UV_INDEX_URL", "UV_DEFAULT_INDEX")
_UV_EXTRA = ("UV_EXTRA_INDEX_URL", "UV_INDEX", "UV_FIND_LINKS")


@dataclass(frozen=True)
class Indexes:
    """The places that one run of uv may look in."""

    main: str = ""  # empty for the public index, or this machine's mirror of it
    extra: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    links_only: bool = False

    @classmethod
    def of(cls, spec: Spec, with_settings: bool = True) -> Indexes:
        """Returns every index in the spec and pip's settings. The spec's main index wins."""
        section = spec.pip
        general = [
            o for o in section.indexes().values() if o not in section.project.explicit_indexes
        ]
        main, extra, links = (
            [section.url(option) for option in general if option.startswith(f"{name} ")]
            for name in INDEX_OPTIONS
        )
        if with_settings and not main:
            extra += _from_settings()
        return cls((main or [""])[-1], tuple(extra), tuple(links), "--no-index" in spec.pip.options)

    @classmethod
    def bound(cls, spec: Spec, alias: str) -> Indexes:
        """Returns only the index that a lock's `alias` stands for."""
        if alias == FROM_SETTINGS:
            main, *extra = _from_settings() or [""]
            return cls(main, tuple(extra))
        if not alias:
            return cls()
        if alias == FROM_PROJECT:  # uv looks in none of these, but takes its logins from them
            return replace(cls.of(spec), extra=tuple(_with_logins(spec)))
        if not (option := spec.pip.indexes().get(alias)):
            message = f"the lock names the index {alias!r}, and its spec does not"
            raise BuildError(message, hint="launcher lock --upgrade")
        url = spec.pip.url(option)
        return cls(links=(url,), links_only=True) if "--find-links " in option else cls(url)

    @staticmethod
    def mirror() -> str:
        """Returns this machine's mirror of the public index, or "" if it has none."""
        named = [*map(os.environ.get, reversed(_UV_MAIN)), pip_settings().get("index-url")]
        return next(filter(None, named), "")

    def environment(self) -> dict[str, str]:
        """Returns the environment variables for uv.

        URLs may hold passwords, so they are not passed in arguments or files.
        """
        env = dict(os.environ)
        settings = pip_settings()
        if self.main:
            env = {key: env[key] for key in env.keys() - {*_UV_MAIN, *_UV_EXTRA}}
        if not env.keys() & _UV_MAIN and (main := self.main or settings.get("index-url")):
            env["UV_INDEX_URL"] = main
        for name, separator, urls in (
            ("EXTRA_INDEX_URL", " ", self.extra),
            ("FIND_LINKS", ",", self.links),
        ):
            if urls:
                env[f"UV_{name}"] = separator.join(filter(None, [*urls, env.get(f"UV_{name}")]))
        if "cert" in settings:
            env.setdefault("SSL_CERT_FILE", os.path.expanduser(settings["cert"]))
        if "proxy" in settings:
            env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), settings["proxy"])
        return env


def alias_of(spec: Spec, url: str) -> str:
    """Returns the alias of the index at `url`, or "" for the public index."""
    known = [(alias, spec.pip.url(option)) for alias, option in spec.pip.indexes().items()]
    known += [(FROM_SETTINGS, each) for each in _from_settings()]
    return next((alias for alias, each in known if plain_url(each) == plain_url(url)), "")


def check_logins(spec: Spec) -> None:
    """Raises BuildError if an index refuses the user's password, and warns if it needs one.

    uv skips an index that refuses it, and would then lock a public package of the same name.
    """
    import requests

    places = {
        spec.pip.url(option): spec.pip.where(option) for option in spec.pip.indexes().values()
    }
    places |= dict.fromkeys(Indexes.of(spec).extra - places.keys(), "pip's extra-index-url")
    for url, where in places.items():
        # Any other failure is for uv to report.
        with suppress(requests.RequestException, ValueError), get(url) as answer:
            if answer.status_code == 401 and "Authorization" in answer.request.headers:
                hint = "check the password in its URL, or in ~/.netrc"
                raise BuildError(f"{where}: the index refuses your password", hint=hint)
            if answer.status_code == 401:
                log.warning("%s: the index wants a password, in its URL or in ~/.netrc", where)


def get(url: str) -> Response:
    """Starts a streaming download, with the login that is in the URL if it has one."""
    import requests

    # By itself, requests would prefer ~/.netrc to the URL's own password.
    parts = urlsplit(url)
    login = (unquote(parts.username or "", "latin-1"), unquote(parts.password or "", "latin-1"))
    plain = {"Accept-Encoding": "identity"}
    auth = login if any(login) else None
    trust = os.path.expanduser(pip_settings().get("cert", "")) or None
    return requests.get(url, auth=auth, headers=plain, stream=True, timeout=30, verify=trust)


def download(url: str, file: Path, failure: str, written: Sequence[str] = ()) -> None:
    """Raises BuildError. `written` are the user's lines, whose secrets the error must not show."""
    import requests

    try:
        with get(url) as answer:
            answer.raise_for_status()
            with file.open("wb") as stream:
                stream.writelines(answer.iter_content(CHUNK))
    except (requests.RequestException, ValueError) as error:
        reason = str(error).replace(url.partition("?")[2] or "\0", "...")
        hint = "check the URL; a password goes in it, or in ~/.netrc"
        raise BuildError(failure, detail=redact(reason, written), hint=hint) from None


def with_login(spec: Spec, url: str) -> str:
    """Adds to a file's URL the login of the spec's index on the same host, if that has one."""
    parts = urlsplit(url)
    for index in map(urlsplit, _with_logins(spec)):
        if (index.scheme, index.netloc.rpartition("@")[2]) == parts[:2]:
            return parts._replace(netloc=index.netloc).geturl()
    return url


def mirror_is_set() -> bool:
    return bool(os.environ.keys() & {"PIP_INDEX_URL", *_UV_MAIN})


def run_uv(
    spec: Spec,
    indexes: Indexes,
    arguments: Sequence[str],
    work: Path,
    uv_cache: Path,
    failure: str,
    variables: Mapping[str, str] | None = None,
) -> str:
    common = ["--index-strategy", spec.pip.project.index_strategy, "--cache-dir", str(uv_cache)]
    if indexes.links_only:
        common.append("--no-index")
    for host in spec.pip.values("--trusted-host") + pip_settings().get("trusted-host", "").split():
        common += ["--allow-insecure-host", host]
    env = {**indexes.environment(), "SOURCE_DATE_EPOCH": str(EPOCH), **(variables or {})}
    try:
        return uv_command.run([*arguments, *common], failure, work, env)
    except BuildError as error:
        raise BuildError(failure, detail=redact(error.detail, spec.pip.options)) from None


def _with_logins(spec: Spec) -> list[str]:
    urls = map(spec.pip.url, spec.pip.indexes().values())
    return [url for url in urls if re.match("https?://[^/]*@", url)]


def _from_settings() -> list[str]:
    """Returns the extra indexes in pip's settings.

    Local folders are left out, because only this machine could build a lock that used them.
    """
    listed = pip_settings().get("extra-index-url", "").split()
    return [url for url in listed if re.match("https?://", url)]
