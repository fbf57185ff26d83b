"""Kubernetes events, written from a bounded queue so that they never hold up a bind."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import LRUCache

from cluster.kube.client import ApiError, Object, retried
from cluster.kube.writes import Writer, micro_timestamp
from workers.model import Pod

_log = logging.getLogger("berth")
_QUEUE_SIZE = 50_000
_WRITERS = 8
_NOTE_BYTES = 1024
_SERIES_KEPT = 10_000
_SERIES_WRITE_EVERY = 60.0


@dataclass(slots=True)
class _Event:
    pod: Pod
    controller: str
    type: str
    reason: str
    action: str
    note: str
    at: str
    name: str
    count: int = 1
    queued_at: float = 0.0
    created: bool = False


class EventRecorder:
    def __init__(self, writer: Writer, instance: str, on_drop: Callable[[], None]) -> None:
        self._writer = writer
        self._instance = instance
        self._on_drop = on_drop
        self._queue: asyncio.Queue[_Event] = asyncio.Queue(_QUEUE_SIZE)
        # The last failure, by pod UID.
        self._series: LRUCache[str, _Event] = LRUCache(_SERIES_KEPT)

    async def run(self) -> None:
        await asyncio.gather(*(self._write_queued() for _ in range(_WRITERS)))

    async def drain(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._queue.join(), timeout)

    def scheduled(self, pod: Pod, node: str) -> None:
        note = f"Successfully assigned {pod.key} to {node}"
        self._enqueue(_new(pod, pod.scheduler_name, "Normal", "Scheduled", "Binding", note))

    def preempted(self, victim: Pod, preemptor: Pod, node: str) -> None:
        note = f"Preempted by pod {preemptor.uid} on node {node}"
        event = _new(victim, preemptor.scheduler_name, "Normal", "Preempted", "Preempting", note)
        self._enqueue(event)

    def rolled_back(self, pod: Pod, why: str) -> None:
        event = _new(pod, pod.scheduler_name, "Warning", "RolledBack", "Preempting", truncate(why))
        self._enqueue(event)

    def warn(self, pod: Pod, note: str) -> None:
        event = _new(pod, pod.scheduler_name, "Warning", "Ignored", "Scheduling", truncate(note))
        self._enqueue(event)

    def waiting(self, pod: Pod, note: str) -> None:
        event = _new(pod, pod.scheduler_name, "Warning", "WaitingToBind", "Binding", truncate(note))
        self._enqueue(event)

    def failed(self, pod: Pod, message: str) -> None:
        """A repeat of the pod's last failure is counted on that event, as client-go does."""
        note = truncate(message)
        event = self._series.get(pod.uid)
        if event is None or event.note != note:
            event = _new(pod, pod.scheduler_name, "Warning", "FailedScheduling", "Scheduling", note)
            self._series[pod.uid] = event
        else:
            event.count += 1
        if event.count <= 2 or time.monotonic() - event.queued_at > _SERIES_WRITE_EVERY:
            self._enqueue(event)

    def forget(self, uid: str) -> None:
        self._series.pop(uid, None)

    def _enqueue(self, event: _Event) -> None:
        event.queued_at = time.monotonic()
        try:
            self._queue.put_nowait(event)
        except asyncio.QueueFull:
            self._on_drop()

    async def _write_queued(self) -> None:
        while True:
            event = await self._queue.get()
            try:
                await retried(self._write, event, attempts=3)
            except ApiError as error:
                if error.status != 409:  # an earlier attempt created it
                    self._on_drop()
                    _log.debug("Dropped an event about %s: %s", event.pod.key, error)
            self._queue.task_done()

    async def _write(self, event: _Event) -> None:
        pod = event.pod
        series: Object = {}
        if event.count > 1:
            series = {"series": {"count": event.count, "lastObservedTime": micro_timestamp()}}
        if event.created:
            try:
                await self._writer.patch_event(pod.namespace, event.name, series)
                return
            except ApiError as error:
                if error.status != 404:  # events expire
                    raise
        body = {
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"name": event.name},
            "eventTime": event.at,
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
        await self._writer.create_event(pod.namespace, body | series)
        event.created = True


def _new(pod: Pod, controller: str, type: str, reason: str, action: str, note: str) -> _Event:
    name = f"{pod.name[:230].rstrip('.-')}.{time.time_ns():x}"
    return _Event(pod, controller, type, reason, action, note, micro_timestamp(), name)


def truncate(note: str) -> str:
    """The API server limits a note in bytes."""
    raw = note.encode()
    if len(raw) <= _NOTE_BYTES:
        return note
    return raw[: _NOTE_BYTES - 4].decode(errors="ignore") + " ..."
