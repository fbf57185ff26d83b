"""One class's scores for the feasible nodes, kept current from one placement to the next."""

from collections.abc import Iterable

from workers.engine.batch_state import BatchState
from workers.engine.classes import PodClass
from workers.engine.decisions import RankedNode
from workers.engine.results import FEW_ROWS, Results
from workers.engine.state import EngineState
from workers.framework.cluster_rules import ScoreState
from workers.framework.queries import Query
from workers.model import Pod, kubernetes_minor
from workers.state.table import Ints, Rows


class Rating:
    """The scores of some feasible rows."""

    def __init__(
        self,
        engine: EngineState,
        weight: int,
        rows: Rows,
        totals: Ints,
        summed: Iterable[Results] = (),
    ) -> None:
        """`weight` is that of all the scores. `totals` has those that are `summed` already."""
        self.totals = totals
        self._engine, self._rows, self._summed = engine, rows, summed
        self._weight = weight
        self._constants: dict[str, int] = {}
        self._constant_total = 0
        self._counted: dict[str, Ints] = {}

    def count_constant(self, query: Query, weight: int) -> None:
        """A score whose raw value is 0 on every node. It is left out of `totals`."""
        self._constants[query.step.name] = query.step.score_of_zeros
        self._constant_total += query.step.score_of_zeros * weight

    def count(self, query: Query, scores: Ints, weight: int) -> None:
        self._counted[query.step.name] = scores
        self.totals += scores if weight == 1 else scores * weight

    def add(self, name: str, scores: Ints, weight: int) -> None:
        """Scores that are one pod's own, and may be outside the plugins' range."""
        self._counted[name] = scores
        self._weight += weight
        self.totals += (scores - min(0, scores.min())) * weight  # no total may be negative

    def scores(self, position: int) -> dict[str, int]:
        """Each plugin's score, before weighting, for the row at this position."""
        scores = self._constants.copy()
        for results in self._summed:
            scores[results.query.step.name] = results.values.item(self._rows.item(position))
        for name, values in self._counted.items():
            scores[name] = values.item(position)
        return scores

    def ranking(self, pod: Pod, count: int) -> tuple[RankedNode, ...]:
        """The best nodes, winner first. Ask only once."""
        engine, rows, ranked = self._engine, self._rows, []
        for position, total in engine.ties.best(pod, rows, self.totals, count):
            mean = (total + self._constant_total) * 10 // self._weight / 10
            name = engine.table.infos[rows.item(position)].node.name
            ranked.append(RankedNode(name, mean, self.scores(position)))
        return tuple(ranked)


class Scoring:
    def __init__(self, cls: PodClass, batch: BatchState) -> None:
        self._batch = batch
        self._weight = cls.total_weight(kubernetes_minor(batch.engine.cluster))
        self._table = batch.engine.table
        self._constants: list[tuple[Query, int]] = []
        self._absolute: dict[Results, int] = {}
        """Scores that need no normalisation, with their weights."""
        self._among_feasible: list[tuple[Query, int]] = []
        for query in cls.scores:
            step = query.step
            weight = cls.pipeline.weights[step]
            if not step.local or step.on_demand:
                self._among_feasible.append((query, weight))
            elif not step.normalizes:
                self._absolute[batch.results(query)] = weight
            elif not step.dynamic and not batch.results(query).any():
                self._constants.append((query, weight))
            else:
                self._among_feasible.append((query, weight))
        self._sums = self._all_sums()
        self._as_of = self._table.changes.clock
        self._normalized: dict[Query, tuple[Rows, Ints]] = {}

    def _all_sums(self) -> Ints:
        if not self._absolute:
            return self._table.zeros()
        (first, weight), *others = self._absolute.items()
        sums = first.values * weight
        for results, weight in others:
            sums += results.values if weight == 1 else results.values * weight
        return sums

    def _catch_up(self) -> None:
        changed = self._table.changes.since(self._as_of)
        if not changed:
            return
        for results in self._absolute:
            results.refresh()
        if len(changed) > FEW_ROWS:
            self._sums = self._all_sums()
        else:
            for row in changed:
                total = 0
                for results, weight in self._absolute.items():
                    total += results.values.item(row) * weight
                self._sums[row] = total
        self._as_of = self._table.changes.clock

    def rate(self, rows: Rows) -> Rating:
        self._catch_up()
        totals = self._sums.copy() if len(rows) == len(self._sums) else self._sums.take(rows)
        rating = Rating(self._batch.engine, self._weight, rows, totals, self._absolute)
        for query, weight in self._constants:
            rating.count_constant(query, weight)
        for query, weight in self._among_feasible:
            if (scores := self._scores_among(query, rows)) is not None:
                rating.count(query, scores, weight)
        return rating

    def _scores_among(self, query: Query, rows: Rows) -> Ints | None:
        """Scores that are worked out for the feasible nodes alone."""
        if not query.step.local:
            state = self._batch.state(query)
            assert isinstance(state, ScoreState)
            return state.scores(rows)
        known = self._normalized.get(query)
        if known is None or known[0] is not rows or query.step.dynamic:
            scores = self._batch.values(query, rows)
            if query.step.normalizes:
                scores = query.normalize(scores)
            known = self._normalized[query] = (rows, scores)
        return known[1]
