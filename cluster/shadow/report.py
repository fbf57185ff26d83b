"""The findings for people: a summary for the terminal, and a page to show a team."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from cluster.shadow.findings import Difference, Findings
from workers.config.errors import printable

_LINES_SHOWN = 10
_ROWS_SHOWN = 500
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #8884 }
td { overflow-wrap: anywhere; vertical-align: top }
.bar { display: flex; height: 1.4rem; border-radius: .3rem; overflow: hidden; background: #8883 }
.agreed { background: #2e8b57 } .differed { background: #d9730d } .unjudged { background: #999 }
"""


class Table(NamedTuple):
    title: str
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def headline(findings: Findings) -> Iterator[str]:
    yield (
        f"In {findings.seconds:g} s on {findings.nodes:,} nodes, {findings.observed:,} binds:"
        f" Berth agreed with {findings.agreed:,} and differed on {len(findings.differed):,}."
    )
    for cause, count in findings.not_judged.items():
        yield f"{count:,} cannot be judged: {cause}."
    if (sampling := findings.sampling).binds:
        yield (
            f"Node sampling would explain {sampling.binds:,} differences. It cost those pods"
            f" {sampling.mean_points:.1f} points of 100 on average, and {sampling.worst_points:g}"
            " at worst."
        )


def tables(findings: Findings) -> list[Table]:
    # A failed rule comes first, then the widest gaps in score.
    differed = sorted(findings.differed, key=lambda each: (not each.rule, -each.points))
    found = [
        Table(
            "Binds that Berth would have made otherwise",
            ("Pod", "Their node", "Berth's", "Why"),
            [(d.pod, d.theirs, d.ours or "none", _why(d)) for d in differed],
        ),
        Table(
            "Pods left Pending that Berth would place",
            ("Pod", "Berth's node", "Their message"),
            [(each.pod, each.node, each.their_message) for each in findings.would_place],
        ),
        Table(
            "Pods that use something Berth lacks",
            ("Pod", "What"),
            [(each.pod, each.reason) for each in findings.unsupported],
        ),
    ]
    return [table for table in found if table.rows]


def _why(difference: Difference) -> str:
    if difference.rule:
        return f"their node fails {difference.rule}"
    theirs, ours = difference.their_scores, difference.our_scores
    gaps = (
        f"{name} {theirs[name]} against {ours[name]}" for name in ours if ours[name] != theirs[name]
    )
    return ", ".join(gaps) + (" (sampling?)" if difference.sampling else "")


def summary(findings: Findings) -> Iterator[str]:
    yield from headline(findings)
    for table in tables(findings):
        yield ""
        yield f"{table.title} ({'; '.join(table.headings).lower()}):"
        yield from ("  " + printable("  ".join(row)) for row in table.rows[:_LINES_SHOWN])
        if len(table.rows) > _LINES_SHOWN:
            yield f"  and {len(table.rows) - _LINES_SHOWN:,} more"


def page(findings: Findings) -> str:
    shares = {
        "agreed": findings.agreed,
        "differed": len(findings.differed),
        "unjudged": sum(findings.not_judged.values()),
    }
    bar = "".join(
        f'<div class="{name}" style="flex:{count}" title="{count} {name}"></div>'
        for name, count in shares.items()
    )
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Berth in the shadow</title>',
        f'<meta name="color-scheme" content="light dark"><style>{_STYLE}</style>',
        f"<h1>Berth in the shadow of {escape(findings.server)}</h1>",
        f'<div class="bar">{bar}</div>',
        *(f"<p>{escape(line)}</p>" for line in headline(findings)),
        "<p>Berth agrees when it would have allowed the node and scored none higher. It differs"
        " only when no order of the changes around a bind would excuse it. Nothing was written to"
        " the cluster.</p>",
    ]
    for table in tables(findings):
        rows = "".join(_row("td", row) for row in table.rows[:_ROWS_SHOWN])
        parts.append(f"<h2>{table.title}</h2><table>{_row('th', table.headings)}{rows}</table>")
        if len(table.rows) > _ROWS_SHOWN:
            parts.append(f"<p>And {len(table.rows) - _ROWS_SHOWN:,} more, which --json lists.</p>")
    return "\n".join(parts)


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
