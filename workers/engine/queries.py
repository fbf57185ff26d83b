"""A rule with its input, and the cache of node-local results. Leader and workers share both."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np
from msgspec import json

from workers.framework.api import MAX_SCORE, Filter, Gate, Rule, Score
from workers.framework.args import Args
from workers.framework.registry import BUILT_IN, registry
from workers.model.base import Pool
from workers.state.shards import Layout
from workers.state.table import Ints, Mask, NodeInfo, NodeTable, Rows

FEW_ROWS = 8
"""Up to this many rows, plain Python beats NumPy's fixed cost per call."""
_CACHE_BYTES = 24 * 2**20
_CACHE_ENTRIES = 1024


class PluginError(Exception):
    """A plugin raised, or returned nonsense. It fails the pods that needed that result."""


class Step:
    """One plugin's filter or score, made with its arguments."""

    def __init__(self, name: str, is_filter: bool, args: Args) -> None:
        self.name = name
        self.is_filter = is_filter
        self.args = json.encode(args)
        self.external = name not in BUILT_IN
        plugin = registry()[name]
        kind = plugin.filter if is_filter else plugin.score
        if kind is None:
            raise PluginError(f"plugin {name} is not a {self.role} plugin")
        try:
            self.rule: Rule[Any] = kind(args)
        except Exception as error:
            raise self.blame(error) from error
        rule = self.rule
        self.local = isinstance(rule, Filter | Score)
        self.dynamic = rule.reads_usage
        self.normalizes = isinstance(rule, Score) and type(rule).normalize is not Score.normalize
        if isinstance(rule, Filter):
            self.on_node, self.on_rows = rule.reject_node, rule.reject
        elif isinstance(rule, Score):
            self.on_node, self.on_rows = rule.score_node, rule.score

    @property
    def role(self) -> str:
        return "Filter" if self.is_filter else "Score"

    def blame(self, error: Exception) -> PluginError:
        problem = f"{type(error).__name__}: {error}"[:500]
        return PluginError(f'running {self.role} plugin "{self.name}": {problem}')

    def checked(self, result: object, count: int, *, final: bool) -> Ints:
        """An external plugin's values as integers. `final` scores must be from 0 to 100."""
        values = np.asarray(result)
        if values.shape != (count,) or (count and values.dtype.kind not in "biu"):
            raise TypeError(f"must give one integer for each node, not {values.dtype}")
        values = values.astype(np.int64, copy=False)
        if final and count and not 0 <= values.min() <= values.max() <= MAX_SCORE:
            raise ValueError(f"scores from {values.min()} to {values.max()} are not in 0 to 100")
        return values


class Query:
    """Within a batch there is one for each distinct step and input, so identity is equality."""

    __slots__ = ("input", "key", "step")

    def __init__(self, step: Step, input: Any, key: Hashable) -> None:
        self.step = step
        self.input = input
        self.key = key
        """The same in every batch."""

    def on_node(self, info: NodeInfo) -> int:
        step = self.step
        try:
            result = step.on_node(self.input, info)
            return self._checked([result], 1).item() if step.external else result
        except Exception as error:
            raise step.blame(error) from error

    def on_rows(self, table: NodeTable, rows: Rows) -> np.ndarray[Any, Any]:
        step = self.step
        if not len(rows):
            return np.zeros(0, np.int64)
        try:
            result = step.on_rows(self.input, table, rows)
            return self._checked(result, len(rows)) if step.external else result
        except Exception as error:
            raise step.blame(error) from error

    def _checked(self, result: object, count: int) -> Ints:
        step = self.step
        return step.checked(result, count, final=not (step.is_filter or step.normalizes))

    def normalize(self, raw: Ints) -> Ints:
        step = self.step
        assert isinstance(step.rule, Score)
        try:
            scores = step.rule.normalize(raw)
            return step.checked(scores, len(raw), final=True) if step.external else scores
        except Exception as error:
            raise step.blame(error) from error

    def reasons(self, code: int) -> tuple[str, ...]:
        assert isinstance(self.step.rule, Gate)
        try:
            return tuple(map(str, self.step.rule.reasons(self.input, code)))
        except Exception as error:
            raise self.step.blame(error) from error

    def resolvable(self, code: int) -> bool:
        assert isinstance(self.step.rule, Gate)
        try:
            return self.step.rule.resolvable(self.input, code)
        except Exception as error:
            raise self.step.blame(error) from error


class Results:
    """A query's value in each row of the table, and 0 in rows outside its scope."""

    __slots__ = ("_any", "_as_of", "_journal", "_scope", "_table", "query", "values")

    def __init__(self, query: Query, table: NodeTable, scope: Mask, values: Ints) -> None:
        self.query = query
        self.values = values
        self._table = table
        self._scope = scope
        self._journal = table.changes if query.step.dynamic else table.node_changes
        self._as_of = self._journal.clock
        self._any: bool | None = None

    def rewind(self, clock: int) -> None:
        """The values are from that clock of `table.changes`, with the nodes as they are now."""
        if self.query.step.dynamic:
            self._as_of = clock

    def rescope(self, scope: Mask) -> None:
        """Follow nodes that came or went, all of which the journal lists."""
        if scope is not self._scope:
            self._scope = scope
            self.values = np.pad(self.values, (0, len(scope) - len(self.values)))

    def refresh(self) -> None:
        if self._as_of == self._journal.clock:
            return
        if self._journal.clock - self._as_of <= FEW_ROWS:
            infos, scope = self._table.infos, self._scope
            for row in self._journal.since(self._as_of):
                self.values[row] = self.query.on_node(infos[row]) if scope[row] else 0
        else:
            rows = self._journal.array_since(self._as_of)
            if np.count_nonzero(inside := self._scope.take(rows)) < len(rows):
                self.values[rows] = 0
                rows = rows[inside]
            self.values[rows] = self.query.on_rows(self._table, rows)
        self._as_of, self._any = self._journal.clock, None

    def any(self) -> bool:
        if self._any is None:
            self._any = bool(np.count_nonzero(self.values))
        return self._any


class Evaluator:
    """Evaluates queries over shards. A repeated query costs only the rows changed since."""

    def __init__(self, table: NodeTable, layout: Layout) -> None:
        self._table, self._layout = table, layout
        self._cache: OrderedDict[Hashable, Results] = OrderedDict()
        self._seen: Pool[Hashable, bool] = Pool(_CACHE_ENTRIES // 4)
        self._scopes: dict[frozenset[int], Mask] = {}
        self._shape = (-1, -1)

    def scope(self, shards: frozenset[int]) -> Mask:
        """The rows that hold a node of these shards."""
        shape = (self._table.membership, len(self._table.infos))
        if shape != self._shape or len(self._scopes) > 16:
            self._shape, self._scopes = shape, {}
        scope = self._scopes.get(shards)
        if scope is None:
            scope = self._scopes[shards] = np.zeros(shape[1], np.bool_)
            scope[self._layout.rows(shards)] = True
        return scope

    def _worth_keeping(self, query: Query) -> bool:
        """When every pod's requests differ, keeping each result would only flush the others."""
        if query.step.external or not query.step.dynamic or self._seen.get(query.key):
            return True
        self._seen.put(query.key, True)
        return False

    def in_name_order(self, query: Query, shards: frozenset[int]) -> np.ndarray[Any, Any]:
        rows = self._layout.rows(shards)
        if (query.key, shards) in self._cache or self._worth_keeping(query):
            return self.evaluate(query, shards).values.take(rows)
        return query.on_rows(self._table, rows)

    def evaluate(self, query: Query, shards: frozenset[int]) -> Results:
        key, scope = (query.key, shards), self.scope(shards)
        results = self._cache.get(key)
        if results is None:
            rows, values = self._layout.rows(shards), np.zeros(len(scope), np.int64)
            values[rows] = query.on_rows(self._table, rows)
            results = Results(query, self._table, scope, values)
            if not self._worth_keeping(query):
                return results
            self._cache[key] = results
            room = min(_CACHE_ENTRIES, _CACHE_BYTES // (results.values.nbytes + 1))
            while len(self._cache) > max(room, 32):
                self._cache.popitem(last=False)
        else:
            self._cache.move_to_end(key)
            results.rescope(scope)
            results.refresh()
        return results
