"""Turns the queue's moves into events, conditions, metrics, spans and log lines."""

import logging
import time
from collections.abc import Callable, Sequence

from cluster.coordination.commit_log import CommitLog
from cluster.coordination.queues import RecordedDecision
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.reporting.conditions import Conditions, Wanted
from cluster.leader.services import Services
from cluster.observe.pod_trace import PodTrace
from cluster.queue.driver import Driver
from cluster.queue.stages import BINDING, DECIDING, GATED, Reason
from cluster.queue.units import Entry, Move
from workers.engine import Decision, Failed, Placed, Unschedulable

_log = logging.getLogger("berth")
_REPORT_GATES_AFTER = 1.0  # a gang's first pods wait a moment for its last, which is no news


class Reporter:
    def __init__(
        self,
        services: Services,
        log: CommitLog,
        conditions: Conditions,
        record: Callable[[str, RecordedDecision | None], None],
    ) -> None:
        """`record` keeps a pod's placement for `berth explain`, or with None forgets it."""
        self.attempts: dict[str, Attempt] = {}
        """Each pending pod's latest, by UID."""
        self.record = record
        self._services = services
        self._log = log
        self._engine = services.cache.engine
        self._metrics = services.metrics
        self._events = services.events
        self._conditions = conditions
        self._gates_due: dict[str, float] = {}  # when, by UID, soonest first

    def follow(self, queue: Driver) -> None:
        queue.listen(self._added, Reason.ADDED)
        queue.listen(self._gated, Reason.GATED)
        queue.listen(self._taken, Reason.TAKEN, Reason.DRAWN_IN)
        queue.listen(self._placed, Reason.PLACED)
        queue.listen(self._refused, Reason.REJECTED, Reason.FAILED)
        queue.listen(self._woken, Reason.WOKEN, Reason.TIMED_OUT)
        queue.listen(self._left, Reason.BOUND, Reason.LEFT)

    def decided(self, transaction: Sequence[Decision]) -> None:
        """A gang counts once, however many moves it made."""
        first = transaction[0]
        if isinstance(first, Placed | Unschedulable) and first.group:
            placed = any(isinstance(each, Placed) for each in transaction)
            self._metrics.group_attempts.labels("placed" if placed else "refused").inc()

    def pod_changed(self, uid: str, *, gated: bool) -> None:
        """Its status or its gate may no longer be as it was reported."""
        if gated:
            self._gates_due.setdefault(uid, time.monotonic() + _REPORT_GATES_AFTER)
        else:
            self._conditions.check(uid)

    def report_gates(self) -> None:
        """Between cycles."""
        due, now = self._gates_due, time.monotonic()
        while due and due[uid := next(iter(due))] < now:
            del due[uid]
            pod, gate = self._services.cache.gated.get(uid), self._engine.gate_of(uid)
            if pod and gate and not pod.gated:  # the API server reports its own gates
                shown = pod.scheduled_condition
                if not (shown and shown.message == gate.reason):
                    self._events.failed(pod, gate.reason)
                if gate.condition:
                    self._conditions.want(uid, Wanted(gate.condition, gate.reason, ""))

    def _added(self, move: Move) -> None:
        self._metrics.incoming.labels("active", "UnscheduledPodAdd").inc()
        for warning in self._engine.warnings(pod := move.entry.head):
            self._events.warn(pod, warning)

    def _gated(self, move: Move) -> None:
        uid = move.entry.head.uid
        self._conditions.forget(uid)
        if move.effects.end_hold:
            self._conditions.want(uid, Wanted(nominated_node=""))
        self.pod_changed(uid, gated=True)

    def _woken(self, move: Move) -> None:
        event = "ClusterEvent" if move.reason is Reason.WOKEN else "UnschedulableTimeout"
        self._metrics.incoming.labels("active", event).inc(len(move.entry.pods))

    def _taken(self, move: Move) -> None:
        entry, now = move.entry, time.time()
        history = entry.history.attempted()
        for uid, pod in entry.pods.items():
            trace = PodTrace(self._services.tracing, pod)
            self.attempts[uid] = Attempt(pod, history, trace, now, woken=entry.woken_at)

    def _attempt_of(self, entry: Entry, uid: str) -> Attempt:
        """A pod has none if it joined its unit after that was taken, or was an earlier leader's."""
        if uid not in self.attempts:
            pod = entry.pods[uid]
            trace = PodTrace(self._services.tracing, pod)
            self.attempts[uid] = Attempt(pod, entry.history, trace, time.time())
        return self.attempts[uid]

    def _placed(self, move: Move) -> None:
        [placed] = move.decisions
        assert isinstance(placed, Placed)
        uid, epoch = placed.pod.uid, self._log.epoch
        attempt = self._attempt_of(move.entry, uid)
        outcome = {"berth.result": "placed", "k8s.node.name": placed.node}
        attempt.decide(epoch, {**outcome, "berth.feasible_nodes": placed.feasible})
        self._metrics.algorithm_seconds.observe(attempt.decided - attempt.started)
        self._conditions.forget(uid)  # a patch now would outdate the intent
        attempts = attempt.history.attempts
        attempt.record = RecordedDecision(
            placed.node, attempt.decided, epoch, attempts, placed.feasible, placed.ranking
        )
        self.record(uid, attempt.record)

    def _refused(self, move: Move) -> None:
        entry, first = move.entry, move.decisions[0]
        set_aside = move.old is DECIDING and entry.history.overran
        for decision in move.decisions:
            attempt = self._attempt_of(entry, decision.pod.uid)
            if move.old is DECIDING:
                self._metrics.algorithm_seconds.observe(time.time() - attempt.started)
            if isinstance(decision, Unschedulable):
                self._unschedulable(attempt, decision, speaks_for_unit=decision is first)
            elif isinstance(decision, Failed):
                self._failed(attempt, _error(decision), speaks_for_unit=decision is first)
        queue = "backoff" if move.reason is Reason.FAILED else "unschedulable"
        self._metrics.incoming.labels(queue, "ScheduleAttemptFailure").inc(len(entry.pods))
        if set_aside:
            self._metrics.set_aside.inc(len(entry.pods))
        # One line for the unit, however many members it has.
        name = entry.unit.key if len(entry.pods) > 1 else first.pod.key
        extra = {"trace_id": self.attempts[first.pod.uid].trace.id}
        if failure := next((each for each in move.decisions if isinstance(each, Failed)), None):
            _log.warning("Cannot schedule %s: %s", name, _error(failure), extra=extra)
        elif isinstance(first, Unschedulable):
            _log.debug("%s is unschedulable: %s", name, first.message, extra=extra)

    def _unschedulable(
        self, attempt: Attempt, decision: Unschedulable, *, speaks_for_unit: bool
    ) -> None:
        pod, message = attempt.pod, decision.message
        outcome = {"berth.result": "unschedulable", "berth.reasons": message}
        attempt.decide(self._log.epoch, {**outcome})
        attempt.measure(self._metrics, "unschedulable")
        self._events.failed(pod, message, starts_series=speaks_for_unit)
        wanted = Wanted(decision.reason, message, decision.nominated_node)
        if decision.victims:
            self._conditions.note(pod.uid, wanted)  # the evictor writes it with the nomination
        else:
            self._conditions.want(pod.uid, wanted)
        for displaced in decision.displaced:
            self._conditions.want(displaced.uid, Wanted(nominated_node=""))
        if decision.preemption_tried:
            self._metrics.preemptions.inc()

    def _failed(self, attempt: Attempt, message: str, *, speaks_for_unit: bool) -> None:
        """Never `Unschedulable`, on which autoscalers buy nodes."""
        if not attempt.decided:
            attempt.decide(self._log.epoch, {"berth.result": "error"}, message)
        attempt.measure(self._metrics, "error")
        self._events.failed(attempt.pod, message, starts_series=speaks_for_unit)
        self._conditions.want(attempt.pod.uid, Wanted("SchedulerError", message, ""))

    def _left(self, move: Move) -> None:
        pod, latest = move.entry.head, self.attempts.pop(move.entry.head.uid, None)
        attempt = latest if move.old is BINDING else None
        self._conditions.forget(pod.uid)
        self._events.forget(pod.uid)
        if move.reason is Reason.BOUND:
            self._services.binds += 1
            if not pod.bound_by_berth:  # so no standby can tell that the bind was ours
                self._events.scheduled(pod)
            if attempt:
                attempt.measure(self._metrics, "scheduled")
        trace = attempt.trace if attempt else PodTrace(self._services.tracing, pod)
        if trace.sampled and move.old is not GATED:
            bound = {"berth.result": "bound", "k8s.node.name": pod.node_name}
            trace.finish(
                attempt.history.enqueued if attempt else pod.created,
                time.time(),
                {**bound} if pod.node_name else {"berth.result": "deleted"},
            )


def _error(failure: Failed) -> str:
    return f"set aside: {failure.message}" if failure.overran else failure.message
