"""What the pods of one batch share: results for each query, and the cluster-wide rules' states."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from workers.engine.classes import Batch, Planner
from workers.engine.nominations import Nominations
from workers.engine.profile import SchedulerConfig
from workers.engine.queries import Evaluator, PluginError, Query, Results
from workers.engine.shards import ALL_SHARDS, Layout
from workers.engine.ties import Ties
from workers.plugins.cluster import Cluster
from workers.plugins.pod_index import Placement
from workers.plugins.stateful import ClusterFilter, ClusterScore, FilterState, ScoreState
from workers.plugins.table import Rows


class World:
    """The engine's lasting state."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.cluster = Cluster()
        self.table = self.cluster.table
        self.layout = Layout(self.table)
        self.evaluator = Evaluator(self.table, self.layout)
        self.planner = Planner(config, self.cluster)
        self.nominations = Nominations(self.cluster)
        self.ties = Ties(config, self.table, self.layout)


@dataclass(frozen=True)
class Answer:
    """One worker's results for a batch."""

    shards: frozenset[int]
    """The shards that it evaluated."""
    batch: Batch | None
    rows: Rows
    results: Mapping[Query, np.ndarray[Any, Any] | int | str]
    """A value for each of `rows`, one value for all of them, or a plugin's error."""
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
        self._states: dict[Query, tuple[FilterState | ScoreState, int]] = {}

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
        answers = [answer for answer in self.answers if query in answer.results]
        if not answers:
            return world.evaluator.evaluate(query, ALL_SHARDS)
        results = Results(query, world.table, self.live)
        if len(answers) < len(self.answers) or not self._covered:
            uncovered = ALL_SHARDS.difference(*(answer.shards for answer in answers))
            results.values += world.evaluator.evaluate(query, uncovered).values
        for answer in answers:
            values = answer.results[query]
            if isinstance(values, str):
                raise PluginError(values)
            if not isinstance(values, int) or values:
                results.values[answer.rows] = values
        results.rewind(min([answer.clock for answer in answers]))
        return results

    @cached_property
    def _covered(self) -> bool:
        return not ALL_SHARDS.difference(*(answer.shards for answer in self.answers))

    def state(self, query: Query) -> FilterState | ScoreState:
        """May raise `Rejected`."""
        state, seen = self._states.get(query) or (None, 0)
        if state is not None and seen == len(self.placed):
            return state
        news = self.placed[seen:] if state else ()
        reads_storage = isinstance(state, FilterState) and state.reads_storage
        if state is None or (reads_storage and any(p.pod.spec.volumes for p in news)):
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
