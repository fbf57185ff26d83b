"""Nodes as rows, and NumPy columns over them that are brought up to date when read."""

from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from workers.model import HUGE, HostPort, Node, Pod
from workers.model.selectors import as_int64

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]
T = TypeVar("T")
_QUICKER_AS_A_SET = 128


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
        if ports := pod.spec.host_ports:
            self.ports = self.ports + ports if sign > 0 else _without(self.ports, ports)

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


def _without(ports: tuple[HostPort, ...], leaving: tuple[HostPort, ...]) -> tuple[HostPort, ...]:
    if ports == leaving:
        return ()
    left = Counter(ports)
    left.subtract(leaving)
    return tuple(left.elements())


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
        self.touched_at = array("q")
        """By row, the clock just after its last change."""
        self._rows = array("q")
        self._last_asked: tuple[int, int, Rows] = (0, 0, np.zeros(0, np.intp))

    def touch(self, row: int) -> None:
        self.clock += 1
        self._rows.append(row)
        if (missing := row + 1 - len(self.touched_at)) > 0:
            self.touched_at.extend([0] * missing)
        self.touched_at[row] = self.clock
        if len(self._rows) > 4 * len(self.touched_at) + 4096:
            del self._rows[: len(self._rows) // 2]

    def since(self, clock: int) -> Sequence[int]:
        """The rows touched after `clock`, each once."""
        count = self.clock - clock
        if count <= 1:
            return self._rows[-1:] if count else ()
        if count <= _QUICKER_AS_A_SET:
            return list(set(self._rows[-count:]))
        rows: list[int] = self.array_since(clock).tolist()
        return rows

    def array_since(self, clock: int) -> Rows:
        """`since` as an array, the same one for all who ask the same."""
        if self._last_asked[:2] != (clock, self.clock):
            self._last_asked = (clock, self.clock, self._find_since(clock))
        return self._last_asked[2]

    def _find_since(self, clock: int) -> Rows:
        # An array cannot grow while it has a view, so none is given a name.
        first = len(self._rows) - (self.clock - clock)
        if first < 0:
            return (np.frombuffer(self.touched_at, np.int64) > clock).nonzero()[0]
        rows = np.frombuffer(self._rows[first:], np.intp)
        last = np.frombuffer(self.touched_at, np.int64).take(rows)
        latest: Rows = rows[last == np.arange(clock + 1, self.clock + 1)]
        return latest


class Domains(NamedTuple):
    """The nodes grouped by some value. Code 0 is for those that have none."""

    codes: Ints
    size: int
    code_of: dict[Any, int]


_NO_VALUES: Ints = np.zeros(0, np.int64)


class _Column:
    """A value for each row, read again only for the rows that a journal lists."""

    __slots__ = ("as_of", "code_of", "most_codes", "numbers", "values")

    def __init__(self, key: Hashable) -> None:
        self.values = _NO_VALUES
        self.as_of = 0
        self.code_of: dict[Any, int] = {None: 0}
        self.most_codes = 0
        self.numbers: tuple[Mask, Ints] | None = None

    def current(
        self, infos: list[NodeInfo], read: Callable[[NodeInfo], int], journal: Journal
    ) -> Ints:
        known = len(self.values)
        if known < len(infos):
            more = np.fromiter(map(read, infos[known:]), np.int64, len(infos) - known)
            self.values = np.concatenate((self.values, more))
        if self.as_of != journal.clock:
            for row in journal.since(self.as_of) if known else ():
                self.values[row] = read(infos[row])
            self.as_of = journal.clock
        return self.values

    def domains(
        self, infos: list[NodeInfo], read: Callable[[Node], Hashable], journal: Journal
    ) -> Domains:
        code_of, is_new = self.code_of, not len(self.values)
        codes = self.current(
            infos, lambda info: code_of.setdefault(read(info.node), len(code_of)), journal
        )
        if is_new:
            self.most_codes = len(code_of) + 64
        elif len(code_of) > self.most_codes:
            # Values that no node has any more would otherwise pile up.
            self.code_of, self.numbers, self.values = {None: 0}, None, _NO_VALUES
            return self.domains(infos, read, journal)
        return Domains(codes, len(code_of), code_of)


class _Result:
    __slots__ = ("clock", "rows", "value")

    def __init__(self, key: Hashable) -> None:
        self.clock = -1
        self.rows: Rows | None = None
        self.value: Any = None


class NodeTable:
    """Row numbers depend on the order of arrival, so no result may depend on them.

    Pods choose which labels, images and resources are read. So that they cannot push out the
    columns that every pod needs, a name that no node has gets no column, and labels and images
    have caches of their own. Each cache holds more than one pod within the limits can ask for.
    """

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
        self._names: set[str] = set()
        self._names_as_of = (0, 0)
        """The clock of `node_changes`, and the number of rows."""
        self._most_names = 0

    # Each of these gives the entry for a key, which is empty at first. They are made on demand,
    # since a table of one node is built for each call of some plugins.

    @cached_property
    def _column_for(self) -> Callable[[Hashable], _Column]:
        return lru_cache(maxsize=128)(_Column)

    @cached_property
    def _grouping_for(self) -> Callable[[Hashable], _Column]:
        return lru_cache(maxsize=512)(_Column)

    @cached_property
    def _image_column_for(self) -> Callable[[Hashable], _Column]:
        return lru_cache(maxsize=128)(_Column)

    @cached_property
    def _result_for(self) -> Callable[[Hashable], _Result]:
        return lru_cache(maxsize=128)(_Result)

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
        return self._column_for(key).current(self.infos, read, journal or self.node_changes)

    def domains(self, key: Hashable, read: Callable[[Node], Hashable]) -> Domains:
        """The nodes grouped by `read`, which gives None for a node that is in no group."""
        return self._grouping_for(key).domains(self.infos, read, self.node_changes)

    def label(self, key: str) -> Domains:
        if not self.may_have(key):
            return Domains(self.zeros(), 1, {None: 0})
        return self.domains(("label", key), lambda node: node.labels.get(key))

    def label_numbers(self, key: str) -> tuple[Mask, Ints]:
        """By the codes of `label`: whether the value is an integer, and which."""
        domains = self.label(key)
        column = self._grouping_for(("label", key))
        if column.numbers is None or len(column.numbers[0]) != domains.size:
            numbers = [as_int64(value or "") for value in domains.code_of]
            column.numbers = (
                np.array([number is not None for number in numbers]),
                np.array([number or 0 for number in numbers], np.int64),
            )
        return column.numbers

    def may_have(self, name: str) -> bool:
        """False if no node has a label key or an allocatable resource of this name."""
        if name in self._names:
            return True
        self._collect_names()
        return name in self._names

    def _collect_names(self) -> None:
        clock, known = self._names_as_of
        if clock == self.node_changes.clock and known == len(self.infos):
            return
        afresh = len(self._names) >= self._most_names  # to drop names that have gone
        if afresh:
            self._names, infos = set(), self.infos
        else:
            infos = [self.infos[row] for row in self.node_changes.since(clock)] + self.infos[known:]
        for info in infos:
            self._names.update(info.node.labels, info.node.allocatable)
        if afresh:
            self._most_names = 2 * len(self._names) + len(self.infos)
        self._names_as_of = (self.node_changes.clock, len(self.infos))

    def only(self, node: str) -> Mask:
        """The row of that name, if there is one."""
        mask: Mask = np.arange(len(self.infos)) == self.row_of.get(node, -1)
        return mask

    def zeros(self) -> Ints:
        return np.zeros(len(self.infos), np.int64)

    def remember(self, key: Hashable, rows: Rows | None, compute: Callable[[], T]) -> T:
        """The last result of `compute`, if it was for this very array and nothing has changed.

        Without rows, the result is about the nodes alone and outlasts changes to their pods.
        """
        clock = (self.node_changes if rows is None else self.changes).clock
        result = self._result_for(key)
        if result.rows is not rows or result.clock != clock:
            result.value, result.rows, result.clock = compute(), rows, clock
        value: T = result.value
        return value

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

    def image_size(self, image: str) -> Ints:
        return self._image_column_for(image).current(
            self.infos, lambda info: info.node.images.get(image, 0), self.node_changes
        )

    def allocatable(self, resource: str) -> Ints:
        if not self.may_have(resource):
            return self.zeros()
        return self.column(
            ("allocatable", resource), lambda info: info.node.allocatable.get(resource, 0)
        )

    def pod_counts(self) -> Ints:
        return self.column("pod count", lambda info: info.pods, self.changes)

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

    def forget_pods(self) -> None:
        """Empty every row's sums, and drop every column."""
        self.infos[:] = [NodeInfo(info.node, info.row) for info in self.infos]
        self._free = sorted(set(range(len(self.infos))).difference(self.row_of.values()))
        for info in self.infos:
            self.changes.touch(info.row)
        for cache in ("_column_for", "_grouping_for", "_image_column_for", "_result_for"):
            vars(self).pop(cache, None)

    def replace(self, info: NodeInfo) -> None:
        self.infos[info.row] = info
        self.node_changes.touch(info.row)
        self.changes.touch(info.row)
