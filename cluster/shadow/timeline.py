"""The watches' events, held back for a moment so that each bind is seen with those around it.

A scheduler decides in one order, and its binds land in another. It also decides on a view that
is a little old. So for each bind, some of the changes near it may or may not have counted.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from cluster.kube.reflector import ABSENT, UNKNOWN
from workers.model import Node, Pod, Record
from workers.model.claims import ResourceClaim
from workers.model.selectors import NodeTerm, Requirement

WINDOW = 1.0
"""Binds that land further apart than this are taken to have been decided in that order."""
_REMEMBERED = 600.0


class Event(NamedTuple):
    at: float
    kind: str
    key: str
    old: Record | None
    new: Record | None
    node: str
    """The node that it changes, if it changes one."""
    pending_since: float
    """For a bind, when the pod was first seen without a node. 0 for any other event."""


def _node_changed(old: Record | None, new: Record | None) -> str:
    record = new or old
    if isinstance(record, Pod):
        return record.node_name or record.nominated_node
    if isinstance(record, ResourceClaim):
        return _node_of(new) or _node_of(old)
    return record.name if isinstance(record, Node) else ""


def _node_of(claim: Record | None) -> str:
    """Where its devices are, if they belong to one node."""
    allocation = claim.allocation if isinstance(claim, ResourceClaim) else None
    if allocation and allocation.node_selector:
        match allocation.node_selector.terms:
            case [NodeTerm(fields=[Requirement(operator="In", values=[name])])]:
                return name
    return ""


class Timeline:
    """A sink for reflectors."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.ahead: deque[Event] = deque()
        self.listed_kinds: dict[str, int] = {}
        """With each one's version."""
        self._clock = clock
        self._latest: dict[str, dict[str, Record]] = {}
        self._pending_since: dict[str, float] = {}
        self._binds: deque[Event] = deque()
        self._others: deque[Event] = deque()

    def get(self, kind: str, key: str) -> Record | None:
        return self._latest.get(kind, {}).get(key)

    def has_listed(self, kind: str) -> bool:
        return self.listed_kinds.get(kind, ABSENT) not in (ABSENT, UNKNOWN)

    def listed(self, kind: str, records: list[Record], version: int) -> None:
        """A list hides when its changes happened, so no bind is taken from one."""
        at = self._clock() if kind in self.listed_kinds else float("-inf")
        self.listed_kinds[kind] = version
        for key in self._latest.get(kind, {}).keys() - {record.key for record in records}:
            self._note(at, kind, key, None, watched=False)
        for record in records:
            if record is not self.get(kind, record.key):
                self._note(at, kind, record.key, record, watched=False)

    def watched(self, kind: str, key: str, record: Record | None, version: int) -> None:
        self._note(self._clock(), kind, key, record, watched=True)

    def bookmarked(self, kind: str, version: int) -> None:
        pass

    def _note(self, at: float, kind: str, key: str, new: Record | None, *, watched: bool) -> None:
        latest = self._latest.setdefault(kind, {})
        old = latest.pop(key, None)
        since = 0.0
        if new:
            latest[key] = new
        if isinstance(new, Pod) and not new.node_name:
            self._pending_since.setdefault(key, self._clock())
        elif key in self._pending_since and kind == Pod.kind:
            since = self._pending_since.pop(key)
            since = since if watched and new and old and new.uid == old.uid else 0.0
        self.ahead.append(Event(at, kind, key, old, new, _node_changed(old, new), since))

    def due(self) -> Event | None:
        """The next event, once all that landed within a window of it has arrived."""
        ripe = self.ahead and self.ahead[0].at <= self._clock() - WINDOW
        return self.ahead.popleft() if ripe else None

    def applied(self, event: Event, *, matters: bool) -> None:
        if matters:
            (self._binds if event.pending_since else self._others).append(event)
        for events, kept in ((self._binds, WINDOW), (self._others, _REMEMBERED)):
            while events and events[0].at < event.at - kept:
                events.popleft()

    def in_doubt(self, bind: Event) -> Iterator[Event]:
        """The changes that may have fallen on the other side of the bind's decision."""
        for earlier in reversed(self._binds):
            if earlier.at >= max(bind.at - WINDOW, bind.pending_since):
                yield earlier
        # A bind can be long on its way, so this goes back to when the pod began to wait.
        since = bind.pending_since - WINDOW
        yield from takewhile(lambda event: event.at >= since, reversed(self._others))
        for later in takewhile(lambda event: event.at <= bind.at + WINDOW, self.ahead):
            # The pods have one watch, so among them only a bind can have come first.
            if later.kind != Pod.kind or 0 < later.pending_since <= bind.at:
                yield later
