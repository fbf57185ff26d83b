"""Pods that have a node and wait for their volumes there.

Their room is held in memory only, outside the commit log: no bind is on its way, so a successor
can safely decide afresh. Each is checked again and committed once its claims are bound.
"""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass

from cluster.kube import writes
from cluster.kube.client import ApiClient, ApiError, retried
from cluster.leader.attempt import Attempt
from cluster.leader.cache import Cache
from cluster.leader.scope import Scope
from workers.engine import Placed

_CHECK_EVERY = 0.1
_WRITES_AT_ONCE = 16


@dataclass(slots=True)
class Wait:
    attempt: Attempt
    placed: Placed
    deadline: float
    error: str = ""


class VolumeWaits:
    def __init__(self, client: ApiClient, cache: Cache, scope: Scope) -> None:
        self.waits: dict[str, Wait] = {}
        self._client = client
        self._cache = cache
        self._scope = scope
        self._slots = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._checked_at = 0.0

    def check_in(self) -> float:
        """Seconds until `finished` looks again."""
        return self._checked_at + _CHECK_EVERY - time.monotonic() if self.waits else float("inf")

    def begin(self, attempt: Attempt, placed: Placed, timeout: float) -> None:
        wait = self.waits[attempt.pod.uid] = Wait(attempt, placed, time.monotonic() + timeout)
        self._scope.create_task(self._write(wait))

    def finished(self) -> Iterator[Wait]:
        """Waits that are over, with an error or with the pod, as it is now, still fitting."""
        if self.check_in() > 0:
            return
        self._checked_at = now = time.monotonic()
        for uid, wait in list(self.waits.items()):
            progress = self._cache.engine.volume_progress(uid)
            problem = wait.error or progress.error
            if not problem and progress.bound:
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
        async with self._slots:
            try:
                for write in wait.placed.volume_writes:
                    await retried(writes.write_volume, self._client, write)
            except ApiError as error:
                wait.error = str(error)
