"""Which nodes one class of pods fits, kept current from one placement to the next."""

from collections.abc import Iterator

import numpy as np

from workers.engine.batch_state import BatchState
from workers.engine.classes import PodClass
from workers.engine.diagnosis import Diagnosis, NodeRejection
from workers.engine.filter_runner import FilterRunner, Verdict, by_code
from workers.engine.results import FEW_ROWS, Results, every_row
from workers.framework.api import Filter
from workers.framework.queries import Query
from workers.state.table import Mask, Rows


def _true_rows(mask: Mask) -> Rows:
    return every_row(len(mask)) if np.count_nonzero(mask) == len(mask) else mask.nonzero()[0]


class Feasibility:
    """The built-in filters that judge each node alone are folded into one array."""

    def __init__(self, cls: PodClass, batch: BatchState) -> None:
        self.cls, self.batch = cls, batch
        self._table = batch.engine.table
        self._static_fits = batch.live
        self._dynamic: list[Results] = []
        self._on_demand = [query for query in cls.filters if query.step.on_demand]
        for query in cls.filters:
            if query.step.local and not query.step.on_demand:
                results = batch.results(query)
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

    def rows(self, runner: FilterRunner) -> Rows:
        """The same object as last time, if the set cannot have changed."""
        self._catch_up()
        holds = self.batch.engine.holds
        if not (runner.checks or holds.node_of or self._on_demand):
            if self._rows is None:
                self._rows = _true_rows(self._fits)
            return self._rows
        mask = self._fits.copy()
        for checks in runner.checks.values():
            for _, passes in checks:
                mask &= passes
        for query in self._on_demand:
            rows = mask.nonzero()[0]
            mask[rows] = self.batch.values(query, rows) == 0
        if holds.node_of:
            for _, rows in self.held_for_nominees(runner, mask):
                mask[rows] = False
        return self._rows_of(mask)

    def _rows_of(self, mask: Mask) -> Rows:
        """The same array while the set stays the same, so what is derived from it can be kept."""
        if (key := mask.tobytes()) != self._last[0]:
            self._last = (key, _true_rows(mask))
        return self._last[1]

    def held_for_nominees(self, runner: FilterRunner, among: Mask) -> list[tuple[Verdict, Rows]]:
        """The rows that have nominees to count and fail once they are counted."""
        holds = self.batch.engine.holds
        rows = (among & holds.rows_ahead_of(self.cls.priority)).nonzero()[0]
        return runner.held_for_nominees(rows, {} if runner.checks else self._held)

    def diagnose(self, runner: FilterRunner, nominated_node: str) -> Diagnosis:
        """Each rejected node under the first filter that it fails."""
        self._catch_up()
        if self._diagnosis is None or nominated_node:
            diagnosis = Diagnosis(self._table.count, list(self._rejections(runner, nominated_node)))
            if nominated_node:
                return diagnosis
            self._diagnosis = diagnosis
        return self._diagnosis

    def _rejections(self, runner: FilterRunner, nominated_node: str) -> Iterator[NodeRejection]:
        left = self.batch.live.copy()
        yield from self._unnamed(left, nominated_node)
        if self.batch.engine.holds.node_of:
            for verdict, rows in self.held_for_nominees(runner, left):
                left[rows] = False
                yield NodeRejection.of(verdict, rows)
        for query in self.cls.filters:
            for code, rows in self.failures(runner, query, left):
                left[rows] = False
                yield NodeRejection.of(Verdict(query, code), rows)

    def _unnamed(self, left: Mask, nominated_node: str) -> Iterator[NodeRejection]:
        """Nodes outside a plugin's list of names are reported apart, before any filter."""
        row_of = self._table.row_of
        for query in self.cls.filters:
            rule, name = query.step.rule, query.step.name
            if not isinstance(rule, Filter):
                continue
            if (names := query.step.call(rule.only_nodes, query.input)) is not None:
                outside = left.copy()
                outside[[row_of[n] for n in (*names, nominated_node) if n in row_of]] = False
                left &= ~outside
                if len(rows := outside.nonzero()[0]):
                    reason = f"node(s) didn't satisfy plugin(s) [{name}]"
                    yield NodeRejection(name, (reason,), False, rows)

    def failures(
        self, runner: FilterRunner, query: Query, among: Mask
    ) -> Iterator[tuple[int, Rows]]:
        """Those of the rows that fail one filter, by code."""
        if query.step.local:
            if query.step.on_demand or self.batch.results(query).any():
                rows = among.nonzero()[0]
                yield from by_code(rows, self.batch.values(query, rows))
        else:
            for code, passes in runner.checks.get(query, ()):
                if len(rows := (among & ~passes).nonzero()[0]):
                    among = among & passes
                    yield code, rows
