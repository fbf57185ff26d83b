"""Protected pods that may go in the place of borrowers like them.

Borrowers may be spread so that no set of them opens a node. A queue that loses an older pod of the
same shape instead is left with as much, so it has no more to complain of, or to reclaim.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from functools import cached_property

from workers.plugins.fair_share.accounts import Running
from workers.plugins.fair_share.protection import Walk


class StandIns:
    """Of one queue. Valid until its pods, its share or its reclaimable borrowers change."""

    def __init__(
        self,
        walk: Walk,
        share: Mapping[str, int],
        borrowers: Collection[str],
        reclaimable: Iterable[str],
    ) -> None:
        self._walk, self._running = walk, walk.running
        self._share, self._borrowers = share, borrowers
        self._spare = self._shapes(reclaimable)

    def __contains__(self, uid: str) -> bool:
        its = self._running.get(uid)
        if its is None or its.leaving or uid in self._borrowers:
            return False
        return (shape := self._shape(its)) is not None and shape in self._spare

    def of(self, borrowers: Iterable[str]) -> Iterator[str]:
        shapes = self._shapes(borrowers)
        alike = (uid for uid, its in self._running.items() if self._shape(its) in shapes)
        return filter(self.__contains__, alike)

    def allow(self, gone: Collection[str]) -> bool:
        """Whether the queue may lose all of these, of which some are protected."""
        protected = [uid for uid in gone if uid not in self._borrowers]
        if not all(uid in self for uid in protected):
            return False
        lost = self._shapes(gone)
        if any(lost[shape] > self._spare[shape] for shape in self._shapes(protected)):
            return False
        # A larger borrower may be next in the walk, and take the protection of several units.
        return self._walk.protected(self._share, without=gone) >= self._protected

    @cached_property
    def _protected(self) -> Counter[int]:
        return self._walk.protected(self._share)

    def _shapes(self, uids: Iterable[str]) -> Counter[Hashable]:
        return Counter(self._shape(self._running[uid]) for uid in uids)

    def _shape(self, its: Running) -> Hashable:
        """None if it is like no other, since it shares devices or asks for nothing governed."""
        for claim in its.charge.claims:
            if self._walk.claims[claim] > 1 and any(name in self._share for name, _ in claim[1]):
                return None
        amounts = tuple(map(its.charge.get, self._share))
        return (its.preemptable, its.priority, amounts) if its.gang or any(amounts) else None
