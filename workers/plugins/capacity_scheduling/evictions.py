"""Who may be evicted where there are quotas.

Evictions end because each one either lessens what some quota borrows, or puts a higher priority
in the place of a lower one without turning a guaranteed unit into a reclaimer.
"""

from collections import Counter
from collections.abc import Collection, Hashable

from workers.plugins import (
    SYSTEM_PRIORITY,
    Cluster,
    Demand,
    EvictionPolicy,
    Guard,
    Permit,
    Placement,
    Pod,
    VictimRule,
    Victims,
)
from workers.plugins.capacity_scheduling import rules
from workers.plugins.capacity_scheduling.usage import QuotaUsage, Usage


def _guaranteed_in(demand: Demand, quotas: QuotaUsage) -> Usage | None:
    usage = quotas.by_namespace.get(demand.namespace)
    return usage if usage and rules.is_guaranteed(usage, demand.total) else None


class Reclaim(EvictionPolicy):
    """A guaranteed unit evicts other quotas' borrowers, of any priority."""

    def wake_token(self, cluster: Cluster) -> Hashable:
        return cluster.index(QuotaUsage).version

    def wake_token_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        quotas = cluster.index(QuotaUsage)
        usage = quotas.by_namespace.get(pod.namespace)
        return usage and (usage.version, quotas.lent_version)

    def permit(self, demand: Demand, cluster: Cluster) -> Permit | None:
        quotas = cluster.index(QuotaUsage)
        if (own := _guaranteed_in(demand, quotas)) is None:
            return None

        def borrows(namespace: str) -> bool:
            usage = quotas.by_namespace.get(namespace)
            if usage is None or usage is own or usage.quota.problem:  # then its min is unknown
                return False
            least = usage.quota.min
            named = (name for name in demand.total if name in least or name in own.quota.min)
            return any(usage.placed[name] > least.get(name, 0) for name in named)

        def is_borrowers(placement: Placement) -> bool:
            return borrows(placement.pod.namespace)

        return (
            Permit(SYSTEM_PRIORITY, is_borrowers, cause="reclaim")
            if any(map(borrows, quotas.borrowers))
            else None
        )

    def keeps_room_from(self, demand: Demand, cluster: Cluster) -> int:
        is_guaranteed = _guaranteed_in(demand, cluster.index(QuotaUsage))
        return SYSTEM_PRIORITY - 1 if is_guaranteed else demand.priority


class Guarantees(VictimRule):
    """Between two quotas priority counts for nothing, and what a min covers stays."""

    def wake_token(self, cluster: Cluster) -> Hashable:
        return cluster.index(QuotaUsage).version

    def wake_token_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        quotas, priority = cluster.index(QuotaUsage), cluster.priority_of(pod)
        if (own := quotas.by_namespace.get(pod.namespace)) is None:
            outranks = any(each < priority for each in cluster.pods.priorities)
            return (quotas.lent_version, len(quotas.by_namespace)) if outranks else None
        if not own.below(priority, "pods"):
            return own, len(quotas.by_namespace)
        contended = tuple(quotas.is_contended(name, but_by=own) for name in own.quota.min)
        return own, own.version, contended

    def is_active(self, cluster: Cluster) -> bool:
        return bool(cluster.index(QuotaUsage).by_namespace)

    def concerns(self, victim: Pod, cluster: Cluster) -> bool:
        return victim.namespace in cluster.index(QuotaUsage).by_namespace

    def protects(self, victim: Pod, preemptor: Pod, cluster: Cluster) -> bool:
        if victim.namespace == preemptor.namespace or preemptor.priority >= SYSTEM_PRIORITY:
            return False
        return self.concerns(victim, cluster) and self.concerns(preemptor, cluster)

    def guard(self, demand: Demand, cluster: Cluster) -> Guard | None:
        if demand.priority >= SYSTEM_PRIORITY:
            return None
        quotas = cluster.index(QuotaUsage)
        own = quotas.by_namespace.get(demand.namespace)
        # Whether it will be guaranteed depends on the whole plan. `WithinQuota` has the last word.
        at_home = own is not None and (
            rules.may_borrow_in_place(own, demand, quotas)
            or rules.is_guaranteed(
                own,
                demand.total,
                Counter({r: own.below(demand.priority, r) for r in own.quota.min}),
            )
        )

        def allows(victims: Victims, short: Collection[str]) -> bool:
            for usage, theirs in rules.by_quota(victims, cluster).items():
                if own and usage is not own:
                    if not _all_borrow(usage, theirs, short, own):
                        return False
                elif not at_home and rules.any_is_covered(usage, theirs):
                    return False
            return True

        return allows


def _all_borrow(usage: Usage, victims: Victims, short: Collection[str], claimant: Usage) -> bool:
    """In a resource that is short. So nobody loses a GPU for borrowing plentiful cpu."""
    for held, above in rules.comebacks(usage, victims):
        borrowed = above if usage.governed(held) else claimant.governed(held)
        if not any(name in short for name in borrowed):
            return False
    return True
