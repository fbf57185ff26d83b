"""When the leader takes a batch from the queues in Redis, and how large a one."""

import asyncio
import time

import redis

from cluster.coordination.commit_log import CommitLog
from cluster.coordination.queues import RedisStore
from cluster.leader.binding.window import Window
from cluster.leader.services import Services
from cluster.queue.batches import Batches
from cluster.queue.driver import Driver
from cluster.queue.units import Entry

WINDOW_PATIENCE = 0.25
_SEND_MOVES_WITHIN = 0.1
_IDLE_EXCHANGE_EVERY = 1.0  # notices queues that were emptied behind our back
_WATCH_FAILING_AT_MOST = 5.0
_PAUSE_WITHOUT_REDIS = 0.1
_FIRST_BATCH = 4


class Intake:
    def __init__(
        self, services: Services, log: CommitLog, window: Window, queue: Driver, store: RedisStore
    ) -> None:
        self.batches = Batches(queue)
        self.batches.ledger.suspect = True  # what the store holds is an earlier leader's
        self.failing_since: float | None = None  # monotonic; until an exchange succeeds again
        self.scheduled_at = 0.0
        # A term starts cold, with no synced worker and few connections. Its batches double from
        # a small one, so that the first bind does not wait for a full batch to be placed.
        self.batch_limit = min(_FIRST_BATCH, services.settings.batch_size)
        self._services = services
        self._log = log
        self._window = window
        self._units = queue.units
        self._store = store
        self._exchanged_at = 0.0

    @property
    def waiting_on(self) -> str:
        if self.failing_since:
            return "Redis, which holds the queues"
        if kind := self._failing_watch():
            return f"the watch of {kind} objects, which is failing"
        if self._log.full or self._window.free <= 0:
            return f"a full window of {len(self._log.open)} open binds"
        if namespace := self._window.holding_up(self._units.side_lanes):
            return f"slow binds in namespace {namespace}"
        return ""

    def room(self) -> int:
        """How many units the next batch may have."""
        settings, now = self._services.settings, time.monotonic()
        if self._failing_watch():
            return 0
        free = self._window.free
        # Topping the window up as each bind lands would shrink batches to nothing.
        crowded = free * 2 < settings.max_intents and now - self.scheduled_at < WINDOW_PATIENCE
        return 0 if crowded or self._log.full else max(0, min(free, self.batch_limit))

    def exchange_in(self) -> float:
        if self.batches.ledger.suspect:
            return 0.0
        unsent = self.batches.unsent or self._store.unsent
        patience = _SEND_MOVES_WITHIN if unsent else _IDLE_EXCHANGE_EVERY
        due = self._exchanged_at + patience - time.monotonic()
        return min(due, self.batches.ready_in(room)) if (room := self.room()) else due

    async def restore(self) -> None:
        """Make the store hold exactly the pending units."""
        try:
            self.batches.restore(await self._store.reset())
        except redis.RedisError as error:
            await self._without_redis(error)

    async def next_batch(self) -> list[Entry]:
        if self.batches.ledger.suspect:
            await self.restore()
        if self.batches.ledger.suspect or self.exchange_in() > 0:
            return []
        self._exchanged_at = time.monotonic()
        try:
            reply = await self._store.exchange(self.batches.request(self.room()))
        except redis.RedisError as error:
            await self._without_redis(error)
            return []
        self.failing_since = None
        return self.batches.take(reply)

    def _failing_watch(self) -> str:
        now = time.monotonic()
        for kind, reflector in self._services.cache.reflectors.items():
            if now - (reflector.failing_since or now) > _WATCH_FAILING_AT_MOST:
                return kind
        return ""

    async def _without_redis(self, error: redis.RedisError) -> None:
        self.batches.ledger.suspect = True
        self.failing_since = self.failing_since or time.monotonic()
        self._services.redis_outage.failed(error)
        await asyncio.sleep(_PAUSE_WITHOUT_REDIS)
