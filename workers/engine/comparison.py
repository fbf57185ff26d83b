"""Every node's result for one pod, for holding another scheduler's choice against Berth's."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from workers.engine.admission import denial_of
from workers.engine.batch_state import BatchState
from workers.engine.feasibility import Feasibility
from workers.engine.filter_runner import FilterRunner, PodRejected
from workers.engine.scoring import Scoring
from workers.engine.state import EngineState
from workers.framework.calls import PluginError
from workers.framework.cluster_rules import ScoreState
from workers.model import Pod, kubernetes_minor
from workers.state.table import Mask


class ScoredNode(NamedTuple):
    node: str
    total: int
    """The weighted sum, which compares nodes exactly."""
    scores: Mapping[str, int]


class Comparison:
    """Valid until the cluster changes. Raises `PluginError` for a pod that Berth cannot try."""

    def __init__(self, state: EngineState, pod: Pod, node: str) -> None:
        self._table = state.table
        cls, batch = state.classifier().class_of(pod), BatchState(state)
        if cls.error:
            raise PluginError(cls.error)
        self.total_weight = cls.total_weight(kubernetes_minor(state.cluster))
        self.feasible = 0
        self.rule = ""
        """The first filter that the node fails, with its reasons."""
        self._filters_read_other_nodes = True
        self._cls, self._batch = cls, batch
        try:
            runner = FilterRunner(cls, batch)
        except PodRejected as rejected:
            self.rule = f"{rejected.rejection.plugin}: {rejected}"
            return
        with state.holds.lifted([pod.uid]):
            if denial := denial_of(state, [pod]):
                self.rule = f"{denial.step.name}: {denial.rejected}"
                return
            if verdict := runner.verdict(state.table.row_of[node]):
                self.rule = f"{verdict.query.step.name}: {', '.join(verdict.reasons)}"
            self._rows = rows = Feasibility(cls, batch).rows(runner)
        self.feasible = len(rows)
        self._filters_read_other_nodes = bool(runner.checks)
        if self.feasible:
            self._rating = Scoring(cls, batch).rate(rows)

    @cached_property
    def reads_other_nodes(self) -> bool:
        """Whether pods on one node had a say in another node's result."""
        if self._filters_read_other_nodes or not self.feasible:
            return self._filters_read_other_nodes
        states = (self._batch.state(query) for query in self._cls.scores if not query.step.local)
        return any(
            isinstance(each, ScoreState) and each.scores(self._rows) is not None for each in states
        )

    def of(self, node: str) -> ScoredNode:
        """A feasible node."""
        return self._at(int(self._rows.searchsorted(self._table.row_of[node])))

    def best(self, without: Collection[str] = (), among: Mask | None = None) -> ScoredNode | None:
        """`among` is by row of the node table."""
        if not self.feasible:
            return None
        totals, row_of = self._rating.totals, self._table.row_of
        if without or among is not None:
            eligible = np.ones(len(self._table.infos), np.bool_) if among is None else among.copy()
            eligible[[row_of[node] for node in without if node in row_of]] = False
            totals = np.where(eligible.take(self._rows), totals, -1)
        position = int(totals.argmax())
        return self._at(position) if totals[position] >= 0 else None

    def no_better_than(self, total: int) -> int:
        return int(np.count_nonzero(self._rating.totals <= total))

    def _at(self, position: int) -> ScoredNode:
        name = self._table.infos[self._rows.item(position)].node.name
        return ScoredNode(name, self._rating.totals.item(position), self._rating.scores(position))
