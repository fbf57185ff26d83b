"""What workers have answered, kept as it arrived until a pod needs it."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workers.engine.shortlist import Listing, Shortlist
from workers.framework.queries import Query
from workers.state.table import Mask, Rows

Array = np.ndarray[Any, Any]
_KEPT_BYTES = 64 * 2**20
_LEAST_BYTES = 2048
_BYTES_PER_ENCODED_BYTE = 16
"""About what an input takes in memory, for each byte that it took in the task."""


class Sparse(NamedTuple):
    """One value for all rows but those at `positions`."""

    common: int
    positions: Array = np.zeros(0, np.intp)
    values: Array = np.zeros(0, np.int64)

    @property
    def nbytes(self) -> int:
        return self.positions.nbytes + self.values.nbytes


Values = Array | Sparse


class Part(NamedTuple):
    """One query's values on some shards, as of a clock of the query's journal."""

    shards: frozenset[int]
    rows: Rows
    values: Values
    evaluated: Mask | None
    clock: int
    size: int
    """About how many bytes it keeps alive."""

    def dense(self) -> Array:
        if not isinstance(self.values, Sparse):
            return self.values
        values = np.full(len(self.rows), self.values.common)
        values[self.values.positions] = self.values.values
        return values


@dataclass(frozen=True)
class WorkerResults:
    """One worker's results for one task. They serve any batch, once changed rows are redone."""

    shards: frozenset[int]
    """The shards that it evaluated."""
    rows: Rows
    results: Mapping[Query, Values]
    clock: int
    node_clock: int
    """The clocks of the table's two journals when the task was made."""
    evaluated: Mapping[Query, Mask] = field(default_factory=dict)
    """For on-demand queries, the positions in `rows` that have a value."""
    errors: tuple[str, ...] = ()
    """Of the queries that failed there. The leader evaluates those itself."""
    listings: Sequence[tuple[Shortlist, Listing]] = ()
    input_bytes: int = 0
    """The mean size of the queries' encoded inputs."""

    def part(self, query: Query) -> Part:
        values, evaluated = self.results[query], self.evaluated.get(query)
        size = _LEAST_BYTES + _BYTES_PER_ENCODED_BYTE * self.input_bytes + values.nbytes
        size += 0 if evaluated is None else evaluated.nbytes
        clock = self.clock if query.step.dynamic else self.node_clock
        return Part(self.shards, self.rows, values, evaluated, clock, size)


class Replies:
    """Parts by query. The oldest go first, and the leader then asks again."""

    def __init__(self) -> None:
        self._parts: OrderedDict[Hashable, list[Part]] = OrderedDict()
        self._bytes = 0

    def add(self, query: Query, part: Part) -> None:
        parts = self._parts.setdefault(query.key, [])
        # An on-demand query's older parts may have values for other rows of the same shards.
        if parts and not query.step.on_demand:
            self._bytes -= _size(parts)
            parts[:] = [old for old in parts if old.shards.isdisjoint(part.shards)]
            self._bytes += _size(parts)
        parts.append(part)
        self._bytes += part.size
        while self._bytes > _KEPT_BYTES:
            self._bytes -= _size(self._parts.popitem(last=False)[1])

    def get(self, query: Query) -> list[Part]:
        return self._parts.get(query.key, []) if self._parts else []

    def take(self, query: Query) -> list[Part]:
        parts = self._parts.pop(query.key, []) if self._parts else []
        self._bytes -= _size(parts)
        return parts


def _size(parts: list[Part]) -> int:
    return sum([part.size for part in parts])
