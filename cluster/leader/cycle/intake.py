"""Which pods the leader tries next, and how many."""

import asyncio
import time
from collections.abc import Iterable

import redis
from msgspec.structs import replace

from cluster.coordination.commit_log import CommitLog
from cluster.coordination.queues import History, Queues
from cluster.leader.cycle.outcomes import Outcomes
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.services import Services

WINDOW_PATIENCE = 0.25
_SEND_MOVES_WITHIN = 0.1
_IDLE_EXCHANGE_EVERY = 1.0  # notices queues that were emptied behind our back
_WATCH_FAILING_AT_MOST = 5.0
_FIRST_BATCH = 4


class Intake:
    def __init__(
        self, services: Services, log: CommitLog, queues: Queues, outcomes: Outcomes
    ) -> None:
        self._services = services
        self._cache = services.cache
        self._log = log
        self._queues = queues
        self._outcomes = outcomes
        self._window = outcomes.window
        self._slow_lane = outcomes.slow_lane
        self._exchanged_at = 0.0
        self.scheduled_at = 0.0
        # A term starts cold, with no synced worker and few connections. Its batches double from
        # a small one, so that the first bind does not wait for a full batch to be placed.
        self.batch_limit = min(_FIRST_BATCH, services.settings.batch_size)

    @property
    def waiting_on(self) -> str:
        if self._queues.failing_since:
            return "Redis, which holds the queues"
        if kind := self._failing_watch():
            return f"the watch of {kind} objects, which is failing"
        if self._log.full or self._window.free <= 0:
            return f"a full window of {len(self._log.open)} open binds"
        if self._window.deferred and (slow := self._window.slow_namespaces):
            return f"slow binds in namespace {slow[0]}"
        return ""

    async def reconcile(self) -> None:
        try:
            await self._queues.reconcile(self._cache.pending, held=self._outcomes)
        except redis.RedisError as error:
            await self._without_redis(error)

    def room(self) -> int:
        """How many pods the next batch may have."""
        settings, now = self._services.settings, time.monotonic()
        if self._failing_watch():
            return 0
        free = self._window.free
        # Topping the window up as each bind lands would shrink batches to nothing.
        crowded = free * 2 < settings.max_intents and now - self.scheduled_at < WINDOW_PATIENCE
        return 0 if crowded or self._log.full else max(0, min(free, self.batch_limit))

    def _failing_watch(self) -> str:
        now = time.monotonic()
        for kind, reflector in self._cache.reflectors.items():
            if now - (reflector.failing_since or now) > _WATCH_FAILING_AT_MOST:
                return kind
        return ""

    def exchange_in(self) -> float:
        patience = _IDLE_EXCHANGE_EVERY
        if self._queues.unsent:
            patience = 0.0 if self._slow_lane.pods else _SEND_MOVES_WITHIN
        due = self._exchanged_at + patience - time.monotonic()
        return min(due, self._queues.ready_in()) if self.room() else due

    async def next_pods(self) -> list[tuple[str, History]]:
        """Those that have waited for extenders come first: a reply only gets older."""
        pods = await self._next_in_queues()
        if not (self._outcomes.questions.any_due and self.room()):
            return pods
        return [entry for entry in self._outcomes.questions.due() if not self._defer(*entry)] + pods

    async def _next_in_queues(self) -> list[tuple[str, History]]:
        """The queue's next pods, and deferred ones whose turn has come. Neither starves."""
        if self._outcomes.go_first:
            return await self._unfinished_groups()
        if self._slow_lane.pods and self._is_slow_lanes_turn():
            return self._slow_lane.take(self.room())
        resumed: list[tuple[str, History]] = []
        if self._window.deferred and not self._queues.suspect:
            room = self.room()
            resumed = self._window.resume(room if self._queues.ready_in() else (room + 1) // 2)
        popped = await self._pop(leaving_room_for=len(resumed))
        return [entry for entry in popped if not self._defer(*entry)] + resumed

    async def _unfinished_groups(self) -> list[tuple[str, History]]:
        """Their members held room in the last leader's memory, so nobody may go before them."""
        if self._queues.suspect:
            await self.reconcile()
        if self._queues.suspect or not self.room():
            return []
        first = self._outcomes.go_first
        taken: list[tuple[str, History]] = []
        while first and not taken:  # one member brings the rest of its group along
            uid = first.pop()
            if (pending := self._cache.pending.get(uid)) and uid not in self._outcomes:
                pod, since = pending
                self._queues.add(pod, since, held=True)
                taken.append((uid, History(enqueued=since, since=since)))
        return taken

    def put_back(self, attempts: Iterable[Attempt]) -> None:
        """These were taken for a batch, and not decided."""
        for attempt in attempts:
            if attempt.woken:
                self._outcomes.woken_at[attempt.pod.uid] = attempt.woken
            history = replace(attempt.history, attempts=attempt.history.attempts - 1)
            if not self._slow_lane.admit(attempt.pod, history):
                self._queues.add(attempt.pod, history.enqueued)

    def _is_slow_lanes_turn(self) -> bool:
        if self._queues.suspect or not self.room():
            return False
        # An exchange that is due goes first: it may bring other pods, or report the last batch.
        idle = self.exchange_in() > 0 and not self._queues.unsent
        return idle or self._slow_lane.overdue

    def _defer(self, uid: str, history: History) -> bool:
        pending = self._cache.pending.get(uid)
        if pending is None:
            return False
        return self._slow_lane.admit(pending[0], history) or self._window.defer(pending[0], history)

    async def _pop(self, leaving_room_for: int) -> list[tuple[str, History]]:
        if self._queues.suspect:
            await self.reconcile()
        if self._queues.suspect or self.exchange_in() > 0:
            return []
        self._exchanged_at = time.monotonic()
        try:
            return await self._queues.pop(max(0, self.room() - leaving_room_for))
        except redis.RedisError as error:
            await self._without_redis(error)
            return []

    async def _without_redis(self, error: redis.RedisError) -> None:
        self._services.redis_outage.failed(error)
        await asyncio.sleep(0.1)
