"""Kubernetes events, written from a bounded queue so that they never hold up a bind.

A replica has one recorder for its whole life, so the end of a term loses no event.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import Protocol

from cluster.kube.client import ApiError, Object, retried
from cluster.kube.event_encoding import micro_time
from cluster.kube.writes import Writer, micro_timestamp
from cluster.leader.scope import Scope
from cluster.leader.write_queue import WriteQueue
from workers.model import Pod
from workers.state.containers import add_count

_log = logging.getLogger("berth")
_QUEUE_SIZE = 50_000
# A namespace with fewer queued than this may use a reserve, so one backlog costs no other's events.
_FEW_QUEUED = 100
_RESERVE = 10_000
_SLOTS = 8
_PER_NAMESPACE = 16
_NOTE_BYTES = 1024
_SERIES_WRITE_EVERY = 1800.0  # as in client-go; an event expires an hour after its last write


class OnFinish(Protocol):
    def __call__(self, *, unanswered: bool) -> None:
        """An `unanswered` event is handed back to be tried again. Any other is done with."""


@dataclass(slots=True)
class _Event:
    pod: Pod
    controller: str
    type: str
    reason: str
    action: str
    note: str
    at: int  # nanoseconds since the epoch
    name: str
    count: int = 1
    queued_at: float = 0.0
    created: bool = False


class EventRecorder:
    def __init__(self, writer: Writer, instance: str, on_drop: Callable[[], None]) -> None:
        self._writer = writer
        self._instance = instance
        self._on_drop = on_drop
        self._scope = Scope()
        self._queue = WriteQueue(self._scope, slots=_SLOTS, per_namespace=_PER_NAMESPACE)
        self._queued = 0
        self._queued_in: Counter[str] = Counter()  # by namespace
        self._drained = asyncio.Event()
        self._series: dict[str, _Event] = {}  # each pending pod's last failure, by UID

    async def run(self) -> None:
        """Until it is cancelled, which ends the writes."""
        await self._scope.run(_forever())

    def pause(self, seconds: float) -> None:
        self._queue.pause(seconds)

    async def drain(self, timeout: float) -> None:
        if self._queued:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)

    def scheduled(self, pod: Pod, on_finish: OnFinish | None = None) -> None:
        """A pod is bound only once. So all replicas name its event alike, and one write lands."""
        note = f"Successfully assigned {pod.key} to {pod.node_name}"
        event = _new(pod, pod.scheduler_name, "Normal", "Scheduled", "Binding", note, _once(pod))
        self._enqueue(event, on_finish)

    def preempted(
        self, victim: Pod, preemptor: str, scheduler_name: str, node: str, why: str
    ) -> None:
        note = truncate(f"Preempted by pod {preemptor} on node {node}. {why}")
        suffix = _once(victim, "evicted")
        self._enqueue(
            _new(victim, scheduler_name, "Normal", "Preempted", "Preempting", note, suffix)
        )

    def rolled_back(self, pod: Pod, why: str) -> None:
        note, suffix = truncate(why), _once(pod, "evicted")
        event = _new(pod, pod.scheduler_name, "Warning", "RolledBack", "Preempting", note, suffix)
        self._enqueue(event)

    def moved(self, pod: Pod, note: str) -> None:
        note, suffix = truncate(note), _once(pod, "evicted")
        self._enqueue(_new(pod, pod.scheduler_name, "Normal", "Moved", "Evicting", note, suffix))

    def opening_room(self, pod: Pod, note: str) -> None:
        event = _new(pod, pod.scheduler_name, "Normal", "OpeningRoom", "Evicting", truncate(note))
        self._enqueue(event)

    def moves_stopped(self, pod: Pod, note: str) -> None:
        event = _new(pod, pod.scheduler_name, "Warning", "MovesStopped", "Evicting", truncate(note))
        self._enqueue(event)

    def warn(self, pod: Pod, note: str) -> None:
        event = _new(pod, pod.scheduler_name, "Warning", "Ignored", "Scheduling", truncate(note))
        self._enqueue(event)

    def waiting(self, pod: Pod, note: str) -> None:
        event = _new(pod, pod.scheduler_name, "Warning", "WaitingToBind", "Binding", truncate(note))
        self._enqueue(event)

    def failed(self, pod: Pod, message: str, *, starts_series: bool = True) -> None:
        """A repeat of the pod's last failure is counted on that event, as client-go does.

        That writes the first repeat at once. Of a gang, only one member does so.
        """
        note = truncate(message)
        event = self._series.get(pod.uid)
        if event is None or event.note != note:
            event = _new(pod, pod.scheduler_name, "Warning", "FailedScheduling", "Scheduling", note)
            self._series[pod.uid] = event
        else:
            event.count += 1
        is_news = event.count == 1 or (event.count == 2 and starts_series)
        if is_news or time.monotonic() - event.queued_at > _SERIES_WRITE_EVERY:
            self._enqueue(event)

    def forget(self, uid: str) -> None:
        self._series.pop(uid, None)

    def forget_all(self) -> None:
        """At the end of a term, since only a leader is told when a pod's wait is over."""
        self._series.clear()

    def _enqueue(self, event: _Event, on_finish: OnFinish | None = None) -> None:
        event.queued_at, namespace = time.monotonic(), event.pod.namespace
        reserve = _RESERVE if self._queued_in[namespace] < _FEW_QUEUED else 0
        if self._queued >= _QUEUE_SIZE + reserve:
            self._on_drop()
            if on_finish:
                on_finish(unanswered=False)
            return
        self._queued += 1
        self._queued_in[namespace] += 1
        self._drained.clear()
        self._queue.submit(namespace, partial(self._write_or_drop, event, on_finish))

    async def _write_or_drop(self, event: _Event, on_finish: OnFinish | None) -> None:
        handed_back = False
        try:
            await retried(self._write, event, attempts=3)
        except ApiError as error:
            handed_back = on_finish is not None and error.status == 0
            exists = error.status == 409  # by an earlier attempt, or by another replica
            if not exists and not handed_back:
                self._on_drop()
                _log.debug("Dropped an event about %s: %s", event.pod.key, error)
        if on_finish:
            on_finish(unanswered=handed_back)
        self._queued -= 1
        add_count(self._queued_in, event.pod.namespace, -1)
        if not self._queued:
            self._drained.set()

    async def _write(self, event: _Event) -> None:
        pod = event.pod
        if event.created:
            series = {"count": event.count, "lastObservedTime": micro_timestamp()}
            changes = {"series": series} if event.count > 1 else {}
            try:
                await self._writer.patch_event(pod.namespace, event.name, changes)
                return
            except ApiError as error:
                if error.status != 404:  # events expire
                    raise
        body: Object = {
            "metadata": {"name": event.name},
            "eventTime": micro_time(event.at),
            "type": event.type,
            "reason": event.reason,
            "action": event.action,
            "note": event.note,
            "reportingController": event.controller,
            "reportingInstance": f"{event.controller}-{self._instance}"[:128],
            "regarding": {
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": pod.namespace,
                "name": pod.name,
                "uid": pod.uid,
            },
        }
        if event.count > 1:
            body["series"] = {"count": event.count, "lastObservedTime": micro_time(time.time_ns())}
        await self._writer.create_event(pod.namespace, body)
        event.created = True


async def _forever() -> None:
    await asyncio.Event().wait()


def _once(pod: Pod, what: str = "") -> str:
    """The end of the name of an event that a pod has only once, whichever replica writes it."""
    return blake2b(f"{pod.uid}{what}".encode(), digest_size=8).hexdigest()


def _new(
    pod: Pod, controller: str, type: str, reason: str, action: str, note: str, suffix: str = ""
) -> _Event:
    name = f"{pod.name[:230].rstrip('.-')}.{suffix or format(time.time_ns(), 'x')}"
    return _Event(pod, controller, type, reason, action, note, time.time_ns(), name)


def truncate(note: str) -> str:
    """The API server limits a note in bytes."""
    raw = note.encode()
    if len(raw) <= _NOTE_BYTES:
        return note
    return raw[: _NOTE_BYTES - 4].decode(errors="ignore") + " ..."
