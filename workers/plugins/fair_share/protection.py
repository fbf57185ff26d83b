"""Which of a queue's running pods its share protects. The others are borrowers.

Why evictions end while shares stand still: count a queue's protected units at each priority.
Losing a borrower changes no count. A reclaim, or the preemption of a protected unit, raises the
count at the newcomer's priority and changes none above it, which cannot go on for ever.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from workers.plugins import Change, Cluster, Pod
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.fair_share.accounts import Running
from workers.plugins.fair_share.amounts import Tally


class _Unit(NamedTuple):
    place: tuple[bool, int, float, float, str]
    uids: list[str]
    since: float
    needs: str = ""
    """For a member beyond its gang's minimum, a UID of that. It cannot outlast it."""


def borrowers(
    running: Mapping[str, Running], share: Mapping[str, int], cluster: Cluster
) -> dict[str, float]:
    """By UID, since when each one's unit has run."""
    protected, found = Tally(), {}
    for unit in sorted(_units(running, cluster)):
        charges = [running[uid].charge for uid in unit.uids]
        wanted = protected.added_by(charges)
        governed = [name for name in wanted if name in share]
        fits = all(protected[name] + wanted[name] <= share[name] for name in governed)
        if fits and unit.needs not in found:
            for charge in charges:
                protected.count(charge, Change.ADD)
        else:
            found.update(dict.fromkeys(unit.uids, unit.since))
    return found


def _units(running: Mapping[str, Running], cluster: Cluster) -> Iterator[_Unit]:
    def place(pod: Pod) -> tuple[bool, int, float, float, str]:
        its = running[pod.uid]
        return its.preemptable, -its.priority, its.seniority, pod.created, pod.key

    placements = cluster.pods.by_uid
    by_gang: dict[tuple[str, str], list[Pod]] = {}
    for uid, its in running.items():
        # A trial may have lifted a victim. Without it the walk protects the same pods.
        if not its.leaving and uid in placements:
            pod = placements[uid].pod
            if pod.membership:
                by_gang.setdefault((pod.membership.kind, pod.membership.key), []).append(pod)
            else:
                yield _Unit(place(pod), [uid], its.since)
    for key, pods in by_gang.items():
        pods.sort(key=lambda pod: (-pod.priority, place(pod)))
        minimum = _minimum(key, len(pods), cluster)
        uids, first = [pod.uid for pod in pods[:minimum]], min(map(place, pods))
        if uids:
            yield _Unit(first, uids, min(running[uid].since for uid in uids))
        for pod in pods[minimum:]:
            after = max(place(pod), (*first[:-1], f"{first[-1]} {pod.key}"))
            yield _Unit(after, [pod.uid], running[pod.uid].since, uids[0] if uids else "")


def _minimum(key: tuple[str, str], members: int, cluster: Cluster) -> int:
    """How many of a gang's running members go together."""
    gang = cluster.index(Gangs).find(key)
    if gang is None or gang.group.spec.evicted_singly:
        return 0
    if gang.group.spec.evicted_whole:
        return members
    return max(0, gang.group.spec.min_member - gang.members.finished.total())
