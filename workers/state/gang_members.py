"""The members of each PodGroup, by what they count for."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Self

from workers.model import Pod, Record
from workers.model.gangs import PodGroup, PriorityClass, SucceededPod, Topology
from workers.model.membership import Membership
from workers.state.changes import Index
from workers.state.cluster import Cluster
from workers.state.containers import add_count
from workers.state.pod_index import Placement
from workers.state.table import Change

GangKey = tuple[str, str]
"""A PodGroup's kind and key."""


@dataclass(slots=True)
class Members:
    """By UID. Terminating and gated pods, and others' pending ones, are in none of these."""

    pending: dict[str, Pod] = field(default_factory=dict)
    """Those that hold room included."""
    bound: dict[str, Pod] = field(default_factory=dict)
    succeeded: dict[str, Membership] = field(default_factory=dict)
    placed: dict[str, Placement] = field(default_factory=dict)
    """Bound or holding room, as the trial in hand has it."""
    priorities: dict[int, int] = field(default_factory=dict)
    version: int = 0

    def finished(self) -> Iterator[Membership]:
        """Two watches tell of a pod that succeeds, so for a moment it may seem to run as well."""
        return (member for uid, member in self.succeeded.items() if uid not in self.bound)

    @property
    def started(self) -> int:
        return len(self.bound) + len(self.succeeded) - len(self.succeeded.keys() & self.bound)

    def __bool__(self) -> bool:
        return bool(self.pending or self.bound or self.succeeded or self.placed)


class GangMembers(Index):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.version = 0
        """Moves with each lasting change that could alter a decision about some gang."""
        self.settings_version = 0
        """The same for the objects that all gangs share."""
        self._members: dict[GangKey, Members] = {}

    def carry_over(self, old: Self, reserved: Collection[str]) -> None:
        self.settings_version = self.version = old.version + 1

    def of(self, key: GangKey) -> Members:
        """Do not write to the result."""
        return self._members.get(key) or Members()

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if not ((old and old.membership) or (new and new.membership)):
            return
        lasting = not (old and new and _standing(old) == _standing(new))
        for pod, change in ((old, Change.REMOVE), (new, Change.ADD)):
            if pod and pod.membership:
                members = self._open(pod.membership)
                if (counted := self._place_of(pod, members)) is not None:
                    add_count(members.priorities, pod.priority, change)
                    if change is Change.ADD:
                        counted[pod.uid] = pod
                    else:
                        del counted[pod.uid]
                if lasting:
                    members.version = self.version = self.version + 1
        for pod in filter(None, (old, new)):
            self._close(pod.membership)

    def pod_moved(self, placement: Placement, change: Change) -> None:
        pod = placement.pod
        if pod.membership and not pod.terminating:
            placed = self._open(pod.membership).placed
            if change is Change.ADD:
                placed[pod.uid] = placement
            else:
                del placed[pod.uid]
                self._close(pod.membership)

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        if isinstance(group := new or old, PodGroup):
            if (
                not (isinstance(old, PodGroup) and isinstance(new, PodGroup))
                or old.spec != new.spec
            ):
                self.version += 1
                if members := self._members.get((group.kind, group.key)):
                    members.version = self.version
        elif isinstance(new or old, Topology | PriorityClass):
            self.settings_version = self.version = self.version + 1
        for pod in (old, new):
            if isinstance(pod, SucceededPod) and pod.membership:
                members = self._open(pod.membership)
                if pod is new:
                    members.succeeded[pod.uid] = pod.membership
                else:
                    del members.succeeded[pod.uid]
                members.version = self.version = self.version + 1
                self._close(pod.membership)

    def _place_of(self, pod: Pod, members: Members) -> dict[str, Pod] | None:
        if pod.terminating or pod.gated:
            return None
        if pod.node_name:
            return members.bound
        return members.pending if pod.scheduler_name in self.cluster.scheduler_names else None

    def _open(self, membership: Membership) -> Members:
        key = (membership.kind, membership.key)
        if key not in self._members:
            self._members[key] = Members(version=self.version)
        return self._members[key]

    def _close(self, membership: Membership | None) -> None:
        if membership and not self._members.get((membership.kind, membership.key), True):
            del self._members[membership.kind, membership.key]


def _standing(pod: Pod) -> Hashable:
    return pod.uid, pod.membership, pod.node_name, pod.terminating, pod.gated, pod.spec
