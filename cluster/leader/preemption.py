"""Evicts the victims that the engine chose. Their room is freed by the watch alone."""

import asyncio
import logging
import time
from functools import partial

from cluster.kube.client import ApiError, retried
from cluster.leader.attempt import Attempt
from cluster.leader.conditions import Conditions
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.write_queue import WriteQueue
from workers.model import Pod

_log = logging.getLogger("berth")
_SLOTS = 16
_PER_NAMESPACE = 64
_CONFLICTS_AT_MOST = 10
_WAIT_FOR_THE_WATCH = 2.0
_LOOK_EVERY = 0.01


class EvictionFailed(Exception):
    pass


class Evictor:
    def __init__(self, services: Services, conditions: Conditions, scope: Scope) -> None:
        self._writer = services.writer
        self._cache = services.cache
        self._events = services.events
        self._conditions = conditions
        self._queue = WriteQueue(scope, slots=_SLOTS, per_namespace=_PER_NAMESPACE)

    async def evict(self, attempt: Attempt, node: str, victims: tuple[Pod, ...]) -> bool:
        """False if the preemptor stopped waiting for the node first. Raises EvictionFailed."""
        preemptor, started, problem = attempt.pod, time.time(), ""
        names = ", ".join(victim.key for victim in victims)
        try:
            # The nomination goes first, so that a successor keeps the room that is being made.
            if not await self._nominate(preemptor, node):
                return False
            _log.info(
                "Preempting %s on %s for %s.",
                names,
                node,
                preemptor.key,
                extra={"trace_id": attempt.trace.id},
            )
            for victim in victims:
                evict_one = partial(self._evict_one, victim, preemptor, node)
                if error := await self._queue.submit(victim.namespace, evict_one):
                    raise EvictionFailed(f"preempting {victim.key}: {error}")
            return self._waiting(preemptor, node) is not None
        except EvictionFailed as failure:
            problem = str(failure)
            raise
        finally:
            attributes = {"k8s.node.name": node, "berth.victims": names}
            attempt.trace.span("preempt", started, time.time(), {**attributes}, error=problem)

    def _waiting(self, preemptor: Pod, node: str) -> Pod | None:
        """The preemptor as it is now, if it still waits for room on the node."""
        pending = self._cache.pending.get(preemptor.uid)
        if pending and self._conditions.nomination(preemptor.uid) == node:
            return pending[0]
        return None

    async def _nominate(self, preemptor: Pod, node: str) -> bool:
        """True once the API server has shown the preemptor alive and nominated."""
        error = None
        for _ in range(_CONFLICTS_AT_MOST):
            if (pod := self._waiting(preemptor, node)) is None:
                return False
            if pod.nominated_node == node and pod.resource_version != preemptor.resource_version:
                return True
            error = await self._queue.submit(pod.namespace, partial(self._patch, pod, node))
            if error is None:
                return True
            if not _gone(error):
                break
            await self._next_version(pod)
        raise EvictionFailed(f"nominating node {node}: {error}")

    async def _patch(self, pod: Pod, node: str) -> ApiError | None:
        status = self._conditions.due(pod) | {"nominatedNodeName": node}
        try:
            await retried(self._writer.patch_status, pod, status)
        except ApiError as error:
            return error
        return None

    async def _next_version(self, pod: Pod) -> None:
        deadline = time.monotonic() + _WAIT_FOR_THE_WATCH
        while self._cache.pod(pod.key) is pod and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_EVERY)

    async def _evict_one(self, victim: Pod, preemptor: Pod, node: str) -> ApiError | None:
        async def mark_and_delete() -> None:
            # A webhook can make either write take long, so the need is checked before each.
            if self._waiting(preemptor, node):
                await self._writer.mark_preempted(victim, preemptor.scheduler_name)
            if self._waiting(preemptor, node):
                await self._writer.delete(victim)
                self._events.preempted(victim, preemptor, node)

        try:
            await retried(mark_and_delete)
        except ApiError as error:
            return None if _gone(error) else error
        return None


def _gone(error: ApiError) -> bool:
    """A patch that names another pod's UID is refused as an attempt to change it."""
    return error.moved_on or "metadata.uid" in error.fields
