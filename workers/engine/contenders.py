"""Filters and scores a shortlist's contenders, as `Feasibility` and `Scoring` would all nodes."""

import numpy as np

from workers.engine.batch_state import BatchState
from workers.engine.filter_runner import FilterRunner
from workers.engine.scoring import Rating
from workers.engine.shortlist import Shortlist
from workers.framework.queries import Query
from workers.model import kubernetes_minor
from workers.state.table import Ints, Rows


class ContenderRating:
    def __init__(self, shortlist: Shortlist, runner: FilterRunner, batch: BatchState) -> None:
        self._new, self._runner, self._batch = shortlist.new_steps, runner, batch
        self._cls, self._engine = runner.cls, batch.engine

    def feasible(self, rows: Rows) -> Rows:
        """The very same array if all pass, so that the scores reuse what the filters read."""
        for query in self._cls.filters:
            codes = self._unless_zero(query, rows) if query.step.local else None
            if codes is not None and np.count_nonzero(codes):
                rows = rows[codes == 0]
        if (holds := self._engine.holds).node_of:
            held = rows[holds.rows_ahead_of(self._cls.priority).take(rows)]
            for _, kept in self._runner.held_for_nominees(held, {}):
                rows = np.setdiff1d(rows, kept, assume_unique=True)
        return rows

    def rate(self, rows: Rows) -> Rating:
        cls = self._cls
        weight = cls.total_weight(kubernetes_minor(self._engine.cluster))
        rating = Rating(self._engine, weight, rows, np.zeros(len(rows), np.int64))
        for query in cls.scores:
            if not (step := query.step).local:
                continue
            if (raw := self._unless_zero(query, rows)) is None:
                rating.count_constant(query, cls.pipeline.weights[step])
            else:
                scores = query.normalize(raw) if step.normalizes else raw
                rating.count(query, scores, cls.pipeline.weights[step])
        return rating

    def _unless_zero(self, query: Query, rows: Rows) -> Ints | None:
        """None if it is known to be 0 on every node."""
        if query.step in self._new:
            return query.on_rows(self._engine.table, rows)
        results = self._batch.results(query)
        return results.at(rows) if results.any() else None
