"""Node-local results, kept current and cached. The leader and the workers share this code."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
from cachetools import LRUCache

from workers.engine.replies import Part
from workers.framework.queries import Query
from workers.state.shards import Layout
from workers.state.table import Ints, Journal, Mask, NodeTable, Rows

FEW_ROWS = 8
"""Up to this many rows, plain Python beats NumPy's fixed cost per call."""
_ROWS_AT_A_TIME = 256
_CACHE_BYTES = 32 * 2**20
_CACHE_ENTRIES = 1024
_BYTES_PER_CHARACTER = 4
"""About what an input takes in memory, for each character of its repr."""


@lru_cache(maxsize=1)
def every_row(count: int) -> Rows:
    """Shared, so do not write to it."""
    return np.arange(count)


def journal_of(query: Query, table: NodeTable) -> Journal:
    """Lists the rows on which the query's value may have changed."""
    return table.changes if query.step.dynamic else table.node_changes


class Results:
    """A built-in rule's value in each row of the table, and 0 in rows outside its scope."""

    __slots__ = ("_any", "_journal", "_scope", "_table", "as_of", "query", "replied", "values")

    def __init__(self, query: Query, table: NodeTable, scope: Mask, values: Ints) -> None:
        self.query = query
        self.values = values
        self._table = table
        self._scope = scope
        self.replied = False
        """Whether any of the values are a worker's."""
        self._journal = journal_of(query, table)
        self.as_of = self._journal.clock
        self._any: bool | None = None

    def rescope(self, scope: Mask) -> None:
        """Follow nodes that came or went, all of which the journal lists."""
        if scope is not self._scope:
            self._scope = scope
            self.values = np.pad(self.values, (0, len(scope) - len(self.values)))

    def refresh(self) -> None:
        if self.as_of == self._journal.clock:
            return
        if self._journal.clock - self.as_of <= FEW_ROWS:
            infos, scope = self._table.infos, self._scope
            for row in self._journal.since(self.as_of):
                self.values[row] = self.query.on_node(infos[row]) if scope[row] else 0
        else:
            rows = self._journal.array_since(self.as_of)
            if np.count_nonzero(inside := self._scope.take(rows)) < len(rows):
                self.values[rows] = 0
                rows = rows[inside]
            self.values[rows] = self.query.on_rows(self._table, rows)
        self.as_of, self._any = self._journal.clock, None

    def at(self, rows: Rows) -> Ints:
        self.refresh()
        return self.values.take(rows)

    def any(self) -> bool:
        if self._any is None:
            self._any = bool(np.count_nonzero(self.values))
        return self._any


class PartialResults:
    """An on-demand rule's values, for the rows that have been asked about."""

    def __init__(
        self, query: Query, table: NodeTable, source: Callable[[Rows], Ints] | None = None
    ) -> None:
        """Unknown values come from `source`, or else from the plugin."""
        self.query = query
        self.values = np.zeros(len(table.infos), np.int64)
        self._known = np.zeros(len(table.infos), np.bool_)
        self._table = table
        self._source = source
        self.replied = False
        self._journal = journal_of(query, table)
        self.as_of = self._journal.clock

    def learn(self, part: Part) -> None:
        """Take a worker's values, but for the rows that have changed since."""
        self._catch_up()
        unchanged = np.ones(len(self.values), np.bool_)
        unchanged[self._journal.array_since(part.clock)] = False
        usable = unchanged.take(part.rows)
        if part.evaluated is not None:
            usable &= part.evaluated
        rows = part.rows[usable]
        self.values[rows], self._known[rows] = part.dense()[usable], True

    def count(self) -> int:
        """How many rows had a value at `as_of`."""
        return int(np.count_nonzero(self._known))

    def _catch_up(self) -> None:
        if self.as_of != self._journal.clock:
            if more := len(self._table.infos) - len(self.values):
                self.values = np.pad(self.values, (0, more))
                self._known = np.pad(self._known, (0, more))
            self._known[self._journal.array_since(self.as_of)] = False
            self.as_of = self._journal.clock

    def at(self, rows: Rows) -> Ints:
        self._catch_up()
        unknown = rows[~self._known.take(rows)]
        # A part at a time, so that a slow plugin that is cut short gets further in the next try.
        size = len(unknown) if self.query.step.vectorised else _ROWS_AT_A_TIME
        for start in range(0, len(unknown), max(size, 1)):
            part = unknown[start : start + size]
            self.values[part] = self._evaluate(part)
            self._known[part] = True
        return self.values.take(rows)

    def _evaluate(self, rows: Rows) -> np.ndarray[Any, Any] | list[int]:
        if self._source:
            return self._source(rows)
        if len(rows) <= FEW_ROWS:
            return [self.query.on_node(self._table.infos[row]) for row in rows.tolist()]
        return self.query.on_rows(self._table, rows)


def _size(results: Results | PartialResults) -> int:
    """The cache keeps the query's input alive too, long after its pod has gone."""
    size = results.values.nbytes + _BYTES_PER_CHARACTER * len(repr(results.query.input))
    return min(max(size, _CACHE_BYTES // _CACHE_ENTRIES), _CACHE_BYTES // 32)


class Evaluator:
    """Evaluates queries over shards. A repeated query costs only the rows changed since."""

    def __init__(self, table: NodeTable, layout: Layout) -> None:
        self._table, self._layout = table, layout
        self._cache: LRUCache[Hashable, Any] = LRUCache(_CACHE_BYTES, _size)
        self._met: OrderedDict[int, None] = OrderedDict()
        self._scopes: LRUCache[frozenset[int], Mask] = LRUCache(16)
        self._scopes_as_of = (-1, -1)

    def scope(self, shards: frozenset[int]) -> Mask:
        """The rows that hold a node of these shards."""
        now = (self._table.membership, len(self._table.infos))
        if now != self._scopes_as_of:
            self._scopes_as_of = now
            self._scopes.clear()
        scope = self._scopes.get(shards)
        if scope is None:
            scope = self._scopes[shards] = np.zeros(len(self._table.infos), np.bool_)
            scope[self._layout.rows(shards)] = True
        return scope

    def meet(self, query: Query) -> bool:
        """Note that the query has come up. True if it had done so lately."""
        key = hash(query.key)
        if key in self._met:
            return True
        self._met[key] = None
        # One that comes up less often would be pushed out of the cache before its next use.
        while 2 * len(self._met) > min(_CACHE_ENTRIES, _CACHE_BYTES // (8 * self._table.count + 1)):
            self._met.popitem(last=False)
        return False

    def _worth_keeping(self, query: Query) -> bool:
        """When every pod's requests differ, keeping each result would only flush the others."""
        return not query.step.dynamic or self.meet(query)

    def evaluate(self, query: Query, shards: frozenset[int]) -> Results:
        scope = self.scope(shards)
        results: Results | None = self._cache.get((query.key, shards))
        if results is None or results.replied:
            return self._evaluate_anew(query, shards, scope)
        results.rescope(scope)
        results.refresh()
        return results

    def _evaluate_anew(self, query: Query, shards: frozenset[int], scope: Mask) -> Results:
        rows = self._layout.rows(shards)
        if len(rows) == len(scope):
            values = np.array(query.on_rows(self._table, every_row(len(rows))), np.int64)
        else:
            values = np.zeros(len(scope), np.int64)
            values[rows] = query.on_rows(self._table, rows)
        results = Results(query, self._table, scope, values)
        if self._worth_keeping(query):
            self._cache[query.key, shards] = results
        return results

    def on_demand(self, query: Query) -> PartialResults:
        results: PartialResults | None = self._cache.get(query.key)
        if results is None:
            results = self._cache[query.key] = PartialResults(query, self._table)
        return results
