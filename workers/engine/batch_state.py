"""What the pods of one batch share: results for each query, and the cluster-wide rules' states."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from workers.engine.batch import Batch
from workers.engine.results import PartialResults, Results
from workers.engine.state import EngineState
from workers.framework.calls import CheckedState
from workers.framework.cluster_rules import ClusterFilter, ClusterScore, State
from workers.framework.queries import Query
from workers.state.pod_index import Placement
from workers.state.shards import ALL_SHARDS
from workers.state.table import Change, Ints, Mask, Rows

Values = np.ndarray[Any, Any] | int
"""A value for each of an answer's rows, or one value for all of them."""
_NO_VALUE = np.zeros(1, np.uint8)


@dataclass(frozen=True)
class Answer:
    """One worker's results for a batch."""

    shards: frozenset[int]
    """The shards that it evaluated."""
    batch: Batch | None
    rows: Rows
    results: Mapping[Query, Values]
    clock: int
    node_clock: int
    evaluated: Mapping[Query, Mask] = field(default_factory=dict)
    """For on-demand queries, the positions in `rows` that have a value."""
    errors: tuple[str, ...] = ()
    """Of the queries that failed there. The leader evaluates those itself."""


class BatchState:
    """Valid while the cluster changes only by placements that are appended to `placed`."""

    def __init__(self, state: EngineState, answers: Iterable[Answer] = ()) -> None:
        self.engine = state
        self.live = state.evaluator.scope(ALL_SHARDS)
        self.placed: list[Placement] = []
        self.answers = [
            answer
            for answer in answers
            if answer.shards and answer.node_clock == state.table.node_changes.clock
        ]
        self._results: dict[Query, Results] = {}
        self._partial: dict[Query, PartialResults] = {}
        self._states: dict[Query, tuple[State, int]] = {}

    def without_answers(self) -> "BatchState":
        """A twin that evaluates every shard itself. It shares placements and states."""
        twin = BatchState(self.engine)
        twin.placed, twin._states = self.placed, self._states
        return twin

    def values(self, query: Query, rows: Rows) -> Ints:
        """Of any node-local query."""
        if not query.step.on_demand:
            return self.results(query).at(rows)
        if query not in self._partial:
            self._partial[query] = self._gather_partial(query)
        return self._partial[query].at(rows)

    def results(self, query: Query) -> Results:
        """Of a built-in node-local query, on every node."""
        results = self._results.get(query)
        if results is None:
            results = self._results[query] = self._gather(query)
        results.refresh()
        return results

    def _gather(self, query: Query) -> Results:
        evaluator = self.engine.evaluator
        if not self.answers or any(query not in answer.results for answer in self.answers):
            return evaluator.evaluate(query, ALL_SHARDS)
        values = self._assemble([answer.results[query] for answer in self.answers])
        if self._uncovered:
            values += evaluator.evaluate(query, self._uncovered).values
        results = Results(query, self.engine.table, self.live, values)
        results.rewind(min([answer.clock for answer in self.answers]))
        return results

    def _gather_partial(self, query: Query) -> PartialResults:
        own = self.engine.evaluator.on_demand(query)
        answers = [answer for answer in self.answers if query in answer.results]
        if not answers:
            return own
        results = PartialResults(query, self.engine.table, source=own.at)
        for answer in answers:
            known, values = answer.evaluated[query], answer.results[query]
            values = values if isinstance(values, int) else values[known]
            results.learn(answer.rows[known], values, answer.clock)
        return results

    def _assemble(self, parts: list[Values]) -> Ints:
        """The answers' values in the order of rows, with 0 where there is none."""
        if all(isinstance(part, int) and not part for part in parts):
            return np.zeros(len(self.live), np.int64)
        arrays = [_NO_VALUE]
        for answer, part in zip(self.answers, parts, strict=True):
            arrays.append(np.full(len(answer.rows), part) if isinstance(part, int) else part)
        return np.concatenate(arrays).take(self._positions).astype(np.int64, copy=False)

    @cached_property
    def _positions(self) -> Rows:
        """Where each row's value lies once the answers are joined."""
        rows = np.concatenate([answer.rows for answer in self.answers])
        positions = np.zeros(len(self.live), np.intp)
        positions[rows] = np.arange(1, len(rows) + 1)
        return positions

    @cached_property
    def _uncovered(self) -> frozenset[int]:
        return ALL_SHARDS.difference(*(answer.shards for answer in self.answers))

    def state(self, query: Query) -> State:
        """Of a cluster-wide query. May raise `Rejected`."""
        state, seen = self._states.get(query) or (None, 0)
        if state is not None and seen == len(self.placed):
            return state
        if state is None or not _follow(state, self.placed[seen:]):
            self._states.pop(query, None)
            state = self._start(query)
        self._states[query] = (state, len(self.placed))
        return state

    def _start(self, query: Query) -> State:
        step, cluster = query.step, self.engine.cluster
        assert isinstance(step.rule, ClusterFilter | ClusterScore)
        state = step.call_or_reject(step.rule.start, query.input, cluster)
        return CheckedState(step, state, cluster) if step.external else state

    def forget(self, queries: Iterable[Query]) -> None:
        for query in queries:
            self._results.pop(query, None)
            self._partial.pop(query, None)
            self._states.pop(query, None)


def _follow(state: State, placements: list[Placement]) -> bool:
    """False if the state cannot."""
    for placement in placements:
        if state.outdated_by(placement.pod):
            return False
        state.add(placement.pod, placement.row, Change.ADD)
    return True
