"""The side lanes of activeQ, in which units wait so that others need not wait behind them.

Each has an allowance: how many of its units the next batch may have. Within that, its units
compete with all others in the usual order.
"""

import logging
from collections.abc import Mapping
from typing import Protocol

from cluster.queue.units import Entry

_log = logging.getLogger("berth")

FIRST = "first"
"""Goes before all others: a unit whose extender has replied, or a gang that is partly bound."""
SLOW = "slow"
"""Units that are slow to decide. They get batches of their own."""

_SLOW_FOR = 5.0  # how long a namespace stays slow
_SLOW_TURN_EVERY = 1.0  # while others wait; from the end of one turn to the start of the next
_HARDLY_ANY = 10  # units in a batch that ran out of time; ordinary ones fit by the hundred


class Limit(Protocol):
    """Something outside the queue that can serve only so many units at a time."""

    def lane_for(self, entry: Entry) -> str:
        """The side lane to which to divert a unit whose turn has come, if any."""

    def allowance(self, lane: str, waiting: Mapping[str, int], count: int) -> int | None:
        """For a batch of `count`, given each lane's size. None if the lane is not its own."""


class SideLanes:
    def __init__(self) -> None:
        self.limits: list[Limit] = []
        self._slow_until: dict[str, float] = {}  # by namespace
        self._suspect = ""
        self._slow_turn_at = 0.0

    def allowances(self, waiting: Mapping[str, int], count: int, now: float) -> dict[str, int]:
        """For the lanes that are open. `waiting` counts each lane's units."""
        allowed = {"": count, FIRST: count}
        for lane in waiting.keys() - {"", FIRST, SLOW}:
            said = (limit.allowance(lane, waiting, count) for limit in self.limits)
            if (allowance := next((each for each in said if each is not None), count)) > 0:
                allowed[lane] = allowance
        its_turn = now >= self._slow_turn_at or allowed.keys().isdisjoint(waiting)
        if SLOW in waiting and FIRST not in waiting and its_turn:
            return {SLOW: count}
        return allowed

    def diversion(self, entry: Entry, now: float) -> str:
        """For a unit that is in no side lane."""
        if self._slow_until and self._is_slow(entry.unit.namespace, now):
            return SLOW
        for limit in self.limits:
            if lane := limit.lane_for(entry):
                return lane
        return ""

    def mark_slow(self, namespace: str, now: float) -> None:
        if not self._is_slow(namespace, now):
            _log.info("Pods in namespace %s are slow to decide, so others go first.", namespace)
            self._slow_until = {name: end for name, end in self._slow_until.items() if end > now}
        self._slow_until[namespace] = now + _SLOW_FOR

    def note_batch(self, decided: int, slowest: str, now: float, *, ran_out: bool) -> None:
        """A namespace is slow once it has used up two batches in a row with hardly any decided."""
        suspect = slowest if ran_out and decided < _HARDLY_ANY else ""
        if suspect and (suspect == self._suspect or self._is_slow(suspect, now)):
            self.mark_slow(suspect, now)
        self._suspect = suspect

    def end_slow_turn(self, now: float) -> None:
        self._slow_turn_at = now + _SLOW_TURN_EVERY

    def _is_slow(self, namespace: str, now: float) -> bool:
        return self._slow_until.get(namespace, 0.0) > now
