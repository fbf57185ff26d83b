"""The leader's cache of results, which also holds what workers have answered."""

from collections.abc import Iterable

import numpy as np

from workers.engine.replies import Part, Replies, Sparse, WorkerResults
from workers.engine.results import FEW_ROWS, Evaluator, PartialResults, Results, journal_of
from workers.engine.shortlist import Shortlist
from workers.framework.queries import Query
from workers.model import Pod
from workers.state.shards import ALL_SHARDS, Layout
from workers.state.table import Ints, Mask, NodeTable

_QUICKER_THAN_ASKING = 1024
"""A built-in rule takes less time on this many rows than a task takes to reach a worker."""
_REPLIED = "replied"


class LeaderEvaluator(Evaluator):
    """Only the two `with_replies` methods give workers' values, so a caller can do without them."""

    def __init__(self, table: NodeTable, layout: Layout) -> None:
        super().__init__(table, layout)
        self._replies = Replies()
        self.shortlists: dict[str, Shortlist] = {}
        """By the UID of the pod whose turn it awaits."""

    def learn(self, answer: WorkerResults) -> None:
        for shortlist, listing in answer.listings:
            shortlist.listings.append(listing)
        for query in answer.results:
            # A built-in filter may have been sent only to guard an on-demand query.
            may_be_known = answer.evaluated and not query.step.on_demand
            if not (may_be_known and self._has_cached(query)):
                self._replies.add(query, answer.part(query))

    def keep_shortlists_of(self, pods: Iterable[Pod]) -> None:
        """A batch that was cut short comes back at once. Any other pod has gone, or waits."""
        if asked := self.shortlists:
            self.shortlists = {pod.uid: asked[pod.uid] for pod in pods if pod.uid in asked}

    def done_with(self, query: Query) -> None:
        """Its pods have been decided. What is worth keeping is in the cache by now."""
        self._replies.take(query)

    def forget_replies(self) -> None:
        self._replies = Replies()
        self.shortlists.clear()
        for key, results in list(self._cache.items()):
            if results.replied:
                del self._cache[key]

    def has_answer(self, query: Query) -> bool:
        """Whether there are values, from anyone, with few enough rows changed since."""
        if parts := self._replies.get(query):
            return self._is_recent(query, min([part.clock for part in parts]))
        return self._has_cached(query)

    def covers_most_nodes(self, query: Query) -> bool:
        """For an on-demand query, which may have values only on the nodes that other pods fit."""
        results = self._cached(query)
        return isinstance(results, PartialResults) and 2 * results.count() > self._table.count

    def _cached(self, query: Query) -> Results | PartialResults | None:
        if query.step.on_demand:
            return self._cache.get((query.key, _REPLIED)) or self._cache.get(query.key)
        return self._cache.get((query.key, ALL_SHARDS))

    def _has_cached(self, query: Query) -> bool:
        results = self._cached(query)
        return results is not None and self._is_recent(query, results.as_of)

    def _is_recent(self, query: Query, clock: int) -> bool:
        journal = journal_of(query, self._table)
        few = FEW_ROWS if query.step.on_demand else _QUICKER_THAN_ASKING
        limit = max(few, self._table.count // 2)
        return journal.clock - clock <= limit or len(journal.array_since(clock)) <= limit

    def with_replies(self, query: Query) -> Results:
        """A built-in rule on every node. Shards that no worker answered for are evaluated here."""
        key, scope = (query.key, ALL_SHARDS), self.scope(ALL_SHARDS)
        results: Results | None
        if parts := self._replies.get(query):
            results = Results(query, self._table, scope, self._join(query, parts, scope))
            results.as_of, results.replied = min([part.clock for part in parts]), True
            if self._worth_keeping(query):
                self._cache[key] = results
                self._replies.take(query)
        elif (results := self._cache.get(key)) is None:
            return self._evaluate_anew(query, ALL_SHARDS, scope)
        results.rescope(scope)
        results.refresh()
        return results

    def _join(self, query: Query, parts: list[Part], scope: Mask) -> Ints:
        first = parts[0].values
        common = first.common if isinstance(first, Sparse) else 0
        values = np.full(len(scope), common, np.int64)
        if common and self._table.count < len(scope):
            values *= scope
        for part in parts:
            if not isinstance(part.values, Sparse):
                values[part.rows] = part.values.astype(np.int64)
                continue
            if part.values.common != common:
                values[part.rows] = part.values.common
            if len(part.values.positions):
                values[part.rows.take(part.values.positions)] = part.values.values
        if sum([len(part.shards) for part in parts]) < len(ALL_SHARDS):  # they never overlap
            rows = self._layout.rows(ALL_SHARDS.difference(*(part.shards for part in parts)))
            values[rows] = query.on_rows(self._table, rows)
        return values

    def on_demand_with_replies(self, query: Query) -> PartialResults:
        """What the workers left out is evaluated into the leader's own results, and copied."""
        key, parts = (query.key, _REPLIED), self._replies.take(query)
        results: PartialResults | None = self._cache.get(key)
        if results is None:
            if not parts:
                return self.on_demand(query)
            results = PartialResults(query, self._table, lambda at: self.on_demand(query).at(at))
            results.replied = True
            self._cache[key] = results
        for part in parts:
            results.learn(part)
        return results
