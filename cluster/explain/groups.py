"""Pending pods grouped by cause, and within a cause by workload."""

from collections.abc import Container, Hashable

from msgspec import Struct

from cluster.explain.waiting import Waiting
from cluster.observe.names import workload_of
from workers.framework.messages import without_counts
from workers.model import Pod


class Cause(Struct, frozen=True):
    state: str
    """One word, such as Unschedulable."""
    text: str


class Group(Struct, kw_only=True):
    """The pods of one workload that share a cause."""

    namespace: str
    workload: str
    """As kubectl names it, such as deployment/web. Empty for like pods that have no controller."""
    count: int
    pod: str
    """The key of the oldest, which stands for them all."""
    since: float
    advice: str = ""


class CauseGroup(Struct, frozen=True):
    state: str
    cause: str
    count: int
    workloads: list[Group]


class Grouping:
    """Takes pods one at a time, each in constant time."""

    def __init__(self, profiles: Container[str] | None = None) -> None:
        self._profiles = profiles
        self._groups: dict[Cause, dict[Hashable, Group]] = {}
        self._without_counts: dict[str, str] = {}

    def add(self, pod: Pod, waiting: Waiting | None) -> None:
        groups = self._groups.setdefault(self.cause_of(pod, waiting), {})
        workload = workload_of(pod)
        key = (pod.namespace, workload or pod.spec)
        if (group := groups.get(key)) is None:
            group = groups[key] = Group(
                namespace=pod.namespace, workload=workload, count=0, pod=pod.key, since=pod.created
            )
        group.count += 1
        if (pod.created, pod.key) < (group.since, group.pod):
            group.since, group.pod = pod.created, pod.key

    def causes(self) -> list[CauseGroup]:
        """The largest first, of both causes and workloads."""
        causes = []
        for cause, by_key in self._groups.items():
            groups = sorted(by_key.values(), key=lambda group: (-group.count, group.pod))
            count = sum(group.count for group in groups)
            causes.append(CauseGroup(cause.state, cause.text, count, groups))
        return sorted(causes, key=lambda cause: (-cause.count, cause.cause))

    def cause_of(self, pod: Pod, waiting: Waiting | None) -> Cause:
        condition = pod.scheduled_condition
        if self._profiles is not None and pod.scheduler_name not in self._profiles:
            return Cause("Foreign", f"For the scheduler {pod.scheduler_name}")
        if pod.gated:
            return Cause("Gated", "Held by scheduling gates")
        if waiting and waiting.claims:
            provisioner = waiting.claims[0].provisioner
            source = f"the provisioner {provisioner}" if provisioner else "a volume"
            return Cause("Waiting", f"Waiting for {source}")
        if waiting:
            return Cause("Binding", "Has a node, and is not bound yet")
        if pod.nominated_node:
            return Cause("Preempting", "Waiting for pods to make way")
        if not (condition and condition.reason):
            return Cause("Queued", "Not tried yet")
        return Cause(condition.reason, self._reasons(condition.message))

    def _reasons(self, message: str) -> str:
        if message not in self._without_counts:
            self._without_counts[message] = without_counts(message)
        return self._without_counts[message]
