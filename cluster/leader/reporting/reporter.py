"""Turns the queue's moves into events, conditions, metrics, spans and log lines."""

import logging
import time
from collections.abc import Callable, Hashable, Mapping, Sequence

import msgspec

from cluster.coordination.commit_log import CommitLog
from cluster.coordination.queues import RecordedDecision
from cluster.leader.reporting.attempt import Attempt, trace_queues
from cluster.leader.reporting.conditions import Conditions, Wanted
from cluster.leader.reporting.gate_spans import GateSpans
from cluster.leader.services import Services
from cluster.observe.pod_spans import Attributes
from cluster.observe.pod_trace import PodTrace
from cluster.queue.driver import Driver
from cluster.queue.stages import BINDING, DECIDING, GATED, RESERVED, Reason
from cluster.queue.units import Entry, Move
from workers.engine import Decision, Failed, Placed, Unschedulable
from workers.model import Pod

_log = logging.getLogger("berth")
_REPORT_GATES_AFTER = 1.0  # a gang's first pods wait a moment for its last, which is no news
_json = msgspec.json.Encoder().encode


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
        self._gate_spans = GateSpans()
        # What like pods have in common, kept for one cycle.
        self._queues: dict[Hashable, Attributes] = {}
        self._known_weights: dict[Hashable, tuple[Mapping[str, int], str]] = {}
        self._extenders = services.settings.config.extenders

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
        self._queues.clear()
        self._known_weights.clear()
        due, now = self._gates_due, time.monotonic()
        while due and due[uid := next(iter(due))] < now:
            del due[uid]
            pod, gate = self._services.cache.gated.get(uid), self._engine.gate_of(uid)
            if pod and gate:
                why: Attributes = {"berth.plugins": gate.step.name, "berth.reasons": gate.reason}
                self._gate_spans.reported(pod, why | self._queue_of(pod))
            if pod and gate and not pod.gated:  # the API server reports its own gates
                shown = pod.scheduled_condition
                if not (shown and shown.message == gate.reason):
                    self._events.failed(pod, gate.reason)
                if gate.condition:
                    self._conditions.want(uid, Wanted(gate.condition, gate.reason, ""))

    def _added(self, move: Move) -> None:
        self._metrics.incoming.labels("active", "UnscheduledPodAdd").inc()
        if move.old is GATED:
            self._gate_spans.opened(move.entry.head.uid, move.entry.history.since)
        for warning in self._engine.warnings(pod := move.entry.head):
            self._events.warn(pod, warning)

    def _gated(self, move: Move) -> None:
        pod, now = move.entry.head, time.time()
        uid, trace = pod.uid, PodTrace(self._services.tracing, pod)
        if trace.sampled:
            _trace_unfinished_wait(trace, move, now)
            self._gate_spans.shut(uid, trace, now if move.old else min(pod.created, now))
        self._conditions.forget(uid)
        if move.effects.end_hold:
            self._conditions.want(uid, Wanted(nominated_node=""))
        self.pod_changed(uid, gated=True)

    def _woken(self, move: Move) -> None:
        event = "ClusterEvent" if move.reason is Reason.WOKEN else "UnschedulableTimeout"
        self._metrics.incoming.labels("active", event).inc(len(move.entry.pods))

    def _taken(self, move: Move) -> None:
        entry, now = move.entry, time.time()
        if move.old is GATED:
            self._gate_spans.opened(entry.head.uid, now)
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
        attempt.decided = time.time()
        weights, weights_json = self._weights(placed)
        attempt.record = record = RecordedDecision(
            placed.node,
            attempt.decided,
            epoch,
            attempt.history.attempts,
            placed.feasible,
            placed.ranking,
            weights=weights,
            unscored="" if placed.ranking else self._why_unscored(placed),
        )
        if attempt.trace.sampled:
            outcome = _placement(record, weights_json) | self._queue_of(placed.pod)
            attempt.write_spans(epoch, outcome)
        self._metrics.algorithm_seconds.observe(attempt.decided - attempt.started)
        self._conditions.forget(uid)  # a patch now would outdate the intent
        self.record(uid, record)

    def _weights(self, placed: Placed) -> tuple[Mapping[str, int], str]:
        """Also as JSON."""
        if not placed.ranking:
            return {}, ""
        scored = placed.ranking[0].scores
        if (known := self._known_weights.get(like := (placed.pod.scheduler_name, *scored))) is None:
            weights = dict(self._engine.score_weights(placed.pod, scored))
            weights |= {e.url_prefix: e.weight for e in self._extenders if e.url_prefix in scored}
            known = self._known_weights[like] = weights, _json(weights).decode()
        return known

    def _why_unscored(self, placed: Placed) -> str:
        pod = placed.pod
        if placed.node in (pod.nominated_node, self._conditions.nomination(pod.uid)):
            return "nominated"
        return "gang" if placed.group else "held"

    def _queue_of(self, pod: Pod) -> Attributes:
        """Not to be changed. Asking the plugins costs more than a span, so like pods share it."""
        like = pod.scheduler_name, pod.namespace, pod.controller, pod.membership, pod.tenancy
        if (tag := self._queues.get(like)) is None:
            queue = self._engine.queue_of(pod)
            tag = self._queues[like] = {"berth.queue": queue} if queue else {}
        return tag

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
        attempt.decided = time.time()
        if attempt.trace.sampled:
            attempt.write_spans(self._log.epoch, _refusal(decision) | self._queue_of(pod))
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
            attempt.decided = time.time()
            if attempt.trace.sampled:
                outcome = self._queue_of(attempt.pod) | {"berth.result": "error"}
                attempt.write_spans(self._log.epoch, outcome, message)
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
        if trace.sampled:
            now = time.time()
            if move.old is GATED:
                self._gate_spans.opened(pod.uid, now)
            elif move.old is not BINDING:
                _trace_unfinished_wait(trace, move, now)
            enqueued = attempt.history.enqueued if attempt else pod.created
            result: Attributes = {"berth.result": "bound", "k8s.node.name": pod.node_name}
            result = result if pod.node_name else {"berth.result": "deleted"}
            trace.finish(self._gate_spans.left(pod.uid, enqueued), now, result)


def _trace_unfinished_wait(trace: PodTrace, move: Move, now: float) -> None:
    """For a pod that leaves its queue other than for an attempt."""
    if move.old not in (None, GATED, RESERVED, BINDING):
        trace_queues(trace, move.entry.history, move.entry.woken_at, now)


def _placement(record: RecordedDecision, weights: str) -> Attributes:
    outcome: Attributes = {"berth.result": "placed", "k8s.node.name": record.node}
    if record.ranking:
        # As JSON, which costs one attribute and which Jaeger shows as a tree.
        outcome["berth.feasible_nodes"] = record.feasible
        outcome["berth.ranking"] = _json(record.ranking).decode()
        outcome["berth.weights"] = weights
    else:
        outcome["berth.unscored"] = record.unscored
    return outcome


def _refusal(decision: Unschedulable) -> Attributes:
    outcome: Attributes = {"berth.result": "unschedulable", "berth.reasons": decision.message}
    if decision.plugins:
        outcome["berth.plugins"] = ", ".join(sorted(decision.plugins))
    node = decision.nominated_node
    if node := decision.pod.nominated_node if node is None else node:
        outcome["berth.nominated_node"] = node
    return outcome


def _error(failure: Failed) -> str:
    return f"set aside: {failure.message}" if failure.overran else failure.message
