"""A PodGroup together with its members."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from msgspec import Meta

from workers.framework.args import Args
from workers.model import Pod
from workers.model.gangs import PodGroup, PriorityClass
from workers.model.membership import KUBERNETES, SCHEDULER_PLUGINS, VOLCANO, Membership
from workers.state.cluster import Cluster
from workers.state.gang_members import GangKey, GangMembers, Members

Seconds = Annotated[float, Meta(gt=0)]
_TITLES = {
    SCHEDULER_PLUGINS: "PodGroup",
    VOLCANO: "Volcano PodGroup",
    KUBERNETES: "Kubernetes PodGroup",
}
_KINDS = {title: kind for kind, title in _TITLES.items()}


class CoschedulingArgs(Args, frozen=True):
    permit_waiting_time_seconds: Seconds = 60
    """For a group without a scheduleTimeoutSeconds."""
    roll_back_partial_gangs: bool = True
    keep_room_after_seconds: Seconds = 300
    keep_room_for_seconds: Seconds = 900


def title(membership: Membership) -> str:
    return f"{_TITLES[membership.kind]} {membership.key}"


class Gang(NamedTuple):
    group: PodGroup
    members: Members

    @classmethod
    def find(cls, key: GangKey, cluster: Cluster) -> "Gang | None":
        group = cluster.get(*key)
        members = cluster.index(GangMembers).of(key)
        return cls(group, members) if isinstance(group, PodGroup) else None

    @classmethod
    def of(cls, pod: Pod, cluster: Cluster) -> "Gang | None":
        membership = pod.membership
        return cls.find((membership.kind, membership.key), cluster) if membership else None

    @classmethod
    def titled(cls, name: str, cluster: Cluster) -> "Gang | None":
        kind, _, key = name.rpartition(" ")
        return cls.find((_KINDS[kind], key), cluster) if kind in _KINDS else None

    @property
    def title(self) -> str:
        return f"{_TITLES[self.group.kind]} {self.group.key}"

    @property
    def have(self) -> int:
        """The members that have succeeded, are bound or hold room."""
        members = self.members
        return len(members.placed) + len(members.succeeded.keys() - members.placed.keys())

    @property
    def need(self) -> int:
        """How many more members must be placed, and together."""
        need = self.group.spec.min_member - self.have
        if self.group.spec.min_by_task:
            placed = (placement.pod for placement in self.members.placed.values())
            return max(need, self.short_by_task(placed).total())
        return need

    def short_by_task(self, pods: Iterable[Pod]) -> Counter[str]:
        """What each task lacks, with these pods and those that have succeeded."""
        have = Counter(pod.membership.task for pod in pods if pod.membership)
        have.update(member.task for member in self.members.finished())
        return Counter(dict(self.group.spec.min_by_task)) - have

    def waiting(self) -> list[Pod]:
        """In the order in which to try them: what the tasks lack, then the largest."""
        members = self.members
        pods = [pod for uid, pod in members.pending.items() if uid not in members.placed]
        pods.sort(key=_largest_first)
        if not self.group.spec.min_by_task:
            return pods
        short = self.short_by_task(placement.pod for placement in members.placed.values())
        wanted: list[Pod] = []
        others: list[Pod] = []
        for pod in pods:
            task = pod.membership.task if pod.membership else ""
            (wanted if short[task] > 0 else others).append(pod)
            short[task] -= 1
        return wanted + others

    def priority(self, cluster: Cluster) -> int:
        spec = self.group.spec
        if spec.priority is not None:
            return spec.priority
        named = (
            cluster.get(PriorityClass.kind, spec.priority_class) if spec.priority_class else None
        )
        if isinstance(named, PriorityClass):
            return named.value
        return min(self.members.priorities, default=0)


def _largest_first(pod: Pod) -> tuple[int, int, int, float, str]:
    """Devices are scarcer than cpu, and cpu than memory."""
    requests = dict(pod.spec.requests.resources)
    devices = sum(amount for name, amount in requests.items() if "/" in name)
    return -devices, -requests.get("cpu", 0), -requests.get("memory", 0), pod.created, pod.name
