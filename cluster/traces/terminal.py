"""Prints a summary."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from cluster.traces.report import Link, Part, parts
from cluster.traces.summary import Summary
from workers.config.errors import printable

_ROWS_SHOWN = 10


def show(summary: Summary) -> None:
    # Names come from the cluster, so they are never markup. A wrapped link could not be clicked.
    console = Console(markup=False, emoji=False, highlight=False)
    for part in parts(summary, _ROWS_SHOWN):
        indent = "  " if part.title else ""
        if part.title:
            console.print(f"\n{part.title}", style="bold")
        for line in part.lines:
            under = "  " if isinstance(line, Link) else ""
            console.print(indent + under + printable(line), soft_wrap=True)
        if part.rows:
            console.print(Padding.indent(_table(part), len(indent)))


def _table(part: Part) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in part.headings[: part.words]:
        table.add_column(heading, overflow="fold")
    for heading in part.headings[part.words :]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in part.rows:
        table.add_row(*map(printable, row))
    return table
