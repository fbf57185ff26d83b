"""The commit log's part for kept room: why "starts by" outlasts the leader that said it.

Release 0.2 passes over these records and drops them, which overcommits nothing. So they do not
change the Lease's format.
"""

import heapq
from collections.abc import Iterable
from typing import NamedTuple, Self

import msgspec

from cluster.coordination.plan_log import digest
from workers.state.kept_room import KeptRoom

# Short, so that the largest gang takes 25,000 bytes. A pod or node that is taken for another only
# misplaces the hold until its unit is tried. A backfilled pod may be evicted, so it has its UID.
_NAME_LENGTH = 6
_MOST_BACKFILLED = 200


class OpenTurn(NamedTuple):
    uid: str  # of one of the unit's pods
    starts_by: float
    until: float
    nodes: str  # for each pod, the digests of its UID and of its node's name, end to end
    backfilled: tuple[tuple[str, float], ...]

    @classmethod
    def of(cls, room: KeptRoom) -> Self:
        nodes = "".join(_short(uid) + _short(node) for uid, node in room.nodes.items())
        last = heapq.nlargest(_MOST_BACKFILLED, room.backfilled.items(), key=lambda each: each[1])
        return cls(next(iter(room.nodes)), room.starts_by, room.until, nodes, tuple(last))

    @property
    def size(self) -> int:
        return len(msgspec.json.encode(self)) + len(",")

    def among(self, uids: Iterable[str], nodes: Iterable[str]) -> KeptRoom | None:
        """Given the pending pods and the nodes. None if any of its own have gone."""
        names = [self.nodes[i : i + _NAME_LENGTH] for i in range(0, len(self.nodes), _NAME_LENGTH)]
        pods = {_short(uid): uid for uid in uids} if len(names) > 2 else {}
        pods[_short(self.uid)] = self.uid
        places = {_short(node): node for node in nodes}
        try:
            held = {pods[uid]: places[n] for uid, n in zip(names[::2], names[1::2], strict=False)}
        except KeyError:
            return None
        return KeptRoom(held, self.starts_by, self.until, dict(self.backfilled)) if held else None


def _short(name: str) -> str:
    return digest(name)[:_NAME_LENGTH]
