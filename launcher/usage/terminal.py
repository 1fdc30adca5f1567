"""Draws a cluster's usage as lines of text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from launcher.usage.nodes import Chart, NodeUsage, charts_of, combined, label_of, spans_of

_BARS = "▁▂▃▄▅▆▇█"


def node_rows(nodes: Sequence[NodeUsage], chart_width: int) -> Iterator[tuple[str, ...]]:
    """Yields a row for each quantity of each node. With a width of 0, they have no chart."""
    spans = spans_of(nodes)
    for node in nodes:
        for chart in charts_of(node):
            bars = [_bars(chart, node, *spans[node.attempt], chart_width)] if chart_width else []
            yield (label_of(node, nodes), chart.title, *bars, chart.caption)


def _bars(chart: Chart, node: NodeUsage, start: float, end: float, width: int) -> str:
    """A column is blank where the node was not there, and full where it used all that it had."""
    step = (end - start) / width
    columns = []
    for left in (start + column * step for column in range(width)):
        inside = [each for each in node.intervals if left < each.end < left + step + each.seconds]
        value = chart.value_of(combined(inside)) if inside else None
        if value is None:
            columns.append(" ")
        else:
            columns.append(_BARS[round(min(1, value / (chart.limit or 1)) * (len(_BARS) - 1))])
    return "".join(columns)
