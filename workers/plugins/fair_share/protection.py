"""Which of a queue's running pods its share protects. The others are borrowers.

Why evictions end while shares stand still: add up what a queue's protected units hold at each
priority. Losing a borrower changes no sum, and stand-ins go only if that lowers none. A reclaim, or
the preemption of a protected unit, raises the sum at the newcomer's priority and changes none above
it, which cannot go on for ever.
"""

import bisect
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from workers.model.requests import Resources
from workers.plugins import Change, Cluster
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.fair_share.accounts import Running
from workers.plugins.fair_share.amounts import Amounts, Charge, Claim

_Place = tuple[bool, int, float, float, str]


class _Unit(NamedTuple):
    place: _Place
    uids: Sequence[str]
    since: float
    needs: str = ""
    """For a member beyond its gang's minimum, a UID of that. It cannot outlast it."""


class Walk:
    """A queue's running units in order. Only the end, where the share runs out, is ever walked."""

    def __init__(self, running: Mapping[str, Running], cluster: Cluster) -> None:
        self.running, self._cluster = running, cluster
        self.claims: Counter[Claim] = Counter()
        """How many of the pods use each."""
        self._lone: list[_Unit] = []
        self._in_gangs: dict[str, None] = {}
        self._total = Amounts()
        for uid, its in sorted(running.items(), key=lambda each: _place(each[1])):
            self.count(uid, its, Change.ADD)

    def count(self, uid: str, its: Running, change: Change) -> None:
        if its.leaving:
            return
        self._total.add(its.charge.resources, change)
        for claim in its.charge.claims:
            self.claims[claim] += change
            if not self.claims[claim]:
                del self.claims[claim]
        if its.gang and change is Change.ADD:
            self._in_gangs[uid] = None
        elif its.gang:
            del self._in_gangs[uid]
        elif change is Change.ADD:
            bisect.insort(self._lone, _Unit(_place(its), (uid,), its.since))
        else:
            del self._lone[_position(self._lone, uid, its)]

    def borrowers(
        self, share: Mapping[str, int], without: Collection[str] = ()
    ) -> dict[str, float]:
        """By UID, since when each one's unit has run, were the pods in `without` gone."""
        running, units = self.running, self._units(without)
        left = {name: amount - self._total[name] for name, amount in share.items()}
        for uid in without:
            _take(left, running[uid].charge.resources, -1)
        # Those before `first` fit together. Shared claims do not add up, so then all are walked.
        first = len(units)
        while first and (self.claims or min(left.values(), default=0) < 0):
            first -= 1
            for uid in units[first].uids:
                _take(left, running[uid].charge.resources, -1)
        found: dict[str, float] = {}
        claims: set[Claim] = set()
        for _, uids, since, needs in units[first:]:
            wanted, new = running[uids[0]].charge
            if new or len(uids) > 1:
                wanted, new = _together([running[uid].charge for uid in uids], but_for=claims)
            if needs in found or any(amount > left.get(name, amount) for name, amount in wanted):
                found.update(dict.fromkeys(uids, since))
            else:
                claims.update(new)
                _take(left, wanted, 1)
        return found

    def _units(self, without: Collection[str]) -> list[_Unit]:
        units = self._lone[:]
        for uid in without:
            if uid not in self._in_gangs:
                del units[_position(units, uid, self.running[uid])]
        for unit in sorted(self._gang_units(without)):
            bisect.insort(units, unit)
        return units

    def _gang_units(self, without: Collection[str]) -> Iterator[_Unit]:
        running = self.running
        by_gang: dict[tuple[str, str], list[tuple[int, _Place, str]]] = {}
        for uid in self._in_gangs.keys() - without:
            its = running[uid]
            assert its.gang
            by_gang.setdefault(its.gang, []).append((-its.own_priority, _place(its), uid))
        for key, members in by_gang.items():
            members.sort()
            minimum = _minimum(key, len(members), self._cluster)
            uids = tuple(uid for _, _, uid in members[:minimum])
            first = min(place for _, place, _ in members)
            if uids:
                yield _Unit(first, uids, min(running[uid].since for uid in uids))
            for _, place, uid in members[minimum:]:
                after = max(place, (*first[:-1], f"{first[-1]} {place[-1]}"))
                yield _Unit(after, (uid,), running[uid].since, uids[0] if uids else "")


def _place(its: Running) -> _Place:
    return its.preemptable, -its.priority, its.seniority, its.created, its.key


def _position(units: list[_Unit], uid: str, its: Running) -> int:
    """Of a lone pod that is among them."""
    return bisect.bisect_left(units, (_place(its), (uid,)))


def _take(left: dict[str, int], resources: Resources, times: int) -> None:
    for name, amount in resources:
        if name in left:
            left[name] -= times * amount


def _together(charges: list[Charge], but_for: set[Claim]) -> tuple[Resources, tuple[Claim, ...]]:
    """All that they hold, with the devices of their claims, and those claims."""
    new = {claim for charge in charges for claim in charge.claims} - but_for
    total = Amounts()
    for resources in (*(each.resources for each in charges), *(devices for _, devices in new)):
        total.add(resources)
    return tuple(total.items()), tuple(new)


def _minimum(key: tuple[str, str], members: int, cluster: Cluster) -> int:
    """How many of a gang's running members go together."""
    gang = cluster.index(Gangs).find(key)
    if gang is None or gang.group.spec.evicted_singly:
        return 0
    if gang.group.spec.evicted_whole:
        return members
    return max(0, gang.group.spec.min_member - gang.members.finished.total())
