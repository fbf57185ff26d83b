"""What each namespace with an ElasticQuota uses. Without quotas it costs next to nothing."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from workers.model.gangs import ElasticQuota
from workers.plugins import Change, Cluster, Index, Node, Placement, Pod, Record

# A pool's nodes arrive one by one. Borrowers that took the first would be evicted with the last.
_NODES_ARRIVE_WITHIN = 10.0


@dataclass(eq=False, slots=True)
class Usage:
    quota: ElasticQuota
    pending: Counter[str]
    """What the namespace's pods without a node ask for."""
    placed: Counter[str] = field(default_factory=Counter)
    """By the pods that are bound or hold room."""
    leaving: Counter[str] = field(default_factory=Counter)
    """By those of them that are terminating, or about to be evicted."""
    nominated: Counter[str] = field(default_factory=Counter)
    by_priority: dict[int, Counter[str]] = field(default_factory=dict)
    """`placed`, split. A pod also counts as one of "pods"."""
    version: int = 0
    """Moves when the terms or any amount but `pending` has changed for good."""
    settled: Hashable = None
    shown: Mapping[str, int] | None = None
    """Berth's own figure, when the status last agreed with it."""

    @property
    def terms(self) -> Hashable:
        quota = self.quota
        return quota.name, tuple(quota.min.items()), tuple(quota.max.items()), quota.problem

    def used(self, resource: str) -> int:
        return self.placed[resource] + self.nominated[resource]

    def staying(self, resource: str) -> int:
        return self.placed[resource] - self.leaving[resource]

    def below(self, priority: int, resource: str) -> int:
        """What its pods of a lower priority hold."""
        return sum(held[resource] for each, held in self.by_priority.items() if each < priority)

    def governed(self, wanted: Mapping[str, int]) -> list[str]:
        """The wanted resources that its own min names. Others' mins are nothing to it."""
        return [name for name, amount in wanted.items() if amount and name in self.quota.min]

    def figure(self) -> dict[str, int]:
        """For `status.used`."""
        return {name: self.placed[name] for name in self.quota.min.keys() | self.quota.max.keys()}


class QuotaUsage(Index):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.by_namespace: dict[str, Usage] = {}
        self.total_min: Counter[str] = Counter()
        """With every resource that some quota's min names, even at 0."""
        self.borrowers: set[str] = set()
        """The namespaces that may hold more of such a resource than their own min covers."""
        self.version = 0
        """Moves with each lasting change to any of them."""
        self.lent_version = 0
        """The same, for the borrowers."""
        self._named: Counter[str] = Counter()
        self._total_used: Counter[str] = Counter()
        """By the quotas whose min names the resource."""
        self._in_demand: Counter[str] = Counter()
        """By all quotas' pending and leaving pods."""
        self._pending: defaultdict[str, Counter[str]] | None = None
        self._keys: defaultdict[str, set[str]] = defaultdict(set)
        self._unsettled: set[Usage] = set()
        self._growing_until = float("-inf")
        self._claimed: dict[str, int] = {}

    def carry_over(self, old: Self, reserved: Collection[str]) -> None:
        self.version = self.lent_version = old.version + 1

    # Questions

    @property
    def is_growing(self) -> bool:
        return self.cluster.now < self._growing_until

    def lendable(self, resource: str) -> int:
        """While nodes arrive, that leaves out the min that its owners are waiting for."""
        unused = self.total_min[resource] - self._total_used[resource]
        if not self.is_growing:
            return unused
        if resource not in self._claimed:
            self._claimed[resource] = sum(
                max(0, min(least - usage.used(resource), usage.pending[resource]))
                for usage in self.by_namespace.values()
                if (least := usage.quota.min.get(resource))
            )
        return unused - self._claimed[resource]

    def is_contended(self, resource: str, but_by: Usage) -> bool:
        """Whether another quota has pods that ask for it, or whose replacements are about to."""
        return self._in_demand[resource] > but_by.pending[resource] + but_by.leaving[resource]

    # Following the cluster

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        if isinstance(changed := new or old, ElasticQuota):
            keys = self._keys[changed.namespace]
            (keys.add if new else keys.discard)(changed.key)
            records = map(self.cluster.objects[ElasticQuota.kind].get, keys)
            quotas: Iterable[ElasticQuota] = filter(None, records)
            self._follow(changed.namespace, min(quotas, key=_age, default=None))
        elif isinstance(new, Node) and self._in_demand and self.cluster.now:
            grown = not isinstance(old, Node) or _offer(old) != _offer(new)
            if grown:
                self._growing_until = self.cluster.now + _NODES_ARRIVE_WITHIN

    def _follow(self, namespace: str, quota: ElasticQuota | None) -> None:
        if usage := self.by_namespace.pop(namespace, None):
            self._pool(usage, Change.REMOVE)
        if quota is None:
            del self._keys[namespace]
            self.borrowers.discard(namespace)
            self._unsettled -= {usage}
            self.version += 1
            return
        is_new = usage is None
        usage = self.by_namespace[namespace] = usage or Usage(quota, self._pending_in(namespace))
        usage.quota = quota
        self._pool(usage, Change.ADD)
        self._unsettled.add(usage)
        if is_new:
            for placement in self.cluster.pods.in_namespace(namespace):
                self.pod_moved(placement, Change.ADD)
            for pod in self.cluster.nominees.values():
                if pod.namespace == namespace:
                    self.nomination_changed(pod, Change.ADD)
        if (figure := usage.figure()).items() <= quota.reported.items():
            usage.shown = figure

    def _pool(self, usage: Usage, change: Change) -> None:
        for resource, least in usage.quota.min.items():
            self.total_min[resource] += change * least
            self._total_used[resource] += change * usage.used(resource)
            self._named[resource] += change
            if not self._named[resource]:
                del self._named[resource], self.total_min[resource], self._total_used[resource]
        _add(self._in_demand, [*usage.pending.items(), *usage.leaving.items()], change)

    def _pending_in(self, namespace: str) -> Counter[str]:
        """From the first quota on they are counted for all namespaces, in one pass."""
        if self._pending is None:
            self._pending = defaultdict(Counter)
            for pod in self.cluster.objects[Pod.kind].values():
                self._count_pending(pod, Change.ADD)
        return self._pending[namespace]

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if self._pending is not None:
            self._count_pending(old, Change.REMOVE)
            self._count_pending(new, Change.ADD)

    def _count_pending(self, pod: Pod | None, change: Change) -> None:
        assert self._pending is not None
        if pod is None or pod.node_name or pod.terminating or pod.gated:
            return
        if pod.scheduler_name in self.cluster.scheduler_names:
            _add(pending := self._pending[pod.namespace], pod.spec.requests.resources, change)
            if usage := self.by_namespace.get(pod.namespace):
                _add(self._in_demand, pod.spec.requests.resources, change)
                self._unsettled.add(usage)
            elif not pending:
                del self._pending[pod.namespace]

    def pod_moved(self, placement: Placement, change: Change) -> None:
        pod = placement.pod
        if usage := self.by_namespace.get(pod.namespace):
            self._use(usage, usage.placed, pod, change)
            alike = usage.by_priority.setdefault(placement.priority, Counter())
            _add(alike, (("pods", 1), *pod.held.resources), change)
            if not alike:
                del usage.by_priority[placement.priority]
            if placement.leaving:
                _add(usage.leaving, pod.held.resources, change)
                _add(self._in_demand, pod.held.resources, change)

    def nomination_changed(self, pod: Pod, change: Change) -> None:
        if usage := self.by_namespace.get(pod.namespace):
            self._use(usage, usage.nominated, pod, change)

    def _use(self, usage: Usage, amounts: Counter[str], pod: Pod, change: Change) -> None:
        _add(amounts, pod.held.resources, change)
        for resource, amount in pod.held.resources:
            if resource in usage.quota.min:
                self._total_used[resource] += change * amount
        self._unsettled.add(usage)

    def settle(self) -> None:
        if not self._unsettled:
            return
        self.version, self._claimed = self.version + 1, {}
        for usage in self._unsettled:
            amounts = (usage.placed, usage.leaving, usage.nominated, *usage.by_priority.values())
            state = (usage.terms, tuple(frozenset(each.items()) for each in amounts))
            if state != usage.settled:
                usage.settled, usage.version = state, self.version
                least = usage.quota.min
                # Another quota may come to name any resource that this one does not.
                if any(amount > least.get(name, 0) for name, amount in usage.placed.items()):
                    self.borrowers.add(usage.quota.namespace)
                    self.lent_version = self.version
                else:
                    self.borrowers.discard(usage.quota.namespace)
        self._unsettled.clear()


def _age(quota: ElasticQuota) -> tuple[float, str]:
    return quota.created, quota.name


def _offer(node: Node) -> tuple[object, ...]:
    return node.allocatable, node.taints, node.unschedulable


def _add(amounts: Counter[str], resources: Iterable[tuple[str, int]], change: Change) -> None:
    for resource, amount in resources:
        if total := amounts[resource] + change * amount:
            amounts[resource] = total
        else:
            del amounts[resource]


def held_by(pods: Iterable[Pod]) -> Counter[str]:
    total: Counter[str] = Counter()
    for pod in pods:
        _add(total, pod.held.resources, Change.ADD)
    return total
