"""How the cluster is shared: what `berth queues` prints, and the status page shows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple

from cluster.explain import line
from cluster.explain.section import Section, rounded
from workers.engine import Figures, HeldRoom, InLine, Statement

COLUMNS = ("guarantee", "deserved", "limit", "share", "used", "held", "demand")
_UNITS_SHOWN = 20


class Row(Struct, frozen=True):
    name: str
    depth: int
    figures: Figures
    cells: Sequence[str]
    """For `COLUMNS`, and then its waiting pods that ask for the resource."""


class Table(Struct, frozen=True):
    """The accounts of one kind, in one resource."""

    kind: str
    resource: str
    rows: list[Row]


class Sharing(Struct, frozen=True, kw_only=True):
    queues: Sequence[Statement]
    waiting: Sequence[InLine]
    held: Sequence[HeldRoom]
    notes: Sequence[str]

    def under(self, name: str) -> Self:
        """One queue and its descendants. Places stay those in the whole line."""
        kept: dict[tuple[str, str], Statement] = {}
        for each in self.queues:
            if each.name == name or (each.kind, each.parent) in kept:
                kept[each.kind, each.name] = each
        waiting = [unit for unit in self.waiting if (unit.kind, unit.queue) in kept]
        names = {unit.name for unit in waiting}
        held = [room for room in self.held if room.name in names]
        return type(self)(queues=list(kept.values()), waiting=waiting, held=held, notes=self.notes)


def tables(queues: Sequence[Statement]) -> list[Table]:
    """For each resource that some account has terms for. Devices come first."""
    # By resource, how many of an account and its ancestors have a row.
    rows_above: dict[tuple[str, str], Counter[str]] = {}
    found: dict[tuple[str, str], list[Row]] = {}
    for each in queues:
        depths = rows_above.get((each.kind, each.parent), Counter())
        rows_above[each.kind, each.name] = depths + Counter(each.resources.keys())
        for resource, figures in each.resources.items():
            amounts = (getattr(figures, column) for column in COLUMNS)
            cells = ["-" if amount is None else rounded(resource, amount) for amount in amounts]
            row = Row(each.name, depths[resource], figures, [*cells, f"{figures.waiting_pods:,}"])
            found.setdefault((each.kind, resource), []).append(row)
    return [
        Table(kind, resource, found[kind, resource])
        for kind, resource in sorted(found, key=lambda key: ("/" not in key[1], key[1]))
        if any((r.figures.share, r.figures.limit) != (None, None) for r in found[kind, resource])
    ]


def _telling(rows: Sequence[Row]) -> list[Row]:
    """Those with a limit or a figure above zero, and their ancestors."""
    kept: list[Row] = []
    for row in reversed(rows):
        is_ancestor = kept and row.depth < kept[-1].depth
        if is_ancestor or row.figures.limit is not None or any(astuple(row.figures)):
            kept.append(row)
    return kept[::-1]


def problems(queues: Sequence[Statement]) -> list[str]:
    return [f"{each.name} takes no new pods. {each.problem}." for each in queues if each.problem]


def sections(sharing: Sharing, *, every_unit: bool) -> Iterator[Section]:
    if not sharing.queues:
        yield Section(lines=["There is no Queue and no ElasticQuota."])
    elif not (found := tables(sharing.queues)):
        yield Section(lines=["No queue names a resource, and none of their pods asks for one."])
    else:
        listed: set[tuple[str, str]] = set()
        for table in found:
            telling = _telling(table.rows)
            listed.update((table.kind, row.name) for row in telling)
            if rows := [("  " * row.depth + row.name, *row.cells) for row in telling]:
                yield Section(table.resource, (), (table.kind, *COLUMNS, "waiting pods"), rows)
        if idle := [each.name for each in sharing.queues if (each.kind, each.name) not in listed]:
            yield Section(lines=[f"With no share, limit or use: {', '.join(idle)}."])
    if said := problems(sharing.queues):
        yield Section("Problems", said)
    shown = len(sharing.waiting) if every_unit else _UNITS_SHOWN
    yield line.line_section(sharing.waiting, sharing.held, shown)
    if sharing.held:
        yield line.held_section(sharing.held)
    if sharing.notes:
        yield Section(lines=sharing.notes)
