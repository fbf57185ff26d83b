"""CapacityScheduling's order of the queue.

A unit that its quota's min covers goes before any borrower, or the borrower would take new room
only to be evicted from it. Borrowers take turns, the quota with the least used/min first.
"""

import heapq
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from workers.model import Pod
from workers.plugins import Cluster, Lane, QueuedUnit, QueueSort, Unit
from workers.plugins.capacity_scheduling.usage import QuotaUsage, Usage

_GUARANTEED = -1.0  # sorts before every borrower's share


def _requests(pods: Collection[Pod]) -> dict[str, int]:
    total: dict[str, int] = {}
    for pod in pods:
        for resource, amount in pod.spec.requests.resources:
            if amount:
                total[resource] = total.get(resource, 0) + amount
    return total


class _Account:
    """What a quota uses, with the units that this batch has taken so far."""

    def __init__(self, usage: Usage) -> None:
        self._min, self._max = usage.quota.min, usage.quota.max
        self._used = {resource: usage.used(resource) for resource in (*self._min, *self._max)}

    def share(self, wanted: Mapping[str, int]) -> float:
        """The highest used/min among the wanted resources, unless the min covers them."""
        named = [(name, self._used[name], self._min[name]) for name in wanted if name in self._min]
        if named and all(used + wanted[name] <= least for name, used, least in named):
            return _GUARANTEED
        shares = (used / least if least else math.inf for _, used, least in named)
        return max(shares, default=math.inf)

    def charge(self, wanted: Mapping[str, int]) -> None:
        """A unit that would pass the max is going to be refused, and uses nothing."""
        if all(self._used[name] + wanted.get(name, 0) <= most for name, most in self._max.items()):
            for name in self._used:
                self._used[name] += wanted.get(name, 0)


class QuotaOrder(QueueSort):
    def lane(self, unit: Unit, pods: Collection[Pod], cluster: Cluster) -> str:
        """Two for each quota, so that its own large borrower hides no guaranteed unit."""
        quotas = cluster.index(QuotaUsage)
        if (usage := quotas.by_namespace.get(unit.namespace)) is None:
            return ""
        wanted = _requests(pods)
        if quotas.total_min.keys().isdisjoint(wanted):
            return ""  # it neither is guaranteed nor borrows
        guaranteed = _Account(usage).share(wanted) == _GUARANTEED
        return f"{unit.namespace}/{'within' if guaranteed else 'above'}"

    def turns(self, lanes: Sequence[Lane], cluster: Cluster) -> Iterator[Lane]:
        usages = cluster.index(QuotaUsage).by_namespace
        namespaces = {lane.head.unit.namespace for lane in lanes if lane.head}
        accounts = {name: _Account(usages[name]) for name in namespaces if name in usages}

        def claim(head: QueuedUnit) -> tuple[float, Any]:
            account = accounts.get(head.unit.namespace)  # its quota may have been deleted since
            return account.share(_requests(head.pods)) if account else _GUARANTEED, head.place

        heap = [(claim(lane.head), lane) for lane in lanes if lane.head]
        heapq.heapify(heap)
        while heap:
            weighed, lane = heapq.heappop(heap)
            # A charge to the quota's other lane can only have weakened this one's claim.
            if (head := lane.head) and claim(head) == weighed:
                if account := accounts.get(head.unit.namespace):
                    account.charge(_requests(head.pods))
                yield lane
            if lane.head:
                heapq.heappush(heap, (claim(lane.head), lane))
