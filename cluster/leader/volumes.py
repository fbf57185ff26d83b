"""Pods that have a node and wait for their volumes there.

Their room is held in memory only, outside the commit log: no bind is on its way, so a successor
can safely decide afresh. Each is checked again and committed once its claims are bound.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from cluster.kube.client import ApiError, retried
from cluster.kube.writes import Writer, volume_patch
from cluster.leader.attempt import Attempt
from cluster.leader.cache import Cache
from cluster.leader.scope import Scope
from cluster.leader.write_queue import WriteQueue
from workers.engine import Placed

_CHECK_EVERY = 0.1
_SLOTS = 16
_PER_NAMESPACE = 64


@dataclass(slots=True)
class Wait:
    attempt: Attempt
    placed: Placed
    deadline: float
    error: str = ""


class VolumeWaits:
    def __init__(self, writer: Writer, cache: Cache, scope: Scope) -> None:
        self.waits: dict[str, Wait] = {}
        self._writer = writer
        self._cache = cache
        self._queue = WriteQueue(scope, slots=_SLOTS, per_namespace=_PER_NAMESPACE)
        self._checked_at = 0.0

    def check_in(self) -> float:
        """Seconds until `finished` looks again."""
        return self._checked_at + _CHECK_EVERY - time.monotonic() if self.waits else float("inf")

    def begin(self, attempt: Attempt, placed: Placed, timeout: float) -> None:
        wait = self.waits[attempt.pod.uid] = Wait(attempt, placed, time.monotonic() + timeout)
        self._queue.submit(attempt.pod.namespace, partial(self._write, wait))

    def finished(self, may_bind_in: Callable[[str], bool]) -> Iterator[Wait]:
        """Waits that are over, with an error or with the pod, as it is now, still fitting."""
        if self.check_in() > 0:
            return
        self._checked_at = now = time.monotonic()
        for uid, wait in list(self.waits.items()):
            progress = self._cache.engine.volume_progress(uid)
            problem = wait.error or progress.error
            if not problem and progress.bound:
                if not may_bind_in(wait.attempt.pod.namespace):
                    continue
                problem = self._recheck(wait)
            elif not problem:
                if now < wait.deadline:
                    continue
                problem = "timed out waiting for the claims to be bound"
            if problem:
                wait.error = f'running PreBind plugin "VolumeBinding": binding volumes: {problem}'
            del self.waits[uid]
            attempt = wait.attempt
            began, attempt.decided = attempt.decided, time.time()
            attempt.trace.span("bind volumes", began, attempt.decided, error=wait.error)
            yield wait

    def _recheck(self, wait: Wait) -> str:
        engine, uid = self._cache.engine, wait.attempt.pod.uid
        pod, _ = self._cache.pending[uid]
        if pod is not wait.attempt.pod:
            wait.attempt.pod = pod
            engine.release(uid)
            engine.reserve(pod, wait.placed.node)
        return engine.recheck(uid) or ""

    async def _write(self, wait: Wait) -> None:
        try:
            for write in wait.placed.volume_writes:
                if self.waits.get(wait.attempt.pod.uid) is wait:  # its turn may have come late
                    await retried(self._writer.patch, volume_patch(write))
        except ApiError as error:
            wait.error = str(error)
