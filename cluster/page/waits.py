"""What pods wait for, from a replica's objects and the leader's decisions in Redis."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping

import redis.asyncio

from cluster.coordination.queues import RecordedDecision
from cluster.coordination.view import RedisView
from cluster.explain.waiting import GangWaits, Lookup, Waiting, waiting_of
from workers.model import Pod
from workers.redis.keys import Keys

_log = logging.getLogger("berth")
_LIFETIME = 2.0


class Waits:
    def __init__(self, find: Lookup, client: redis.asyncio.Redis, keys: Keys) -> None:
        self._find, self._view = find, RedisView(client, keys)
        self._held: Mapping[str, RecordedDecision] = {}
        self._gangs = GangWaits()
        self._reading = asyncio.Lock()
        self._read_at = -_LIFETIME

    async def refresh(self, pending: Callable[[], Iterable[Pod]]) -> None:
        """However many viewers there are, Redis is asked once in a while."""
        async with self._reading:
            if time.monotonic() - self._read_at > _LIFETIME:
                try:
                    self._held = await self._view.holding_room()
                except redis.RedisError as error:
                    # The page's banner reports the outage, and the claims still tell of waits.
                    _log.debug("The status page cannot read the leader's decisions: %s", error)
                    self._held = {}
                held = (pod for pod in pending() if pod.uid in self._held) if self._held else ()
                self._gangs = GangWaits((pod, self._own(pod)) for pod in held if pod.membership)
                self._read_at = time.monotonic()

    def of(self, pod: Pod) -> Waiting | None:
        return self._gangs.explained(pod, self._own(pod))

    def _own(self, pod: Pod) -> Waiting | None:
        decision = self._held.get(pod.uid)
        if not (decision or pod.spec.volumes):
            return None
        return waiting_of(pod, self._find, decision.node if decision else "", decision)

    def holding_room_on(self, node: str, pods: Iterable[Pod]) -> dict[str, Waiting]:
        """By key. Without a decision, a claim that was given this node is taken as the sign."""
        found = {}
        for pod in pods:
            decision = self._held.get(pod.uid)
            may_be_there = decision.node == node if decision else not self._held
            if may_be_there and (waiting := self.of(pod)) and waiting.node == node:
                found[pod.key] = waiting
        return found
