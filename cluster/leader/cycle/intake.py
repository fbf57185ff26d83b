"""When the leader takes a batch from the queues, and how large a one."""

import time
from collections.abc import Mapping

from cluster.coordination.commit_log import CommitLog
from cluster.leader.binding.window import Window
from cluster.leader.cycle.stores import Stores
from cluster.leader.services import Services
from cluster.queue.batches import Batches
from cluster.queue.driver import Driver
from cluster.queue.history import History
from cluster.queue.store import MemoryStore
from cluster.queue.units import Entry

WINDOW_PATIENCE = 0.25
_SEND_MOVES_WITHIN = 0.1
_IDLE_EXCHANGE_EVERY = 1.0  # notices queues that were emptied behind our back
_WATCH_FAILING_AT_MOST = 5.0
_FIRST_BATCH = 4  # and doubling from there, so that a term's first bind comes soon


class Intake:
    def __init__(
        self, services: Services, log: CommitLog, window: Window, queue: Driver, store: Stores
    ) -> None:
        self.batches = Batches(queue)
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

    def first_batch(self, histories: Mapping[str, History]) -> list[Entry]:
        """Out of a store of its own, so that it does not wait for the real one to be written."""
        self.batches.restore(histories)
        return self.batches.take_from(MemoryStore(), self.room())

    async def next_batch(self) -> list[Entry]:
        if self.batches.ledger.suspect or self._store.can_return:
            self.batches.restore(await self._store.reset())
        if self.exchange_in() > 0:
            return []
        self._exchanged_at = time.monotonic()
        if reply := await self._store.exchange(self.batches.request(self.room())):
            return self.batches.take(reply)
        self.batches.ledger.suspect = True
        return []

    def _failing_watch(self) -> str:
        now = time.monotonic()
        for kind, reflector in self._services.cache.reflectors.items():
            if now - (reflector.failing_since or now) > _WATCH_FAILING_AT_MOST:
                return kind
        return ""
