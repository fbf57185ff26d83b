"""Running a class's filters on one node of the leader's own table, as it is or as it might be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

import numpy as np

from workers.engine.batch_state import BatchState
from workers.engine.classes import PodClass, PodRejection
from workers.engine.what_if import WORTH_A_TABLE
from workers.framework.cluster_rules import Checks, ClusterFilter, FilterState
from workers.framework.extension import Rejected
from workers.framework.queries import Query
from workers.model import Pod
from workers.state.table import Change, Mask, NodeInfo, Rows


class Verdict(NamedTuple):
    """The first filter that a node fails."""

    query: Query
    code: int

    @property
    def reasons(self) -> tuple[str, ...]:
        return self.query.reasons(self.code)


def by_code(rows: Rows, codes: np.ndarray[Any, Any]) -> Iterator[tuple[int, Rows]]:
    """Split rows by their codes, leaving out those that pass."""
    while np.count_nonzero(codes):
        code = codes.item((codes != 0).argmax())
        same = codes == code
        yield int(code), rows[same]
        rows, codes = rows[~same], codes[~same]


class PodRejected(Exception):
    """A plugin rejected the pod before any node was looked at."""

    def __init__(self, rejection: PodRejection) -> None:
        super().__init__(rejection.message)
        self.rejection = rejection


class FilterRunner:
    """Valid until the next placement. Making one may raise `PodRejected`."""

    def __init__(self, cls: PodClass, batch: BatchState) -> None:
        if cls.rejection:
            raise PodRejected(cls.rejection)
        self.cls = cls
        self.engine, self._batch = batch.engine, batch
        self.states: dict[Query, FilterState] = {}
        self.checks: dict[Query, Checks] = {}
        """For the cluster-wide filters that have anything to say."""
        for query in cls.filters:
            if not query.step.local:
                try:
                    state = batch.state(query)
                except Rejected as rejected:
                    raise PodRejected(PodRejection.of(query.step.name, rejected)) from None
                assert isinstance(state, FilterState)
                self.states[query] = state
                if checks := state.checks():
                    self.checks[query] = checks

    def passes_locally(self, row: int) -> bool:
        info = self.engine.table.infos[row]
        return not any(query.on_node(info) for query in self.cls.filters if query.step.local)

    def screen(self, rows: Rows, below: int | None) -> tuple[Rows, list[tuple[Verdict, Rows]]]:
        """Split off, all at once, rows that fail a leading node-local filter in a what-if table.

        Pods of a priority `below` count as gone. The rows that are left may still fail.
        """
        if len(rows) < WORTH_A_TABLE:
            return rows, []
        table = self.engine.what_if.table(rows, self.cls.priority, below)
        failures = []
        for query in takewhile(lambda query: query.step.local, self.cls.filters):
            if query.step.dynamic:
                codes = query.on_rows(table, rows)
            else:
                codes = self._batch.values(query, rows)
            if np.count_nonzero(codes):
                failures += [(Verdict(query, code), some) for code, some in by_code(rows, codes)]
                rows = rows[codes == 0]
        return rows, failures

    def held_for_nominees(
        self, rows: Rows, known: dict[int, Verdict | None]
    ) -> list[tuple[Verdict, Rows]]:
        """Those of the rows that fail once their nominees are counted. It adds to `known`."""
        left, failures = self.screen(rows, None)
        if len(rows) >= WORTH_A_TABLE and self.is_all_screened():
            left = left[self.rows_with_reactions().take(left)]
        held: dict[Verdict, list[int]] = {}
        for row in left.tolist():
            if row not in known:
                known[row] = self.verdict(row)
            if verdict := known[row]:
                held.setdefault(verdict, []).append(row)
        return failures + [(verdict, np.array(listed)) for verdict, listed in held.items()]

    def is_all_screened(self) -> bool:
        """Whether a row that `screen` left can fail only if it is among `rows_with_reactions`."""
        rest = dropwhile(lambda query: query.step.local, self.cls.filters)
        return not self.checks and not any(query.step.local for query in rest)

    def rows_with_reactions(self) -> Mask:
        """The rows with a nominee that one of the cluster-wide filters reacts to."""
        rows = np.zeros(len(self._batch.live), np.bool_)
        for query in self.states if self.engine.holds.node_of else ():
            step = query.step
            assert isinstance(step.rule, ClusterFilter)
            rows |= step.call(self.engine.holds.rows_with, step, step.rule.reacts_to)
        return rows

    def has_cluster_wide_say(self) -> bool:
        return bool(self.checks) or bool(self.rows_with_reactions().any())

    def verdict(self, row: int, *, nominees: bool = True) -> Verdict | None:
        with self.dry_run(row, nominees=nominees) as dry_run:
            return dry_run.verdict()

    def could_pass(self, node: str, *, alone: bool) -> bool:
        """Whether the node passes, or might once pods leave. Fellows may bring the rest."""
        row = self.engine.table.row_of.get(node)
        if row is None or not self._batch.live[row]:
            return False
        verdict = self.verdict(row)
        if verdict is None or not (alone or verdict.query.step.local):
            return True
        return verdict.query.resolvable(verdict.code)

    def is_clearing(self, node: str) -> bool:
        row = self.engine.table.row_of.get(node)
        return row is not None and any(state.is_clearing(row) for state in self.states.values())

    @contextmanager
    def dry_run(self, row: int, *, nominees: bool = True) -> Iterator["DryRun"]:
        self.engine.limit.check()
        info = self.engine.table.infos[row]
        ahead = self.engine.holds.ahead_of(self.cls.priority, info.node.name)
        dry_run = DryRun(self, info.copy(), ahead if nominees else ())
        try:
            yield dry_run
        finally:
            dry_run.undo()


class DryRun:
    """One node, with pods taken off it and put back."""

    def __init__(self, runner: FilterRunner, info: NodeInfo, nominees: Sequence[Pod]) -> None:
        self._info = info
        self._nominees = nominees
        # A state with nothing to say can be moved only by a pod that is new to the node.
        self._states = runner.states if nominees else {q: runner.states[q] for q in runner.checks}
        self._filters = [q for q in runner.cls.filters if q.step.local or q in self._states]
        self._has_passed = False
        self._moves: list[tuple[Pod, Change]] = []

    def add(self, pod: Pod) -> None:
        self._move(pod, Change.ADD)

    def remove(self, pod: Pod) -> None:
        self._move(pod, Change.REMOVE)

    def _move(self, pod: Pod, change: Change) -> None:
        self._info.add(pod, change)
        if self._states:
            self._moves.append((pod, change))
            for state in self._states.values():
                state.add(pod, self._info.row, change)

    def undo(self) -> None:
        for pod, change in self._moves:
            opposite = Change.REMOVE if change is Change.ADD else Change.ADD
            for state in self._states.values():
                state.add(pod, self._info.row, opposite)

    def verdict(self) -> Verdict | None:
        """The node must pass with the nominees, and without them, since they may never come."""
        if self._nominees:
            for pod in self._nominees:
                self.add(pod)
            verdict = self._first_failure()
            for pod in self._nominees:
                self.remove(pod)
            if verdict:
                return verdict
        return self._first_failure()

    def lacks(self) -> frozenset[str]:
        """What cluster-wide filters find too little of, with the nominees there."""
        for pod in self._nominees:
            self.add(pod)
        row = self._info.row
        found = frozenset(name for state in self._states.values() for name in state.lacks(row))
        for pod in self._nominees:
            self.remove(pod)
        return found

    def held_by(self, pod: Pod) -> int:
        return sum(state.held_by(pod) for state in self._states.values())

    def _first_failure(self) -> Verdict | None:
        info = self._info
        for query in self._filters:
            if query.step.local:
                code = query.on_node(info)
            else:
                code = self._states[query].reject_row(info.row)
            if code:
                return Verdict(query, code)
        if not self._has_passed:  # no pod's coming or going can fail the static filters now
            self._has_passed = True
            self._filters = [query for query in self._filters if query.step.dynamic]
        return None
