"""The `launcher` command itself. It imports a subcommand's module only when that one is used."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, cast

import click

from launcher import __version__
from launcher.cli.common import OutputClosed, show_progress, write_examples

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class Entry(NamedTuple):
    home: str  # MODULE:ATTRIBUTE, in this package
    summary: str


TOPICS = {
    "Start and stop clusters": {
        "up": Entry("up:up", "Start a Ray cluster, and optionally run a command on it."),
        "rerun": Entry("up:rerun", "Run an earlier run again, or continue from its results."),
        "scale": Entry("clusters:scale", "Add nodes to a cluster, or remove some."),
        "down": Entry("runs:down", "Stop clusters and release their nodes."),
        "rm": Entry("runs:rm", "Delete ended runs, with their results and logs."),
    },
    "Follow clusters": {
        "ls": Entry("runs:ls", "List the clusters."),
        "status": Entry("clusters:status", "Show a cluster's state, nodes and folders."),
        "logs": Entry("clusters:logs", "Print the output of a cluster's command, or a log."),
        "wait": Entry("runs:wait", "Stream the output of clusters until they end."),
        "usage": Entry("usage:usage", "Show what a cluster has used, and what to ask for next."),
        "pull": Entry("clusters:pull", "Copy a cluster's results to this machine."),
    },
    "Work on a running cluster": {
        "exec": Entry("inside:execute", "Run a command on a node."),
        "shell": Entry("inside:shell", "Open a terminal on a node."),
        "forward": Entry("inside:forward", "Bring a node's ports to this machine."),
        "jupyter": Entry("inside:jupyter", "Open JupyterLab on the head node."),
        "update": Entry("inside:update", "Send your edits and new packages to a cluster."),
        "submit": Entry("jobs:submit", "Run a command as a Ray job."),
        "job": Entry("jobs:job", "List, follow and stop Ray jobs."),
        "dashboard": Entry("interactive:dashboard", "Open Ray's dashboard in a browser."),
    },
    "Build environments": {
        "lock": Entry("build:lock", "Pin every package of an environment."),
        "build": Entry("build:build", "Build a tarball, an Apptainer image or a Docker image."),
        "inspect": Entry("artifacts:inspect", "Check an artifact, and show what it holds."),
        "push": Entry("artifacts:push", "Send an artifact to a registry or a site."),
        "release": Entry("build:release", "Build every format, with checksums and an SBOM."),
    },
    "Work with sites": {
        "sites": Entry("sites:sites", "List the site profiles, or show one."),
        "doctor": Entry("doctor:doctor", "Check a site before you wait in its queue."),
        "setup": Entry("setup:setup", "Print what a namespace's admin must apply once."),
        "run": Entry("interactive:run", "Run a command in an environment on the login node."),
        "stage": Entry("interactive:stage", "Activate an environment in an interactive job."),
        "gc": Entry("clusters:gc", "Delete unused artifacts, and what crashes left behind."),
    },
}
EXAMPLES = (
    "launcher up -- python train.py",
    "launcher up --site slurm --nodes 4 --gpus 1 --time 2h -- python train.py",
    "launcher up --help",
)
_ENTRIES = {name: entry for entries in TOPICS.values() for name, entry in entries.items()}


class _LazyCommands(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        module, attribute = _ENTRIES[name].home.split(":")
        command: click.Command = getattr(import_module(f"launcher.cli.{module}"), attribute)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_ENTRIES)

    def __len__(self) -> int:
        return len(_ENTRIES)


class _Root(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # Click would turn this into a silent exit code 1
            raise OutputClosed from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _ENTRIES))
        for topic, entries in TOPICS.items():
            with formatter.section(topic):
                formatter.write_dl(
                    [(name.ljust(width), entry.summary) for name, entry in entries.items()]
                )

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Offers the commands without importing each of them, as Click would."""
        from click.shell_completion import CompletionItem

        commands = [
            CompletionItem(name, help=entry.summary)
            for name, entry in _ENTRIES.items()
            if name.startswith(incomplete)
        ]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_examples(formatter, EXAMPLES)


@click.group(
    cls=_Root,
    # Click changes this mapping only in add_command, which nothing calls.
    commands=cast(MutableMapping[str, click.Command], _LazyCommands()),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="launcher")
def cli() -> None:
    """Build a Ray environment once, and start clusters from it on Slurm, PBS, Kubernetes or this
    machine, without being an administrator.
    """
    show_progress()
