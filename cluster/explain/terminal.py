"""Prints answers. Text from a cluster or a file is never markup, and cannot move the cursor."""

import json
from collections.abc import Iterable, Iterator

import msgspec
import typer

from cluster.explain.section import Section
from workers.config.errors import printable

_WIDEST_ALIGNED = 64  # one long cell should not push every row's next column off the screen


def show(sections: Iterable[Section]) -> None:
    typer.echo("\n\n".join("\n".join(_lines(section)) for section in sections))


def show_json(value: object) -> None:
    typer.echo(json.dumps(msgspec.to_builtins(value), indent=2))  # ASCII, so nothing in it acts


def remark(text: str) -> None:
    typer.echo(f"berth: {printable(text)}", err=True)


def _lines(section: Section) -> Iterator[str]:
    indent = "  " if section.title else ""
    if section.title:
        yield typer.style(printable(section.title), bold=True)
    for line in section.lines:
        yield indent + printable(line)
    if not section.rows:
        return
    heading = [section.columns] if section.columns else []
    table = [[printable(cell) for cell in row] for row in (*heading, *section.rows)]
    widths = [min(_WIDEST_ALIGNED, max(map(len, column))) for column in zip(*table, strict=True)]
    for index, row in enumerate(table):
        line = indent + "  ".join(map(str.ljust, row, widths)).rstrip()
        yield typer.style(line, dim=True) if index < len(heading) else line
