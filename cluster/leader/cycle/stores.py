"""Where a term keeps its queues: in Redis while it can, and in memory meanwhile.

No store is the truth, so nothing is copied between them. After a change of store the queue's
ledger is suspect, and writes the new one afresh from the pending units.
"""

import logging
import time

import redis

from cluster.coordination.queues import LockLost, RedisStore
from cluster.leader.services import Services
from cluster.queue.history import History
from cluster.queue.store import MemoryStore, Reply, Request
from workers.runtime.outage import describe

_log = logging.getLogger("berth")
# Each return writes the whole backlog, so a Redis that keeps failing is tried less and less often.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_STEADY_AFTER = 10.0


class Stores:
    def __init__(self, services: Services, token: str) -> None:
        patience = max(1.0, services.settings.lock_ttl / 2)
        self._redis = RedisStore(services.redis, services.keys, token, patience)
        self.record = self._redis.record
        self._services = services
        self._memory: MemoryStore | None = None
        self._cause = ""
        self._pause = _FIRST_PAUSE
        self._retry_at = self._returned_at = 0.0
        if not services.holds_lock() or services.redis_outage.ongoing:
            # The lock has a connection of its own, so the first bind must not count on the others.
            self._retry_at = time.monotonic() + _FIRST_PAUSE
            self._leave_redis("")

    @property
    def without_redis(self) -> str:
        """Why the queues are in memory, if they are."""
        if self._memory is None:
            return ""
        return self._services.redis_outage.cause or self._cause or "it does not hold the lock yet"

    @property
    def unsent(self) -> bool:
        return self._memory is None and self._redis.unsent

    @property
    def can_return(self) -> bool:
        """The lock's renewal shows that Redis answers, so no cycle waits to find that out."""
        return self._memory is not None and self._services.lock_renewed_at() > self._retry_at

    async def reset(self) -> dict[str, History]:
        """Empty the best store there is, and return the histories that it has."""
        if self._memory is None or self.can_return:
            try:
                histories = await self._redis.reset()
            except (redis.RedisError, LockLost) as error:
                self._failed(error)
            else:
                if self._memory:
                    _log.info("The queues are in Redis again.")
                self._memory, self._returned_at = None, time.monotonic()
                return histories
        self._memory = MemoryStore()
        return {}

    async def exchange(self, request: Request) -> Reply | None:
        """None if the store has changed, after which `reset` must come first."""
        if self._memory:
            return self._memory.exchange(request)
        try:
            return await self._redis.exchange(request)
        except (redis.RedisError, LockLost) as error:
            self._failed(error)
            return None

    def _failed(self, error: Exception) -> None:
        now = time.monotonic()
        if isinstance(error, redis.RedisError):
            self._services.redis_outage.failed(error)
        if self._memory is None and now - self._returned_at > _STEADY_AFTER:
            self._pause = _FIRST_PAUSE
        self._retry_at = now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._leave_redis(describe(error))

    def _leave_redis(self, cause: str) -> None:
        was_in_redis = self._memory is None
        self._memory, self._cause = MemoryStore(), cause
        if was_in_redis:
            _log.warning("Going on without Redis: %s.", self.without_redis.rstrip("."))
