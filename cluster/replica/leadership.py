"""Begins and ends this replica's terms, as the lock and the Lease decide.

The lock's election has a thread, which a Redis that does not answer can hold up for seconds. So
the Lease's election runs on the loop, and no change of role waits for that thread.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable
from functools import partial

from cluster.coordination.commit_log import CannotLead, Unconfirmed
from cluster.coordination.election import LOCK_GONE, Change
from cluster.coordination.elector import Elector
from cluster.coordination.lease_election import ASKED_TO_STEP_DOWN, LeaseElection
from cluster.coordination.view import ReplicaEntry, leader_in
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.observe.health import Health

_log = logging.getLogger("berth")
_STOP_WITHIN = 1.0
# A takeover's requests go one after another, and each would queue behind a backlog of events.
_EVENTS_YIELD_FOR = 0.25


class Leadership:
    def __init__(
        self, services: Services, health: Health, scope: Scope, on_change: Callable[[Change], None]
    ) -> None:
        settings, loop = services.settings, asyncio.get_running_loop()
        candidate = f"{settings.id}/{secrets.token_hex(8)}"

        def on_the_loop(call: Callable[..., None], *arguments: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(call, *arguments)

        self.elector = Elector(
            address=settings.redis,
            keys=services.keys,
            candidate=candidate,
            ttl=settings.lock_ttl,
            outage=services.redis_outage,
            unfit=health.unfit,
            on_change=partial(on_the_loop, self._apply),
            vetoed=lambda: bool(health.redis_veto),
            holder_lives=lambda: self.lease.holder_lives,
            on_new_holder=partial(on_the_loop, services.events.pause, _EVENTS_YIELD_FOR),
        )
        self.lease: LeaseElection = LeaseElection(
            self.elector.election, candidate, settings.lock_ttl, time.monotonic
        )
        self._services, self._health, self._scope = services, health, scope
        self._on_change = on_change
        self._release: asyncio.Task[None] | None = None
        self._stopping = False
        services.lease.on_seen = self.lease.observe
        services.lock_renewed_at = self._lock_renewed_at

    @property
    def leader(self) -> ReplicaEntry | None:
        """As the Lease describes it, while it is being renewed."""
        return leader_in(self.lease.stored) if self.lease.is_held else None

    def step(self, pods_waited: float) -> None:
        unfit = self._health.unfit_alone()
        if self._health.redis_veto and not (self.lease.token or self._services.redis_outage.cause):
            unfit = "it has yet to try Redis"  # at a slow start, which is no outage
        if change := self.lease.step(unfit, pods_waited):
            self._apply(change)

    def resign(self, token: str, reason: str) -> None:
        self._apply(Change(None, reason, ended=token))

    async def stop(self) -> None:
        self._stopping = True
        if self.lease.token:
            self.resign(self.lease.token, "this replica is shutting down")
        self.elector.stop()
        await asyncio.to_thread(self.elector.join, timeout=_STOP_WITHIN)
        if self._release:
            await self._release

    def _lock_renewed_at(self) -> float:
        return self.elector.election.renewed_at(self.lease.token) if self.lease.token else -math.inf

    def _apply(self, change: Change) -> None:
        running = self.lease.token
        if change.token is None:
            if change.ended != running or running is None:
                return  # both elections can end one term
            self._end(running, change.reason)
        elif self._stopping:
            return
        else:
            if running:
                self.elector.resign(running, "it has won the lock for a new term")
            if change.vacancy:
                self.elector.adopt(change.token, change.vacancy)
            self.lease.began(change.token)
        self._on_change(change)

    def _end(self, token: str, reason: str) -> None:
        # Where the lock hands over, a write to the Lease would only be in the successor's way.
        notice = self._services.lease.notice
        alone = self.elector.failure or (notice and notice.without_redis)
        if (alone and reason != LOCK_GONE) or reason == ASKED_TO_STEP_DOWN:
            self._release = self._scope.create_task(self._release_lease(token))
        self.lease.ended()
        self.elector.resign(token, reason)

    async def _release_lease(self, token: str) -> None:
        try:
            async with asyncio.timeout(_STOP_WITHIN):
                await self._services.lease.release(token)
        except (Unconfirmed, CannotLead, TimeoutError) as error:
            problem = str(error) or "no answer"
            _log.warning("Cannot release the Lease, which will go stale instead: %s", problem)
