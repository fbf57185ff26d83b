"""What a later leader must know of moves, and what plugins may know of this leader's."""

from collections import deque
from typing import NamedTuple

from workers.model.requests import Resources

_REMEMBERED_FOR = 3600.0


class MoveRecord(NamedTuple):
    """All that a later leader needs of one move, even if the pod has gone."""

    uid: str
    namespace: str
    controller: str
    """Its UID."""
    requests: Resources
    destination: str


class PlanRecord(NamedTuple):
    preemptor: str
    """The UID of one of the unit's pods."""
    since: float
    moves: tuple[MoveRecord, ...]


class MoveLog:
    def __init__(self) -> None:
        self.under_way = False
        self.replaces: dict[str, str] = {}
        """By the UID of each pod for which the plan holds room, that of the pod before it."""
        self.seniority: dict[str, float] = {}
        """By the UID of each replacement, when the pod that it replaces was bound."""
        self.left_out_until: dict[str, float] = {}
        """By UID, the pods of plans that were given up."""
        self._times: deque[float] = deque()

    def count(self, now: float) -> None:
        self._times.append(now)

    def in_the_last_hour(self, now: float) -> int:
        while self._times and self._times[0] <= now - _REMEMBERED_FOR:
            self._times.popleft()
        return len(self._times)

    def forget(self, uid: str) -> None:
        self.seniority.pop(uid, None)
        self.left_out_until.pop(uid, None)
