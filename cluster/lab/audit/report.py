"""The result as one HTML file, with no script and nothing to fetch."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from html import escape
from pathlib import Path

from cluster.lab.audit.result import Check, Result, Tables

_MAX_ROWS = 500
_MAX_BARS = 480
_LEFT, _WIDTH = 84, 960
_FAULTS_Y, _LEADERS_Y, _BINDS_Y, _BASE_Y = 8, 40, 84, 244
_COLOURS = ("#2f6fb0", "#3b8a5a", "#8757ad", "#a86a1c", "#1f8488", "#7a6f62")
_MEANING = {
    Check.CAPACITY: ("The node has room for the pod", "binds"),
    Check.HOST_PORTS: ("No host port is taken twice", "binds"),
    Check.VOLUME_LIMITS: ("The node's CSI volume limits hold", "binds"),
    Check.NODE_RULES: ("Node selector, node affinity, taints and cordon allow it", "binds"),
    Check.ANTI_AFFINITY: ("Required anti-affinity holds, both ways", "binds"),
    Check.SKEW: ("DoNotSchedule spread holds, in the order of decisions", "binds"),
    Check.AFFINITY: ("Required affinity holds, in the order of decisions", "binds"),
    Check.QUOTA: ("The namespace stays within its ElasticQuota's max", "binds"),
    Check.QUEUE_LIMIT: ("The pod may use its Queue, which stays within its limit", "binds"),
    Check.DEVICES: ("No device, share or counter is given out twice", "allocations"),
    Check.CLAIMS: ("The pod's ResourceClaims are allocated, in reach and reserved for it", "binds"),
    Check.COMMIT_LOG: ("An intent in the Lease announced the bind", "binds"),
    Check.EVICTION_LOOP: ("No pod's replacements are evicted over and over", "evictions"),
    Check.RECLAIM: ("No other queue evicts a pod that its share protects", "evictions"),
    Check.MOVES: ("Only pods that opt in are moved, within their budgets", "moves"),
    Check.GANG_TOPOLOGY: ("A pod set that requires one domain stays in one", "binds"),
    Check.OVERCOMMIT: ("At the end, no node is over its allocatable", "nodes"),
    Check.LOST_POD: ("At the end, every pod is bound or marked Unschedulable", "pods"),
    Check.WOULD_FIT: ("At the end, no Unschedulable pod would fit", "pods"),
    Check.PARTIAL_GANG: ("At the end, no gang is left partly bound", "gangs"),
    Check.INTENT_LEFT: ("At the end, the Lease holds no intent", "Lease"),
    Check.QUEUE_LEFT: ("At the end, Redis holds only pending pods", "pods"),
}
_STYLE = """
:root { color-scheme: light dark; --good: light-dark(#1d7a43, #62c98b);
  --bad: light-dark(#bb2d2d, #ff8a80); --soft: light-dark(#5c6570, #a3acb6);
  --line: light-dark(#dde1e6, #39404a) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1080px; margin: 2rem auto; padding: 0 1rem }
h1 { margin: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem } p { margin: .3rem 0 }
.good { color: var(--good) } .bad { color: var(--bad) } .soft { color: var(--soft) }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .3rem 1rem .3rem 0; border-bottom: 1px solid var(--line) }
td:last-child { overflow-wrap: anywhere } td:first-child { white-space: nowrap }
svg { width: 100%; font-size: 12px } svg text { fill: var(--soft) } svg .on { fill: #fff }
.grid { stroke: var(--line) } .bar { fill: #7fa6cf } .fault { stroke: #d98a1f; fill: #d98a1f }
.violation { stroke: var(--bad); fill: var(--bad) } .gap { stroke: var(--soft); fill: var(--soft) }
"""


def write_html(result: Result, path: Path, extra: Tables | None = None) -> None:
    path.write_text(render(result, extra or {}), encoding="utf-8")


def render(result: Result, extra: Tables) -> str:
    began = datetime.fromtimestamp(result.started, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Berth audit: {result.verdict}</title><style>{_STYLE}</style>",
        f'<h1 class="{"good" if result.ok else "bad"}">{result.verdict}</h1>',
        f'<p class="soft">Audit of scheduler {escape(result.scheduler)} at '
        f"{escape(result.server)}, from {began}</p>",
        *(f"<p>{escape(line)}</p>" for line in result.overview()),
        *(f"<p><b>Note:</b> {escape(note)}</p>" for note in result.notes),
    ]
    if result.binds or result.faults:
        parts += ["<h2>Timeline</h2>", *_Timeline(result).draw()]
    return "\n".join([*parts, *_tables(result, extra), "</html>\n"])


def _tables(result: Result, extra: Tables) -> Iterator[str]:
    def when(at: float | None) -> str:
        return "end" if at is None else f"{max(0, at - result.started):.2f} s"

    def seconds(span: float | None) -> str:
        return "" if span is None else f"{span:.2f} s"

    yield from _table(
        "Violations",
        ("When", "Check", "Subject", "What happened"),
        [(when(each.at), each.check, each.subject, each.message) for each in result.violations],
    )
    for title, rows in extra.items():
        head = list(dict.fromkeys(name for row in rows for name in row))
        yield from _table(title, head, [[_cell(row.get(name)) for name in head] for row in rows])
    failures = Counter(each.check for each in result.violations)
    yield from _table(
        "Checks",
        ("Check", "Rule", "Looked at", "Violations"),
        [
            (check, rule, f"{result.judged[check]:,} {unit}", f"{failures[check]:,}")
            if check in result.judged
            else (check, rule, "not run", "")
            for check, (rule, unit) in _MEANING.items()
        ],
    )
    yield from _table(
        "Faults",
        ("When", "Fault", "New leader's first bind", "Longest pause", "Detail"),
        [
            (when(each.at), each.kind, seconds(each.takeover), seconds(each.pause), each.detail)
            for each in result.faults
        ],
    )
    binds = Counter(bind.epoch for bind in result.binds)
    yield from _table(
        "Leaders",
        ("From", "Epoch", "Binds with this epoch", "Replica"),
        [
            (when(term.at), str(term.epoch), f"{binds[term.epoch]:,}", term.holder)
            for term in result.leaders
        ],
    )


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.3f}"
    return "" if value is None else str(value)


def _table(title: str, head: Iterable[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if not rows:
        return
    yield f"<h2>{escape(title)}</h2>"
    yield f"<table><tr>{''.join(f'<th>{escape(name)}</th>' for name in head)}</tr>"
    for row in rows[:_MAX_ROWS]:
        yield f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>"
    yield "</table>"
    if len(rows) > _MAX_ROWS:
        yield f'<p class="soft">{len(rows) - _MAX_ROWS:,} more are in the JSON result.</p>'


def _round_step(least: float) -> float:
    """The smallest of 1, 2, 5, 10, 20... (or their tenths) that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


class _Timeline:
    def __init__(self, result: Result) -> None:
        self._result = result
        self._span = max(result.ended - result.started, 1.0)

    def draw(self) -> Iterator[str]:
        yield (
            f'<svg viewBox="0 0 {_LEFT + _WIDTH + 24} {_BASE_Y + 26}" role="img" '
            'aria-label="Faults, leaders and binds per second over time">'
        )
        yield f'<text y="{_FAULTS_Y + 12}">Faults</text><text y="{_LEADERS_Y + 16}">Leader</text>'
        yield f'<text y="{_BINDS_Y + 44}">Binds/s</text>'
        step = _round_step(self._span / 10)
        for tick in range(int(self._span / step) + 1):
            x = self._x(self._result.started + tick * step)
            yield f'<text x="{x}" y="{_BASE_Y + 18}" text-anchor="middle">{tick * step:g} s</text>'
        yield from self._bars()
        yield from self._marks()
        yield from self._leaders()
        yield (
            '</svg><p class="soft">Orange: a fault. Red: a violation. Grey: lost history. '
            "Point at anything for its details.</p>"
        )

    def _x(self, at: float) -> float:
        return round(_LEFT + _WIDTH * max(0, at - self._result.started) / self._span, 1)

    def _bars(self) -> Iterator[str]:
        started = self._result.started
        bucket = _round_step(max(0.2, self._span / _MAX_BARS))
        counts = Counter(int((bind.at - started) / bucket) for bind in self._result.binds)
        top = 2 * _round_step(max(counts.values(), default=1) / bucket / 2)
        for level in (0, top / 2, top):
            y = _BASE_Y - (_BASE_Y - _BINDS_Y) * level / top
            yield f'<path class="grid" d="M{_LEFT} {y}h{_WIDTH}"/>'
            yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{level:g}</text>'
        for number, count in counts.items():
            rate, begins = count / bucket, started + number * bucket
            height = (_BASE_Y - _BINDS_Y) * rate / top
            width = self._x(min(begins + bucket, started + self._span)) - self._x(begins)
            yield (
                f'<rect class="bar" x="{self._x(begins)}" y="{_BASE_Y - height:.1f}" '
                f'width="{width:.1f}" height="{height:.1f}" shape-rendering="crispEdges">'
                f"<title>{rate:g} binds/s at {number * bucket:g} s</title></rect>"
            )

    def _leaders(self) -> Iterator[str]:
        terms = self._result.leaders
        holders = list(dict.fromkeys(term.holder for term in terms))
        ends = [*(term.at for term in terms[1:]), self._result.ended]
        for term, end in zip(terms, ends, strict=False):
            x, width = self._x(term.at), max(1, self._x(end) - self._x(term.at) - 1)
            label = f"{term.holder}, epoch {term.epoch}"
            colour = _COLOURS[holders.index(term.holder) % len(_COLOURS)]
            yield (
                f'<rect x="{x}" y="{_LEADERS_Y}" width="{width:.1f}" height="24" fill="{colour}">'
                f"<title>{escape(label)}</title></rect>"
            )
            if text := next((t for t in (label, term.holder) if 7 * len(t) + 8 < width), None):
                yield f'<text class="on" x="{x + 5}" y="{_LEADERS_Y + 16}">{escape(text)}</text>'

    def _marks(self) -> Iterator[str]:
        result = self._result
        marks = [(gap.at, "gap", f"lost history of {gap.kind}") for gap in result.gaps]
        marks += [(each.at, "fault", f"{each.kind} {each.detail}") for each in result.faults]
        marks += [
            (each.at, "violation", f"{each.check}: {each.subject}")
            for each in result.violations[:_MAX_ROWS]
            if each.at is not None
        ]
        line = 0.6 if len(marks) < 60 else 0.1
        for at, style, label in marks:
            x = self._x(at)
            yield (
                f'<g class="{style}"><title>{escape(label)}</title>'
                f'<path d="M{x} {_FAULTS_Y + 16}l-4 -12h8z"/>'
                f'<path d="M{x} {_FAULTS_Y + 16}V{_BASE_Y}" stroke-opacity="{line}"/></g>'
            )
