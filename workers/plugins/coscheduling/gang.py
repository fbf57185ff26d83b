"""A PodGroup together with its members."""

from collections import Counter
from typing import Annotated, NamedTuple

from msgspec import Meta

from workers.model.gangs import PodGroup
from workers.model.membership import KAI, KUBERNETES, SCHEDULER_PLUGINS, VOLCANO, Membership
from workers.plugins import Args, Pod, Rank
from workers.plugins.coscheduling.members import Members, Pods, task_of
from workers.plugins.coscheduling.priority import Standing

Seconds = Annotated[float, Meta(gt=0)]
TITLES = {
    SCHEDULER_PLUGINS: "PodGroup",
    VOLCANO: "Volcano PodGroup",
    KUBERNETES: "Kubernetes PodGroup",
    KAI: "KAI PodGroup",
}


class CoschedulingArgs(Args, frozen=True):
    permit_waiting_time_seconds: Seconds = 60
    """For a group without a scheduleTimeoutSeconds."""
    roll_back_partial_gangs: bool = True
    keep_room_after_seconds: Seconds = 300
    keep_room_for_seconds: Seconds = 900


def title(membership: Membership) -> str:
    return title_of(membership.kind, membership.key)


def title_of(kind: str, key: str) -> str:
    return f"{TITLES.get(kind, kind)} {key}"


class Gang(NamedTuple):
    group: PodGroup
    members: Members
    standing: Standing
    title: str

    @property
    def rank(self) -> Rank:
        partly_bound = 0 < self.members.started < self.group.spec.min_member
        return Rank(self.standing.priority, self.group.created, self.group.name, partly_bound)

    @property
    def have(self) -> int:
        """The members that have succeeded, are bound or hold room."""
        return len(self.members.placed) + self.members.finished.total()

    @property
    def need(self) -> int:
        """How many more members must be placed, and together."""
        return self.missing_from(self.members.placed)

    def missing_from(self, *pods: Pods) -> int:
        """How far these, and those that have succeeded, are from the minimum."""
        short = self.group.spec.min_member - sum(map(len, pods)) - self.members.finished.total()
        return (
            max(short, self.short_by_task(*pods).total()) if self.group.spec.min_by_task else short
        )

    def short_by_task(self, *pods: Pods) -> Counter[str]:
        have = sum((each.by_task for each in pods), self.members.finished)
        return Counter(dict(self.group.spec.min_by_task)) - have

    def waiting(self) -> list[Pod]:
        """The most wanted first: what the tasks lack, then by priority, then the largest."""
        members = self.members
        pods = [pod for uid, pod in members.pending.items() if uid not in members.placed]
        pods.sort(key=_most_wanted_first)
        short = self.short_by_task(members.placed)
        wanted: list[Pod] = []
        others: list[Pod] = []
        for pod in pods if short else ():
            (wanted if short[task_of(pod)] > 0 else others).append(pod)
            short[task_of(pod)] -= 1
        return wanted + others or pods


def _most_wanted_first(pod: Pod) -> tuple[int, int, int, int, float, str]:
    """Devices are scarcer than cpu, and cpu than memory."""
    requests = dict(pod.spec.requests.resources)
    devices = sum(amount for name, amount in requests.items() if "/" in name)
    size = (-devices, -requests.get("cpu", 0), -requests.get("memory", 0))
    return -pod.priority, *size, pod.created, pod.name
