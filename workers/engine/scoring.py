"""One class's scores for the feasible nodes, kept current from one placement to the next."""

import numpy as np

from workers.engine.batch_state import BatchState
from workers.engine.classes import PodClass
from workers.engine.decisions import RankedNode
from workers.engine.results import FEW_ROWS, Results
from workers.framework.cluster_rules import ScoreState
from workers.framework.queries import Query
from workers.model import Pod, kubernetes_minor
from workers.state.table import Ints, Rows


class Rating:
    """The scores of the feasible rows."""

    def __init__(
        self, scoring: "Scoring", rows: Rows, totals: Ints, among_feasible: dict[Query, Ints]
    ) -> None:
        self._scoring, self._rows = scoring, rows
        self.totals, self._among_feasible = totals, among_feasible
        self._added: dict[str, Ints] = {}
        self._added_weight = 0

    def add(self, name: str, scores: Ints, weight: int) -> None:
        """Scores that are one pod's own, and may be outside the plugins' range."""
        self._added[name] = scores
        self._added_weight += weight
        self.totals += (scores - min(0, scores.min())) * weight  # no total may be negative

    def scores(self, position: int) -> dict[str, int]:
        """Each plugin's score, before weighting, for the row at this position."""
        row = self._rows.item(position)
        scores = self._scoring.constants.copy()
        for results, _ in self._scoring.absolute:
            scores[results.query.step.name] = results.values.item(row)
        for query, values in self._among_feasible.items():
            scores[query.step.name] = values.item(position)
        for name, values in self._added.items():
            scores[name] = values.item(position)
        return scores

    def ranking(self, pod: Pod, count: int) -> tuple[RankedNode, ...]:
        """The best nodes, winner first. Ask only once."""
        scoring, rows = self._scoring, self._rows
        engine = scoring.batch.engine
        ranked, weight = [], scoring.total_weight + self._added_weight
        for position, total in engine.ties.best(pod, rows, self.totals, count):
            mean = (total + scoring.constant_total) * 10 // weight / 10
            name = engine.table.infos[rows.item(position)].node.name
            ranked.append(RankedNode(name, mean, self.scores(position)))
        return tuple(ranked)


class Scoring:
    def __init__(self, cls: PodClass, batch: BatchState) -> None:
        self.batch = batch
        self._table = batch.engine.table
        self.constants: dict[str, int] = {}
        """Scores that are the same on every node."""
        self.constant_total = 0
        self.total_weight = cls.total_weight(kubernetes_minor(batch.engine.cluster))
        self.absolute: list[tuple[Results, int]] = []
        """Scores that need no normalisation, with their weights."""
        self._among_feasible: list[tuple[Query, int]] = []
        for query in cls.scores:
            step = query.step
            weight = cls.pipeline.weights[step]
            if not step.local or step.on_demand:
                self._among_feasible.append((query, weight))
            elif not step.normalizes:
                self.absolute.append((batch.results(query), weight))
            elif not step.dynamic and not batch.results(query).any():
                self.constants[step.name] = score = query.normalize(np.zeros(1, np.int64)).item()
                self.constant_total += score * weight
            else:
                self._among_feasible.append((query, weight))
        self._sums = self._all_sums()
        self._as_of = self._table.changes.clock
        self._normalized: dict[Query, tuple[Rows, Ints]] = {}

    def _all_sums(self) -> Ints:
        if not self.absolute:
            return self._table.zeros()
        (first, weight), *others = self.absolute
        sums = first.values * weight
        for results, weight in others:
            sums += results.values if weight == 1 else results.values * weight
        return sums

    def _catch_up(self) -> None:
        changed = self._table.changes.since(self._as_of)
        if not changed:
            return
        for results, _ in self.absolute:
            results.refresh()
        if len(changed) > FEW_ROWS:
            self._sums = self._all_sums()
        else:
            for row in changed:
                total = 0
                for results, weight in self.absolute:
                    total += results.values.item(row) * weight
                self._sums[row] = total
        self._as_of = self._table.changes.clock

    def rate(self, rows: Rows) -> Rating:
        self._catch_up()
        totals = self._sums.copy() if len(rows) == len(self._sums) else self._sums.take(rows)
        among_feasible = {}
        for query, weight in self._among_feasible:
            if (scores := self._scores_among(query, rows)) is not None:
                among_feasible[query] = scores
                totals += scores * weight
        return Rating(self, rows, totals, among_feasible)

    def _scores_among(self, query: Query, rows: Rows) -> Ints | None:
        """Scores that are worked out for the feasible nodes alone."""
        if not query.step.local:
            state = self.batch.state(query)
            assert isinstance(state, ScoreState)
            return state.scores(rows)
        known = self._normalized.get(query)
        if known is None or known[0] is not rows or query.step.dynamic:
            scores = self.batch.values(query, rows)
            if query.step.normalizes:
                scores = query.normalize(scores)
            known = self._normalized[query] = (rows, scores)
        return known[1]
