"""Later pods pass a gang that does not fit, but not for ever.

One gang at a time picks nodes, and keeps their room as it comes free.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from cachetools import LRUCache

from workers.framework.groups import GroupTrial, Rank
from workers.model import Pod
from workers.plugins.coscheduling.gang import CoschedulingArgs, Gang
from workers.state.cluster import Cluster
from workers.state.table import Mask

_NODES_TRIED = 8
_NEVER_LEAVE = ("DaemonSet", "Node")


class _Turn(NamedTuple):
    gang: str
    order: tuple[int, float, str]
    ends: float


class Turns:
    """Whose turn it is. A new leader starts afresh."""

    def __init__(self, args: CoschedulingArgs) -> None:
        self._args = args
        self._turn: _Turn | None = None
        self._resting_until: LRUCache[str, float] = LRUCache(1024)
        self.version = 0
        """Moves when a turn ends, so that the next gang asks again."""

    def due_in(self, gang: Gang, needed: Sequence[Pod], now: float) -> float:
        """Seconds until the gang has waited long enough to ask for a turn."""
        complete = max(gang.group.created, *(pod.created for pod in needed))
        due = complete + self._args.keep_room_after_seconds
        return max(due, self._resting_until.get(gang.title, 0)) - now

    def left_for(self, gang: Gang, rank: Rank, cluster: Cluster) -> float:
        """Seconds that the gang's turn lasts, if it has the turn or may take it. Otherwise 0."""
        turn = self.current(cluster)
        if turn and turn.gang == gang.title:
            return turn.ends - cluster.now
        return self._args.keep_room_for_seconds if turn is None or _order(rank) < turn.order else 0

    def take(self, gang: Gang, rank: Rank, now: float) -> None:
        if not self._turn or self._turn.gang != gang.title:
            self.version += self._turn is not None  # the other gang must let go
            self._turn = _Turn(gang.title, _order(rank), now + self._args.keep_room_for_seconds)

    def give_up(self, gang: Gang) -> None:
        if self._turn and self._turn.gang == gang.title:
            self._turn, self.version = None, self.version + 1

    def current(self, cluster: Cluster) -> _Turn | None:
        if turn := self._turn:
            gang = Gang.titled(turn.gang, cluster)
            if cluster.now >= turn.ends:
                self._resting_until[turn.gang] = cluster.now + self._args.keep_room_after_seconds
            if (
                cluster.now >= turn.ends
                or gang is None
                or not 0 < gang.need <= len(gang.members.pending)
            ):
                self._turn, self.version = None, self.version + 1
        return self._turn


def _order(rank: Rank) -> tuple[int, float, str]:
    return -rank.priority, rank.created, rank.name


def place_as_if_empty(pod: Pod, within: Mask | None, trial: GroupTrial) -> bool:
    """Take free room, or else empty the node that has the fewest pods to wait for."""
    if trial.place(pod, within):
        return True
    cluster, rows = trial.cluster, trial.resolvable(pod)
    if within is not None:
        rows = rows[within.take(rows)]
    table = cluster.table
    counts = table.column("pod count", lambda info: info.pods, table.changes).take(rows)
    leavers = ((row, _leavers(row, pod, cluster)) for row in rows.take(counts.argsort()).tolist())
    for row, pods in islice((pair for pair in leavers if pair[1]), _NODES_TRIED):
        mark = trial.mark()
        for other in pods:
            trial.remove(other)
        if trial.place(pod, table.only(table.infos[row].node.name)):
            return True
        trial.roll_back(mark)
    return False


def _leavers(row: int, member: Pod, cluster: Cluster) -> list[Pod]:
    ours = member.membership and member.membership.key
    return [
        pod
        for pod in (placement.pod for placement in cluster.pods.on(row))
        if not (pod.controller and pod.controller.kind in _NEVER_LEAVE)
        and not (pod.membership and pod.membership.key == ours)
    ]
