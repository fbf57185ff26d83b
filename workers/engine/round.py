"""What the pods of one batch share: results for each query, and the cluster-wide rules' states."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from workers.engine.classes import Batch, Planner
from workers.engine.nominations import Nominations
from workers.engine.queries import Evaluator, PluginError, Query, Results
from workers.engine.shadows import Shadows
from workers.engine.ties import Ties
from workers.framework.cluster_rules import ClusterFilter, ClusterScore, State
from workers.framework.profile import SchedulerConfig
from workers.state.cluster import Cluster
from workers.state.pod_index import Placement
from workers.state.shards import ALL_SHARDS, Layout
from workers.state.table import Ints, Rows

Values = np.ndarray[Any, Any] | int | str
"""A value for each of an answer's rows, one value for all of them, or a plugin's error."""
_NO_VALUE = np.zeros(1, np.uint8)


class World:
    """The engine's lasting state."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.cluster = Cluster()
        self.table = self.cluster.table
        self.layout = Layout(self.table)
        self.evaluator = Evaluator(self.table, self.layout)
        self.planner = Planner(config, self.cluster)
        self.nominations = Nominations(self.cluster)
        self.shadows = Shadows(self.cluster, self.nominations)
        self.ties = Ties(config, self.table, self.layout)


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


class Round:
    """Valid while the cluster changes only by placements that are appended to `placed`."""

    def __init__(self, world: World, answers: Iterable[Answer] = ()) -> None:
        self.world = world
        self.live = world.evaluator.scope(ALL_SHARDS)
        self.placed: list[Placement] = []
        self.answers = [
            answer
            for answer in answers
            if answer.shards and answer.node_clock == world.table.node_changes.clock
        ]
        self._results: dict[Query, Results] = {}
        self._states: dict[Query, tuple[State, int]] = {}

    def without_answers(self) -> "Round":
        """A twin that evaluates every shard itself. It shares placements and states."""
        twin = Round(self.world)
        twin.placed, twin._states = self.placed, self._states
        return twin

    def results(self, query: Query) -> Results:
        results = self._results.get(query)
        if results is None:
            results = self._results[query] = self._gather(query)
        results.refresh()
        return results

    def _gather(self, query: Query) -> Results:
        world = self.world
        if not self.answers or any(query not in answer.results for answer in self.answers):
            return world.evaluator.evaluate(query, ALL_SHARDS)
        parts = [answer.results[query] for answer in self.answers]
        values = self._assemble(parts)
        if self._uncovered:
            values += world.evaluator.evaluate(query, self._uncovered).values
        results = Results(query, world.table, self.live, values)
        results.rewind(min([answer.clock for answer in self.answers]))
        return results

    def _assemble(self, parts: list[Values]) -> Ints:
        """The answers' values in the order of rows, with 0 where there is none."""
        if all(isinstance(part, int) and not part for part in parts):
            return np.zeros(len(self.live), np.int64)
        arrays = [_NO_VALUE]
        for answer, part in zip(self.answers, parts, strict=True):
            if isinstance(part, str):
                raise PluginError(part)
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
        """May raise `Rejected`."""
        state, seen = self._states.get(query) or (None, 0)
        if state is not None and seen == len(self.placed):
            return state
        news = self.placed[seen:] if state else ()
        if state is None or (state.reads_storage and any(p.pod.spec.volumes for p in news)):
            rule = query.step.rule
            assert isinstance(rule, ClusterFilter | ClusterScore)
            state = rule.start(query.input, self.world.cluster)
        else:
            for placement in news:
                state.add(placement.pod, placement.row, 1)
        self._states[query] = (state, len(self.placed))
        return state

    def forget(self, queries: Iterable[Query]) -> None:
        for query in queries:
            self._results.pop(query, None)
            self._states.pop(query, None)
