"""What a store of the queues is asked and what it answers, and the store that lives in memory.

A store keeps activeQ in order, and ends backoffs. A unit is in it as a *ticket*: a string that
sorts in priority order and ends with the UID of one of its pods.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

from cluster.queue.history import History
from cluster.queue.stages import Stage
from workers.engine import Unit
from workers.model import Pod

Shelf = Literal["active", "backoff", "early", "unschedulable", "inflight"]
"""`early` repeats the part of `backoff` that may end early. `inflight` has the later stages."""
SHELVES: tuple[Shelf, ...] = ("active", "backoff", "early", "unschedulable", "inflight")
PROMOTED_AT_MOST = 1000


def ticket_for(unit: Unit, head: Pod) -> str:
    """Sorts by priority, then creation time, then arrival, since creation times are in seconds."""
    rank = min(max(2**31 - 1 - unit.priority, 0), 2**32 - 1)
    created = 0 if unit.urgent else max(1, int(unit.created))
    if unit.key != head.uid:
        arrival = "0" + unit.name.encode().hex()
    elif head.fenced:  # its version tells only when the fence landed, so its name has to do
        arrival = f"{0:016x}{unit.name.encode().hex()}"
    else:
        arrival = f"{head.resource_version:016x}"
    return f"{rank:08x}:{created:09x}:{arrival}:{head.uid}"


def uid_of(ticket: str) -> str:
    return ticket.rpartition(":")[2]


class Standing(Struct, frozen=True, gc=False):
    """What is stored for each pod."""

    history: History
    stage: Stage
    lane: int  # in which its unit waits, or will when its backoff ends
    head: str  # the UID in its unit's ticket


@dataclass(slots=True)
class Request:
    """One exchange. The store does these things in this order."""

    now: float
    remove: list[tuple[Shelf, str]] = field(default_factory=list)
    add: list[tuple[Shelf, str, int]] = field(default_factory=list)
    """With a score: the lane in `active`, and elsewhere the end of the backoff, in ms."""
    pods: dict[str, Standing | None] = field(default_factory=dict)
    count: int = 0
    """The size of the coming batch. Backoffs end only if there is one."""
    idle: bool = False
    """No unit in activeQ can be taken."""
    early_retry: bool = False
    lanes: Sequence[int] = ()
    """Those whose first `depth` tickets to read. So is each lane in which a backoff ends."""
    depth: int = 0


class Reply(NamedTuple):
    promoted: Sequence[str]
    """The tickets that went from backoffQ to activeQ."""
    fronts: Sequence[Sequence[str]]
    sizes: Sequence[int]
    """Of `SHELVES`."""
    next_due: float
    """When the next backoff ends."""
    forgetful: bool = False
    """The store has lost an exchange that it had answered."""


class _Sorted:
    """Tickets, by score and then by themselves."""

    def __init__(self) -> None:
        self.items: list[tuple[float, str]] = []
        self._scores: dict[str, float] = {}

    def add(self, ticket: str, score: float) -> None:
        self.remove(ticket)
        self._scores[ticket] = score
        bisect.insort(self.items, (score, ticket))

    def remove(self, ticket: str) -> None:
        if (score := self._scores.pop(ticket, None)) is not None:
            del self.items[bisect.bisect_left(self.items, (score, ticket))]

    def first(self, count: int, lowest: float, highest: float) -> list[str]:
        start = bisect.bisect_left(self.items, (lowest, ""))
        return [ticket for score, ticket in self.items[start : start + count] if score <= highest]


class MemoryStore:
    """It does what coordination/queues.lua does. One test holds the two to the same answers."""

    def __init__(self) -> None:
        self._shelves = {shelf: _Sorted() for shelf in SHELVES}
        self._pods: dict[str, Standing] = {}

    def reset(self) -> dict[str, History]:
        """Drop every ticket, and return the histories, by pod UID."""
        self._shelves = {shelf: _Sorted() for shelf in SHELVES}
        return {uid: standing.history for uid, standing in self._pods.items()}

    def exchange(self, request: Request) -> Reply:
        shelves = self._shelves
        for shelf, ticket in request.remove:
            shelves[shelf].remove(ticket)
        for shelf, ticket, score in request.add:
            shelves[shelf].add(ticket, score)
        for uid, standing in request.pods.items():
            if standing:
                self._pods[uid] = standing
            else:
                self._pods.pop(uid, None)
        promoted = self._end_backoffs(request) if request.count else []
        lanes = dict.fromkeys([*request.lanes, *map(self._lane_of, promoted)])
        backoff = shelves["backoff"].items
        return Reply(
            promoted,
            [shelves["active"].first(request.depth, lane, lane) for lane in lanes],
            [len(shelves[shelf].items) for shelf in SHELVES],
            backoff[0][0] / 1000 if backoff else math.inf,
        )

    def _end_backoffs(self, request: Request) -> list[str]:
        now, count = math.ceil(request.now * 1000), request.count
        promoted = self._promote("early", now, PROMOTED_AT_MOST)
        # Units that keep failing are older than the rest, and would fill every batch.
        share = count if request.idle and not promoted else math.ceil(count / 8)
        promoted += self._promote("backoff", now, share)
        if request.idle and request.early_retry and not promoted:
            promoted = self._promote("early", math.inf, count)
        return promoted

    def _promote(self, shelf: Shelf, due: float, limit: int) -> list[str]:
        tickets = self._shelves[shelf].first(limit, -math.inf, due)
        for ticket in tickets:
            self._shelves["backoff"].remove(ticket)
            self._shelves["early"].remove(ticket)
            self._shelves["active"].add(ticket, self._lane_of(ticket))
        return tickets

    def _lane_of(self, ticket: str) -> int:
        return self._pods[uid_of(ticket)].lane
