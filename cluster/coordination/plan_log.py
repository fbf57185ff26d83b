"""The commit log's part for evictions: why a change of leader costs no further victims.

1. The preemptors are nominated first, so the pods' status says where the room is being made.
2. The victims are in the Lease before the first of them is deleted.
3. A successor deletes those that are left, and waits for them as its predecessor would have.
   If the preemptor has gone it deletes only gangs' members, since an earlier deletion may have
   broken the gang, or may be on its way still.

Release 0.2 passes over these records and drops them, which overcommits nothing. So they do not
change the Lease's format.
"""

import base64
import hashlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# A pod is named by 64 bits of a hash of its UID. Among 150,000 pods, one is taken for a victim
# of a full record once in 60,000 million takeovers.
_DIGEST_BYTES, _DIGEST_LENGTH = 8, 11
VICTIMS_AT_ONCE = 2048  # enough for the largest gang, which must not be split between records
"""In one record. The largest gang that Berth can schedule fits."""


class OpenPlan(NamedTuple):
    namespace: str
    preemptor: str  # the UID of one of the unit's pods
    scheduler_name: str
    nominees: int  # how many of the unit's pods were nominated
    since: float
    victims: str  # their digests, end to end

    @property
    def size(self) -> int:
        named = self.namespace, self.preemptor, self.scheduler_name, self.victims
        return sum(map(len, named)) + 50

    def digests(self) -> Iterator[str]:
        starts = range(0, len(self.victims), _DIGEST_LENGTH)
        return (self.victims[start : start + _DIGEST_LENGTH] for start in starts)


def digest(uid: str) -> str:
    hashed = hashlib.blake2b(uid.encode(), digest_size=_DIGEST_BYTES).digest()
    return base64.b64encode(hashed).decode()[:_DIGEST_LENGTH]


def in_parts(victims: Iterable[tuple[Hashable, T]]) -> Iterator[Sequence[T]]:
    """Cut a plan into parts that fit a record. Victims under one key, a gang's, stay together."""
    together: dict[Hashable, list[T]] = {}
    for key, victim in victims:
        together.setdefault(key, []).append(victim)
    part: list[T] = []
    for some in together.values():
        if part and len(part) + len(some) > VICTIMS_AT_ONCE:
            yield part
            part = []
        part += some
        while len(part) > VICTIMS_AT_ONCE:
            yield part[:VICTIMS_AT_ONCE]
            part = part[VICTIMS_AT_ONCE:]
    if part:
        yield part
