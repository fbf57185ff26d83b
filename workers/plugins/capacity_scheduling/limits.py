"""Admits a unit that is within its quota's max, and within its min or what can be borrowed."""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

from workers.model import format_quantity
from workers.plugins import (
    SCHEDULER_ERROR,
    SYSTEM_PRIORITY,
    Cluster,
    Demand,
    Limit,
    OverLimit,
    Placement,
    Pod,
    Rejected,
    Shortfall,
    Victims,
)
from workers.plugins.capacity_scheduling import rules
from workers.plugins.capacity_scheduling.usage import QuotaUsage, Usage, held_by

QUOTA_EXCEEDED = "QuotaExceeded"
_BORROWERS_NAMED = 5


class _Headroom(NamedTuple):
    """What is left of a quota's max or min, were its pods of a priority `below` gone."""

    usage: Usage
    resource: str
    of_max: bool
    below: int | None = None

    def read(self, cluster: Cluster) -> int:
        usage, resource = self.usage, self.resource
        bound = (usage.quota.max if self.of_max else usage.quota.min).get(resource, 0)
        lower = 0 if self.below is None else usage.below(self.below, resource)
        return bound - usage.used(resource) + lower


class _Lendable(NamedTuple):
    resource: str

    def read(self, cluster: Cluster) -> int:
        return cluster.index(QuotaUsage).lendable(self.resource)


class _LendableInPlace(NamedTuple):
    """For a unit that would evict its own quota's pods. Without any, it waits with all others."""

    usage: Usage
    resource: str
    below: int

    def read(self, cluster: Cluster) -> int:
        lower = self.usage.below(self.below, self.resource)
        return lower + cluster.index(QuotaUsage).lendable(self.resource) if lower else -1


class WithinQuota(Limit):
    """The messages leave out what is in use, or every pod's end would rewrite them all."""

    def applies_to(self, pod: Pod, cluster: Cluster) -> bool:
        return pod.namespace in cluster.index(QuotaUsage).by_namespace

    def wake_token(self, cluster: Cluster) -> Hashable:
        quotas = cluster.index(QuotaUsage)
        return quotas.version, quotas.is_growing

    def wake_token_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        usage = cluster.index(QuotaUsage).by_namespace.get(pod.namespace)
        return usage and (usage, usage.terms)

    def admit(self, demand: Demand, victims: Victims, cluster: Cluster) -> None:
        quotas = cluster.index(QuotaUsage)
        usage = quotas.by_namespace[demand.namespace]
        if usage.quota.problem:
            problem = f"ElasticQuota {usage.quota.key}: {usage.quota.problem}"
            raise Rejected(problem).because(SCHEDULER_ERROR)
        ours = (pod for pods in victims for pod in pods if pod.namespace == demand.namespace)
        freed = held_by(pod for pod in ours if _can_stop(cluster.pods.by_uid[pod.uid], cluster))
        above = rules.borrowed(usage, demand.total, freed)
        if excess := rules.excess_of(usage, demand.total, quotas, freed):
            raise _over(usage, demand, excess, cluster)
        if not (above and freed) or demand.priority >= SYSTEM_PRIORITY:
            return
        own = rules.by_quota(victims, cluster).get(usage, [])
        if rules.any_is_covered(usage, own) and not rules.may_borrow_in_place(
            usage, demand, quotas
        ):
            raise _over(usage, demand, rules.Excess(*above.popitem(), over_max=False), cluster)

    def explain_pod(self, pod: Pod, cluster: Cluster) -> Iterator[str]:
        quotas = cluster.index(QuotaUsage)
        if (usage := quotas.by_namespace.get(pod.namespace)) is None:
            return
        quota = usage.quota
        for resource, _ in pod.spec.requests.resources:
            if resource not in quota.max and resource not in quota.min:
                continue
            shown = partial(format_quantity, resource)
            least, most = (
                shown(bound[resource]) if resource in bound else "none"
                for bound in (quota.min, quota.max)
            )
            used = shown(usage.used(resource))
            yield f"ElasticQuota {quota.key} uses {used} {resource} (min {least}, max {most})."
            borrowed = Counter(
                {
                    namespace: other.staying(resource) - other.quota.min[resource]
                    for namespace, other in quotas.by_namespace.items()
                    if resource in other.quota.min
                }
            )
            if most_first := (+borrowed).most_common(_BORROWERS_NAMED):
                named = (f"{namespace} {shown(amount)}" for namespace, amount in most_first)
                yield f"Borrowing {resource}: {', '.join(named)}."


def _can_stop(placement: Placement, cluster: Cluster) -> bool:
    """A pod on a lost node counts against its quota long after it is deleted."""
    return not cluster.is_lost(placement.node)


def _over(usage: Usage, demand: Demand, excess: rules.Excess, cluster: Cluster) -> Rejected:
    resource, priority, wanted = excess.resource, demand.priority, demand.total

    def relief(below: int) -> Iterator[tuple[Placement, int]]:
        below = min(below, priority)
        for each in (
            cluster.pods.in_namespace(demand.namespace) if usage.below(below, resource) else ()
        ):
            amount = each.pod.held.get(resource)
            if amount and each.priority < below and _can_stop(each, cluster):
                yield each, amount

    if excess.over_max:
        most = format_quantity(resource, usage.quota.max[resource])
        problem = f"would pass its max of {most} {resource}"
        until = [
            Shortfall(_Headroom(usage, resource, True, below), wanted[resource])
            for below in (None, priority)
        ]
    else:
        problem = f"would pass its min, with no {resource} to borrow"
        until = [
            Shortfall(_Lendable(resource), wanted[resource]),
            Shortfall(_LendableInPlace(usage, resource, priority), wanted[resource]),
            *(
                Shortfall(_Headroom(usage, name, False, below), wanted[name])
                for name in rules.borrowed(usage, wanted)
                for below in (None, priority)
            ),
        ]
    message = f"ElasticQuota {usage.quota.key} {problem}"
    return OverLimit(message, until, excess.amount, relief).because(QUOTA_EXCEEDED)
