"""Tells the queue what happened between two cycles: in the watch, to binds and to evictions."""

from collections.abc import Iterable

from msgspec.structs import replace

from cluster.coordination.commit_log import Intent
from cluster.leader.binding.binder import Binding
from cluster.leader.cache import for_seconds
from cluster.leader.cycle.parts import Parts
from cluster.leader.services import Services
from cluster.queue.stages import ACTIVE, UNSCHEDULABLE
from workers.model import Pod

_WAKE_FOR_AT_MOST = 0.02  # in one cycle; the engine goes on from there in the next


class Changes:
    def __init__(self, services: Services, parts: Parts) -> None:
        self._cache = services.cache
        self._profiles = services.settings.config.profiles
        self._parts = parts
        self._queue = parts.queue
        self._log = parts.log

    def take_over(self, inherited: Iterable[Intent]) -> None:
        cache, parts = self._cache, self._parts
        cache.engine.begin_term(self._queue.clock())  # inherited work gets deadlines
        for intent in inherited:
            if pod := cache.pod(intent.key):
                self._queue.inherit(pod, intent.node)
            parts.binder.inherit(intent)
        for pod, since in cache.pending.values():
            self._queue.file(pod, gated=False, since=since)
        for pod in cache.gated.values():
            self._queue.file(pod, gated=True)
        cache.on_pod = self.pod_changed
        parts.claims.take_over()
        parts.preemptions.take_over(self._waiting_with)
        parts.mover.take_over(self._waiting_with)
        # They held room in the last leader's memory, so nobody may go before them.
        for pod in parts.groups.inherit():
            self._queue.hurry(pod.uid)

    def _waiting_with(self, uid: str) -> Iterable[Pod]:
        entry = self._queue.units.by_uid.get(uid)
        return entry.pods.values() if entry and entry.stage is ACTIVE else ()

    def between_cycles(self) -> None:
        parts, queue = self._parts, self._queue
        parts.claims.settle()
        for uid, problem in parts.preemptions.stopped():
            entry = queue.units.by_uid.get(uid)
            if entry and problem and entry.stage is UNSCHEDULABLE:
                queue.fail(uid, problem)
            elif entry:
                queue.wake_unit(entry)
        while parts.binder.abandoned:
            self._abandon(parts.binder.abandoned.popleft())
        parts.questions.deliver()
        parts.mover.advance()
        queue.wake(for_seconds(_WAKE_FOR_AT_MOST))
        parts.groups.check()
        parts.reporter.report_gates()

    def pod_changed(self, pod: Pod, gone: bool) -> None:
        uid, parts, queue = pod.uid, self._parts, self._queue
        parts.fencer.forget(uid)
        binding = parts.binder.settle(uid) if self._log.settle(uid) else None
        pending = self._cache.pending.get(uid)
        if pending or uid in self._cache.gated:
            queue.file(pod, gated=not pending, since=pending and pending[1])
            if binding:
                self._unbound(binding)
                self._keep_room(binding)
            parts.reporter.pod_changed(uid, gated=not pending)
        elif uid not in self._log.open:
            pod = replace(pod, node_name="") if gone else pod
            queue.remove(pod, as_intended=bool(binding and pod.node_name == binding.intent.node))
            if gone and pod.scheduler_name in self._profiles:
                parts.reporter.record(uid, None)

    def _keep_room(self, binding: Binding) -> None:
        """For the next attempt. Else a gang could stay short, and a preemptor would evict anew."""
        intent, record = binding.intent, binding.attempt and binding.attempt.record
        had_room = record and record.unscored in ("nominated", "held")
        if had_room or self._parts.groups.follows(intent.uid):
            self._cache.engine.keep_room(intent.uid, intent.node)

    def _abandon(self, binding: Binding) -> None:
        """The pod could not be fenced. It gets another attempt all the same."""
        if binding.settled:
            return
        uid = binding.intent.uid
        self._log.abandon(uid)
        self._parts.binder.settle(uid)
        if self._cache.unplaced(uid):
            self._unbound(binding)
        elif entry := self._queue.units.by_uid.get(uid):
            self._queue.remove(entry.head)

    def _unbound(self, binding: Binding) -> None:
        """Its intent is over, and the pod still waits."""
        uid, attempt = binding.intent.uid, binding.attempt
        if attempt and binding.error:
            self._queue.fail(uid, binding.error)
            return
        if attempt:
            attempt.trace.confirmed(self._queue.clock())
        self._queue.outdated(uid, at_once=attempt is None)
