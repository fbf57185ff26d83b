"""CapacityScheduling: ElasticQuotas share a cluster between namespaces.

A namespace never uses more than its max. Up to its min it is guaranteed room, and takes that back
from borrowers. Between the two it borrows what the others' mins leave unused.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from workers.framework.args import Args
from workers.framework.cluster_rules import Checks, ClusterFilter, FilterState
from workers.framework.extension import SCHEDULER_ERROR, Rejected
from workers.framework.plugin import Plugin
from workers.framework.points import (
    ANY_PRIORITY,
    FailedAttempt,
    Patch,
    PostFilter,
    PostFilterResult,
    StatusWriter,
    VictimRule,
    Write,
)
from workers.model import Pod, format_quantity
from workers.model.gangs import QUOTA_KINDS
from workers.model.requests import Resources
from workers.plugins.quota_order import QuotaOrder
from workers.plugins.victim_search import VictimSearch
from workers.state.cluster import NOMINATIONS, Cluster
from workers.state.pod_index import Placement
from workers.state.quota_usage import QuotaUsage, Usage
from workers.state.table import Change

QUOTA_EXCEEDED = "QuotaExceeded"
_ENOUGH_CANDIDATES = 100
_BORROWERS_NAMED = 5
Request = tuple[str, Resources]
"""A namespace, and what a pod of it asks for."""


def _sum(pods: Iterable[Pod]) -> Counter[str]:
    total: Counter[str] = Counter()
    for pod in pods:
        total.update(dict(pod.spec.requests.resources))
    return total


def _over_min(wanted: Mapping[str, int], usage: Usage, quotas: QuotaUsage) -> list[str]:
    """The resources that it would have to borrow. One that no min names is never borrowed."""
    return [
        resource
        for resource, amount in wanted.items()
        if resource in quotas.total_min
        and usage.used(resource) + amount > usage.quota.min.get(resource, 0)
    ]


def _check(namespace: str, wanted: Mapping[str, int], quotas: QuotaUsage) -> None:
    """The messages leave out what is in use, or every pod's end would rewrite them all."""
    if (usage := quotas.by_namespace.get(namespace)) is None:
        return
    quota = usage.quota
    if quota.problem:
        raise Rejected(f"ElasticQuota {quota.key}: {quota.problem}").because(SCHEDULER_ERROR)
    for resource, amount in wanted.items():
        if resource in quota.max and usage.used(resource) + amount > quota.max[resource]:
            most = format_quantity(resource, quota.max[resource])
            message = f"ElasticQuota {quota.key} would pass its max of {most} {resource}"
            raise Rejected(message).because(QUOTA_EXCEEDED)
    if _over_min(wanted, usage, quotas):
        for resource in wanted.keys() & quotas.total_min.keys():
            if quotas.total_used.get(resource, 0) + wanted[resource] > quotas.total_min[resource]:
                message = f"would pass its min, with no {resource} to borrow"
                raise Rejected(f"ElasticQuota {quota.key} {message}").because(QUOTA_EXCEEDED)


class _Admitted(FilterState):
    def outdated_by(self, pod: Pod) -> bool:
        return True  # starting anew is as quick as following

    def checks(self) -> Checks:
        return ()


class WithinQuota(ClusterFilter[Request]):
    def wake_token(self, cluster: Cluster) -> Hashable:
        quotas = cluster.index(QuotaUsage)
        return quotas.version, cluster.version_of([NOMINATIONS]) if quotas.by_namespace else 0

    def prepare(self, pod: Pod, cluster: Cluster) -> Request | None:
        if pod.namespace in cluster.index(QuotaUsage).by_namespace:
            return pod.namespace, pod.spec.requests.resources
        return None

    def start(self, input: Request, cluster: Cluster) -> FilterState:
        namespace, resources = input
        _check(namespace, dict(resources), cluster.index(QuotaUsage))
        return _Admitted()

    def admit(self, pods: Sequence[Pod], at_least: Mapping[str, int], cluster: Cluster) -> None:
        quotas = cluster.index(QuotaUsage)
        if pods[0].namespace in quotas.by_namespace:
            _check(pods[0].namespace, _sum(pods) | Counter(at_least), quotas)

    def reacts_to(self, pod: Pod) -> bool:
        return False

    def may_be_helped_by_pod(
        self, input: Request, cluster: Cluster, pod: Pod, change: Change
    ) -> bool:
        return change is Change.REMOVE and pod.namespace in cluster.index(QuotaUsage).by_namespace

    def explain_pod(self, pod: Pod, cluster: Cluster) -> Iterator[str]:
        quotas = cluster.index(QuotaUsage)
        if (usage := quotas.by_namespace.get(pod.namespace)) is None:
            return
        quota = usage.quota
        for resource, _ in pod.spec.requests.resources:
            if resource not in quota.max and resource not in quotas.total_min:
                continue
            used = format_quantity(resource, usage.used(resource))
            least = format_quantity(resource, quota.min.get(resource, 0))
            most = (
                format_quantity(resource, quota.max[resource]) if resource in quota.max else "none"
            )
            yield f"ElasticQuota {quota.key} uses {used} {resource} (min {least}, max {most})."
            borrowed = Counter(
                {name: u.above_min(resource) for name, u in quotas.by_namespace.items()}
            )
            if resource in quotas.total_min and (
                most_first := (+borrowed).most_common(_BORROWERS_NAMED)
            ):
                named = (f"{name} {format_quantity(resource, n)}" for name, n in most_first)
                yield f"Borrowing {resource}: {', '.join(named)}."


class Reclaim(PostFilter):
    """Only guaranteed requests reclaim, so no two namespaces can evict each other in turn."""

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self._search = VictimSearch()

    def wake_token(self, cluster: Cluster) -> Hashable:
        return cluster.index(QuotaUsage).version

    def victims_below(self, pod: Pod, cluster: Cluster) -> int | None:
        quotas = cluster.index(QuotaUsage)
        # A pod that is nominated already counts as used, and is woken through its node.
        return ANY_PRIORITY if _reclaimable(pod, (), quotas) else None

    def post_filter(self, attempt: FailedAttempt) -> PostFilterResult:
        pod, cluster = attempt.pod, attempt.cluster
        quotas = cluster.index(QuotaUsage)
        borrowed = _reclaimable(pod, attempt.rest or (), quotas)
        if not (borrowed and len(attempt.resolvable)):
            return PostFilterResult(node="")
        if attempt.awaits_victims:
            return PostFilterResult(node=None)
        occupied = np.zeros(len(cluster.table.infos), np.bool_)
        for namespace in borrowed:
            occupied[[each.row for each in cluster.pods.in_namespace(namespace)]] = True
        rows = attempt.resolvable[occupied.take(attempt.resolvable)]
        found = self._search.search(
            attempt,
            rows,
            lambda row: _borrowers_on(attempt, row, borrowed),
            _ENOUGH_CANDIDATES,
            repeatable=False,
        )
        return found if isinstance(found, PostFilterResult) else PostFilterResult(node="")


def _reclaimable(pod: Pod, rest: Sequence[Pod], quotas: QuotaUsage) -> dict[str, dict[str, int]]:
    """If the request is guaranteed: by namespace, how far others are above their min in it.

    A namespace that is giving back all it borrowed is listed with amounts of 0 or less.
    """
    usage = quotas.by_namespace.get(pod.namespace)
    if usage is None or usage.quota.problem or not pod.spec.may_preempt:
        return {}
    wanted = _sum([pod, *rest])
    if _over_min(wanted, usage, quotas):
        return {}
    resources = wanted.keys() & quotas.total_min.keys()
    return {
        namespace: {resource: other.above_min(resource) for resource in resources}
        for namespace, other in quotas.by_namespace.items()
        if other is not usage
        and not other.quota.problem  # its min is unknown
        and any(other.placed.get(r, 0) > other.quota.min.get(r, 0) for r in resources)
    }


def _borrowers_on(
    attempt: FailedAttempt, row: int, borrowed: Mapping[str, Mapping[str, int]]
) -> list[Placement]:
    """Lowest priority, then newest, first; each only while its namespace is still above its min."""
    rules = attempt.victim_rules
    placements = [each for each in attempt.cluster.pods.on(row) if each.pod.namespace in borrowed]
    placements.sort(key=lambda each: (rules.priority_of(each.pod), -each.pod.created, each.pod.key))
    left = {each.pod.namespace: Counter(borrowed[each.pod.namespace]) for each in placements}
    evictable = []
    for placement in placements:
        pod, above = placement.pod, left[placement.pod.namespace]
        if pod.terminating:
            evictable.append(placement)
        elif any(above[resource] > 0 for resource, _ in pod.held.resources):
            evictable.append(placement)
            above.subtract({resource: n for resource, n in pod.held.resources if resource in above})
    return evictable


class OwnPodsOnly(VictimRule):
    """Between two quotas, priority counts for nothing."""

    def wake_token(self, cluster: Cluster) -> Hashable:
        return cluster.index(QuotaUsage).version

    def is_active(self, cluster: Cluster) -> bool:
        return bool(cluster.index(QuotaUsage).by_namespace)

    def protects(self, victim: Pod, preemptor: Pod, cluster: Cluster) -> bool:
        with_quota = cluster.index(QuotaUsage).by_namespace
        both = preemptor.namespace in with_quota and victim.namespace in with_quota
        return both and victim.namespace != preemptor.namespace


class ReportUsage(StatusWriter):
    def writes(self, cluster: Cluster) -> Iterator[Write]:
        for usage in cluster.index(QuotaUsage).by_namespace.values():
            quota = usage.quota
            used = {name: usage.placed.get(name, 0) for name in quota.min.keys() | quota.max.keys()}
            if used != quota.reported:
                shown = {name: format_quantity(name, amount) for name, amount in used.items()}
                patch = {"status": {"used": dict.fromkeys(quota.reported) | shown}}
                yield Patch(quota, patch, subresource="status", same_version=False)


PLUGIN = Plugin(
    "CapacityScheduling",
    queue_sort=QuotaOrder,
    filter=WithinQuota,
    post_filter=Reclaim,
    victims=OwnPodsOnly,
    status=ReportUsage,
    kinds=QUOTA_KINDS,
    indexes=(QuotaUsage,),
)
