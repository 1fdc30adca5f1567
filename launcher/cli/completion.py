"""What the shell offers at Tab. It reads only this machine's files, and fails in silence."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

import launcher

# A shell may paste a completion into the command line as it is.
_PLAIN_WORD = re.compile(r"[\w./+-]+")


def sites(ctx: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    if "/" in typed:  # the path to a profile
        return [CompletionItem(typed, type="file")]
    return _offer(lambda: launcher.site_names(), typed)


def sizes(ctx: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    return _offer(lambda: launcher.size_names(_site_given(ctx)), typed)


def clusters(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offers the names, and after `NAME/` the runs of that name."""
    return _clusters(ctx, parameter, typed, live=False)


def live_clusters(
    ctx: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    return _clusters(ctx, parameter, typed, live=True)


def live_cluster_before_command(
    ctx: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    """For `[NAME] -- COMMAND...`. Click drops the `--`, so only the shell's own words show it."""
    if _given(ctx, parameter) or re.search(r"\s--\s", os.environ.get("COMP_WORDS", "")):
        return [CompletionItem(typed, type="file")]
    return live_clusters(ctx, parameter, typed)


def _clusters(
    ctx: click.Context, parameter: click.Parameter, typed: str, live: bool
) -> list[CompletionItem]:
    def names() -> list[str]:
        known = launcher.cluster_names(_site_given(ctx), live=live, runs="/" in typed)
        return [name for name in known if name not in _given(ctx, parameter)]

    return _offer(names, typed)


def _given(ctx: click.Context, parameter: click.Parameter) -> tuple[str, ...]:
    """The values that an argument which repeats has got so far."""
    values = ctx.params.get(parameter.name or "")
    return values if isinstance(values, tuple) else ()


def _site_given(ctx: click.Context) -> str | None:
    site = ctx.params.get("site")
    return site if isinstance(site, str) else None


def _offer(choices: Callable[[], Iterable[str]], typed: str) -> list[CompletionItem]:
    # A warning or a traceback would land in the middle of the line that is being typed.
    logging.disable()
    try:
        words = [word for word in choices() if word.startswith(typed)]
    except Exception:
        return []
    finally:
        logging.disable(logging.NOTSET)
    return [CompletionItem(word) for word in words if _PLAIN_WORD.fullmatch(word)]
