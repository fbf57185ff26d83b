"""What each namespace with an ElasticQuota uses. Other namespaces cost nothing."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from workers.model import Pod, Record
from workers.model.gangs import ElasticQuota
from workers.state.changes import Index
from workers.state.cluster import Cluster
from workers.state.containers import SetsByKey, add_count
from workers.state.pod_index import Placement
from workers.state.table import Change

Amounts = dict[str, int]


@dataclass(slots=True)
class Usage:
    quota: ElasticQuota
    placed: Amounts = field(default_factory=dict)
    """By the pods that are bound or hold room."""
    leaving: Amounts = field(default_factory=dict)
    """By those of them that are terminating."""
    nominated: Amounts = field(default_factory=dict)

    def used(self, resource: str) -> int:
        return self.placed.get(resource, 0) + self.nominated.get(resource, 0)

    def above_min(self, resource: str) -> int:
        """What it borrows and is not already giving back. Negative if it borrows none."""
        staying = self.placed.get(resource, 0) - self.leaving.get(resource, 0)
        return staying - self.quota.min.get(resource, 0)


class QuotaUsage(Index):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.by_namespace: dict[str, Usage] = {}
        self.total_min: Amounts = {}
        """With every resource that some quota's min names, even at 0."""
        self.total_used: Amounts = {}
        self.version = 0
        """Moves when a quota's terms change."""
        self._keys: SetsByKey[str, str] = SetsByKey()

    def carry_over(self, old: Self, reserved: Collection[str]) -> None:
        self.version = old.version + 1

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        if not isinstance(changed := new or old, ElasticQuota):
            return
        namespace = changed.namespace
        (self._keys.add if new else self._keys.remove)(namespace, changed.key)
        records = self.cluster.objects[ElasticQuota.kind]
        quotas: Iterable[ElasticQuota] = (records[key] for key in self._keys.get(namespace, ()))
        oldest = min(quotas, key=lambda quota: (quota.created, quota.name), default=None)
        usage = self.by_namespace.get(namespace)
        if usage and oldest:
            same = _terms(usage.quota) == _terms(oldest)
            usage.quota = oldest
            if same:
                return
        elif usage:
            _add(self.total_used, [*usage.placed.items(), *usage.nominated.items()], Change.REMOVE)
            del self.by_namespace[namespace]
        elif oldest:
            self._begin_to_count(oldest)
        self.version += 1
        self.total_min = {}
        for each in self.by_namespace.values():
            for resource, amount in each.quota.min.items():
                self.total_min[resource] = self.total_min.get(resource, 0) + amount

    def _begin_to_count(self, quota: ElasticQuota) -> None:
        self.by_namespace[quota.namespace] = Usage(quota)
        for placement in self.cluster.pods.in_namespace(quota.namespace):
            self.pod_moved(placement, Change.ADD)
        for pod in self.cluster.nominees.values():
            if pod.namespace == quota.namespace:
                self.nomination_changed(pod, Change.ADD)

    def pod_moved(self, placement: Placement, change: Change) -> None:
        pod = placement.pod
        if usage := self.by_namespace.get(pod.namespace):
            _add(usage.placed, pod.held.resources, change)
            _add(self.total_used, pod.held.resources, change)
            if pod.terminating:
                _add(usage.leaving, pod.held.resources, change)

    def nomination_changed(self, pod: Pod, change: Change) -> None:
        if usage := self.by_namespace.get(pod.namespace):
            _add(usage.nominated, pod.held.resources, change)
            _add(self.total_used, pod.held.resources, change)


def _terms(quota: ElasticQuota) -> tuple[str, Mapping[str, int], Mapping[str, int], str]:
    return quota.name, quota.min, quota.max, quota.problem


def _add(amounts: Amounts, resources: Iterable[tuple[str, int]], change: Change) -> None:
    for resource, amount in resources:
        add_count(amounts, resource, change * amount)
