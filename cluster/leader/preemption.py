"""Evicts the victims that the engine chose. Their room is freed by the watch alone."""

import asyncio
import logging
import time

from cluster.kube import writes
from cluster.kube.client import ApiClient, ApiError, retried
from cluster.kube.events import EventRecorder
from cluster.leader.attempt import Attempt
from cluster.leader.conditions import Conditions
from workers.model import Pod

_log = logging.getLogger("berth")
_AT_ONCE = 16


class Evictor:
    def __init__(self, client: ApiClient, conditions: Conditions, events: EventRecorder) -> None:
        self._client = client
        self._conditions = conditions
        self._events = events
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def evict(self, attempt: Attempt, node: str, victims: tuple[Pod, ...]) -> str:
        """Returns what went wrong, if anything."""
        preemptor, started, problem = attempt.pod, time.time(), ""
        names = ", ".join(victim.key for victim in victims)
        async with self._slots:
            # The nomination goes first, so that a successor keeps the room that is being made.
            await self._conditions.write(preemptor.uid)
            _log.info(
                "Preempting %s on %s for %s.",
                *(names, node, preemptor.key),
                extra={"trace_id": attempt.trace.id},
            )
            for victim in victims:
                try:
                    await retried(self._evict, victim, preemptor.scheduler_name)
                except ApiError as error:
                    if not _gone(error):
                        problem = f"preempting {victim.key}: {error}"
                        break
                else:
                    self._events.preempted(victim, preemptor, node)
        attributes = {"k8s.node.name": node, "berth.victims": names}
        attempt.trace.span("preempt", started, time.time(), {**attributes}, error=problem)
        return problem

    async def _evict(self, victim: Pod, scheduler_name: str) -> None:
        await writes.mark_preempted(self._client, victim, scheduler_name)
        await writes.delete(self._client, victim)


def _gone(error: ApiError) -> bool:
    """A patch that names another pod's UID is refused as an attempt to change it."""
    return error.moved_on or (error.status == 422 and "metadata.uid" in str(error))
