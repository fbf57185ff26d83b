"""Decides for a gang: on free room, else by evictions, else by keeping room as it comes free."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from workers.framework import groups
from workers.framework.extension import Rejected
from workers.framework.groups import (
    MAX_GROUP_SIZE,
    Group,
    GroupProgress,
    GroupRefusal,
    GroupTrial,
    Rank,
)
from workers.model import Pod, Record, format_quantity
from workers.model.gangs import ElasticQuota, PodGroup
from workers.plugins.coscheduling.gang import CoschedulingArgs, Gang
from workers.plugins.coscheduling.starvation import Turns, place_as_if_empty
from workers.plugins.coscheduling.topology import place_set, pod_sets
from workers.plugins.resource_usage import free_in
from workers.state.cluster import Cluster
from workers.state.gang_members import GangMembers
from workers.state.table import Mask

PlaceOne = Callable[[Pod, Mask | None], bool]
_MAX_SECOND_THOUGHTS = 8


class Gangs(Group):
    args: CoschedulingArgs

    def __init__(self, args: CoschedulingArgs) -> None:
        super().__init__(args)
        self._turns = Turns(args)

    def wake_token(self, cluster: Cluster) -> Hashable:
        self._turns.current(cluster)
        return cluster.index(GangMembers).version, self._turns.version

    def wake_token_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        gang, shared = Gang.of(pod, cluster), cluster.index(GangMembers).settings_version
        return gang and gang.members.version, shared, self._turns.version

    def rank(self, pod: Pod, cluster: Cluster) -> Rank | None:
        gang = Gang.of(pod, cluster)
        return gang and _rank(gang, cluster)

    def group_of(self, pod: Pod, cluster: Cluster) -> groups.PodGroup | None:
        if (gang := Gang.of(pod, cluster)) is None:
            return None
        priority, need = gang.priority(cluster), gang.need
        if need <= 0:  # a plain pod, but for its priority and its topology
            return groups.PodGroup(gang.title, [pod], 1, priority)
        members = gang.waiting()
        if need < MAX_GROUP_SIZE:
            members = members[: MAX_GROUP_SIZE - 1]  # the others follow as plain pods
        spec = gang.group.spec
        return groups.PodGroup(
            gang.title,
            members,
            need,
            priority,
            source=gang.group,
            timeout=0
            if spec.min_member == 1
            else spec.timeout or self.args.permit_waiting_time_seconds,
            # With members on nodes and no record of it, the gang was whole once.
            roll_back=self.args.roll_back_partial_gangs and not gang.have,
        )

    def is_current(self, source: Record, read: Record) -> bool:
        assert isinstance(source, PodGroup) and isinstance(read, PodGroup)
        return (source.uid, source.spec) == (read.uid, read.spec)

    def progress(self, name: str, cluster: Cluster) -> GroupProgress | None:
        if (gang := Gang.titled(name, cluster)) is None:
            return None
        bound, pending = list(gang.members.bound.values()), list(gang.members.pending.values())
        missing = gang.group.spec.min_member - gang.members.started
        if gang.group.spec.min_by_task:
            missing = max(missing, gang.short_by_task(bound).total())
        return GroupProgress(missing, bound, pending)

    def place(self, group: groups.PodGroup, trial: GroupTrial) -> GroupRefusal | None:
        gang = Gang.titled(group.name, trial.cluster)
        assert gang is not None
        plan = _Plan(gang, group, trial)
        if refusal := plan.objection():
            self._give_up_turn(gang, trial)
            return refusal
        if plan.as_nominated() or plan.on_free_room():
            self._give_up_turn(gang, trial)
            return None
        message = plan.shortage()
        trial.roll_back()
        if trial.awaits_victims:
            return GroupRefusal(f"{message} preemption: its victims are still terminating.")
        if gang.group.spec.may_preempt and plan.by_evictions():
            self._give_up_turn(gang, trial)
            return GroupRefusal(message, nominations=dict(trial.placed), victims=trial.removed)
        trial.roll_back()
        return self._wait(gang, plan, trial, message)

    def _wait(self, gang: Gang, plan: "_Plan", trial: GroupTrial, message: str) -> GroupRefusal:
        cluster, rank = trial.cluster, _rank(gang, trial.cluster)
        if plan.need < 2:
            return GroupRefusal(message, nominations={})
        left = self._turns.left_for(gang, rank, cluster)
        if (due_in := self._turns.due_in(gang, plan.needed, cluster.now)) > 0:
            return GroupRefusal(message, nominations={}, retry_after=due_in)
        if not (left and plan.as_if_empty()):
            self._give_up_turn(gang, trial)
            return GroupRefusal(message, nominations={})
        if not trial.only_asking:
            self._turns.take(gang, rank, cluster.now)
        message += f" Room is kept for it on {len(set(trial.placed.values()))} nodes as it frees."
        nodes = dict(trial.placed)
        return GroupRefusal(message, nominations=nodes, unannounced=True, retry_after=left)

    def _give_up_turn(self, gang: Gang, trial: GroupTrial) -> None:
        if not trial.only_asking:
            self._turns.give_up(gang)


def _rank(gang: Gang, cluster: Cluster) -> Rank:
    partly_bound = 0 < gang.members.started < gang.group.spec.min_member
    return Rank(gang.priority(cluster), gang.group.created, gang.group.name, partly_bound)


class _Plan:
    """The ways to place one gang. Each that succeeds leaves its placements in the trial."""

    def __init__(self, gang: Gang, group: groups.PodGroup, trial: GroupTrial) -> None:
        self._gang, self._trial, self._pods = gang, trial, group.members
        self._priority = group.priority or 0
        self._fresh = not gang.have
        self.need = max(gang.need, 1)
        self.needed = self._pods[: self.need]

    def objection(self) -> GroupRefusal | None:
        """A reason not to look at nodes at all."""
        gang, title = self._gang, self._gang.title
        if len(self._pods) < self.need:
            message = (
                f"{title} needs {self.need} more members, and only {len(self._pods)} can be tried."
            )
            return GroupRefusal(message, "WaitingForGang", {})
        at_least = dict(gang.group.spec.min_resources) if self._fresh else {}
        try:
            self._trial.admit(self.needed, at_least)
        except Rejected as rejected:
            return GroupRefusal(f"{title}: {rejected}.", rejected.reason, {})
        for resource, amount in at_least.items():
            if not self._cluster_has(resource, amount):
                shown = f"{format_quantity(resource, amount)} {resource}"
                message = f"{title}: its minResources of {shown} are not free or preemptible."
                return GroupRefusal(message, nominations={})
        return None

    def _cluster_has(self, resource: str, amount: int) -> bool:
        cluster = self._trial.cluster
        if not cluster.table.may_have(resource):  # a quota's kind of name, such as limits.cpu
            return True
        amount -= int(free_in(cluster.table, cluster.layout.rows(), resource).sum(dtype=np.float64))
        may_reclaim = bool(cluster.records(ElasticQuota.kind))
        for placement in cluster.pods.by_uid.values():
            pod = placement.pod
            if amount <= 0:
                break
            if pod.priority < self._priority or (
                may_reclaim and pod.namespace != self._gang.group.namespace
            ):
                amount -= 1 if resource == "pods" else dict(pod.held.resources).get(resource, 0)
        return amount <= 0

    def as_nominated(self) -> bool:
        """The plan that victims made way for, or that room was kept for."""
        if self._place_nominees(self._trial.place) and self._is_enough():
            rest = [pod for pod in self._pods if pod.uid not in self._trial.placed]
            self._place(rest, self._trial.place)
            return True
        self._trial.roll_back()
        return False

    def _place_nominees(self, place: PlaceOne) -> bool:
        trial = self._trial
        nominees = [pod for pod in self._pods if trial.nominated_node(pod)]
        only = trial.cluster.table.only
        return bool(nominees) and all(place(p, only(trial.nominated_node(p))) for p in nominees)

    def on_free_room(self) -> bool:
        self._place(self._pods, self._trial.place)
        return self._is_enough()

    def shortage(self) -> str:
        """Ask straight after `on_free_room` has failed."""
        fitting, why = len(self._trial.placed), self._trial.why_not()
        rules = {each.label for each in pod_sets(self._gang, self._pods) if each.required}
        where = "".join(f" in one {label}" for label in sorted(rules) if label)
        pods = "1 more pod placed" if self.need == 1 else f"{self.need} pods placed together"
        return (
            f"{self._gang.title} needs {pods}{where}, and only {fitting} would fit. {why}".strip()
        )

    def by_evictions(self) -> bool:
        """No victim is named unless the whole of `need` fits, and none that it can do without."""
        trial = self._trial
        if not self._evict_as_needed():
            return False
        # A gang that was evicted for a later member may have freed what earlier ones needed.
        gangs: dict[Hashable, list[Pod]] = {}
        for victim in trial.removed:
            if victim.membership:
                gangs.setdefault((victim.membership.kind, victim.membership.key), []).append(victim)
        best = trial.removed
        for first in [pods for pods in gangs.values() if len(pods) > 1][:_MAX_SECOND_THOUGHTS]:
            if len(first) < len(best) and not trial.running_out_of_time:
                trial.roll_back()
                if self._evict_as_needed(first) and len(trial.removed) < len(best):
                    best = trial.removed
        if trial.removed != best or not self._is_enough():
            trial.roll_back()
            return self._evict_as_needed(best)
        return bool(best)

    def _evict_as_needed(self, first: Sequence[Pod] = ()) -> bool:
        trial = self._trial
        for victim in first:
            trial.remove(victim)

        def make_room(pod: Pod, within: Mask | None) -> bool:
            rest = [p for p in self.needed if p is not pod and p.uid not in trial.placed]
            return trial.make_room(pod, rest, within)

        self._place(self.needed, make_room, evicting=True)
        return self._is_enough()

    def as_if_empty(self) -> bool:
        trial = self._trial

        def place(pod: Pod, within: Mask | None) -> bool:
            return not trial.running_out_of_time and place_as_if_empty(pod, within, trial)

        if self._place_nominees(place) and self._is_enough():  # stay with the nodes picked before
            return True
        trial.roll_back()
        self._place(self.needed, place, evicting=True)
        return self._is_enough()

    def _place(self, pods: Sequence[Pod], place: PlaceOne, *, evicting: bool = False) -> None:
        def fill(some: Sequence[Pod], within: Mask | None) -> int:
            count = 0
            for pod in some:
                if place(pod, within):
                    count += 1
                elif evicting:  # every one of them is needed
                    break
            return count

        for pod_set in pod_sets(self._gang, pods):
            place_set(pod_set, self._trial, fill, evicting=evicting)

    def _is_enough(self) -> bool:
        return bool(self._trial.placed) and self._gang.need <= 0
