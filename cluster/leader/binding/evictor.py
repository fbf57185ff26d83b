"""Makes the writes that evict a plan's victims. Their room is freed by the watch alone."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, cast

from cluster.kube.client import ApiError, retried
from cluster.leader.reporting.conditions import Conditions, Wanted
from cluster.leader.reporting.evictions import Evictions, Preemptor
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.write_queue import WriteQueue
from cluster.observe.evictions import purpose
from workers.framework.evictions import Grounds
from workers.model import Pod

_log = logging.getLogger("berth")
_SLOTS = 16
_PER_NAMESPACE = 64
_CONFLICTS_AT_MOST = 10
_WAIT_FOR_THE_WATCH = 2.0
_LOOK_EVERY = 0.01
_PAUSES_FOR_A_BROKEN_GANG = (1, 2, 4, 8, 16, 32)  # together, longer than an API server's restart

T = TypeVar("T")


@dataclass(eq=False)
class Plan:
    preemptor: Preemptor
    """The first nominee, who may have gone by now."""
    nominees: Sequence[tuple[Pod, str]]
    """The unit's pods, each with its node."""
    victims: Sequence[Pod]
    grounds: Mapping[str, Grounds]
    """By UID."""
    evicted: list[Pod] = field(default_factory=list)
    """The victims that have been deleted so far."""
    over: bool = False
    """A nominee has left, or has another plan. This is final, so an untouched gang stays whole."""
    broken: set[Hashable] = field(default_factory=set)
    """The gangs that may have lost a member. The rest of one is of no use to anyone."""

    def grounds_of(self, victim: Pod) -> Grounds:
        return self.grounds.get(victim.uid, Grounds())


class EvictionFailed(Exception):
    pass


def gang_of(pod: Pod) -> Hashable:
    """A pod outside any gang is one by itself."""
    return (pod.membership.kind, pod.membership.key) if pod.membership else pod.uid


class Evictor:
    def __init__(self, services: Services, conditions: Conditions, scope: Scope) -> None:
        self._writer = services.writer
        self._cache = services.cache
        self._evictions = Evictions(services)
        self._conditions = conditions
        self._queue = WriteQueue(scope, slots=_SLOTS, per_namespace=_PER_NAMESPACE)

    def is_wanted(self, plan: Plan) -> bool:
        """A unit's hold ends whole, so one nominee speaks for all."""
        plan.over = plan.over or self._waiting(*plan.nominees[0]) is None
        return not plan.over

    def node_of(self, victim: Pod) -> str:
        return victim.node_name or self._cache.engine.state.pods.reserved.get(victim.uid, "no node")

    def adopt(self, plan: Plan) -> None:
        """An earlier leader has nominated its pods, and may have begun on any of its gangs."""
        plan.broken.update(gang_of(victim) for victim in plan.victims if victim.membership)
        for pod, node in plan.nominees:
            self._conditions.note(pod.uid, Wanted(nominated_node=node))

    async def nominate(self, plan: Plan) -> bool:
        """False if a nominee stopped waiting for its node first. Raises EvictionFailed."""
        return all(await _all_of(self._nominate(pod, node) for pod, node in plan.nominees))

    async def see_nominations(self, plan: Plan) -> None:
        """Until the watch shows them. The log's watermark then makes a successor see them too."""
        deadline = time.monotonic() + _WAIT_FOR_THE_WATCH
        for pod, node in plan.nominees:
            await _until(partial(self._shows_nomination, pod, node), deadline)

    async def evict(self, plan: Plan, victims: Iterable[Pod]) -> None:
        """Tries each of them, and then raises EvictionFailed for the first that failed."""
        await _all_of(self._preempt(victim, plan) for victim in victims)

    async def finish_broken_gangs(self, plan: Plan, victims: Sequence[Pod]) -> None:
        """After a failure. It is no longer for the preemptor's sake, who gets another attempt."""
        problem = None
        for pause in _PAUSES_FOR_A_BROKEN_GANG:
            left = [pod for pod in victims if gang_of(pod) in plan.broken and self._runs(pod)]
            if not left:
                return
            await asyncio.sleep(pause)
            try:
                await self.evict(plan, left)
                return
            except EvictionFailed as failure:
                problem = failure
        _log.error("Leaving the rest of an evicted gang running: %s", problem)

    async def roll_back(self, members: Sequence[Pod], grounds: Callable[[Pod], Grounds]) -> None:
        """Delete the bound members of a group. The caller tries again for any that remain."""

        async def delete(member: Pod) -> None:
            if error := await self._remove(member, grounds(member), None, lambda: True):
                _log.warning("Cannot delete %s: %s", member.key, error)

        await _all_of(self._queue.submit(pod.namespace, partial(delete, pod)) for pod in members)
        await asyncio.sleep(_WAIT_FOR_THE_WATCH)

    def _waiting(self, preemptor: Pod, node: str) -> Pod | None:
        """The preemptor as it is now, if it still waits for room on the node."""
        pending = self._cache.pending.get(preemptor.uid)
        if pending and self._conditions.nomination(preemptor.uid) == node:
            return pending[0]
        return None

    def _shows_nomination(self, preemptor: Pod, node: str) -> bool:
        pod = self._waiting(preemptor, node)
        return pod is None or pod.nominated_node == node

    def _runs(self, victim: Pod) -> bool:
        pod = self._cache.pod(victim.key)
        return pod is not None and pod.uid == victim.uid and not pod.terminating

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
            await _until(partial(self._has_changed, pod), time.monotonic() + _WAIT_FOR_THE_WATCH)
        raise EvictionFailed(f"nominating node {node}: {error}")

    def _has_changed(self, pod: Pod) -> bool:
        return self._cache.pod(pod.key) is not pod

    async def _patch(self, pod: Pod, node: str) -> ApiError | None:
        status = self._conditions.due(pod) | {"nominatedNodeName": node}
        try:
            await retried(self._writer.patch_status, pod, status)
        except ApiError as error:
            return error
        return None

    async def _preempt(self, victim: Pod, plan: Plan) -> None:
        def must_go() -> bool:
            return gang_of(victim) in plan.broken or self.is_wanted(plan)

        remove = partial(self._remove, victim, plan.grounds_of(victim), plan, must_go)
        if error := await self._queue.submit(victim.namespace, remove):
            raise _failure(victim, plan.preemptor.namespace, error)

    async def _remove(
        self, victim: Pod, grounds: Grounds, plan: Plan | None, must_go: Callable[[], bool]
    ) -> ApiError | None:
        """Mark the victim, delete it, and report that."""
        scheduler_name = plan.preemptor.scheduler_name if plan else victim.scheduler_name
        node, why = self.node_of(victim), purpose(grounds.cause, grounds.facts)
        deleted = unanswered = False

        async def mark_and_delete() -> None:
            nonlocal deleted, unanswered
            # A webhook can make either write take long, so the need is checked before each.
            if self._runs(victim) and must_go():
                await self._writer.mark_preempted(victim, scheduler_name, why)
            if self._runs(victim) and must_go():
                if plan and victim.membership:
                    plan.broken.add(gang_of(victim))
                try:
                    await self._writer.delete(victim)
                except ApiError as error:
                    unanswered = unanswered or error.in_doubt
                    raise
                deleted = True

        failure, gone = None, False
        try:
            await retried(mark_and_delete)
        except ApiError as error:
            gone = _gone(error)
            failure = None if gone else error
        # A deletion can take effect and lose its answer, and its repeat then finds nothing to do.
        if deleted or (unanswered and (gone or not self._runs(victim))):
            self._evictions.report(victim, node, grounds, plan.preemptor if plan else None)
            if plan:
                plan.evicted.append(victim)
        return failure


def _failure(victim: Pod, readers_namespace: str, error: ApiError) -> EvictionFailed:
    """It becomes the preemptor's message, and the server's words may name the victim too."""
    if victim.namespace == readers_namespace:
        return EvictionFailed(f"preempting {victim.key}: {error}")
    _log.warning("Cannot preempt %s: %s", victim.key, error)
    answer = f"answered {error.status}" if error.status else "did not answer"
    return EvictionFailed(
        f"preempting a pod of another namespace: the API server {answer}; Berth's log has the rest"
    )


async def _until(condition: Callable[[], bool], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_LOOK_EVERY)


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
