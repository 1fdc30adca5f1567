"""Draws a cluster's usage as HTML that needs no script and no other file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape

from launcher.usage.nodes import Chart, NodeUsage, charts_of, label_of, spans_of
from launcher.util.units import show_rounded_time

_WIDTH = 600
_HEIGHT = 100
# Every rule is under one class, and takes the text's colour, so that it also suits a notebook.
_STYLE = """<style>
.launcher-usage { font: 14px/1.5 system-ui, sans-serif; max-width: 76rem; overflow-wrap: anywhere }
.launcher-usage dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1.5em }
.launcher-usage dt, .launcher-usage dd { margin: 0; padding: 0; float: none; width: auto }
.launcher-usage dt, .launcher-usage small { opacity: .7; font-weight: normal }
.launcher-usage h3 { margin: 1.2em 0 .2em }
.launcher-usage .charts { display: grid; gap: .5em 1.2em;
  grid-template-columns: repeat(auto-fit, minmax(17rem, 1fr)) }
.launcher-usage figure { margin: 0 }
.launcher-usage svg { display: block; width: 100%; height: 4.5rem; background: #8882 }
.launcher-usage path { fill: #2b7bba }
.launcher-usage .axis { display: flex; justify-content: space-between }
</style>"""


def document(title: str, body: str) -> str:
    """Makes a whole page of what `fragment` returns."""
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}</title>
<body style="margin: 1.5rem">
{body}
</body>
</html>
"""


def fragment(
    title: str, facts: Mapping[str, str], nodes: Sequence[NodeUsage], advice: Sequence[str]
) -> str:
    rows = (f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in facts.items())
    parts = [f"<h2>{escape(title)}</h2>", f"<dl>{''.join(rows)}</dl>"]
    if advice:
        items = "".join(f"<li>{escape(line)}</li>" for line in advice)
        parts.append(f"<h3>For next time</h3><ul>{items}</ul>")
    spans = spans_of(nodes)
    for node in nodes:
        label = escape(label_of(node, nodes))
        figures = [_figure(chart, node, *spans[node.attempt]) for chart in charts_of(node)]
        parts.append(f"<h3>{label} <small>{escape(node.group)}</small></h3>")
        parts.append(f'<div class="charts">{"".join(figures) or "It has no samples."}</div>')
    return "\n".join([_STYLE, '<div class="launcher-usage">', *parts, "</div>"])


def _figure(chart: Chart, node: NodeUsage, start: float, end: float) -> str:
    def x_of(moment: float) -> str:
        return f"{(moment - start) / (end - start) * _WIDTH:.0f}"

    first = node.intervals[0]
    steps = [f"M{x_of(first.end - first.seconds)} {_HEIGHT}"]
    for interval in node.intervals:
        share = min(1, (chart.value_of(interval) or 0) / (chart.limit or 1))
        steps.append(f"V{(1 - share) * _HEIGHT:.0f}H{x_of(interval.end)}")
    caption = escape(chart.caption)
    return (
        f"<figure><figcaption><b>{chart.title}</b> {caption}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" role="img" '
        f'aria-label="{chart.title}: {caption}"><path d="{"".join(steps)}V{_HEIGHT}Z"/></svg>'
        f'<small class="axis"><span>0s</span><span>{show_rounded_time(end - start)}</span></small>'
        "</figure>"
    )
