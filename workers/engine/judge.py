"""Running a class's filters on one node of the leader's own table, as it is or as it might be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

import numpy as np

from workers.engine.classes import PodClass
from workers.engine.queries import Query
from workers.engine.round import Round
from workers.engine.shadows import WORTH_A_SHADOW
from workers.framework.api import Rejected
from workers.framework.cluster_rules import Checks, FilterState
from workers.model import Pod
from workers.state.table import NodeInfo, Rows


class Verdict(NamedTuple):
    """The first filter that a node fails."""

    query: Query
    code: int


def by_code(rows: Rows, codes: np.ndarray[Any, Any]) -> Iterator[tuple[int, Rows]]:
    """Split rows by their codes, leaving out those that pass."""
    while np.count_nonzero(codes):
        code = codes.item((codes != 0).argmax())
        same = codes == code
        yield int(code), rows[same]
        rows, codes = rows[~same], codes[~same]


class RuledOut(Exception):
    """A plugin rejected the pod before any node was looked at."""

    def __init__(self, plugin: str, message: str) -> None:
        super().__init__(message)
        self.plugin = plugin


class Judge:
    """Valid until the next placement. Making one may raise `RuledOut`."""

    def __init__(self, cls: PodClass, round: Round) -> None:
        if cls.rejection:
            raise RuledOut(*cls.rejection)
        self.cls = cls
        self.world, self._round = round.world, round
        self.states: dict[Query, FilterState] = {}
        self.checks: dict[Query, Checks] = {}
        """For the cluster-wide filters that have anything to say."""
        for query in cls.filters:
            if not query.step.local:
                try:
                    state = round.state(query)
                except Rejected as rejected:
                    raise RuledOut(query.step.name, str(rejected)) from None
                assert isinstance(state, FilterState)
                self.states[query] = state
                if checks := state.checks():
                    self.checks[query] = checks

    def passes_locally(self, row: int) -> bool:
        info = self.world.table.infos[row]
        return not any(query.on_node(info) for query in self.cls.filters if query.step.local)

    def screen(self, rows: Rows, *, evicted: bool) -> tuple[Rows, list[tuple[Verdict, Rows]]]:
        """Split off, all at once, rows that fail a leading node-local filter in a shadow table.

        The rows that are left may still fail.
        """
        if len(rows) < WORTH_A_SHADOW:
            return rows, []
        shadow = self.world.shadows.table(rows, self.cls.priority, evicted=evicted)
        failures = []
        for query in takewhile(lambda query: query.step.local, self.cls.filters):
            if query.step.dynamic:
                codes = query.on_rows(shadow, rows)
            else:
                codes = self._round.results(query).values.take(rows)
            if np.count_nonzero(codes):
                failures += [(Verdict(query, code), some) for code, some in by_code(rows, codes)]
                rows = rows[codes == 0]
        return rows, failures

    def is_all_screened(self) -> bool:
        """Whether only a nominee's own affinity or volumes could fail a row that `screen` left."""
        rest = dropwhile(lambda query: query.step.local, self.cls.filters)
        return not self.checks and not any(query.step.local for query in rest)

    def verdict(self, row: int, *, nominees: bool = True) -> Verdict | None:
        with self.trial(row, nominees=nominees) as trial:
            return trial.verdict()

    @contextmanager
    def trial(self, row: int, *, nominees: bool = True) -> Iterator["Trial"]:
        info = self.world.table.infos[row]
        ahead = self.world.nominations.ahead_of(self.cls.priority, info.node.name)
        trial = Trial(self, info.copy(), ahead if nominees else ())
        try:
            yield trial
        finally:
            trial.undo()


class Trial:
    """One node, with pods taken off it and put back."""

    def __init__(self, judge: Judge, info: NodeInfo, nominees: Sequence[Pod]) -> None:
        self._info = info
        self._nominees = nominees
        # A state with nothing to say can be moved only by a pod that is added.
        self._states = judge.states if nominees else {q: judge.states[q] for q in judge.checks}
        self._filters = [q for q in judge.cls.filters if q.step.local or q in self._states]
        self._moves: list[tuple[Pod, int]] = []

    def add(self, pod: Pod, sign: int) -> None:
        self._info.add(pod, sign)
        if self._states:
            self._moves.append((pod, sign))
            for state in self._states.values():
                state.add(pod, self._info.row, sign)

    def undo(self) -> None:
        for pod, sign in self._moves:
            for state in self._states.values():
                state.add(pod, self._info.row, -sign)

    def skip_static_filters(self) -> None:
        """Once they have passed, no pod's coming or going changes that."""
        self._filters = [query for query in self._filters if query.step.dynamic]

    def verdict(self) -> Verdict | None:
        """The node must pass with the nominees, and without them, since they may never come."""
        if self._nominees:
            for pod in self._nominees:
                self.add(pod, 1)
            verdict = self._first_failure()
            for pod in self._nominees:
                self.add(pod, -1)
            if verdict:
                return verdict
        return self._first_failure()

    def _first_failure(self) -> Verdict | None:
        info = self._info
        for query in self._filters:
            if query.step.local:
                code = query.on_node(info)
            else:
                code = self._states[query].reject_row(info.row)
            if code:
                return Verdict(query, code)
        return None
