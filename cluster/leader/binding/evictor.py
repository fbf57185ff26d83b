"""Evicts the victims that the engine chose. Their room is freed by the watch alone."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar, cast

from cluster.kube.client import ApiError, retried
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.reporting.conditions import Conditions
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
_VICTIMS_NAMED = 64

T = TypeVar("T")
Nominee = tuple[Attempt, str]
"""A preemptor's attempt, and the node that it is nominated to."""


class EvictionFailed(Exception):
    pass


class Evictor:
    def __init__(self, services: Services, conditions: Conditions, scope: Scope) -> None:
        self._writer = services.writer
        self._cache = services.cache
        self._events = services.events
        self._conditions = conditions
        self._queue = WriteQueue(scope, slots=_SLOTS, per_namespace=_PER_NAMESPACE)

    async def evict(self, nominees: Sequence[Nominee], victims: Sequence[Pod]) -> bool:
        """False if a nominee stopped waiting for its node first. Raises EvictionFailed."""
        (attempt, node), started, problem = nominees[0], time.time(), ""
        names = ", ".join(victim.key for victim in victims[:_VICTIMS_NAMED])

        def wanted() -> bool:
            return all(self._waiting(each.pod, its_node) for each, its_node in nominees)

        try:
            # The nominations go first, so that a successor keeps the room that is being made.
            nominating = (self._nominate(each.pod, its_node) for each, its_node in nominees)
            if not all(await _all_of(nominating)):
                return False
            _log.info(
                "Preempting %s on %s for %s.",
                names,
                node,
                attempt.pod.key,
                extra={"trace_id": attempt.trace.id},
            )
            evicting = (self._preempt(victim, attempt.pod, node, wanted) for victim in victims)
            await _all_of(evicting)
            return wanted()
        except EvictionFailed as failure:
            problem = str(failure)
            raise
        finally:
            attributes = {"k8s.node.name": node, "berth.victims": names}
            attempt.trace.span("preempt", started, time.time(), {**attributes}, error=problem)

    async def roll_back(self, members: Sequence[Pod], why: str) -> None:
        """Delete the bound members of a group. The caller tries again for any that remain."""

        async def delete(member: Pod) -> None:
            try:
                await retried(self._writer.mark_preempted, member, member.scheduler_name, why)
                await retried(self._writer.delete, member)
            except ApiError as error:
                if not _gone(error):
                    _log.warning("Cannot delete %s: %s", member.key, error)
            else:
                self._events.rolled_back(member, why)

        await _all_of(self._queue.submit(pod.namespace, partial(delete, pod)) for pod in members)
        await asyncio.sleep(_WAIT_FOR_THE_WATCH)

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

    async def _preempt(
        self, victim: Pod, preemptor: Pod, node: str, wanted: Callable[[], bool]
    ) -> None:
        async def mark_and_delete() -> None:
            # A webhook can make either write take long, so the need is checked before each. Once
            # a gang has lost a member, though, the rest of it is of no use to anyone.
            if victim.membership or wanted():
                await self._writer.mark_preempted(victim, preemptor.scheduler_name)
            if victim.membership or wanted():
                await self._writer.delete(victim)
                self._events.preempted(victim, preemptor, victim.node_name or node)

        async def write() -> ApiError | None:
            try:
                await retried(mark_and_delete)
            except ApiError as error:
                return None if _gone(error) else error
            return None

        if error := await self._queue.submit(victim.namespace, write):
            raise EvictionFailed(f"preempting {victim.key}: {error}")


async def _all_of(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Lets every job end before it raises the first one's failure."""
    results = await asyncio.gather(*jobs, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast("list[T]", results)


def _gone(error: ApiError) -> bool:
    """A patch that names another pod's UID is refused as an attempt to change it."""
    return error.moved_on or "metadata.uid" in error.fields
