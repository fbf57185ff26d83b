"""Sees a plan of moves through. Its caller makes the evictions.

Kubernetes cannot move a pod. It is evicted, and its controller makes another. Until that exists a
stand-in holds the destination, and the next pod of a controller goes only when the last one's
replacement is Ready.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workers.engine.moving.search import MOST_MOVES, Move, stand_in_for
from workers.engine.state import EngineState
from workers.framework.evictions import MOVE, SYSTEM_PRIORITY, Grounds
from workers.model import KINDS, Pod, format_quantity, parse
from workers.state.holds import Hold, Reason
from workers.state.moves import MoveRecord, PlanRecord

_log = logging.getLogger("berth")
_PATIENCE = 300.0
"""For a pod's replacement to come and be Ready, beyond the pod's grace period."""
_LEFT_OUT_FOR = 900.0
_BUDGET_LAGS_BY = 30.0
"""At most, behind a replacement's readiness. Kubernetes' disruption controller has to count it."""
_ASK_AGAIN_AFTER = 1.0
_CLOCKS_DIFFER_BY = 30.0
"""The API server dates a pod. To take a waiting sibling for the replacement does no harm."""


class DueMove(NamedTuple):
    pod: Pod
    destination: str
    preemptor: Pod
    grounds: Grounds


@dataclass(eq=False)
class _Step:
    record: MoveRecord
    stand_in: Pod
    pod: Pod | None
    """None if it had gone before this leader came."""
    grounds: Grounds = Grounds(MOVE)  # noqa: RUF009
    deadline: float = 0
    """0 until the pod has been handed out for eviction."""
    replacement: Pod | None = None
    first_asked: float | None = None
    not_before: float = 0


class Carrier:
    def __init__(self, state: EngineState) -> None:
        self.record: PlanRecord | None = None
        """The plan that is under way. It must be in the Lease before `due` is asked."""
        self.hurried: list[str] = []
        """The UIDs of replacements that have been given their room, for the queue to take."""
        self._state, self._cluster, self._holds = state, state.cluster, state.holds
        self._log = state.cluster.moves
        self._steps: list[_Step] = []
        self._taken: set[str] = set()

    def begin(self, preemptor: str, moves: Sequence[Move], grounds: Mapping[str, Grounds]) -> None:
        """The unit has its hold."""
        steps = []
        for pod, _, destination, _ in moves:
            assert pod.controller
            requests = pod.spec.requests.resources
            record = MoveRecord(pod.uid, pod.namespace, pod.controller.uid, requests, destination)
            facts = {**grounds[pod.uid].facts, "destination": destination}
            why = grounds[pod.uid]._replace(cause=MOVE, facts=facts)
            steps.append(_Step(record, stand_in_for(pod), pod, why))
        records = tuple(step.record for step in steps)
        self._open(PlanRecord(preemptor, self._cluster.now, records), steps)

    def resume(self, record: PlanRecord) -> None:
        """An earlier leader's. Whoever is terminating or gone has been evicted."""
        placements, steps = self._cluster.pods.by_uid, []
        for move in record.moves:
            pod = placements[move.uid].pod if move.uid in placements else None
            stand_in = stand_in_for(pod or _rebuilt(move))
            grounds = Grounds(MOVE, facts={"destination": move.destination})
            steps.append(step := _Step(move, stand_in, pod, grounds))
            if pod is None or pod.terminating:
                step.deadline = self._cluster.now + _PATIENCE + stand_in.grace
        self._open(record, steps)
        self._match(self._cluster.objects[Pod.kind].values())

    def _open(self, record: PlanRecord, steps: list[_Step]) -> None:
        self.record, self._steps, self._taken, self._log.under_way = record, steps, set(), True
        self._log.replaces.clear()
        for step in steps:
            self._holds.stand_ins[step.stand_in.uid] = step.stand_in
            self._hold(step.stand_in, step)

    def _hold(self, pod: Pod, step: _Step) -> None:
        """A replacement waits for the old pod as for a victim, whose quota it may need."""
        old = self._cluster.pods.by_uid.get(step.record.uid) if pod is step.replacement else None
        nodes, victims = {pod.uid: step.record.destination}, {old.pod.uid: old.node} if old else {}
        self._log.replaces[pod.uid] = step.record.uid
        self._holds.begin(Hold(nodes, Reason.MOVE, SYSTEM_PRIORITY - 1, victims))

    def due(self, at_most: int = MOST_MOVES) -> list[DueMove]:
        """The pods to evict now, each given once unless it is refused."""
        self.catch_up()
        due: list[DueMove] = []
        busy, now = set(), self._cluster.now
        for step in sorted(self._steps, key=lambda each: not each.deadline):
            is_ready = not step.deadline and step.not_before <= now
            if is_ready and step.record.controller not in busy and len(due) < at_most:
                assert self.record and step.pod
                step.deadline = now + _PATIENCE + step.pod.grace
                if step.first_asked is None:
                    step.first_asked = now
                    self._log.count(now)
                preemptor = self._state.pods.pending[self.record.preemptor]
                due.append(DueMove(step.pod, step.record.destination, preemptor, step.grounds))
                self._cluster.alarm(step.deadline)
            busy.add(step.record.controller)
        return due

    def refused(self, uid: str, why: str, *, by_budget: bool) -> bool:
        """The API server would not evict the pod. Returns whether it will be due again."""
        if (step := next((each for each in self._steps if each.record.uid == uid), None)) is None:
            return False
        step.deadline = 0
        if by_budget and self._budget_may_lag(step):
            step.not_before = self._cluster.now + _ASK_AGAIN_AFTER
            self._cluster.alarm(step.not_before)
            return True
        self.give_up(f"{step.stand_in.key} cannot be evicted: {why}")
        return False

    def _budget_may_lag(self, step: _Step) -> bool:
        """Whether it may not yet have counted the replacement of the controller's last pod."""
        assert self.record and step.first_asked is not None
        done = set(self.record.moves) - {each.record for each in self._steps}
        follows = any(move.controller == step.record.controller for move in done)
        return follows and self._cluster.now < step.first_asked + _BUDGET_LAGS_BY

    def catch_up(self) -> None:
        if self.record is None:
            return
        for step in self._steps:  # one that has gone by itself has a replacement coming too
            there = self._cluster.pods.by_uid.get(step.record.uid)
            if not step.deadline and (there is None or there.pod.terminating):
                step.deadline = self._cluster.now + _PATIENCE + step.stand_in.grace
        self._match(self._state.pods.pending.values())
        if problem := next(self._problems(), ""):
            self.give_up(problem)
        for step in [each for each in self._steps if self._is_over(each)]:
            self._close(step)
        for step in self._steps:
            if (at := step.deadline or step.not_before) > self._cluster.now:
                self._cluster.alarm(at)
        if not self._steps:
            self.record, self._log.under_way = None, False

    def _match(self, pods: Iterable[Pod]) -> None:
        """A replacement is the next pod of the same controller that asks for no more."""
        assert self.record
        awaited: dict[str, list[_Step]] = {}
        for step in self._steps:
            if step.deadline and not step.replacement:
                awaited.setdefault(step.record.controller, []).append(step)
        since = int(self.record.since)  # as exact as a creation time is
        found = [
            pod
            for pod in (pods if awaited else ())
            if pod.controller and pod.controller.uid in awaited
            if pod.created >= since - (0 if pod.node_name else _CLOCKS_DIFFER_BY)
            if not (pod.terminating or pod.uid in self._taken) and self._state.is_ours(pod)
        ]
        for pod in sorted(found, key=lambda each: (each.created, each.key)):
            assert pod.controller
            steps = awaited[pod.controller.uid]
            if its := next((each for each in steps if _could_replace(pod, each.record)), None):
                steps.remove(its)
                self._hand_over(its, pod)

    def _hand_over(self, step: _Step, pod: Pod) -> None:
        step.replacement = pod
        self._taken.add(pod.uid)
        if step.pod:
            seniority = self._log.seniority.get(step.pod.uid, step.pod.bound_at)
            self._log.seniority[pod.uid] = seniority
        self._holds.dismiss(step.stand_in.uid)
        if self._state.awaits_a_node(pod.uid):
            self._hold(pod, step)
            self.hurried.append(pod.uid)

    def _problems(self) -> Iterator[str]:
        """Why no further pod should be evicted."""
        assert self.record
        if all(step.deadline for step in self._steps):
            return
        hold = self._holds.of.get(self.record.preemptor)
        unasked = (step.record.uid for step in self._steps if not step.deadline)
        if not (hold and all(uid in hold.victims for uid in unasked)):
            yield "the pod that they were for no longer waits for that room"
            return
        for node in (*hold.nodes.values(), *(step.record.destination for step in self._steps)):
            if self._cluster.is_lost(node):
                yield f"the node {node} is lost"
        for step in self._steps:
            if not step.deadline and step.stand_in.uid not in self._holds.of:
                yield f"the room for {step.stand_in.key} was taken"
            elif 0 < step.deadline <= self._cluster.now:
                yield f"{step.stand_in.key} has no replacement that is Ready"

    def _is_over(self, step: _Step) -> bool:
        if not step.deadline:
            return False
        if step.deadline <= self._cluster.now:
            return True
        if step.replacement is None:
            return False
        current = self._cluster.get(Pod.kind, step.replacement.key)
        if not isinstance(current, Pod) or current.uid != step.replacement.uid:
            step.replacement = None  # the controller will make another
            self._holds.stand_ins[step.stand_in.uid] = step.stand_in
            self._hold(step.stand_in, step)
            return False
        waited_for = (s for s in self._steps if s.record.controller == step.record.controller)
        return current.ready if not all(s.deadline for s in waited_for) else bool(current.node_name)

    def give_up(self, why: str) -> None:
        """Those that have been evicted keep their destinations."""
        assert self.record
        _log.info("Giving up the moves that were under way: %s.", why.rstrip("."))
        for step in self._steps:
            if step.record.uid in self._cluster.pods.by_uid:
                self._log.left_out_until[step.record.uid] = self._cluster.now + _LEFT_OUT_FOR
        spared = [step for step in self._steps if not step.deadline]
        for step in spared:
            self._close(step)
        # A later leader must not evict them either.
        dropped = {step.record for step in spared}
        kept = tuple(move for move in self.record.moves if move not in dropped)
        self.record = self.record._replace(moves=kept)
        hold = self._holds.of.get(self.record.preemptor)
        if hold and any(step.record.uid in hold.victims for step in spared):
            self._holds.end(self.record.preemptor)

    def _close(self, step: _Step) -> None:
        self._steps.remove(step)
        self._holds.dismiss(step.stand_in.uid)
        hold = self._holds.of.get(step.replacement.uid) if step.replacement else None
        if step.replacement and hold and hold.reason is Reason.MOVE:
            self._holds.end(step.replacement.uid)

    def forget(self) -> None:
        """This leader's term is over."""
        while self._steps:
            self._close(self._steps[0])
        self.record, self.hurried, self._log.under_way = None, [], False


def _could_replace(pod: Pod, move: MoveRecord) -> bool:
    had = dict(move.requests)
    return pod.namespace == move.namespace and all(
        amount <= had.get(name, 0) for name, amount in pod.spec.requests.resources
    )


def _rebuilt(move: MoveRecord) -> Pod:
    """As much of a pod that has gone as it takes to hold its room."""
    requests = {name: format_quantity(name, amount) for name, amount in move.requests}
    metadata = {"name": move.uid, "uid": move.uid, "namespace": move.namespace}
    spec = {"containers": [{"resources": {"requests": requests}}]}
    pod = parse(KINDS[Pod.kind], {"metadata": metadata, "spec": spec})
    assert isinstance(pod, Pod)
    return pod
