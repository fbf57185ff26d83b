"""The side-by-side medians as an SVG bar chart."""

from collections.abc import Iterator, Sequence
from html import escape

from cluster.lab.bench.meters import Row

_LEFT, _WIDTH, _TOP, _ROW, _BAR = 170, 520, 58, 40, 14
_COLOURS = {"kube-scheduler": "#9aa3ad", "berth": "#2f6fb0"}


def bars(rows: Sequence[Row]) -> str:
    height = _TOP + _ROW * len(rows) + 4
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_LEFT + _WIDTH + 110} {height}"'
            ' font-family="system-ui, sans-serif" font-size="12" fill="#222" role="img">',
            "<title>Pods bound per second, by workload</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            '<text x="10" y="22" font-weight="bold">Pods bound per second</text>',
            *_marks(rows, height),
            "</svg>\n",
        ]
    )


def _marks(rows: Sequence[Row], height: int) -> Iterator[str]:
    figures = [row[column] or 0 for row in rows for column in (*_COLOURS, "ceiling")]
    scale = _WIDTH / max([1, *figures])
    for position, (name, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + 40 + 130 * position
        yield f'<rect x="{x}" y="12" width="12" height="12" fill="{colour}"/>'
        yield f'<text x="{x + 17}" y="22">{name.replace("berth", "Berth")}</text>'
    if rows and (ceiling := rows[0]["ceiling"]):
        x = round(_LEFT + ceiling * scale)
        yield f'<path d="M{x} {_TOP - 10}V{height - 6}" stroke="#c97a12" stroke-dasharray="4 3"/>'
        yield (
            f'<text x="{x}" y="{_TOP - 15}" text-anchor="middle" fill="#9a5c0a">'
            f"Ceiling with events, {ceiling:,.0f}</text>"
        )
    for number, row in enumerate(rows):
        top = _TOP + _ROW * number
        label = escape(row["workload"])
        yield f'<text x="{_LEFT - 8}" y="{top + _BAR + 4}" text-anchor="end">{label}</text>'
        for position, (name, colour) in enumerate(_COLOURS.items()):
            if rate := row[name]:
                y, width = top + position * (_BAR + 1), round(rate * scale, 1)
                ratio = f" ({row['ratio']:.1f} times)" if name == "berth" and row["ratio"] else ""
                yield f'<rect x="{_LEFT}" y="{y}" width="{width}" height="{_BAR}" fill="{colour}"/>'
                yield (
                    f'<text x="{_LEFT + width + 5}" y="{y + 11}" stroke="#fff" stroke-width="3" '
                    f'paint-order="stroke">{rate:,.0f}{ratio}</text>'
                )
