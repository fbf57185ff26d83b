"""Runs writes of one kind a few at a time, so that no namespace's writes wait for another's.

An admission webhook can hold each write of a namespace for 30 s. So namespaces take turns, and a
write that proves slow gives its slot to the next and counts only against its own namespace. It
still holds a seat at the API server, so the slow namespaces share what one of them alone may have.
A wait for Berth's own rate limit says nothing of a namespace, so it does not count as slow.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from cluster.kube.client import while_throttled
from cluster.leader.scope import Scope
from workers.state.containers import add_count

T = TypeVar("T")
SLOW_AFTER = 0.25  # well within the second by which one pod may delay others
# A slow write keeps its connection, so the next needs a new one. Many TLS handshakes at once would
# hold the event loop up, and with it the Lease, so slow writes leave their slots one by one.
_LEAVE_EVERY = 0.008


@dataclass(slots=True, eq=False)
class _Job:
    namespace: str
    write: Callable[[], Awaitable[Any]]
    on_slow: Callable[[], None] | None
    result: asyncio.Future[Any]
    ended: bool = False


class WriteQueue:
    def __init__(self, scope: Scope, *, slots: int, per_namespace: int) -> None:
        self._scope = scope
        self._slots = slots
        self._per_namespace = per_namespace
        self._waiting: dict[str, deque[_Job]] = {}  # by namespace, in the order of their turns
        self._running: Counter[str] = Counter()  # by namespace, slow ones included
        # By namespace, the slow writes that still run. After the last of them, the namespace stays
        # until one of its writes is quick, or none is waiting.
        self._slow: dict[str, set[_Job]] = {}
        self._in_slots: set[_Job] = set()
        # When each running write will be slow, soonest first. One timer serves them all.
        self._slow_at: dict[_Job, float] = {}
        self._timing = False
        self._leaving: deque[_Job] = deque()  # slow, and yet to give their slots up
        self._pauses = 0

    @property
    def busy(self) -> bool:
        return len(self._in_slots) >= self._slots

    def submit(
        self,
        namespace: str,
        write: Callable[[], Awaitable[T]],
        on_slow: Callable[[], None] | None = None,
    ) -> asyncio.Future[T]:
        """The result need not be awaited. `write` handles its own errors, or they end the scope."""
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(namespace, deque()).append(_Job(namespace, write, on_slow, result))
        self._start_next()
        return result

    def pause(self, seconds: float) -> None:
        """Start no write for so long."""
        self._pauses += 1
        asyncio.get_running_loop().call_later(seconds, self._end_pause)

    def _end_pause(self) -> None:
        self._pauses -= 1
        self._start_next()

    def _start_next(self) -> None:
        while job := self._take_next():
            self._scope.create_task(self._work(job))

    def _take_next(self) -> _Job | None:
        if self._pauses or self.busy or (namespace := self._whose_turn()) is None:
            return None
        jobs = self._waiting.pop(namespace)
        job = jobs.popleft()
        if jobs:
            self._waiting[namespace] = jobs
        self._in_slots.add(job)
        self._running[namespace] += 1
        return job

    def _whose_turn(self) -> str | None:
        share = max(1, self._per_namespace // (len(self._slow) or 1))
        for namespace in self._waiting:
            most = share if namespace in self._slow else self._per_namespace
            if self._running[namespace] < most:
                return namespace
        return None

    async def _work(self, job: _Job | None) -> None:
        """A write that ends makes room for one more at most, which then needs no new task."""
        while job:
            await self._run(job)
            if job := self._take_next():
                await asyncio.sleep(0)  # a write may have had no reason to yield

    async def _run(self, job: _Job) -> None:
        while_throttled.set(partial(self._untimed, job))
        self._start_timing(job)
        try:
            result = await job.write()
        finally:
            job.ended = True
            self._slow_at.pop(job, None)
        if not job.result.cancelled():
            job.result.set_result(result)
        self._in_slots.discard(job)
        add_count(self._running, job.namespace, -1)
        if job.namespace in self._slow:
            self._ended_among_slow(job)

    def _start_timing(self, job: _Job) -> None:
        self._slow_at[job] = time.monotonic() + SLOW_AFTER
        if not self._timing:
            self._find_slow()

    @contextmanager
    def _untimed(self, job: _Job) -> Iterator[None]:
        """A task that the write has started comes here too, and may outlast it."""
        was_timed = self._slow_at.pop(job, None) is not None
        yield
        if was_timed and not job.ended:
            self._start_timing(job)

    def _ended_among_slow(self, job: _Job) -> None:
        namespace, slow = job.namespace, self._slow[job.namespace]
        was_quick = job not in slow
        slow.discard(job)
        if not slow and (was_quick or namespace not in self._waiting):
            del self._slow[namespace]
            self._start_next()  # the others' shares have grown

    def _find_slow(self) -> None:
        now, self._timing = time.monotonic(), False
        for job, slow_at in list(self._slow_at.items()):
            if slow_at > now:
                self._timing = True
                asyncio.get_running_loop().call_later(slow_at - now, self._find_slow)
                return
            del self._slow_at[job]
            self._proved_slow(job)

    def _proved_slow(self, job: _Job) -> None:
        self._slow.setdefault(job.namespace, set()).add(job)
        if job.on_slow:
            job.on_slow()
        self._leaving.append(job)
        if len(self._leaving) == 1:
            asyncio.get_running_loop().call_later(_LEAVE_EVERY, self._free_a_slot)

    def _free_a_slot(self) -> None:
        self._in_slots.discard(self._leaving.popleft())
        if self._leaving:
            asyncio.get_running_loop().call_later(_LEAVE_EVERY, self._free_a_slot)
        self._start_next()
