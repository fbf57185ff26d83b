"""Nodes as rows, and NumPy columns over them that are brought up to date when read."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from workers.model import HUGE, HostPort, Node, Pod
from workers.model.base import Pool

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]
T = TypeVar("T")


class Change(IntEnum):
    """Whether a pod comes or goes. The value is the sign of its share in every sum."""

    ADD = 1
    REMOVE = -1


class NodeInfo(Struct, gc=False):
    """A node, and the sums over the pods that are bound to it or hold room on it."""

    node: Node
    row: int
    pods: int = 0
    nonzero_cpu: int = 0
    nonzero_memory: int = 0
    requested: dict[str, int] = field(default_factory=dict)
    ports: tuple[HostPort, ...] = ()

    def add(self, pod: Pod, sign: int = Change.ADD) -> None:
        """Count a pod, or with `Change.REMOVE` stop counting it."""
        held, requested = pod.held, self.requested
        self.pods += sign
        self.nonzero_cpu += sign * held.nonzero_cpu
        self.nonzero_memory += sign * held.nonzero_memory
        for name, value in held.resources:
            if total := requested.get(name, 0) + sign * value:
                requested[name] = total
            else:
                del requested[name]
        if pod.spec.host_ports:
            ports = list(self.ports)
            for port in pod.spec.host_ports:
                (ports.append if sign > 0 else ports.remove)(port)
            self.ports = tuple(ports)

    def copy(self) -> "NodeInfo":
        return NodeInfo(
            self.node,
            self.row,
            self.pods,
            self.nonzero_cpu,
            self.nonzero_memory,
            self.requested.copy(),
            self.ports,
        )


ABSENT = Node(
    uid="",
    namespace="",
    name="",
    key="",
    resource_version=0,
    created=0,
    labels={},
    annotations={},
    unschedulable=True,
    taints=(),
    allocatable={},
    images={},
)
"""Stands in a row that is free, or whose pods arrived before their node or outlived it."""


def extremes(values: NDArray[Any]) -> tuple[Any, Any]:
    """The least and the greatest value, in less than half the time that min and max take."""
    return values.item(values.argmin()), values.item(values.argmax())


class Journal:
    """Which rows changed, for readers that each remember the clock at which they last looked."""

    def __init__(self) -> None:
        self.clock = 0
        self._rows: list[int] = []
        self._size = 0
        self._last_asked: tuple[int, int, Rows] = (0, 0, np.zeros(0, np.intp))

    def touch(self, row: int) -> None:
        self.clock += 1
        self._rows.append(row)
        if row >= self._size:
            self._size = row + 1
        if len(self._rows) > 4 * self._size + 4096:
            del self._rows[: len(self._rows) // 2]

    def since(self, clock: int) -> Sequence[int]:
        """The rows touched after `clock`, each once. For a reader too far behind, all of them."""
        count = self.clock - clock
        if count <= 1:
            return self._rows[-1:] if count else ()
        if count > len(self._rows):
            return range(self._size)
        return list(set(self._rows[-count:]))

    def array_since(self, clock: int) -> Rows:
        """`since` as an array, the same one for all who ask the same."""
        if self._last_asked[:2] != (clock, self.clock):
            self._last_asked = (clock, self.clock, np.array(self.since(clock), np.intp))
        return self._last_asked[2]


class Domains(NamedTuple):
    """The nodes grouped by some value. Code 0 is for those that have none."""

    codes: Ints
    size: int
    code_of: dict[Any, int]


class _Column(Struct):
    values: Ints
    as_of: int
    code_of: dict[Any, int]


class NodeTable:
    """Row numbers depend on the order of arrival, so no result may depend on them."""

    def __init__(self) -> None:
        self.infos: list[NodeInfo] = []
        self.row_of: dict[str, int] = {}
        self.count = 0
        """How many rows hold a node."""
        self.node_changes = Journal()
        self.changes = Journal()
        """Changes to a node or to its pods."""
        self.membership = 0
        """Moves when a node comes or goes."""
        self._free: list[int] = []
        self._columns: Pool[Hashable, _Column] = Pool(64)
        self._remembered: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, infos: Iterable[NodeInfo]) -> "NodeTable":
        table = cls()
        table.infos = list(infos)
        table.row_of = {i.node.name: r for r, i in enumerate(table.infos) if i.node is not ABSENT}
        table.count = len(table.row_of)
        return table

    def column(
        self, key: Hashable, read: Callable[[NodeInfo], int], journal: Journal | None = None
    ) -> Ints:
        """`read` of every row, kept under `key` and read again for rows that have changed.

        By default only a change to the node itself counts. Pass `table.changes` if `read`
        looks at the node's pods. Do not write to the result.
        """
        journal = journal or self.node_changes
        infos = self.infos
        column = self._columns.get(key)
        if column is None:
            values = np.fromiter(map(read, infos), np.int64, len(infos))
            return self._columns.put(key, _Column(values, journal.clock, {})).values
        if len(column.values) < len(infos):
            more = np.fromiter(map(read, infos[len(column.values) :]), np.int64)
            column.values = np.concatenate((column.values, more))
        if column.as_of != journal.clock:
            for row in journal.since(column.as_of):
                column.values[row] = read(infos[row])
            column.as_of = journal.clock
        return column.values

    def domains(self, key: Hashable, read: Callable[[Node], Hashable]) -> Domains:
        """The nodes grouped by `read`, which gives None for a node that is in no group."""
        column = self._columns.get(key)
        code_of: dict[Any, int] = {None: 0} if column is None else column.code_of
        if column is not None and len(code_of) > 2 * len(self.infos) + 64:
            # Values that no node has any more would otherwise pile up.
            code_of, column.values = {None: 0}, column.values[:0]
        codes = self.column(key, lambda info: code_of.setdefault(read(info.node), len(code_of)))
        if column := self._columns.get(key):
            column.code_of = code_of
        return Domains(codes, len(code_of), code_of)

    def label(self, key: str) -> Domains:
        return self.domains(("label", key), lambda node: node.labels.get(key))

    def remember(self, key: Hashable, rows: Rows | None, compute: Callable[[], T]) -> T:
        """The last result of `compute`, if it was for this very array and nothing has changed.

        Without rows, the result is about the nodes alone and outlasts changes to their pods.
        """
        clock = (self.node_changes if rows is None else self.changes).clock
        known: tuple[Rows | None, int, T] | None = self._remembered.get(key)
        if known is None or known[0] is not rows or known[1] != clock:
            if len(self._remembered) > 128:
                self._remembered.clear()
            known = self._remembered[key] = (rows, clock, compute())
        return known[2]

    def rows_by_label(self, key: str) -> dict[str | None, list[int]]:
        def group() -> dict[str | None, list[int]]:
            rows: dict[str | None, list[int]] = {}
            for row, info in enumerate(self.infos):
                rows.setdefault(info.node.labels.get(key), []).append(row)
            return rows

        return self.remember(("rows by label", key), None, group)

    def live(self) -> Mask:
        """The rows that hold a node."""
        return self.column("live", lambda info: info.node is not ABSENT).astype(np.bool_)

    def allocatable(self, resource: str) -> Ints:
        return self.column(
            ("allocatable", resource), lambda info: info.node.allocatable.get(resource, 0)
        )

    def requested(self, resource: str) -> Ints:
        return self.column(
            ("requested", resource),
            lambda info: min(HUGE, info.requested.get(resource, 0)),
            self.changes,
        )

    def row_for(self, name: str) -> int:
        """The row of that name, made if need be."""
        row = self.row_of.get(name)
        if row is None:
            if not self._free:
                self._free.append(len(self.infos))
                self.infos.append(NodeInfo(ABSENT, len(self.infos)))
            row = self.row_of[name] = self._free.pop()
            self.replace(NodeInfo(ABSENT, row))
        return row

    def set_node(self, name: str, node: Node) -> None:
        info = self.infos[self.row_for(name)]
        if arrivals := (node is not ABSENT) - (info.node is not ABSENT):
            self.count += arrivals
            self.membership += 1
        info.node = node
        self.replace(info)
        self.vacate(name)

    def vacate(self, name: str) -> None:
        """Free the row for reuse if neither a node nor a pod is left in it."""
        info = self.infos[self.row_of[name]]
        if info.node is ABSENT and not info.pods:
            self._free.append(self.row_of.pop(name))

    def replace(self, info: NodeInfo) -> None:
        self.infos[info.row] = info
        self.node_changes.touch(info.row)
        self.changes.touch(info.row)
