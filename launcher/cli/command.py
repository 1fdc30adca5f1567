"""The class of every subcommand: its help groups the options by topic, and ends in examples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import click

from launcher.cli.common import write_examples
from launcher.config.options import TOPICS

_GENERAL = "Options"


class TopicOption(click.Option):
    """An option that `--help` lists under a heading from `TOPICS`."""

    def __init__(self, *arguments: Any, topic: str, **attributes: Any) -> None:
        super().__init__(*arguments, **attributes)
        self.topic = topic


def by_topic(parameters: Iterable[click.Parameter]) -> dict[str, list[click.Option]]:
    """Returns the options under their headings, in the order of `--help`."""
    groups: dict[str, list[click.Option]] = {topic: [] for topic in (_GENERAL, *TOPICS)}
    for parameter in parameters:
        if isinstance(parameter, click.Option):
            topic = parameter.topic if isinstance(parameter, TopicOption) else _GENERAL
            groups[topic].append(parameter)
    return {topic: options for topic, options in groups.items() if options}


class Command(click.Command):
    def __init__(self, *arguments: Any, examples: Sequence[str], **attributes: Any) -> None:
        super().__init__(*arguments, **attributes)
        self.examples = examples

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {
            topic: [record for option in options if (record := option.get_help_record(ctx))]
            for topic, options in by_topic(self.get_params(ctx)).items()
        }
        width = max(len(flags) for records in sections.values() for flags, _ in records)
        for topic, records in sections.items():
            with formatter.section(topic):
                formatter.write_dl([(flags.ljust(width), text) for flags, text in records])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_examples(formatter, self.examples)


class TakesCommand(Command):
    """The words after `--` reach it as the context's object."""

    allow_extra_args = True

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.args:
            raise click.UsageError(f"put -- before the command: ... -- {' '.join(ctx.args)}", ctx)
        return super().invoke(ctx)
