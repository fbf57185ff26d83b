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
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import msgspec

T = TypeVar("T")
Grounds = tuple[str, str, Mapping[str, str]]
"""A victim's cause, queue and facts, as the engine gives them."""

# A pod is named by 64 bits of a hash of its UID. Among 150,000 pods, one is taken for a victim
# of a full record once in 60,000 million takeovers.
_DIGEST_BYTES, _DIGEST_LENGTH = 8, 11
VICTIMS_AT_ONCE = 2048  # enough for the largest gang, which must not be split between records
"""In one record. The largest gang that Berth can schedule fits."""
_RECORD_BYTES = 24_000  # a third of the plans' share, so that two namespaces can each have one


class SharedGrounds(NamedTuple):
    """Why the next so many of a record's victims are evicted."""

    victims: int
    cause: str
    queue: str = ""
    facts: tuple[tuple[str, str], ...] = ()


_IN_LESS_AND_LESS_DETAIL: tuple[Callable[[str, str, Mapping[str, str]], SharedGrounds], ...] = (
    lambda cause, queue, facts: SharedGrounds(0, cause, queue, tuple(facts.items())),
    lambda cause, queue, _: SharedGrounds(0, cause, queue),
    lambda cause, *_: SharedGrounds(0, cause),
    lambda *_: SharedGrounds(0, "unknown"),
)


class OpenPlan(NamedTuple):
    namespace: str
    preemptor: str  # the UID of one of the unit's pods
    scheduler_name: str
    nominees: int  # how many of the unit's pods were nominated
    since: float
    victims: str = ""  # their digests, end to end
    name: str = ""  # the preemptor's
    grounds: tuple[SharedGrounds, ...] = ()

    @property
    def size(self) -> int:
        return len(msgspec.json.encode(self)) + len(",")

    def evicting(self, victims: Sequence[tuple[str, Grounds]]) -> Self:
        """With these UIDs, and as much of their grounds as the record has room for."""
        for detail in _IN_LESS_AND_LESS_DETAIL:
            alike: dict[SharedGrounds, list[str]] = {}
            for uid, grounds in victims:
                alike.setdefault(detail(*grounds), []).append(digest(uid))
            record = self._replace(
                victims="".join(itertools.chain(*alike.values())),
                grounds=tuple(each._replace(victims=len(some)) for each, some in alike.items()),
            )
            if record.size <= _RECORD_BYTES:
                break
        return record

    def digests(self) -> Iterator[str]:
        starts = range(0, len(self.victims), _DIGEST_LENGTH)
        return (self.victims[start : start + _DIGEST_LENGTH] for start in starts)

    def grounds_by_digest(self) -> dict[str, Grounds]:
        digests, found = self.digests(), dict[str, Grounds]()
        for count, cause, queue, facts in self.grounds:
            grounds = cause, queue, dict(facts)
            found |= dict.fromkeys(itertools.islice(digests, max(0, count)), grounds)
        return found | dict.fromkeys(digests, ("unknown", "", {}))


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
