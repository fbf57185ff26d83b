"""Later pods pass a gang that does not fit, but not for ever.

One gang at a time picks nodes, and keeps their room as it comes free.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

from cachetools import LRUCache

from workers.plugins import Cluster, Placement, Plan, Pod
from workers.plugins.coscheduling.gang import CoschedulingArgs, Gang, title
from workers.plugins.coscheduling.index import Gangs

_NEVER_DONE = ("DaemonSet", "Node", "ReplicaSet", "ReplicationController", "StatefulSet")
_ANSWER_WITHIN = 10.0  # a gang that is called and does not ask for its turn loses the call


def can_be_expected_to_leave(placement: Placement, gang: Gang) -> bool:
    pod = placement.pod
    if pod.uid in gang.members.placed:
        return False
    if placement.leaving or pod.time_limit:
        return True
    serves = pod.controller is not None and pod.controller.kind in _NEVER_DONE
    return not serves and placement.priority <= gang.standing.priority


class _Turn(NamedTuple):
    gang: str
    priority: int
    ends: float
    members: frozenset[str] = frozenset()
    """The UIDs that hold the room. With none, the gang has only been called."""
    first_in_the_way: frozenset[str] = frozenset()
    in_the_way: frozenset[str] = frozenset()
    extended: bool = False


class _Rest(NamedTuple):
    until: float
    length: float


class Turns:
    """Whose turn it is. A new leader starts afresh."""

    def __init__(self, args: CoschedulingArgs) -> None:
        self.version = 0
        """Moves when a gang is called: to take its turn, or to give it up."""
        self._args = args
        self._turn: _Turn | None = None
        self._line: dict[str, tuple[int, float, str]] = {}
        """The gangs that are due and wait for the turn, with their order."""
        self._calls: LRUCache[str, int] = LRUCache(1024)
        self._rests: LRUCache[str, _Rest] = LRUCache(1024)

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def calls_for(self, pod: Pod) -> int:
        return self._calls.get(title(pod.membership), 0) if self._calls and pod.membership else 0

    def ask(self, gang: Gang, needed: Sequence[Pod], cluster: Cluster) -> float | None:
        """Seconds until the gang is due. 0 if it may keep room now, None if it will be called."""
        self.catch_up(cluster, asking=gang.title)
        turn, rank = self._turn, gang.rank
        if turn and turn.gang == gang.title and turn.members:
            return 0
        complete = max(gang.group.created, *(pod.created for pod in needed))
        rest = self._rests.get(gang.title, _Rest(0, 0))
        if (due := max(complete + self._args.keep_room_after_seconds, rest.until)) > cluster.now:
            self.decline(gang)
            return due - cluster.now
        if turn is None or turn.gang == gang.title or rank.priority > turn.priority:
            return 0
        self._line[gang.title] = (-rank.priority, rank.created, rank.name)
        return None

    def take(self, gang: Gang, plan: Plan, now: float) -> float:
        """Returns the seconds that are left of the turn."""
        turn, in_the_way = self._turn, frozenset(pod.uid for pod in plan.victims)
        if not (turn and turn.gang == gang.title and turn.members):
            if turn and turn.gang != gang.title:
                self._call(turn.gang)  # to let go, and get in line
            ends = now + self._args.keep_room_for_seconds
            turn = _Turn(gang.title, gang.standing.priority, ends, first_in_the_way=in_the_way)
        self._turn = turn._replace(members=frozenset(plan.nodes), in_the_way=in_the_way)
        self._line.pop(gang.title, None)
        return turn.ends - now

    def decline(self, gang: Gang) -> None:
        """Waiting would not get it started, or not yet."""
        self._line.pop(gang.title, None)
        if self._turn and self._turn.gang == gang.title:
            self._turn = None

    def catch_up(self, cluster: Cluster, asking: str = "") -> None:
        """A gang's own room does not show as held while it is `asking`."""
        if turn := self._turn:
            let_go = turn.gang != asking and not all(
                uid in cluster.nominees for uid in turn.members
            )
            gang = cluster.index(Gangs).titled(turn.gang)
            if let_go or gang is None or gang.need <= 0:
                self._turn = None
            elif cluster.now >= turn.ends:
                self._time_up(turn, cluster)
        while self._turn is None and self._line:
            name = min(self._line, key=self._line.__getitem__)
            order, gang = self._line.pop(name), cluster.index(Gangs).titled(name)
            if gang and 0 < gang.need <= len(gang.members.pending):
                self._turn = _Turn(name, -order[0], cluster.now + _ANSWER_WITHIN)
                self._call(name)

    def _time_up(self, turn: _Turn, cluster: Cluster) -> None:
        placements = cluster.pods.by_uid
        still_there = [placements[uid] for uid in turn.in_the_way if uid in placements]
        if still_there and all(each.leaving for each in still_there) and not turn.extended:
            # Only once, since a pod may never stop.
            ends = cluster.now + self._args.keep_room_after_seconds
            self._turn = turn._replace(ends=ends, extended=True)
            return
        self._turn = None
        if turn.members:
            length = self._args.keep_room_after_seconds
            if turn.first_in_the_way and all(uid in placements for uid in turn.first_in_the_way):
                length = 2 * self._rests.get(turn.gang, _Rest(0, length)).length
            self._rests[turn.gang] = _Rest(cluster.now + length, length)
            self._call(turn.gang)

    def _call(self, name: str) -> None:
        self._calls[name] = self.version = self.version + 1
