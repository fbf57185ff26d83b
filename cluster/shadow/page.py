"""The findings as one HTML file, to show a team."""

from collections.abc import Iterable
from html import escape

from cluster.shadow import report
from cluster.shadow.findings import Findings

_ROWS_SHOWN = 500
_STYLE = """
body { font: 14px/1.5 system-ui, sans-serif; max-width: 74rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin: 0 }
h2 { font-size: 1.1rem; margin: 2rem 0 .4rem }
.quiet, th { color: color-mix(in srgb, CanvasText 62%, Canvas); font-weight: 400 }
.verdict { font-size: 1.2rem; margin: 1.4rem 0 .8rem }
.bar { display: flex; height: .9rem; border-radius: .3rem; overflow: hidden; background: #8883 }
.bar div { background: var(--tone) }
.counts { display: flex; flex-wrap: wrap; gap: .5rem 2.5rem; margin: .6rem 0 1rem }
.counts b { font-size: 1.8rem; color: var(--tone); margin-right: .4rem }
.agreed { --tone: #2e8b57 } .differed { --tone: #d9730d } .unjudged { --tone: #8b939e }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .35rem 1.5rem .35rem 0; border-bottom: 1px solid #8884 }
th, td:first-child { white-space: nowrap }
th:first-child { width: 1% }
td { white-space: pre-line; overflow-wrap: break-word; vertical-align: top }
"""
_METHOD = (
    "Berth watched the cluster's scheduler, and wrote nothing. It agrees with a bind when it would"
    " have allowed the node and scored none higher. Binds in a burst land out of order, so it"
    " differs only when no order of the changes around a bind would excuse it. Points are a"
    " node's weighted mean score, from 0 to 100."
)


def page(findings: Findings) -> str:
    shares = [
        ("agreed", "agreed", findings.agreed),
        ("differed", "differed", len(findings.differed)),
        ("unjudged", "cannot be judged", sum(findings.not_judged.values())),
    ]
    bar = "".join(f'<div class="{tone}" style="flex:{count}"></div>' for tone, _, count in shares)
    counts = "".join(
        f'<span class="{tone}"><b>{count:,}</b>{label}</span>' for tone, label, count in shares
    )
    started = f", {findings.started:%Y-%m-%d %H:%M} UTC" if findings.started else ""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Berth shadow report</title>',
        '<meta name="viewport" content="width=device-width">',
        f'<meta name="color-scheme" content="light dark"><style>{_STYLE}</style>',
        "<h1>Berth shadow report</h1>",
        f'<div class="quiet">{escape(findings.server)}{started}.',
        f"{escape(report.circumstances(findings))}</div>",
        f'<p class="verdict">{report.verdict(findings)}</p>',
        f'<div class="bar">{bar}</div><div class="counts">{counts}</div>',
        *(f"<div>{escape(line)}</div>" for line in report.remarks(findings)),
        f'<p class="quiet">{_METHOD}</p>',
        *map(_section, report.tables(findings)),
    ]
    return "\n".join(parts)


def _section(table: report.Table) -> str:
    if not table.rows:
        return f'<h2>{table.title}</h2><div class="quiet">None.</div>'
    rows = "".join(_row("td", row) for row in table.rows[:_ROWS_SHOWN])
    section = f"<h2>{table.title}</h2><table>{_row('th', table.headings)}{rows}</table>"
    if len(table.rows) > _ROWS_SHOWN:
        section += f"<p>And {len(table.rows) - _ROWS_SHOWN:,} more, which --json lists.</p>"
    return section


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
