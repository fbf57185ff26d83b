"""The findings in words and rows, for the terminal and for the page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from cluster.explain.section import counted
from cluster.shadow.findings import Difference, Findings
from workers.config.errors import printable

_LINES_SHOWN = 10


class Table(NamedTuple):
    title: str
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    """A cell may have several lines."""


def verdict(findings: Findings) -> str:
    differed = len(findings.differed)
    judged = findings.agreed + differed
    if not findings.observed:
        return "No pod was bound, so there was nothing to compare."
    if not judged:
        return "No bind could be judged."
    if not differed:
        return f"Berth agreed with every bind that could be judged, {judged:,} in all."
    broken = sum(bool(each.rule) for each in findings.differed)
    allowed = f"refused {broken:,} of those nodes" if broken else "allowed each of those nodes"
    return (
        f"Berth differed on {differed:,} of the {counted(judged, 'bind')} that could be judged."
        f" It would have {allowed}."
    )


def circumstances(findings: Findings) -> str:
    seconds = findings.seconds
    duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
    binds, nodes = counted(findings.observed, "bind"), counted(findings.nodes, "node")
    configuration = findings.configuration or "the default profile"
    return f"{binds} in {duration} on {nodes}, judged by {configuration}."


def remarks(findings: Findings) -> Iterator[str]:
    for cause, count in findings.not_judged.items():
        yield f"{count:,} cannot be judged, each because {cause}."
    if (sampling := findings.sampling).binds:
        yield (
            f"Node sampling could explain {counted(sampling.binds, 'difference')}, at a cost of"
            f" {sampling.mean_points:.1f} points of 100 on average and {sampling.worst_points:.1f}"
            " at worst."
        )
    if findings.differed and not findings.configuration:
        yield "If your scheduler has a configuration, give it with --config: that may be the cause."


def tables(findings: Findings) -> list[Table]:
    # A failed rule comes first, then the widest gaps in score.
    differed = sorted(findings.differed, key=lambda each: (not each.rule, -each.points))
    causes = Counter(map(_cause, differed)).most_common()
    rows = [(f"{count:,}", cause) for cause, count in causes]
    return [
        *([Table("Where the differences come from", ("Binds", "Cause"), rows)] if rows else []),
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
        Table(
            "Binds that Berth would have made otherwise",
            ("Pod", "Their node → Berth's", "Points lost", "Rule or scores, theirs → Berth's"),
            [(d.pod, f"{d.theirs}\n→ {d.ours or 'none'}", _points(d), _why(d)) for d in differed],
        ),
    ]


def _gaps(difference: Difference) -> list[str]:
    """The plugins that score the two nodes differently, those most in favour of Berth's first."""
    theirs, ours = difference.their_scores, difference.our_scores
    unequal = [name for name in ours if ours[name] != theirs[name]]
    return sorted(unequal, key=lambda name: theirs[name] - ours[name])


def _cause(difference: Difference) -> str:
    if difference.rule:
        return f"Their node fails {difference.rule.partition(':')[0]}"
    return f"Another node scores higher, most of all by {_gaps(difference)[0]}"


def _points(difference: Difference) -> str:
    return "" if difference.rule else f"{difference.points:.2f}"


def _why(difference: Difference) -> str:
    theirs, ours = difference.their_scores, difference.our_scores
    gaps = (f"{name} {theirs[name]} → {ours[name]}" for name in _gaps(difference))
    return difference.rule or "\n".join(gaps)


def summary(findings: Findings) -> Iterator[str]:
    yield printable(circumstances(findings))
    yield verdict(findings)
    yield from remarks(findings)
    for table in tables(findings):
        if table.rows:
            yield f"\n{table.title}:"
            yield from _aligned([table.headings, *table.rows[:_LINES_SHOWN]])
        if len(table.rows) > _LINES_SHOWN:
            yield f"  and {len(table.rows) - _LINES_SHOWN:,} more"


def _aligned(rows: Sequence[tuple[str, ...]]) -> Iterator[str]:
    lines = [
        [printable(text) for text in line]
        for row in rows
        for line in zip_longest(*(cell.split("\n") for cell in row), fillvalue="")
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield f"  {'  '.join(map(str.ljust, line, widths))}".rstrip()
