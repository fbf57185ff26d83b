"""Keeps each waiting pod's PodScheduled condition and nomination as the last attempt left them.

Level-triggered: what is wanted is compared with the pod whenever either changes, so a patch that
is refused, lost or overtaken is simply made again.
"""

import asyncio
import contextlib
import logging
from typing import NamedTuple

from cluster.kube import writes
from cluster.kube.client import ApiClient, ApiError, Object, retried
from cluster.leader.cache import Cache
from workers.model import Pod

_log = logging.getLogger("berth")
_WRITERS = 8
_AGAIN_AFTER = 5.0


class Wanted(NamedTuple):
    reason: str = ""  # none leaves the condition alone
    message: str = ""
    nominated_node: str | None = None  # None leaves it alone


def status_patch(pod: Pod, wanted: Wanted, now: str) -> Object:
    """Empty if the pod is already as wanted."""
    status: Object = {}
    old = pod.scheduled_condition
    unscheduled = old if old and old.status == "False" else None
    shown = unscheduled and (unscheduled.reason, unscheduled.message)
    # Servers before 1.34 drop observedGeneration.
    outdated = unscheduled and 0 < unscheduled.observed_generation != pod.generation
    if wanted.reason and (shown != (wanted.reason, wanted.message) or outdated):
        status["conditions"] = [
            {
                "type": "PodScheduled",
                "status": "False",
                "reason": wanted.reason,
                "message": wanted.message,
                "observedGeneration": pod.generation,
                "lastTransitionTime": (unscheduled and unscheduled.last_transition) or now,
            }
        ]
    if wanted.nominated_node not in (None, pod.nominated_node):
        status["nominatedNodeName"] = wanted.nominated_node or None
    return status


class Conditions:
    def __init__(self, client: ApiClient, cache: Cache) -> None:
        self._client = client
        self._cache = cache
        self._wanted: dict[str, Wanted] = {}
        self._queue: asyncio.Queue[str] = asyncio.Queue()
        self._queued: set[str] = set()

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(_WRITERS)))

    def want(self, uid: str, wanted: Wanted) -> None:
        old = self._wanted.get(uid, Wanted())
        if wanted.nominated_node is None:
            wanted = wanted._replace(nominated_node=old.nominated_node)
        if not wanted.reason:
            wanted = wanted._replace(reason=old.reason, message=old.message)
        self._wanted[uid] = wanted
        self.check(uid)

    def check(self, uid: str) -> None:
        if uid in self._wanted and uid not in self._queued:
            self._queued.add(uid)
            self._queue.put_nowait(uid)

    def forget(self, uid: str) -> None:
        self._wanted.pop(uid, None)

    async def write(self, uid: str) -> None:
        """Now, ahead of the queue."""
        with contextlib.suppress(ApiError):
            await retried(self._patch, uid)

    async def _work(self) -> None:
        while True:
            uid = await self._queue.get()
            self._queued.discard(uid)
            try:
                await retried(self._patch, uid)
            except ApiError as error:
                if not error.moved_on:  # otherwise the watch is about to bring the pod again
                    _log.warning("Cannot update a pending pod's status: %s", error)
                    asyncio.get_running_loop().call_later(_AGAIN_AFTER, self.check, uid)

    async def _patch(self, uid: str) -> None:
        wanted, pending = self._wanted.get(uid), self._cache.pending.get(uid)
        if wanted and pending and (status := status_patch(pending[0], wanted, writes.timestamp())):
            await writes.patch_status(self._client, pending[0], status)
