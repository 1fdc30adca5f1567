"""How launcher shows itself in a notebook."""

from __future__ import annotations

import logging
import sys
import time
from html import escape

from launcher.state.model import Status
from launcher.util.progress import log
from launcher.util.units import counted, show_size, show_time


def show_progress() -> None:
    """A cell that waits in a queue should say so, unless the user has set up logging."""
    if "ipykernel" in sys.modules and not log.hasHandlers():
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO)


def table(status: Status) -> str:
    remark = status.ending.message.partition("\n")[0] if status.ending else status.reason
    facts = [f"{status.state} on {status.site}", remark]
    if not status.ending:
        left = status.deadline and max(0, int(status.deadline - time.time()))
        facts += [f"{show_time(int(left))} left" if left else ""]
        facts += [
            f"ends once idle for {show_time(status.idle_timeout)}" * bool(status.idle_timeout)
        ]
        facts += [f"{counted(status.pending, 'node')} to come" * bool(status.pending)]
    caption = f"<b>{escape(status.name)}</b>: {escape(', '.join(filter(None, facts)))}"
    rows = [
        _row(
            "td",
            n.name + " (draining)" * n.draining,
            n.cpus,
            n.gpus,
            *map(show_size, (n.heap, n.object_store)),
        )
        for n in status.nodes
    ]
    if rows and not status.ending:
        rows.insert(0, _row("th", "node", "CPUs", "GPUs", "heap", "objects"))
    else:
        rows = [_row("td", status.resources)]
    return f"<table><caption>{caption}</caption>{''.join(rows)}</table>"


def _row(tag: str, *cells: object) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"
