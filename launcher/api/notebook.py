"""Shows progress messages and a cluster's status in a Jupyter notebook."""

from __future__ import annotations

import logging
import sys
import time
from html import escape

from launcher.state.model import Node, Status
from launcher.util.progress import log
from launcher.util.units import counted, show_size, show_time


def show_progress() -> None:
    """Prints launcher's progress messages in a notebook, unless the user has set up logging."""
    if "ipykernel" in sys.modules and not log.hasHandlers():
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO)


def table(status: Status) -> str:
    """Renders a cluster's status as an HTML table with a row for each node."""
    if status.nodes and not status.ending:
        rows = [_row("th", "node", "CPUs", "GPUs", "heap", "objects")]
        rows += [_node_row(node) for node in status.nodes]
    else:
        rows = [_row("td", status.resources)]
    caption = f"<b>{escape(status.name)}</b>: {escape(_summary(status))}"
    return f"<table><caption>{caption}</caption>{''.join(rows)}</table>"


def _summary(status: Status) -> str:
    facts = [f"{status.state} on {status.site}"]
    if status.ending:
        facts.append(status.ending.message.partition("\n")[0])
    else:
        facts.append(status.reason)
        seconds_left = int(status.deadline - time.time()) if status.deadline else 0
        if seconds_left > 0:
            facts.append(f"{show_time(seconds_left)} left")
        if status.idle_timeout:
            facts.append(f"ends once idle for {show_time(status.idle_timeout)}")
        if status.pending:
            facts.append(f"{counted(status.pending, 'node')} to come")
    return ", ".join(filter(None, facts))


def _node_row(node: Node) -> str:
    name = f"{node.name} (draining)" if node.draining else node.name
    return _row(
        "td", name, node.cpus, node.gpus, show_size(node.heap), show_size(node.object_store)
    )


def _row(tag: str, *cells: object) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"
