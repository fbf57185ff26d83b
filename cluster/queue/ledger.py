"""What the store holds, as far as this scheduler has told it, and the fronts that it has read.

Moves collect between exchanges, so a cycle costs one. The store is never the truth: when its
answer does not add up, it is `suspect`, and is written afresh from the units.
"""

import math
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from hashlib import blake2b

from msgspec import Struct

from cluster.queue.stages import ACTIVE, BACKOFF, GATED, UNSCHEDULABLE
from cluster.queue.store import SHELVES, Reply, Request, Shelf, Standing, uid_of
from cluster.queue.units import Entry, Units
from workers.engine import Unit
from workers.framework.queue_sort import QueuedUnit
from workers.model import Pod
from workers.state.containers import add_count

Lane = tuple[str, str]
"""A side lane's name, and that of the lane which QueueSort gives. Either may be empty."""
_COMMON: Lane = ("", "")


@lru_cache(maxsize=8192)
def _number(lane: Lane) -> int:
    """48 bits, which a score in Redis holds exactly."""
    digest = blake2b(repr(lane).encode(), digest_size=6).digest()
    return 0 if lane == _COMMON else int.from_bytes(digest)


class _Slot(Struct, gc=False):
    ticket: str
    shelves: tuple[Shelf, ...]
    lane: Lane
    unit: Unit  # for which the ticket was made


class Ledger:
    def __init__(
        self,
        units: Units,
        lane_of: Callable[[Unit, Collection[Pod]], str],
        ticket_for: Callable[[Unit, Pod], str],
    ) -> None:
        self.suspect = False
        self.next_due = math.inf
        """When the next backoff ends, by the last reply."""
        self.sizes: dict[Shelf, int] = dict.fromkeys(SHELVES, 0)
        self._units, self._lane_of, self._ticket_for = units, lane_of, ticket_for
        self._slots: dict[Entry, _Slot] = {}
        self._lanes: dict[Lane, int] = {}  # tickets in activeQ
        # The first tickets of each lane. A front stays good until a ticket joins its lane, so a
        # batch reads only the lanes that changed, however many there are.
        self._fronts: dict[Lane, dict[str, QueuedUnit]] = {}

    def start_afresh(self, stored: Iterable[str]) -> None:
        """The store has no tickets now, and has the histories of these pods."""
        units = self._units
        units.departed += stored
        units.changed.update(dict.fromkeys(units.by_key.values()))
        for slot in self._slots.values():
            slot.shelves = ()
        self._lanes.clear()
        self._fronts.clear()
        self.sizes, self.suspect = dict.fromkeys(SHELVES, 0), False

    def write(self, request: Request) -> None:
        """Add what has changed since the last request."""
        units = self._units
        request.pods.update(dict.fromkeys(units.departed))
        for entry in units.changed:
            old = self._vacate(entry, request)
            if entry.stage is GATED:
                request.pods.update(dict.fromkeys(entry.pods if old else ()))
            elif entry.stage:
                self._shelve(entry, old, request)
        units.changed, units.departed = {}, []

    def ask_for_fronts(self, request: Request, side_lanes: Collection[str]) -> None:
        """Enough of each lane for the whole batch to come from it."""
        request.depth = 2 * request.count
        request.lanes = [
            _number(lane)
            for lane, size in self._lanes.items()
            if lane[0] in side_lanes and len(self._fronts.get(lane, ())) < min(size, request.count)
        ]

    def read(self, reply: Reply) -> list[Entry]:
        """Returns the units whose backoff the store has ended."""
        promoted = [entry for ticket in reply.promoted if (entry := self._find(ticket, "backoff"))]
        for entry in promoted:
            slot = self._slots[entry]
            self._count(slot, -1)
            slot.shelves = ("active",)
            self._count(slot, +1)
        for tickets in reply.fronts:
            front = {ticket: entry for ticket in tickets if (entry := self._find(ticket, "active"))}
            if front:
                self._fronts[self._slots[next(iter(front.values()))].lane] = {
                    ticket: QueuedUnit(ticket, entry.unit, entry.pods.values())
                    for ticket, entry in front.items()
                }
        self.next_due = reply.next_due
        if reply.forgetful or list(reply.sizes) != list(self.sizes.values()):
            self.suspect = True
        return promoted

    def fronts(self, side_lanes: Collection[str]) -> list[tuple[Lane, Iterable[QueuedUnit]]]:
        """Without the units that have left activeQ since the request."""
        for entry in self._units.changed:
            if entry.stage is not ACTIVE and (slot := self._slots.get(entry)):
                self._leave_front(slot)
        fronts = self._fronts.items()
        return [(lane, front.values()) for lane, front in fronts if lane[0] in side_lanes]

    def _find(self, ticket: str, shelf: Shelf) -> Entry | None:
        entry = self._units.by_uid.get(uid_of(ticket))
        slot = self._slots.get(entry) if entry else None
        if slot and slot.ticket == ticket and shelf in slot.shelves:
            return entry
        self.suspect = True
        return None

    def _vacate(self, entry: Entry, request: Request) -> _Slot | None:
        if slot := self._slots.pop(entry, None):
            self._count(slot, -1)
            for shelf in slot.shelves:
                request.remove.append((shelf, slot.ticket))
            self._leave_front(slot)
        return slot

    def _leave_front(self, slot: _Slot) -> None:
        front = self._fronts.get(slot.lane)
        if front and front.pop(slot.ticket, None) and not front:
            del self._fronts[slot.lane]

    def _shelve(self, entry: Entry, old: _Slot | None, request: Request) -> None:
        unit, stage, history = entry.unit, entry.stage, entry.history
        assert stage
        if old and old.unit == unit and (head := uid_of(old.ticket)) in entry.pods:
            ticket = old.ticket  # a unit keeps its place, though its pod's version moves
        else:
            ticket, head = self._ticket_for(unit, entry.head), entry.head.uid
        lane, number = _COMMON, 0
        if stage is ACTIVE or stage is BACKOFF:
            lane = (entry.side_lane, self._lane_of(unit, entry.pods.values()))
            number = _number(lane)
        shelves: tuple[Shelf, ...] = ("inflight",)
        if stage is ACTIVE:
            shelves = ("active",)
            self._fronts.pop(lane, None)
        elif stage is BACKOFF:
            shelves = ("backoff",) if history.errors else ("backoff", "early")
        elif stage is UNSCHEDULABLE:
            shelves = ("unschedulable",)
        self._slots[entry] = slot = _Slot(ticket, shelves, lane, unit)
        self._count(slot, +1)
        score = number if stage is ACTIVE else int(history.retry_at * 1000)
        for shelf in shelves:
            request.add.append((shelf, ticket, score))
        standing = Standing(history, stage, number, head)
        for uid in entry.pods:
            request.pods[uid] = standing

    def _count(self, slot: _Slot, change: int) -> None:
        for shelf in slot.shelves:
            self.sizes[shelf] += change
            if shelf == "active":
                add_count(self._lanes, slot.lane, change)
