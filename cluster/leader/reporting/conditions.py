"""Keeps each waiting pod's PodScheduled condition and nomination as the last attempt left them.

Level-triggered: what is wanted is compared with the pod whenever either changes, so a patch that
is refused, lost or overtaken is simply made again.
"""

import asyncio
import logging
from functools import partial
from typing import NamedTuple

from cluster.kube.client import ApiError, Object, retried
from cluster.kube.writes import timestamp
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.write_queue import WriteQueue
from workers.model import Pod

_log = logging.getLogger("berth")
_SLOTS = 8
_PER_NAMESPACE = 32
_FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 60.0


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
    def __init__(self, services: Services, scope: Scope) -> None:
        self._writer = services.writer
        self._cache = services.cache
        self._wanted: dict[str, Wanted] = {}
        self._queue = WriteQueue(scope, slots=_SLOTS, per_namespace=_PER_NAMESPACE)
        self._queued: set[str] = set()  # or sitting out a pause
        self._pauses: dict[str, float] = {}  # for the pods whose last patch failed

    def want(self, uid: str, wanted: Wanted) -> None:
        self.note(uid, wanted)
        self.check(uid)

    def note(self, uid: str, wanted: Wanted) -> None:
        """As `want`, for a caller that writes what is `due` itself."""
        old = self._wanted.get(uid, Wanted())
        if wanted.nominated_node is None:
            wanted = wanted._replace(nominated_node=old.nominated_node)
        if not wanted.reason:
            wanted = wanted._replace(reason=old.reason, message=old.message)
        self._wanted[uid] = wanted

    def nomination(self, uid: str) -> str | None:
        return self._wanted.get(uid, Wanted()).nominated_node

    def due(self, pod: Pod) -> Object:
        """What must change in the pod's status."""
        return status_patch(pod, self._wanted.get(pod.uid, Wanted()), timestamp())

    def check(self, uid: str) -> None:
        if uid not in self._wanted or uid in self._queued:
            return
        if pod := self._cache.unplaced(uid):
            self._queued.add(uid)
            self._queue.submit(pod.namespace, partial(self._write, uid, pod.key))

    def forget(self, uid: str) -> None:
        self._wanted.pop(uid, None)
        self._pauses.pop(uid, None)

    async def _write(self, uid: str, key: str) -> None:
        self._queued.discard(uid)
        try:
            await retried(self._patch, uid)
        except ApiError as error:
            # A pod that has moved on is about to come again through the watch.
            if not error.moved_on and uid in self._wanted:
                _log.warning("Cannot update the status of %s: %s", key, error)
                self._pause(uid)
        else:
            self._pauses.pop(uid, None)

    async def _patch(self, uid: str) -> None:
        if (pod := self._cache.unplaced(uid)) and (status := self.due(pod)):
            await self._writer.patch_status(pod, status)

    def _pause(self, uid: str) -> None:
        def check_again() -> None:
            self._queued.discard(uid)
            self.check(uid)

        pause = self._pauses.get(uid, _FIRST_PAUSE)
        self._pauses[uid] = min(2 * pause, _LONGEST_PAUSE)
        self._queued.add(uid)
        asyncio.get_running_loop().call_later(pause, check_again)
