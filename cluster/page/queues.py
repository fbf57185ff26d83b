"""/api/queues: the queues, who waits, the room that is held, and the free GPUs by node."""

import time
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any

from cluster.explain import line, sharing
from cluster.page.budget import Budget
from workers.engine import Engine, HeldRoom, InLine, Statement
from workers.model.quantity import is_extended

_UNITS_SHOWN = 10
_ROWS_SHOWN = 200
_TABLES_SHOWN = 8
_MAPS_SHOWN = 4
_NODES_SHOWN = 500
_NODES_PER_STEP = 500
_LINE_LIFETIME = 1.0


class Line:
    """The waiting units in order. That is slow to work out, so all viewers share one."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._budget = Budget(share=0.02, max_waiting=1)
        self._units: list[InLine] = []
        self._as_of = -_LINE_LIFETIME

    async def recent(self, told: Sequence[HeldRoom] | None) -> list[InLine]:
        """Nobody waits for the budget: until it allows a new line, the last one serves."""
        if self._budget.is_idle and time.monotonic() - self._as_of >= _LINE_LIFETIME:
            self._units = await self._budget.run_in_steps(self._steps(told or ()))
            self._as_of = time.monotonic()
        return self._units

    def _steps(self, told: Sequence[HeldRoom]) -> Generator[None, None, list[InLine]]:
        """Held room counts as its queue's use. Between two steps, this replica may come to lead."""
        census = self._engine.census
        steps = census.line()
        while True:
            with census.assuming(told):
                try:
                    next(steps)
                except StopIteration as end:
                    units: list[InLine] = end.value
                    return units
            yield


def view(
    engine: Engine,
    statements: Sequence[Statement],
    waiting: Sequence[InLine],
    told: Sequence[HeldRoom] | None,
) -> Generator[None, None, dict[str, Any]]:
    held = line.held_room(engine, told)
    tables = sharing.tables(statements)
    sections = [line.line_section(waiting, held, _UNITS_SHOWN)] if statements else []
    sections += [line.held_section(held)] if held else []
    notes = [*sharing.problems(statements)[:_UNITS_SHOWN], *line.caveats(told)] if sections else []
    if len(tables) > _TABLES_SHOWN or any(len(table.rows) > _ROWS_SHOWN for table in tables):
        notes.append("Not all of it is shown here. berth queues lists the rest.")
    yield
    return {
        "columns": [*sharing.COLUMNS, "waiting pods"],
        "tables": [
            sharing.Table(table.kind, table.resource, table.rows[:_ROWS_SHOWN])
            for table in tables[:_TABLES_SHOWN]
        ],
        "sections": sections,
        "notes": notes,
        "maps": (yield from _maps(engine, held, {table.resource for table in tables})),
    }


def _maps(
    engine: Engine, held: Sequence[HeldRoom], shared: set[str]
) -> Generator[None, None, list[dict[str, Any]]]:
    """For GPUs, and for any other device that queues share out."""
    cluster, holders = engine.state.cluster, {}
    for room in held:
        holders.update(dict.fromkeys(room.nodes.values(), room.name))
    found: dict[str, list[dict[str, Any]]] = {}
    for count, info in enumerate(list(cluster.table.infos), 1):
        node = info.node
        for resource, whole in node.allocatable.items():
            if whole and (
                resource.endswith("/gpu") or (resource in shared and is_extended(resource))
            ):
                found.setdefault(resource, []).append(
                    {
                        "name": node.name,
                        "whole": whole,
                        "free": max(0, whole - info.requested.get(resource, 0)),
                        "closed": node.unschedulable or cluster.is_lost(node.name),
                        "held_for": holders.get(node.name, ""),
                    }
                )
        if count % _NODES_PER_STEP == 0:
            yield
    return [_map(resource, nodes) for resource, nodes in sorted(found.items())[:_MAPS_SHOWN]]


def _map(resource: str, nodes: list[dict[str, Any]]) -> dict[str, Any]:
    """If there are too many nodes to show, those with most free room are."""
    sums = Counter[str]()
    for node in (node for node in nodes if not node["closed"]):
        sums["whole"] += node["whole"]
        sums["free"] += node["free"]
        sums["empty_nodes"] += node["free"] == node["whole"]
    shown = sorted(nodes, key=lambda node: (node["closed"], -node["free"]))[:_NODES_SHOWN]
    return {name: sums[name] for name in ("whole", "free", "empty_nodes")} | {
        "resource": resource,
        "nodes": sorted(shown, key=lambda node: node["name"]),
        "left_out": len(nodes) - len(shown),
    }
