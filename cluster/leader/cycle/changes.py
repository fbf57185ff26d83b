"""Tells the queue what happened between two cycles: in the watch, to binds and to evictions."""

import asyncio
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from cluster.coordination.commit_log import Intent
from cluster.leader.binding.binder import Binding
from cluster.leader.cache import for_seconds
from cluster.leader.cycle.parts import Parts
from cluster.leader.services import Services
from cluster.queue.front import front_of
from cluster.queue.history import History
from cluster.queue.stages import ACTIVE, UNSCHEDULABLE
from workers.model import Pod

_WAKE_FOR_AT_MOST = 0.02  # in one cycle; the engine goes on from there in the next
_FILED_IN_A_TURN = 64


class Changes:
    def __init__(self, services: Services, parts: Parts) -> None:
        self._cache = services.cache
        self._profiles = services.settings.config.profiles
        self._parts = parts
        self._queue = parts.queue
        self._log = parts.log

    def take_over(self, inherited: Iterable[Intent], histories: Mapping[str, History]) -> None:
        """Files as many pods as the first batch needs. `file_the_rest` must follow that batch."""
        cache, parts = self._cache, self._parts
        cache.engine.begin_term(self._queue.clock())  # inherited work gets deadlines
        for intent in inherited:
            if pod := cache.pod(intent.key):
                self._queue.inherit(pod, intent.node)
            parts.binder.inherit(intent)
        for pod in self._needed_first(histories):
            self._file(pod)
        cache.on_pod = self.pod_changed
        parts.claims.take_over()
        parts.preemptions.take_over(self._waiting_with)
        parts.mover.take_over(self._waiting_with)
        parts.turns.take_over()
        # They held room in the last leader's memory, so nobody may go before them.
        for pod in parts.groups.inherit():
            self._queue.hurry(pod.uid)

    async def file_the_rest(self) -> None:
        for done, pod in enumerate(self._unfiled()):
            if done % _FILED_IN_A_TURN == 0:
                await asyncio.sleep(0)  # the first binds are in flight
            self._file(pod)

    def _needed_first(self, histories: Mapping[str, History]) -> list[Pod]:
        cache, log, unfiled = self._cache, self._log, self._unfiled()
        if log.groups or log.plans or log.moves:  # their pods may be anywhere in the queue
            return unfiled
        pending = [pod for pod in unfiled if pod.uid in cache.pending]
        return front_of(cache.engine, pending, histories, self._parts.intake.batch_limit) or unfiled

    def _unfiled(self) -> list[Pod]:
        cache, filed = self._cache, self._queue.units.by_uid
        waiting = (*(pod for pod, _ in cache.pending.values()), *cache.gated.values())
        return [pod for pod in waiting if pod.uid not in filed]

    def _file(self, pod: Pod) -> None:
        pending = self._cache.pending.get(pod.uid)
        self._queue.file(pod, gated=not pending, since=pending and pending[1])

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
        if self._cache.unplaced(uid):
            self._file(pod)
            if binding:
                self._unbound(binding)
                self._keep_room(binding)
            parts.reporter.pod_changed(uid, gated=uid in self._cache.gated)
        elif uid not in self._log.open:
            pod = replace(pod, node_name="") if gone else pod
            queue.remove(pod, as_intended=bool(binding and pod.node_name == binding.intent.node))
            if gone and pod.scheduler_name in self._profiles:
                parts.reporter.record(uid, None)

    def _keep_room(self, binding: Binding) -> None:
        """For the next attempt. Else a gang could stay short, and a preemptor would evict anew."""
        intent, attempt = binding.intent, binding.attempt
        was_held = attempt.took_held_room if attempt else self._parts.turns.follows(intent.uid)
        if was_held or self._parts.groups.follows(intent.uid):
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
