"""What becomes of a pod after a decision, a failure or a change: its queue, status and events."""

import heapq
import logging
import time
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from cluster.coordination.commit_log import CommitLog
from cluster.coordination.queues import History, Queues, RecordedDecision
from cluster.extenders.objects import WholeObjects
from cluster.extenders.verbs import Extenders
from cluster.leader.binding.binder import Binder, Binding
from cluster.leader.binding.claims import Claims
from cluster.leader.binding.evictor import Evictor
from cluster.leader.binding.fencer import Fencer
from cluster.leader.binding.groups import Groups
from cluster.leader.binding.preemptions import Preemptions
from cluster.leader.binding.waits import Waits
from cluster.leader.binding.window import Window
from cluster.leader.cache import for_seconds
from cluster.leader.cycle.questions import Questions
from cluster.leader.cycle.slow_lane import SlowLane
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.reporting.conditions import Conditions, Wanted
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.observe.pod_trace import PodTrace
from workers.engine import Decision, Placed, Unschedulable
from workers.model import Pod
from workers.sharding.work import WorkItem

_log = logging.getLogger("berth")
_WAKE_FOR_AT_MOST = 0.02  # in one cycle; the engine goes on from there in the next
_REPORT_GATES_AFTER = 1.0  # a gang's first pods wait a moment for its last, which is no news
_PARKED_AT_MOST = 300.0  # in case a change that helped was not recognised


class _Parked(NamedTuple):
    since: float
    profile: str
    plugins: frozenset[str]


class Outcomes:
    def __init__(
        self, services: Services, log: CommitLog, queues: Queues, fencer: Fencer, scope: Scope
    ) -> None:
        self.window = Window(log, services.settings.max_intents)
        objects = WholeObjects(services.client, services.cache.engine)
        self.extenders = Extenders(services.settings.config.extenders, objects, services.metrics)
        self.questions = Questions(services, self.extenders, scope)
        self.binder = Binder(services, self.window, fencer, self.extenders, scope)
        self.conditions = Conditions(services, scope)
        self.waits = Waits(services, queues, self.conditions, scope)
        self.claims = Claims(services, log, self.waits, scope)
        self.slow_lane = SlowLane()
        self.unmatched: dict[str, list[WorkItem]] = {}
        """By UID, pods that let others go first until the workers have matched devices for them."""
        self.woken_at: dict[str, float] = {}
        self._services = services
        self._engine = services.cache.engine
        self._metrics = services.metrics
        self._events = services.events
        self._log = log
        self._queues = queues
        evictor = Evictor(services, self.conditions, scope)
        self.preemptions = Preemptions(services, evictor, self.waits, scope)
        self.groups = Groups(services, log, evictor, scope)
        self.go_first: list[str] = []  # UIDs
        self._fencer = fencer
        self._timers: list[tuple[float, str]] = []  # a heap of when to wake which pod
        self._gates_to_report: dict[str, float] = {}  # when, by UID, soonest first
        self._parked: dict[str, _Parked] = {}  # oldest first

    def __contains__(self, uid: object) -> bool:
        """Whether the pod is in this leader's hands rather than in a queue."""
        return uid in self._log.open or uid in self.waits.by_uid or self._is_deferred(uid)

    def _is_deferred(self, uid: object) -> bool:
        return (
            uid in self.window.deferred
            or uid in self.slow_lane.pods
            or uid in self.questions.pods
            or uid in self.unmatched
        )

    def undefer(self, uid: str) -> History | None:
        self.unmatched.pop(uid, None)
        return (
            self.window.deferred.pop(uid, None)
            or self.slow_lane.pods.pop(uid, None)
            or self.questions.pods.pop(uid, None)
        )

    def count_deferred(self) -> int:
        """Pods that left activeQ, and wait for their namespace's turn, the slow lane or workers."""
        return len(self.window.deferred) + len(self.slow_lane.pods) + len(self.unmatched)

    def parked_by_plugin(self) -> Counter[tuple[str, str]]:
        return Counter((name, pod.profile) for pod in self._parked.values() for name in pod.plugins)

    def popped(self, uid: str) -> float | None:
        """When the pod was woken, if it had been parked."""
        if self._parked.pop(uid, None):
            self._engine.unpark(uid)
        return self.woken_at.pop(uid, None)

    def forget_parking(self, uid: str) -> None:
        """The engine has decided for the pod again, and has parked it anew if need be."""
        self._parked.pop(uid, None)
        self.woken_at.pop(uid, None)

    def placed(self, attempt: Attempt, placed: Placed) -> RecordedDecision:
        epoch, uid = self._log.epoch, attempt.pod.uid
        outcome = {"berth.result": "placed", "k8s.node.name": placed.node}
        attempt.decide(epoch, {**outcome, "berth.feasible_nodes": placed.feasible})
        self.conditions.forget(uid)  # a patch now would outdate the intent
        attempts = attempt.history.attempts
        record = RecordedDecision(
            placed.node, attempt.decided, epoch, attempts, placed.feasible, placed.ranking
        )
        self._queues.record(uid, record)
        return record

    def unschedulable(self, attempt: Attempt, decision: Unschedulable) -> None:
        pod, message = attempt.pod, decision.message
        attempt.decide(self._log.epoch, {"berth.result": "unschedulable", "berth.reasons": message})
        attempt.measure(self._metrics, "unschedulable")
        _log.debug(
            "%s is unschedulable: %s", pod.key, message, extra={"trace_id": attempt.trace.id}
        )
        rank = self._engine.rank(pod) if decision.group else None
        self._queues.park(pod.uid, attempt.history, urgent=bool(rank and rank.urgent))
        self._metrics.incoming.labels("unschedulable", "ScheduleAttemptFailure").inc()
        self._parked[pod.uid] = _Parked(time.monotonic(), pod.scheduler_name, decision.plugins)
        self._events.failed(pod, message)
        wanted = Wanted(decision.reason, message, decision.nominated_node)
        if decision.victims:
            self.conditions.note(pod.uid, wanted)  # the evictor writes it with the nomination
        else:
            self.conditions.want(pod.uid, wanted)
        for displaced in decision.displaced:
            self.conditions.want(displaced.uid, Wanted(nominated_node=""))
        if decision.preemption_tried:
            self._metrics.preemptions.inc()
        self.claims.ask_for(decision.claim_writes)
        if decision.retry_after:
            heapq.heappush(self._timers, (time.monotonic() + decision.retry_after, pod.uid))

    def decided(
        self, transaction: list[Decision], refused: list[tuple[Attempt, Unschedulable]]
    ) -> None:
        """After each of its pods has been dealt with: what concerns them all."""
        first = transaction[0]
        if isinstance(first, Placed | Unschedulable) and first.group:
            placed = len(refused) < len(transaction)
            self._metrics.group_attempts.labels("placed" if placed else "refused").inc()
        self.preemptions.begin(refused)

    def take_over(self) -> None:
        self.claims.take_over()
        self.go_first = [pod.uid for pod in self.groups.inherit()]
        for pod in self._services.cache.gated.values():
            self._report_gate(pod.uid)

    def failed(self, attempt: Attempt, message: str) -> None:
        """Never `Unschedulable`, on which autoscalers buy nodes."""
        pod = attempt.pod
        self.popped(pod.uid)
        self.waits.drop(pod.uid)
        self._engine.release(pod.uid)
        self._engine.clear_nomination(pod.uid)
        self._engine.forget_replies(pod.uid)
        self._queues.fail(pod.uid, attempt.history)
        if not attempt.decided:
            attempt.decide(self._log.epoch, {"berth.result": "error"}, message)
        attempt.measure(self._metrics, "error")
        _log.warning(
            "Cannot schedule %s: %s", pod.key, message, extra={"trace_id": attempt.trace.id}
        )
        self._metrics.incoming.labels("backoff", "ScheduleAttemptFailure").inc()
        self._events.failed(pod, message)
        self.conditions.want(pod.uid, Wanted("SchedulerError", message, ""))

    def set_aside(self, attempt: Attempt, message: str) -> None:
        """The pod overran its time. Its history says so, to this leader and to the next."""
        attempt.history = replace(attempt.history, overran=True)
        self.slow_lane.mark(attempt.pod.namespace)
        self._metrics.set_aside.inc()
        self.failed(attempt, f"set aside: {message}")

    def wake(self) -> None:
        """Between cycles: release the parked pods that recent changes could help."""
        self.claims.settle()
        for attempt, problem in self.preemptions.stopped():
            self._eviction_stopped(attempt, problem)
        while self.binder.abandoned:
            self._abandon(self.binder.abandoned.popleft())
        for pod in self._engine.woken(for_seconds(_WAKE_FOR_AT_MOST)):
            self._wake(pod.uid, "ClusterEvent")
        self.groups.check()
        self._requeue_matched()
        now = time.monotonic()
        while self._gates_to_report and next(iter(self._gates_to_report.values())) < now:
            del self._gates_to_report[uid := next(iter(self._gates_to_report))]
            self._report_gate(uid)
        while self._timers and self._timers[0][0] < now:
            _, uid = heapq.heappop(self._timers)
            self._engine.unpark(uid)
            self._wake(uid, "UnschedulableTimeout")
        overdue = now - _PARKED_AT_MOST
        while self._parked and self._parked[uid := next(iter(self._parked))].since < overdue:
            self._engine.unpark(uid)
            self._wake(uid, "UnschedulableTimeout")

    def _requeue_matched(self) -> None:
        for uid, items in list(self.unmatched.items()):
            if not any(item.unanswered for item in items):
                del self.unmatched[uid]
                if pending := self._services.cache.pending.get(uid):
                    self._queues.add(*pending)

    def pod_changed(self, pod: Pod, gone: bool) -> None:
        uid = pod.uid
        pending = self._services.cache.pending.get(uid)
        self._fencer.forget(uid)
        binding = self.binder.settle(uid) if self._log.settle(uid) else None
        if binding and (gone or not pod.node_name):
            self._engine.release(uid)
        if uid in self._services.cache.gated:
            self._hold_back(pod)
        elif not pending:
            if uid in self._queues or binding:
                self._leave(pod, binding, gone)
            else:  # it may have been gated
                self.conditions.forget(uid)
                self._events.forget(uid)
            if gone and pod.scheduler_name in self._services.settings.config.profiles:
                self._queues.record(uid, None)
        elif binding and binding.attempt:
            if binding.error:
                self.failed(binding.attempt, binding.error)
            else:
                binding.attempt.trace.confirmed(time.time())
                self._queues.retry(uid, binding.attempt.history)
        elif binding or uid not in self._queues:
            self._queues.add(*pending)
            self._metrics.incoming.labels("active", "UnscheduledPodAdd").inc()
            for warning in self._engine.warnings(pod):
                self._events.warn(pod, warning)
        else:
            self.conditions.check(uid)
        if binding and pending:
            self.groups.released(uid, binding.intent.node)

    def _hold_back(self, pod: Pod) -> None:
        if pod.uid not in self._log.open:
            self._dequeue(pod.uid)
        self._gates_to_report.setdefault(pod.uid, time.monotonic() + _REPORT_GATES_AFTER)

    def _report_gate(self, uid: str) -> None:
        pod, gate = self._services.cache.gated.get(uid), self._engine.gate_of(uid)
        if pod and gate and not pod.gated:  # the API server reports its own gates
            shown = pod.scheduled_condition
            if not (shown and shown.message == gate.reason):
                self._events.failed(pod, gate.reason)
            if gate.condition:
                self.conditions.want(uid, Wanted(gate.condition, gate.reason, ""))

    def _dequeue(self, uid: str) -> None:
        if self.waits.drop(uid):
            self._engine.release(uid)
        self._queues.drop(uid)
        self.undefer(uid)
        self._engine.forget_replies(uid)
        self.preemptions.forget(uid)
        self.popped(uid)
        self.conditions.forget(uid)

    def _leave(self, pod: Pod, binding: Binding | None, gone: bool) -> None:
        """The pod's wait is over: it is bound, or being deleted."""
        self._dequeue(pod.uid)
        self._events.forget(pod.uid)
        attempt = binding.attempt if binding else None
        bound = bool(pod.node_name) and not gone
        if binding and bound and pod.node_name == binding.intent.node:
            self._services.binds += 1
            if not pod.bound_by_berth:  # so no standby can tell that the bind was ours
                self._events.scheduled(pod)
            if attempt:
                attempt.measure(self._metrics, "scheduled")
        trace = attempt.trace if attempt else PodTrace(self._services.tracing, pod)
        if trace.sampled:
            result = {"berth.result": "bound", "k8s.node.name": pod.node_name}
            trace.finish(
                attempt.history.enqueued if attempt else pod.created,
                time.time(),
                {**result} if bound else {"berth.result": "deleted"},
            )

    def _wake(self, uid: str, event: str) -> None:
        if self._parked.pop(uid, None):
            self.woken_at[uid] = time.time()
            self._queues.wake(uid)
            self._metrics.incoming.labels("active", event).inc()

    def _eviction_stopped(self, attempt: Attempt, problem: str) -> None:
        uid = attempt.pod.uid
        if problem and uid in self._parked:
            self.failed(attempt, problem)
        elif uid in self._parked:
            self._engine.unpark(uid)
            self._wake(uid, "ClusterEvent")

    def _abandon(self, binding: Binding) -> None:
        """The pod could not be fenced. It gets another attempt all the same."""
        if binding.settled:
            return
        uid = binding.intent.uid
        self._log.abandon(uid)
        self.binder.settle(uid)
        self._engine.release(uid)
        if binding.attempt:
            self.failed(binding.attempt, binding.error)
        elif pending := self._services.cache.pending.get(uid):
            self._queues.add(*pending)
