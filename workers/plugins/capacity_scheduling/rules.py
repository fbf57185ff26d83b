"""The arithmetic of min and max, which admission and evictions share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from workers.plugins import Cluster, Demand, Pod, Victims
from workers.plugins.capacity_scheduling.usage import QuotaUsage, Usage, held_by

NOTHING: Counter[str] = Counter()


class Excess(NamedTuple):
    resource: str
    amount: int
    over_max: bool
    """Otherwise it is over what can be borrowed."""


def borrowed(
    usage: Usage, wanted: Mapping[str, int], freed: Counter[str] = NOTHING
) -> dict[str, int]:
    """By how much the request would take the quota above its min, in each resource."""
    above = (
        (name, usage.used(name) - freed[name] + wanted[name] - usage.quota.min[name])
        for name in usage.governed(wanted)
    )
    return {name: amount for name, amount in above if amount > 0}


def is_guaranteed(usage: Usage, wanted: Mapping[str, int], freed: Counter[str] = NOTHING) -> bool:
    return bool(usage.governed(wanted)) and not borrowed(usage, wanted, freed)


def excess_of(
    usage: Usage, wanted: Mapping[str, int], quotas: QuotaUsage, freed: Counter[str] = NOTHING
) -> Excess | None:
    most = usage.quota.max
    for name, amount in wanted.items():
        if name in most and (over := usage.used(name) - freed[name] + amount - most[name]) > 0:
            return Excess(name, over, over_max=True)
    for name in usage.governed(wanted) if (above := borrowed(usage, wanted, freed)) else ():
        if (over := wanted[name] - freed[name] - quotas.lendable(name)) > 0:
            # To be within its own min would do too.
            return Excess(name, min(over, above.get(name, over)), over_max=False)
    return None


def by_quota(victims: Victims, cluster: Cluster) -> dict[Usage, list[Sequence[Pod]]]:
    """Those that are not leaving anyway."""
    usages, placements = cluster.index(QuotaUsage).by_namespace, cluster.pods.by_uid
    found: dict[Usage, list[Sequence[Pod]]] = {}
    for pods in victims:
        if (usage := usages.get(pods[0].namespace)) and not placements[pods[0].uid].leaving:
            found.setdefault(usage, []).append(pods)
    return found


def comebacks(usage: Usage, victims: Victims) -> Iterator[tuple[Counter[str], set[str]]]:
    """Were they all to go: what each would ask for again, and which of that it would borrow."""
    holdings = [held_by(pods) for pods in victims]
    lost = held_by(pod for pods in victims for pod in pods)
    for held in holdings:
        after = {
            name: usage.staying(name) - lost[name] + held[name] for name in usage.governed(held)
        }
        yield held, {name for name, amount in after.items() if amount > usage.quota.min[name]}


def any_is_covered(usage: Usage, victims: Victims) -> bool:
    """Whether the min covers one of them. Its replacement could then reclaim in its turn."""
    return any(usage.governed(held) and not above for held, above in comebacks(usage, victims))


def may_borrow_in_place(usage: Usage, demand: Demand, quotas: QuotaUsage) -> bool:
    """Whether a unit may take a guaranteed one's place, though it will borrow.

    Two teams could then evict each other for ever. But over its limit no new node can help it, so
    it may, as long as no other team is there to reclaim what it borrows.
    """
    contended = (quotas.is_contended(name, but_by=usage) for name in borrowed(usage, demand.total))
    return excess_of(usage, demand.total, quotas) is not None and not any(contended)
