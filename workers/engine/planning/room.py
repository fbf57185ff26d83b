"""How many pods of one shape the nodes could take at most. Sums settle that without a search."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from workers.engine.classes import PodClass
from workers.engine.planning.evictable import Evictable
from workers.engine.results import FEW_ROWS
from workers.engine.state import EngineState
from workers.framework.api import Filter
from workers.framework.queries import Query
from workers.model import Node
from workers.model.requests import Resources
from workers.state.cluster import Cluster
from workers.state.shards import ALL_SHARDS
from workers.state.table import ABSENT, Change, Domains, Ints, NodeTable, Rows

_MOST = 2**15 - 1
"""Far more than any group has members, and it fits in two bytes."""


class Shape(NamedTuple):
    """What the built-in filters say of a pod without looking at other pods."""

    takes: Resources
    static: tuple[Query, ...]
    priority: int

    @classmethod
    def of(cls, of: PodClass) -> "Shape":
        local = [query for query in of.filters if query.step.local and not query.step.on_demand]
        rules = ((query.step.rule, query.input) for query in local)
        takes = [
            item for rule, input in rules if isinstance(rule, Filter) for item in rule.takes(input)
        ]
        static = tuple(query for query in local if not query.step.dynamic)
        return cls(tuple(item for item in takes if item[1]), static, of.priority)

    @classmethod
    def least(cls, shapes: Sequence["Shape"]) -> "Shape":
        """One that fits wherever any of these does."""
        first, *others = shapes
        amounts = [dict(shape.takes) for shape in shapes]
        takes = ((name, min(each.get(name, 0) for each in amounts)) for name, _ in first.takes)
        static = (query for query in first.static if all(query in o.static for o in others))
        return cls(tuple(item for item in takes if item[1]), tuple(static), first.priority)

    def key(self) -> Hashable:
        return self.takes, tuple(query.key for query in self.static), self.priority


def domains_of(table: NodeTable, labels: tuple[str, ...]) -> Domains:
    def read(node: Node) -> tuple[str | None, ...] | None:
        values = tuple(map(node.labels.get, labels))
        return None if None in values else values

    return table.domains(("topology", labels), read)


def rows_for(state: EngineState, shape: Shape) -> Rows:
    """Those that would take such a pod if they were empty and large enough."""
    passing = state.table.live()
    for query in shape.static:
        passing &= state.evaluator.evaluate(query, ALL_SHARDS).values == 0
    return passing.nonzero()[0]


def copies(state: EngineState, shape: Shape, rows: Rows, below: int | None) -> Ints:
    """For each of the rows, with the pods below that priority gone. Held room counts as used."""
    table = state.table
    if below is not None or state.holds.node_of:
        table = state.what_if.table(rows, shape.priority, below)
    found = np.full(len(rows), _MOST, np.int64)
    for name, amount in shape.takes:
        used = table.pod_counts() if name == "pods" else table.requested(name)
        free = table.allocatable(name).take(rows) - used.take(rows)
        np.minimum(found, free // min(amount, 2**62), out=found)
    return np.maximum(found, 0)


class Room:
    """A gauge: the most pods of one shape that the cluster, or any one domain, could take."""

    def __init__(
        self,
        state: EngineState,
        shape: Shape,
        labels: tuple[str, ...],
        below: int | None,
        evictable: Evictable | None,
    ) -> None:
        """It counts on all pods of a priority `below`, or only on those that are `evictable`."""
        self._state, self._shape, self._labels = state, shape, labels
        self._below, self._evictable = below, evictable
        self._by_row = np.zeros(0, np.int16)
        self._as_of = self._nodes_as_of = -1
        self._reading = 0

    def read(self, cluster: Cluster) -> int:
        table = cluster.table
        if self._as_of == table.changes.clock:
            return self._reading
        if (
            len(self._by_row) == len(table.infos)
            and table.changes.clock - self._as_of <= 8 * FEW_ROWS
        ):
            changed = self._recount(table.changes.since(self._as_of))
        else:
            changed = self._count_all()
        self._as_of = table.changes.clock
        if changed or self._nodes_as_of != table.node_changes.clock:
            self._nodes_as_of = table.node_changes.clock
            if self._labels:
                codes = domains_of(table, self._labels).codes
                self._reading = int(np.bincount(codes, self._by_row)[1:].max(initial=0))
            else:
                self._reading = int(self._by_row.sum(dtype=np.int64))
        return self._reading

    def _count_all(self) -> bool:
        state = self._state
        rows = rows_for(state, self._shape)
        self._by_row = np.zeros(len(state.table.infos), np.int16)
        self._by_row[rows] = copies(state, self._shape, rows, self._below)
        if self._evictable and self._below is not None:
            rows = rows[state.cluster.lowest_priorities().take(rows) < self._below]
            self._recount(rows[self._by_row.take(rows) > 0].tolist())
        return True

    def _recount(self, rows: Iterable[int]) -> bool:
        changed = False
        for row in rows:
            if (count := self._count(row)) != self._by_row.item(row):
                self._by_row[row], changed = count, True
        return changed

    def _count(self, row: int) -> int:
        state, shape, below = self._state, self._shape, self._below
        info = state.table.infos[row]
        if info.node is ABSENT or any(query.on_node(info) for query in shape.static):
            return 0
        info = info.copy()
        for each in state.cluster.pods.on(row) if below is not None else ():
            if self._evictable.may_go(each) if self._evictable else each.priority < (below or 0):
                info.add(each.pod, Change.REMOVE)
        for nominee in state.holds.ahead_of(shape.priority, info.node.name):
            info.add(nominee)
        count = _MOST
        for name, amount in shape.takes:
            used = info.pods if name == "pods" else info.requested.get(name, 0)
            count = min(count, (info.node.allocatable.get(name, 0) - used) // amount)
        return max(count, 0)
