"""Draws batches from a store: `request`, the store's `exchange`, and then `take`."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from cluster.queue.driver import Driver
from cluster.queue.history import History
from cluster.queue.lanes import FIRST, SLOW
from cluster.queue.ledger import Ledger
from cluster.queue.stages import ACTIVE, BACKOFF, DECIDING, Reason
from cluster.queue.store import MemoryStore, Reply, Request, ticket_for
from cluster.queue.units import Entry
from workers.engine import Unit
from workers.framework.queue_sort import QueuedUnit
from workers.model import Pod


class Batches:
    def __init__(self, driver: Driver, ticket: Callable[[Unit, Pod], str] = ticket_for) -> None:
        self._driver, self._units = driver, driver.units
        self._order = driver.engine.state.queue_order
        self.ledger = Ledger(driver.units, self._order.lane_of, ticket)
        self._allowed: dict[str, int] = {}  # by side lane, for the latest request
        self._count = 0

    def restore(self, histories: Mapping[str, History]) -> None:
        """Give it what a store's `reset` returned: at a takeover, after damage, or for a new store.

        A unit that this scheduler has not tried yet goes on with its stored attempts and backoff.
        """
        now = self._driver.clock()
        for entry in list(self._units.by_key.values()):
            stored = [histories[uid] for uid in entry.pods if uid in histories]
            if entry.history.attempts or not stored:
                continue
            history = max(stored, key=lambda each: each.attempts)
            entry.history = replace(history, since=min(history.since, now))  # clocks differ
            if entry.stage is ACTIVE and entry.side_lane != FIRST:
                if history.overran:
                    self._driver.move(entry, ACTIVE, Reason.CHANGED_LANE, side_lane=SLOW)
                if entry.history.retry_at > now and (history.errors or not entry.unit.urgent):
                    self._driver.move(entry, BACKOFF, Reason.HELD_BACK)
        self.ledger.start_afresh(histories)

    @property
    def unsent(self) -> bool:
        return bool(self._units.changed)

    def ready_in(self, count: int) -> float:
        """Seconds until an exchange could bring a unit, if nothing else happens."""
        now, units = self._driver.clock(), self._units
        allowed = self._driver.lanes.allowances(units.side_lanes, count, now)
        if (
            not allowed.keys().isdisjoint(units.side_lanes)
            or (self.ledger.sizes["early"] and self._driver.backoff.early_retry)
            or (units.staged[BACKOFF] and any(each.stage is BACKOFF for each in units.changed))
        ):
            return 0.0
        return max(0.0, self.ledger.next_due - now)

    def request(self, count: int) -> Request:
        """For a batch of up to `count` units. If the store does not answer, call `restore`."""
        now, waiting = self._driver.clock(), self._units.side_lanes
        self._count, self._allowed = count, self._driver.lanes.allowances(waiting, count, now)
        idle = (self._allowed.keys() - {SLOW}).isdisjoint(waiting)
        request = Request(now, count=count, idle=idle, early_retry=self._driver.backoff.early_retry)
        self.ledger.write(request)
        self.ledger.ask_for_fronts(request, self._allowed)
        return request

    def take(self, reply: Reply) -> list[Entry]:
        """The batch, in order. Its units are Deciding, and `end` must follow."""
        driver, now = self._driver, self._driver.clock()
        for entry in self.ledger.read(reply):
            driver.move(entry, ACTIVE, Reason.BACKED_OFF)
            del self._units.changed[entry]  # the store made this move itself
        batch: list[Entry] = []
        for queued in self._in_order() if self._count else ():
            entry = self._units.by_key[queued.unit.key]
            if not entry.side_lane and (lane := driver.lanes.diversion(entry, now)):
                driver.move(entry, ACTIVE, Reason.CHANGED_LANE, side_lane=lane)
            elif self._allowed[entry.side_lane]:
                self._allowed[entry.side_lane] -= 1
                driver.move(entry, DECIDING, Reason.TAKEN)
                batch.append(entry)
                if len(batch) == self._count:
                    break
            elif not any(map(self._allowed.get, self._units.side_lanes)):
                break  # or the head of each of a thousand lanes would have its turn in vain
        if SLOW in self._allowed:  # one long plan can use up a batch, so the slow take turns
            batch.sort(key=lambda entry: entry.paused_at)
        return batch

    def take_from(self, store: MemoryStore, count: int) -> list[Entry]:
        return self.take(store.exchange(self.request(count)))

    def end(self) -> None:
        """The units that were not decided go back, and lose nothing."""
        driver = self._driver
        for entry in list(self._units.staged[DECIDING]):
            driver.move(entry, ACTIVE, Reason.PUT_BACK)
        if SLOW in self._allowed:
            driver.lanes.end_slow_turn(driver.clock())

    def _in_order(self) -> Iterator[QueuedUnit]:
        first: list[Iterable[QueuedUnit]] = []
        by_sort: defaultdict[str, list[Iterable[QueuedUnit]]] = defaultdict(list)
        for (side_lane, sort), whole in self.ledger.fronts(self._allowed):
            may_run_out = self._allowed[side_lane] < self._count
            front = self._while_allowed(side_lane, whole) if may_run_out else whole
            (first if side_lane == FIRST else by_sort[sort]).append(front)
        lanes = {
            sort: heapq.merge(*fronts) if len(fronts) > 1 else fronts[0]
            for sort, fronts in by_sort.items()
        }
        return itertools.chain(heapq.merge(*first), self._order.merge(lanes))

    def _while_allowed(self, side_lane: str, front: Iterable[QueuedUnit]) -> Iterator[QueuedUnit]:
        return itertools.takewhile(lambda _: self._allowed[side_lane], front)
