"""Pods that hold room on a node and may not be bound yet.

Their Reserve plugins' writes are being made, a PreBind plugin says to wait, or their group is
larger than the window. The room is held in memory only, outside the commit log: no bind is on its
way, so a successor can safely decide afresh. Each pod is checked again before it is committed.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from cluster.coordination.queues import RecordedDecision
from cluster.kube.client import ApiError, retried
from cluster.kube.writes import plugin_patch
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.reporting.conditions import Conditions, Wanted
from cluster.leader.reporting.reporter import Reporter
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.write_queue import WriteQueue
from cluster.queue.units import Units
from workers.engine import Decision, Placed
from workers.framework.points import Failure, Waiting
from workers.model import kubernetes_minor
from workers.model.version import NOMINATION_BEFORE_BIND, PREEMPTION_ENDS_A_WAIT
from workers.runtime.outage import describe
from workers.state.containers import SetsByKey

_CHECK_EVERY = 0.1
_CHECK_CLAIM_WRITES_EVERY = 2.0
_CHECK_FOR_AT_MOST = 0.02
_FIRST_EVENT_AFTER = 5.0  # most volumes are made sooner, and need no event
_EVENT_EVERY = 60.0
_NOMINATION_PATIENCE = 2.0
_SLOTS = 16
_PER_NAMESPACE = 64


@dataclass(slots=True)
class Wait:
    attempt: Attempt
    placed: Placed
    record: RecordedDecision
    writing: bool
    next_event: float
    span: str = Waiting("").span
    error: str = ""
    next_check: float = 0.0  # monotonic; rounds pass it over until then
    nominated_at: float = 0.0

    @property
    def group(self) -> str:
        return self.placed.group.name if self.placed.group else ""


class Waits:
    """Times are the wall clock's, since a wait's age is kept in Redis for the next leader."""

    def __init__(
        self,
        services: Services,
        units: Units,
        reporter: Reporter,
        conditions: Conditions,
        scope: Scope,
    ) -> None:
        self.by_uid: dict[str, Wait] = {}  # the one checked longest ago comes first
        self._services = services
        self._engine = services.cache.engine
        self._kinds = services.settings.config.kinds
        self._units = units
        self._record = reporter.record
        self._conditions = conditions
        self._writes = WriteQueue(scope, slots=_SLOTS, per_namespace=_PER_NAMESPACE)
        self._checked_at = 0.0
        self._soon: dict[str, None] = {}  # UIDs
        # By group, the members that hold the others back. None is bound until all are ready.
        self._unready: SetsByKey[str, str] = SetsByKey()

    def oldest(self) -> float:
        """Seconds for which any of the pods has been waiting, earlier attempts included."""
        now = time.time()
        since = (wait.attempt.history.waiting_since for wait in self.by_uid.values())
        return now - min(since, default=now)

    def check_in(self) -> float:
        """Seconds until `finished` looks again."""
        return 0 if self._soon else self._next_round_in()

    def check_soon(self, uids: Iterable[str]) -> None:
        """What these pods wait for has changed, so they need not wait for the next round."""
        self._soon.update({uid: None for uid in uids if uid in self.by_uid})

    def fail(self, uids: Iterable[str], error: str) -> None:
        for uid in uids:
            if wait := self.by_uid.get(uid):
                wait.error, self._soon[uid] = error, None

    def _next_round_in(self) -> float:
        return self._checked_at + _CHECK_EVERY - time.monotonic() if self.by_uid else float("inf")

    def holds_back(self, transaction: list[Decision]) -> bool:
        """Whether its pods must wait, as they all do if one of their group must."""
        for decision in transaction:
            if isinstance(decision, Placed) and (
                decision.waits or (decision.group and decision.group.name in self._unready)
            ):
                return True
        return False

    def drop(self, uid: str) -> None:
        """The pod gives its room up. If that is before its group's binds, so do the others."""
        if (wait := self.by_uid.pop(uid, None)) is None:
            return
        if wait.group in self._unready:
            self._unready.remove(wait.group, uid)
            error = f"{wait.attempt.pod.name}, of the same group: {wait.error or 'it has left'}"
            for other in self.by_uid.values():
                if other.group == wait.group:
                    other.error = other.error or error
                    self._unready.remove(wait.group, other.attempt.pod.uid)

    def preempt(self, uid: str, preemptor: str) -> bool:
        """True if the victim only waits here, and so gives its room up without being deleted."""
        wait = self.by_uid.get(uid)
        if wait is None or kubernetes_minor(self._engine) < PREEMPTION_ENDS_A_WAIT:
            return False
        wait.error = wait.error or f"preempted by pod {preemptor} before it was bound"
        return True

    def begin(self, attempt: Attempt, placed: Placed) -> None:
        now, history, pod, record = time.time(), attempt.history, attempt.pod, attempt.record
        assert record
        since = history.waiting_since or now
        self._note_times(attempt, waiting_since=since, timed_from=history.timed_from or now)
        first_event = since + _FIRST_EVENT_AFTER
        wait = self.by_uid[pod.uid] = Wait(
            attempt, placed, record, bool(placed.writes), first_event
        )
        if placed.waits and wait.group:
            self._unready.add(wait.group, pod.uid)
        if placed.writes:
            self._writes.submit(pod.namespace, partial(self._write, wait))

    def finished(self, may_bind: Callable[[Placed], bool]) -> Iterator[Wait]:
        """Waits that are over, with an error or with the pod, as it is now, still fitting."""
        started, due = time.monotonic(), list(self._soon)
        if self._next_round_in() <= 0:
            self._checked_at = started
            due += (uid for uid, w in self.by_uid.items() if w.error or w.next_check <= started)
        for uid in due:
            self._soon.pop(uid, None)
            if uid not in self.by_uid:
                continue
            wait = self.by_uid[uid] = self.by_uid.pop(uid)
            if self._is_over(wait, may_bind):
                if wait.error:
                    self.drop(uid)
                else:
                    del self.by_uid[uid]
                self._finish(wait)
                yield wait
            if time.monotonic() - started > _CHECK_FOR_AT_MOST:
                break

    def _is_over(self, wait: Wait, may_bind: Callable[[Placed], bool]) -> bool:
        pod = wait.attempt.pod
        progress = Failure(wait.error) if wait.error else self._engine.pre_bind(pod.uid)
        wait.next_check = 0.0
        if isinstance(progress, Failure):
            wait.error = progress.message
        elif isinstance(progress, Waiting):
            if progress.for_claim_write:
                wait.span = progress.span
                wait.next_check = time.monotonic() + _CHECK_CLAIM_WRITES_EVERY
                if time.time() - wait.attempt.decided < _CHECK_CLAIM_WRITES_EVERY:
                    return False  # most are over before a record or a nomination could be written
            self._nominate(wait)
            self._keep_waiting(wait, progress)
        elif not wait.writing:
            self._unready.remove(wait.group, pod.uid)
            if wait.group in self._unready:
                self._nominate(wait)
                return False
            if self._nomination_is_due(wait) or not may_bind(wait.placed):
                return False
            if problem := self._engine.recheck(pod.uid):
                wait.error = f"after waiting, the pod no longer fits {wait.placed.node}: {problem}"
            return True
        return bool(wait.error)

    def _nominate(self, wait: Wait) -> None:
        """Show where the pod is going, so that an autoscaler keeps that node and adds no other."""
        if not wait.nominated_at and kubernetes_minor(self._engine) >= NOMINATION_BEFORE_BIND:
            wait.nominated_at = time.time()
            self._conditions.want(wait.attempt.pod.uid, Wanted(nominated_node=wait.placed.node))

    def _nomination_is_due(self, wait: Wait) -> bool:
        """A patch that lands after the commit would outdate the intent, and cost an attempt."""
        if time.time() - wait.nominated_at > _NOMINATION_PATIENCE:
            return False
        pod, _ = self._services.cache.pending[wait.attempt.pod.uid]
        return pod.nominated_node != wait.placed.node

    def _keep_waiting(self, wait: Wait, waiting: Waiting) -> None:
        pod, history, now = wait.attempt.pod, wait.attempt.history, time.time()
        wait.span = waiting.span
        if now - history.timed_from >= waiting.timeout:
            wait.error = (
                f'running PreBind plugin "{waiting.plugin}": timed out after'
                f" {waiting.timeout:g} s waiting for {waiting.what}"
            )
        elif now >= wait.next_event:
            wait.next_event = now + _EVENT_EVERY
            waited = now - history.waiting_since
            note = f"Has waited {waited:.0f} s on node {wait.placed.node} for {waiting.what}"
            self._services.events.waiting(pod, note)
        if waiting.what != wait.record.waiting_for:
            since = history.waiting_since
            wait.record = replace(wait.record, waiting_for=waiting.what, waiting_since=since)
            self._record(pod.uid, wait.record)

    def _finish(self, wait: Wait) -> None:
        attempt, uid = wait.attempt, wait.attempt.pod.uid
        attempt.pod, _ = self._services.cache.pending[uid]
        self._note_times(attempt, timed_from=0.0)
        began, attempt.decided = attempt.decided, time.time()
        self._conditions.forget(uid)
        self._services.metrics.extension_points.observe(
            "PreBind", attempt.pod, attempt.decided - began, failed=bool(wait.error)
        )
        attempt.trace.span(wait.span, began, attempt.decided, error=wait.error)
        if wait.record.waiting_for:
            self._record(uid, replace(wait.record, waiting_for="", waiting_since=0.0))

    def _note_times(self, attempt: Attempt, **times: float) -> None:
        entry = self._units.by_uid[attempt.pod.uid]
        attempt.history = replace(entry.history, **times)
        self._units.note(entry, attempt.history)

    async def _write(self, wait: Wait) -> None:
        for write in wait.placed.writes:
            if self.by_uid.get(wait.attempt.pod.uid) is not wait:  # its turn came too late
                return
            try:
                patch = plugin_patch(write, self._kinds)
                await retried(self._services.writer.patch, patch)
            except ApiError as error:
                wait.error = f"writing {write.target.kind} {write.target.key}: {error}"
                return
            except Exception as error:
                wait.error = f"a Reserve plugin asked for a faulty write: {describe(error)}"
                return
        wait.writing = False
