"""A summary as one HTML file, which loads nothing and runs nothing."""

from collections.abc import Iterator, Sequence
from html import escape

from cluster.traces.report import Link, Part, parts
from cluster.traces.summary import Summary

_ROWS_SHOWN = 200
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Berth traces</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 14px/1.5 system-ui, sans-serif; max-width: 74rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 2rem 0 .4rem }
p { margin: .2rem 0; white-space: pre-wrap; overflow-wrap: anywhere }
a { display: inline-block; margin-bottom: .5rem }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th { font-size: 11px; font-weight: 500; opacity: .65 }
th, td { text-align: left; padding: .3rem 1.5rem .3rem 0; border-bottom: 1px solid #8884 }
.figure { text-align: right; white-space: nowrap }
</style>
<h1>Berth traces</h1>
"""


def page(summary: Summary) -> str:
    sections = ("\n".join(_section(part)) for part in parts(summary, _ROWS_SHOWN))
    return _HEAD + "".join(f"<section>{section}</section>\n" for section in sections)


def _section(part: Part) -> Iterator[str]:
    if part.title:
        yield f"<h2>{escape(part.title)}</h2>"
    for line in part.lines:
        is_link, text = isinstance(line, Link), escape(line)
        yield f'<a href="{text}">Trace in Jaeger</a>' if is_link else f"<p>{text}</p>"
    if part.rows:
        rows = "\n".join(_row("td", row, part.words) for row in part.rows)
        yield f"<table>{_row('th', part.headings, part.words)}{rows}</table>"


def _row(tag: str, cells: Sequence[str], words: int) -> str:
    starts = [f"<{tag}>"] * words + [f'<{tag} class="figure">'] * (len(cells) - words)
    inside = (f"{start}{escape(cell)}</{tag}>" for start, cell in zip(starts, cells, strict=True))
    return f"<tr>{''.join(inside)}</tr>"
