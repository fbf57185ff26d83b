"""Protected pods that may go in the place of borrowers.

Borrowers may be spread so that no set of them opens a node. A queue may then lose older pods
instead, if its share goes on to protect as much of its borrowers. It is left with no less, so it
has no more to complain of, or to reclaim.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

from workers.plugins.fair_share.accounts import Running
from workers.plugins.fair_share.amounts import Tally
from workers.plugins.fair_share.protection import Walk

_Rank = tuple[bool, int]
"""Whether a pod is preemptable, and its priority. Only equals are exchanged."""
_Sum = dict[tuple[_Rank, str], int]
"""By rank and governed resource."""


class StandIns:
    """Of one queue. Valid until its pods, its share or its reclaimable borrowers change."""

    def __init__(
        self,
        walk: Walk,
        share: Mapping[str, int],
        borrowers: Collection[str],
        reclaimable: Collection[str],
    ) -> None:
        self._walk, self._running = walk, walk.running
        self._share, self._borrowers = share, borrowers
        self.borrowed = Tally.of(self._running[uid].charge for uid in reclaimable)
        """What the reclaimable borrowers hold."""
        self._spare = {uid for uid in reclaimable if not self._shares_devices(self._running[uid])}
        self._in_all = self._sum(self._spare)
        self._ranks = {rank for rank, _ in self._in_all}
        self._verdicts: dict[frozenset[str], bool] = {}

    def __contains__(self, uid: str) -> bool:
        its = self._running.get(uid)
        if its is None or its.leaving or uid in self._borrowers or _rank(its) not in self._ranks:
            return False
        held = self._sum((uid,))
        is_governed = bool(held or its.gang)
        return is_governed and _covers(self._in_all, held) and not self._shares_devices(its)

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self._running)

    def allow(self, gone: frozenset[str]) -> bool:
        """Whether the queue may lose all of these, of which some are protected."""
        if gone not in self._verdicts:
            self._verdicts[gone] = self._judge(gone)
        return self._verdicts[gone]

    def _judge(self, gone: frozenset[str]) -> bool:
        running, borrowers = self._running, self._borrowers
        if not running.keys() >= gone:  # it lacks those that this batch has placed
            return False
        protected = [uid for uid in gone if uid not in borrowers]
        if not _covers(self._in_all, self._sum((*protected, *(gone & self._spare)))):
            return False
        # A member that asks for nothing governed goes only with one that does.
        gangs = {running[uid].gang for uid in gone if self._sum((uid,))}
        if not all(uid in self and running[uid].gang in gangs for uid in protected):
            return False
        # The walk has the last word. A borrower that it comes to protect may crowd out others.
        after = self._walk.borrowers(self._share, without=gone)
        exposed = (uid for uid in after if uid not in borrowers)
        gained = self._sum(self._spare.difference(gone, after))
        return _covers(gained, self._sum((*protected, *exposed)))

    def _sum(self, uids: Iterable[str]) -> _Sum:
        total: _Sum = {}
        for its in map(self._running.__getitem__, uids):
            for name, amount in its.charge.in_all:
                if amount and name in self._share:
                    key = _rank(its), name
                    total[key] = total.get(key, 0) + amount
        return total

    def _shares_devices(self, its: Running) -> bool:
        """Then what it adds to its queue's use depends on others."""
        shared = (
            devices for key, devices in its.charge.claims if self._walk.claims[key, devices] > 1
        )
        return any(name in self._share for devices in shared for name, _ in devices)


def _rank(its: Running) -> _Rank:
    return its.preemptable, its.priority


def _covers(one: _Sum, other: _Sum) -> bool:
    return all(amount <= one.get(key, 0) for key, amount in other.items())
