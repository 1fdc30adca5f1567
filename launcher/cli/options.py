"""Makes Click options from the declarations in config/options.py, and a few shared ones."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from launcher.cli import completion
from launcher.cli.command import TopicOption
from launcher.config.keywords import LookupOptions
from launcher.config.options import DATA, OPTIONS, Option
from launcher.errors import ConfigError

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]
_COMPLETIONS = {"site": completion.sites, "size": completion.sizes, "after": completion.clusters}


def options_of(keywords: type, site_help: str = "") -> Decorator:
    """Adds --site and the options that `keywords` names, which arrive as the API's keywords.

    `site_help` is for a command to which the site means something else than it does to `up`.
    """

    def decorate(callback: Callback) -> Callback:
        for name, option in reversed(OPTIONS.items()):
            if name == "site":
                callback = _flag(name, option, site_help or option.description)(callback)
            elif name in keywords.__annotations__:
                if option.negation:
                    callback = _with_negation(name, option, callback)
                if option.flags:
                    callback = flag_for(name)(callback)
        return callback

    return decorate


def flag_for(name: str) -> Decorator:
    return _flag(name, OPTIONS[name], OPTIONS[name].description)


def flags_for(options: Mapping[str, Any]) -> list[str]:
    """Returns the words that give these options on the command line. A table is shown as JSON."""
    words = []
    for name in filter(options.__contains__, OPTIONS):
        value = options[name]
        flags = OPTIONS[name].flags
        if value is False:
            words.append(_negated_flag(name))
        elif value is True:
            words += flags[:1]
        else:
            for each in value if isinstance(value, list | tuple) else [value]:
                words += [flags[0], json.dumps(each) if isinstance(each, dict) else str(each)]
    return words


def topic_option(topic: str, *flags: str, **attributes: Any) -> Decorator:
    return click.option(*flags, cls=TopicOption, topic=topic, **attributes)


def setenv_option(meaning: str) -> Decorator:
    return topic_option(
        DATA,
        "--setenv",
        multiple=True,
        callback=_parse_variables,
        metavar="KEY[=VALUE]",
        help=f"{meaning} KEY alone takes its value from your shell. May be repeated.",
    )


def _flag(name: str, option: Option, text: str) -> Decorator:
    if not option.metavar:
        return topic_option(
            option.topic, *option.flags, name, flag_value=True, default=None, help=text
        )
    kind: click.ParamType[Any] = click.INT if option.limits else click.STRING
    if option.choices:
        kind = click.Choice(option.choices, case_sensitive=False)
    return topic_option(
        option.topic,
        *option.flags,
        name,
        type=kind,
        multiple=option.is_list,
        metavar=option.metavar,
        shell_complete=_COMPLETIONS.get(name),
        help=f"{text} May be repeated." if option.is_list else text,
    )


def _negated_flag(name: str) -> str:
    return "--no-" + name.replace("_", "-")


def _with_negation(name: str, option: Option, callback: Callback) -> Callback:
    """Adds --no-NAME, which reaches the callback as NAME=False."""
    flag = _negated_flag(name)

    @topic_option(option.topic, flag, is_flag=True, help=option.negation)
    @functools.wraps(callback)
    def negated(*arguments: Any, **given: Any) -> Any:
        if given.pop(f"no_{name}"):
            if given.get(name) is not None:
                raise click.UsageError(f"give {option.flags[0]} or {flag}, not both")
            given[name] = False
        return callback(*arguments, **given)

    return negated


def _parse_variables(_: object, __: object, words: Sequence[str]) -> dict[str, str]:
    found = {}
    for name, given, value in (word.partition("=") for word in words):
        if not given and name not in os.environ:
            raise ConfigError(f"--setenv {name}: it is not set here", hint=f"--setenv {name}=VALUE")
        found[name] = value if given else os.environ[name]
    return found


# Pass these to `launcher.get`, which takes a name, NAME/N or a job id.
name_argument = click.argument("name", required=False, shell_complete=completion.clusters)
live_name_argument = click.argument("name", required=False, shell_complete=completion.live_clusters)
name_and_command_argument = click.argument(
    "words",
    nargs=-1,
    metavar="[NAME] -- COMMAND...",
    shell_complete=completion.live_cluster_before_command,
)
lookup_options = options_of(
    LookupOptions,
    site_help="The site to look at: a name from `launcher sites`, or the path to a profile. "
    "Default: every site that was used from this machine.",
)
workdir_option = topic_option(
    DATA,
    "--workdir",
    metavar="DIR",
    help="The folder that the command runs in. Over SSH it is copied to the site, unless it is "
    "given as site:PATH. Default: the current folder.",
)
sync_option = click.option(
    "--no-sync",
    "sync",
    flag_value=False,
    default=True,
    help="Leave the cluster as it is. By default, it first gets what has changed in your folder.",
)
