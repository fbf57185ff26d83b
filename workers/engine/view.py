"""All the nodes as one class of pods sees them, kept current from one placement to the next."""

from collections.abc import Iterator

import numpy as np

from workers.engine.classes import PodClass
from workers.engine.decisions import RankedNode
from workers.engine.diagnosis import Diagnosis, Rejection
from workers.engine.judge import Judge, Verdict, by_code
from workers.engine.queries import FEW_ROWS, Query, Results
from workers.engine.round import Round
from workers.engine.shadows import WORTH_A_SHADOW
from workers.framework.api import Filter
from workers.framework.cluster_rules import ScoreState
from workers.model import Pod
from workers.state.table import Ints, Mask, Rows


class View:
    """Filters and scores that judge each node alone are folded into one array each."""

    def __init__(self, cls: PodClass, round: Round) -> None:
        self.cls, self.round = cls, round
        self._table = round.world.table
        self._static_fits = round.live
        self._dynamic: list[Results] = []
        for query in cls.filters:
            if query.step.local:
                results = round.results(query)
                if query.step.dynamic:
                    self._dynamic.append(results)
                elif results.any():
                    self._static_fits = self._static_fits & (results.values == 0)
        self._rows: Rows | None = None
        self._last: tuple[bytes, Rows] = (b"", np.zeros(0, np.intp))
        self._fits = self._all_fits()
        self._as_of = self._table.changes.clock
        self._held: dict[int, Verdict | None] = {}
        """Verdicts on rows that have nominees, for as long as only the row can change them."""
        self._diagnosis: Diagnosis | None = None
        self._scoring: _Scoring | None = None

    def _all_fits(self) -> Mask:
        fits = self._static_fits.copy()
        for results in self._dynamic:
            fits &= results.values == 0
        return fits

    def _catch_up(self) -> None:
        changed = self._table.changes.since(self._as_of)
        if not changed:
            return
        for results in self._dynamic:
            results.refresh()
        if len(changed) > FEW_ROWS:
            self._fits, self._rows = self._all_fits(), None
        else:
            for row in changed:
                fits = self._static_fits.item(row)
                for results in self._dynamic:
                    fits = fits and not results.values.item(row)
                if fits != self._fits.item(row):
                    self._fits[row], self._rows = fits, None
        if self._held:
            for row in changed:
                self._held.pop(row, None)
        self._as_of, self._diagnosis = self._table.changes.clock, None

    def feasible(self, judge: Judge) -> Rows:
        """The same object as last time, if the set cannot have changed."""
        self._catch_up()
        nominations = self.round.world.nominations
        if not judge.checks and not nominations.node_of:
            if self._rows is None:
                self._rows = self._fits.nonzero()[0]
            return self._rows
        mask = self._fits.copy()
        for checks in judge.checks.values():
            for _, passes in checks:
                mask &= passes
        if nominations.node_of:
            for _, rows in self.held_for_nominees(judge, mask):
                mask[rows] = False
        return self._rows_of(mask)

    def _rows_of(self, mask: Mask) -> Rows:
        """The same array while the set stays the same, so what is derived from it can be kept."""
        if (key := mask.tobytes()) != self._last[0]:
            self._last = (key, mask.nonzero()[0])
        return self._last[1]

    def held_for_nominees(self, judge: Judge, among: Mask) -> list[tuple[Verdict, Rows]]:
        """The rows that have nominees to count and fail once they are counted."""
        nominations = self.round.world.nominations
        rows = (among & nominations.rows_ahead_of(self.cls.priority)).nonzero()[0]
        left, failures = judge.screen(rows, evicted=False)
        if len(rows) >= WORTH_A_SHADOW and judge.is_all_screened():
            left = left[nominations.rows_with_entangled().take(left)]
        known = {} if judge.checks else self._held
        held: dict[Verdict, list[int]] = {}
        for row in left.tolist():
            if row not in known:
                known[row] = judge.verdict(row)
            if verdict := known[row]:
                held.setdefault(verdict, []).append(row)
        return failures + [(verdict, np.array(listed)) for verdict, listed in held.items()]

    def diagnose(self, judge: Judge, nominated_node: str) -> Diagnosis:
        """Each rejected node under the first filter that it fails."""
        self._catch_up()
        if self._diagnosis is None or nominated_node:
            diagnosis = Diagnosis(self._table.count, list(self._rejections(judge, nominated_node)))
            if nominated_node:
                return diagnosis
            self._diagnosis = diagnosis
        return self._diagnosis

    def _rejections(self, judge: Judge, nominated_node: str) -> Iterator[Rejection]:
        left = self.round.live.copy()
        yield from self._unnamed(left, nominated_node)
        if self.round.world.nominations.node_of:
            for verdict, rows in self.held_for_nominees(judge, left):
                left[rows] = False
                yield Rejection.of(verdict, rows)
        for query in self.cls.filters:
            for code, rows in self.failures(judge, query, left):
                left[rows] = False
                yield Rejection.of(Verdict(query, code), rows)

    def _unnamed(self, left: Mask, nominated_node: str) -> Iterator[Rejection]:
        """Nodes outside a plugin's list of names are reported apart, before any filter."""
        row_of = self._table.row_of
        for query in self.cls.filters:
            rule, name = query.step.rule, query.step.name
            if isinstance(rule, Filter) and (names := rule.only_nodes(query.input)) is not None:
                outside = left.copy()
                outside[[row_of[n] for n in (*names, nominated_node) if n in row_of]] = False
                left &= ~outside
                if len(rows := outside.nonzero()[0]):
                    reason = f"node(s) didn't satisfy plugin(s) [{name}]"
                    yield Rejection(name, (reason,), False, rows)

    def failures(self, judge: Judge, query: Query, among: Mask) -> Iterator[tuple[int, Rows]]:
        """Those of the rows that fail one filter, by code."""
        if query.step.local:
            results = self.round.results(query)
            if results.any():
                rows = among.nonzero()[0]
                yield from by_code(rows, results.values.take(rows))
        else:
            for code, passes in judge.checks.get(query, ()):
                if len(rows := (among & ~passes).nonzero()[0]):
                    among = among & passes
                    yield code, rows

    def rate(self, rows: Rows) -> "Rating":
        if self._scoring is None:
            self._scoring = _Scoring(self.cls, self.round)
        return self._scoring.rate(rows)


class Rating:
    """The scores of the feasible rows."""

    def __init__(
        self, scoring: "_Scoring", rows: Rows, totals: Ints, relative: dict[Query, Ints]
    ) -> None:
        self._scoring, self._rows, self._totals, self._relative = scoring, rows, totals, relative

    def scores(self, position: int) -> dict[str, int]:
        """Each plugin's score, before weighting, for the row at this position."""
        row = self._rows.item(position)
        scores = self._scoring.constants.copy()
        for results, _ in self._scoring.absolute:
            scores[results.query.step.name] = results.values.item(row)
        for query, values in self._relative.items():
            scores[query.step.name] = values.item(position)
        return scores

    def ranking(self, pod: Pod, count: int) -> tuple[RankedNode, ...]:
        """The best nodes, winner first. Ask only once."""
        scoring, rows = self._scoring, self._rows
        world = scoring.round.world
        ranked = []
        for position, total in world.ties.best(pod, rows, self._totals, count):
            mean = (total + scoring.constant_total) * 10 // scoring.cls.pipeline.total_weight / 10
            name = world.table.infos[rows.item(position)].node.name
            ranked.append(RankedNode(name, mean, self.scores(position)))
        return tuple(ranked)


class _Scoring:
    def __init__(self, cls: PodClass, round: Round) -> None:
        self.cls, self.round = cls, round
        self._table = round.world.table
        self.constants: dict[str, int] = {}
        """Scores that are the same on every node."""
        self.constant_total = 0
        self.absolute: list[tuple[Results, int]] = []
        """Scores that need no normalisation, with their weights."""
        self._relative: list[tuple[Query, int]] = []
        for query in cls.scores:
            step = query.step
            weight = cls.pipeline.weights[step]
            if step.local and not step.normalizes:
                self.absolute.append((round.results(query), weight))
            elif step.local and not step.dynamic and not round.results(query).any():
                self.constants[step.name] = score = query.normalize(np.zeros(1, np.int64)).item()
                self.constant_total += score * weight
            else:
                self._relative.append((query, weight))
        self._sums = self._all_sums()
        self._as_of = self._table.changes.clock
        self._normalized: dict[Query, tuple[Rows, Ints]] = {}

    def _all_sums(self) -> Ints:
        sums = np.zeros(len(self._table.infos), np.int64)
        for results, weight in self.absolute:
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
        relative = {}
        for query, weight in self._relative:
            if (scores := self._relative_scores(query, rows)) is not None:
                relative[query] = scores
                totals += scores * weight
        return Rating(self, rows, totals, relative)

    def _relative_scores(self, query: Query, rows: Rows) -> Ints | None:
        """Scores that depend on which other nodes are feasible."""
        if not query.step.local:
            state = self.round.state(query)
            assert isinstance(state, ScoreState)
            return state.scores(rows)
        known = self._normalized.get(query)
        if known is None or known[0] is not rows or query.step.dynamic:
            scores = query.normalize(self.round.results(query).values.take(rows))
            known = self._normalized[query] = (rows, scores)
        return known[1]
