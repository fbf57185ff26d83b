"""Follows the members of every gang, and gives them their gang's priority."""

from collections.abc import Collection, Hashable
from typing import Self

from workers.model.gangs import PodGroup, PriorityClass, ResourceQuota, SucceededPod, Topology
from workers.model.membership import Membership
from workers.plugins import Change, Cluster, Index, Placement, Pod, Record
from workers.plugins.coscheduling.gang import TITLES, Gang, title_of
from workers.plugins.coscheduling.members import Members, Pods
from workers.plugins.coscheduling.priority import standing_of

GangKey = tuple[str, str]
"""The kind and key of its members' `Membership`."""
_KINDS = {title: kind for kind, title in TITLES.items()}


class Gangs(Index):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.version = 0
        """Moves with each lasting change that could alter a decision about some gang."""
        self._members: dict[GangKey, Members] = {}
        self._quotas: dict[str, dict[str, ResourceQuota]] = {}
        """By namespace, those that are scoped to priority classes."""
        self._unsettled: set[GangKey] = set()
        self._departed: list[Pod] = []
        self._topologies = 0
        self._unread: set[str] = set()

    def carry_over(self, old: Self, reserved: Collection[str]) -> None:
        self.version = old.version + 1

    # Questions

    def find(self, key: GangKey) -> Gang | None:
        members = self._members.get(key) or Members()
        group = self.cluster.get(*key) if key[0] in TITLES else members.implied_group(key[1])
        if not isinstance(group, PodGroup):
            return None
        lowest = min(members.priorities, default=None)
        quotas = self._quotas.get(group.namespace, {}).values()
        return Gang(
            group, members, standing_of(group, lowest, quotas, self.cluster), title_of(*key)
        )

    def of(self, pod: Pod) -> Gang | None:
        return self.find(_key(pod.membership)) if pod.membership else None

    def titled(self, name: str) -> Gang | None:
        kind, _, key = name.rpartition(" ")
        return self.find((_KINDS.get(kind, kind), key))

    def any_is_implied(self) -> bool:
        return any(members.sizes for members in self._members.values())

    def token_of(self, pod: Pod) -> Hashable:
        """Changes when a decision about the pod could."""
        members = self._members.get(_key(pod.membership)) if pod.membership else None
        return members and (members.token, pod.uid in members.pending)

    # Following the cluster

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        matters = not (old and new and _particulars(old) == _particulars(new))
        if old and old.membership:
            members = self._open(old.membership)
            members.changes += matters
            if (counted := self._place_of(old, members)) is not None:
                counted.remove(old)
                members.tally(old, -1)
            if new and new.membership is None:
                self._departed.append(new)
        if new and new.membership:
            members = self._open(new.membership)
            members.changes += matters
            if (counted := self._place_of(new, members)) is not None:
                counted.add(new)
                members.tally(new, 1)
                members.unranked += [new] if matters else []

    def pod_moved(self, placement: Placement, change: Change) -> None:
        pod = placement.pod
        if pod.membership and not placement.leaving:
            placed = self._open(pod.membership).placed
            (placed.add if change is Change.ADD else placed.remove)(pod)

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        changed = new or old
        if isinstance(changed, PodGroup):
            self._unsettled.add((changed.kind, changed.key))
        elif isinstance(changed, ResourceQuota):
            self._follow_quota(changed, gone=new is None)
        elif isinstance(changed, Topology | PriorityClass):
            self._topologies += isinstance(changed, Topology)
            self._unsettled.update(self._members)
        for pod in (old, new):
            if isinstance(pod, SucceededPod) and pod.membership:
                members = self._open(pod.membership)
                members.changes += 1
                if pod is new:
                    members.succeeded[pod.uid] = pod
                else:
                    del members.succeeded[pod.uid]

    def _follow_quota(self, quota: ResourceQuota, *, gone: bool) -> None:
        scoped = self._quotas.pop(quota.namespace, {})
        was_scoped = scoped.pop(quota.key, None)
        if quota.scopes and not gone:
            scoped[quota.key] = quota
        if scoped:
            self._quotas[quota.namespace] = scoped
        if was_scoped or quota.scopes:
            self._unsettled.update(self._members)

    def settle(self) -> None:
        if self.cluster.unread != self._unread:
            self._unread = set(self.cluster.unread)
            self._unsettled.update(self._members)
        while self._departed:
            self._rank(self._departed.pop(), None)
        while self._unsettled:  # a new rank unsettles a gang once more
            key = self._unsettled.pop()
            if not (members := self._members.get(key)):
                self.version += self._members.pop(key, None) is not None
                continue
            gang = self.find(key)
            pods, members.unranked = members.unranked, []
            if (rank := gang.standing.priority if gang else None) != members.rank:
                members.rank, pods = rank, [*members.pending.values(), *members.bound.values()]
            for pod in pods:
                self._rank(pod, rank)
            token = self._token(gang, members)
            self.version += (token, members.changes) != (members.token, members.settled_at)
            members.token, members.settled_at = token, members.changes

    def _rank(self, pod: Pod, priority: int | None) -> None:
        current = self.cluster.get(Pod.kind, pod.key)
        if current and current.uid == pod.uid:
            self.cluster.rank(pod, pod.priority if priority is None else priority)

    def _token(self, gang: Gang | None, members: Members) -> Hashable:
        if gang is None:
            return members.changes
        terms = (gang.group.spec, gang.standing, self._topologies)
        if (need := gang.need) <= 0:  # members beyond the minimum are nothing to each other
            return terms, gang.rank
        return terms, need, members.changes

    def _place_of(self, pod: Pod, members: Members) -> Pods | None:
        if pod.terminating or pod.gated:
            return None
        if pod.node_name:
            return members.bound
        return members.pending if pod.scheduler_name in self.cluster.scheduler_names else None

    def _open(self, membership: Membership) -> Members:
        self._unsettled.add(key := _key(membership))
        if key not in self._members:
            self._members[key] = Members()
        return self._members[key]


def _key(membership: Membership) -> GangKey:
    return membership.kind, membership.key


def _particulars(pod: Pod) -> Hashable:
    return pod.uid, pod.membership, pod.node_name, pod.terminating, pod.gated, pod.spec
