"""Which of a queue's running pods its share protects. The others are borrowers.

Why evictions end while shares stand still: count a queue's protected units at each priority.
Losing a borrower changes no count. A reclaim, or the preemption of a protected unit, raises the
count at the newcomer's priority and changes none above it, which cannot go on for ever.
"""

from collections.abc import Iterator, Mapping, Sequence

from workers.model.requests import Resources
from workers.plugins import Cluster
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.fair_share.accounts import Running
from workers.plugins.fair_share.amounts import Amounts, Charge, Claim

_Place = tuple[bool, int, float, float, str]
_Unit = tuple[_Place, Sequence[str], float, str]
"""Its place in the walk, its UIDs, since when it has run, and a UID that it cannot outlast.

That is one of the gang's minimum, for a member beyond it. Each change to a queue makes these anew
for all its pods, and named tuples would double the cost.
"""


def borrowers(
    running: Mapping[str, Running], share: Mapping[str, int], cluster: Cluster
) -> dict[str, float]:
    """By UID, since when each one's unit has run."""
    left, claims = dict(share), set[Claim]()
    found: dict[str, float] = {}
    for _, uids, since, needs in sorted(_units(running, cluster)):
        wanted, new = running[uids[0]].charge
        if new or len(uids) > 1:
            wanted, new = _together([running[uid].charge for uid in uids], but_for=claims)
        fits = needs not in found
        for name, amount in wanted:
            fits = fits and amount <= left.get(name, amount)
        if fits:
            claims.update(new)
            for name, amount in wanted:
                if name in left:
                    left[name] -= amount
        else:
            for uid in uids:
                found[uid] = since
    return found


def _together(charges: list[Charge], but_for: set[Claim]) -> tuple[Resources, tuple[Claim, ...]]:
    """All that they hold, with the devices of their claims, and those claims."""
    new = {claim for charge in charges for claim in charge.claims} - but_for
    total = Amounts()
    for resources in (*(each.resources for each in charges), *(devices for _, devices in new)):
        total.add(resources)
    return tuple(total.items()), tuple(new)


def _units(running: Mapping[str, Running], cluster: Cluster) -> Iterator[_Unit]:
    placements = cluster.pods.by_uid
    by_gang: dict[tuple[str, str], list[tuple[int, _Place, str]]] = {}
    for uid, (_, priority, leaving, since, seniority, preemptable) in running.items():
        # A trial may have lifted a victim. Without it the walk protects the same pods.
        if not leaving and uid in placements:
            pod = placements[uid].pod
            place = preemptable, -priority, seniority, pod.created, pod.key
            if gang := pod.membership:
                by_gang.setdefault((gang.kind, gang.key), []).append((-pod.priority, place, uid))
            else:
                yield place, (uid,), since, ""
    for key, members in by_gang.items():
        members.sort()
        minimum = _minimum(key, len(members), cluster)
        uids = tuple(uid for _, _, uid in members[:minimum])
        first = min(place for _, place, _ in members)
        if uids:
            yield first, uids, min(running[uid].since for uid in uids), ""
        for _, place, uid in members[minimum:]:
            after = max(place, (*first[:-1], f"{first[-1]} {place[-1]}"))
            yield after, (uid,), running[uid].since, uids[0] if uids else ""


def _minimum(key: tuple[str, str], members: int, cluster: Cluster) -> int:
    """How many of a gang's running members go together."""
    gang = cluster.index(Gangs).find(key)
    if gang is None or gang.group.spec.evicted_singly:
        return 0
    if gang.group.spec.evicted_whole:
        return members
    return max(0, gang.group.spec.min_member - gang.members.finished.total())
