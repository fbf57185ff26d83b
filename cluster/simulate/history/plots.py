"""The report's plots, as SVG. The page's style gives their text and grid a colour."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from cluster.simulate.history.figures import Floats, Level

COLOURS = (
    *("#3f7fc1", "#e8923a", "#4fa36b", "#d1605e", "#9270c0", "#4fb3b8"),
    *("#c9ab2e", "#d583b5", "#96715b", "#8dbb52", "#8fa8e0", "#9aa3ad"),
)
_LEFT, _TOP, _WIDTH, _HEIGHT = 56, 12, 960, 220
_COLUMNS = 320
_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"))
_WAIT_MARKS = {1: "1 s", 60: "1 min", 600: "10 min", 3600: "1 h", 6 * 3600: "6 h"}
_WAIT_MARKS |= {86_400: "1 d", 7 * 86_400: "7 d", 60 * 86_400: "60 d"}


class _Tick(NamedTuple):
    at: float
    """From 0 to 1 along its axis."""
    label: str


def stacked(title: str, levels: Mapping[str, Level], span: float, ceiling: int = 0) -> str:
    """Each level on top of those before it, as means over equal lengths of time."""
    edges = np.linspace(0, span, _COLUMNS + 1)
    tops = np.cumsum([each.gpu_seconds(edges) for each in levels.values()], 0) * _COLUMNS / span
    most = max(float(tops.max()), ceiling, 1)
    steps = np.repeat(edges / span, 2)[1:-1]
    marks = [
        f'<path d="M{_points([0, *steps, 1], [0, *np.repeat(top / most, 2), 0])}Z" '
        f'fill="{colour}"><title>{escape(name)}</title></path>'
        for name, top, colour in reversed(list(zip(levels, tops, COLOURS, strict=False)))
    ]
    if ceiling:
        marks.append(f'<path class="ceiling" d="M{_points([0, 1], [ceiling / most] * 2)}"/>')
    length, unit = next((each for each in _UNITS if span >= 3 * each[0]), (1, "s"))
    times = [_Tick(n * length / span, f"{n:,} {unit}") for n in _round_numbers(span / length, 10)]
    amounts = [_Tick(n / most, f"{n:,}") for n in _round_numbers(most, 5)]
    return _figure(title, times, amounts, marks, levels)


def tails(title: str, waits: Mapping[str, Floats]) -> str:
    """For each length of time, on a logarithmic axis, the part of the jobs that waited longer."""
    longest = max([60.0, *(float(each.max()) for each in waits.values())])
    along = np.linspace(0, 1, _COLUMNS)
    parts = {
        name: 1 - np.searchsorted(np.sort(each), longest**along, "right") / len(each)
        for name, each in waits.items()
    }
    most = max(0.05, *(float(each[0]) for each in parts.values()))
    marks = [
        f'<path d="M{_points(along, part / most)}" fill="none" stroke="{colour}" '
        f'stroke-width="2"><title>{escape(name)}</title></path>'
        for (name, part), colour in zip(parts.items(), COLOURS, strict=False)
    ]
    times = [_Tick(math.log(s, longest), name) for s, name in _WAIT_MARKS.items() if s <= longest]
    percents = [_Tick(n / 100 / most, f"{n}%") for n in _round_numbers(100 * most, 5)]
    return _figure(title, times, percents, marks, waits)


def _round_numbers(most: float, count: int) -> range:
    """From 0, at most so many steps of 1, 2 or 5 times a power of ten."""
    steps = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    return range(0, int(most) + 1, next(step for step in steps if most / step <= count))


def _points(xs: Iterable[float], ys: Iterable[float]) -> str:
    return " ".join(f"{_x(x):.1f},{_y(y):.1f}" for x, y in zip(xs, ys, strict=True))


def _x(part: float) -> float:
    return _LEFT + part * _WIDTH


def _y(part: float) -> float:
    return _TOP + (1 - part) * _HEIGHT


def _axes(across: Sequence[_Tick], up: Sequence[_Tick]) -> Iterator[str]:
    for at, label in up:
        yield f'<path class="grid" d="M{_points([0, 1], [at, at])}"/>'
        yield f'<text x="{_LEFT - 8}" y="{_y(at) + 4:.1f}" text-anchor="end">{label}</text>'
    for at, label in across:
        yield f'<path class="grid" d="M{_points([at, at], [-0.02, 1])}"/>'
        yield f'<text x="{_x(at):.1f}" y="{_y(0) + 20}" text-anchor="middle">{label}</text>'


def _figure(
    title: str, across: Sequence[_Tick], up: Sequence[_Tick], marks: list[str], names: Iterable[str]
) -> str:
    keys = (
        f'<span><i style="background:{colour}"></i>{escape(name)}</span>'
        for name, colour in zip(names, COLOURS, strict=False)
    )
    return "\n".join(
        [
            f"<h2>{escape(title)}</h2>",
            f'<svg viewBox="0 0 {_x(1) + 28} {_y(0) + 28}" role="img"',
            f'aria-label="{escape(title)}">',
            *_axes(across, up),
            *marks,
            f'</svg><p class="legend">{" ".join(keys)}</p>',
        ]
    )
