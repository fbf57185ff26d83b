"""Tells the engine which of a gang's pods must start together, and on what terms."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from workers.model import format_quantity, gangs
from workers.model.claims import ResourceClaim
from workers.model.devices import DeviceClass, ResourceSlice
from workers.plugins import (
    MAX_GROUP_SIZE,
    Cluster,
    Demand,
    Group,
    GroupProgress,
    GroupRefusal,
    GroupTrial,
    Placement,
    Pod,
    PodGroup,
    Rank,
    Record,
    Rejected,
    Shortfall,
)
from workers.plugins.coscheduling.gang import CoschedulingArgs
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.coscheduling.members import task_of
from workers.plugins.coscheduling.rules import WAITING_FOR_GANG
from workers.plugins.coscheduling.topology import pod_sets


class Minimums(Group):
    args: CoschedulingArgs

    def wake_token(self, cluster: Cluster) -> Hashable:
        return cluster.index(Gangs).version

    def wake_token_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        return cluster.index(Gangs).token_of(pod)

    def rank(self, pod: Pod, cluster: Cluster) -> Rank | None:
        gang = cluster.index(Gangs).of(pod)
        return gang and gang.rank

    def name_of(self, pod: Pod, cluster: Cluster) -> str | None:
        if (gang := cluster.index(Gangs).of(pod)) is None:
            return None
        return gang.title if gang.need > 0 else ""

    def group_of(self, pod: Pod, cluster: Cluster) -> PodGroup | None:
        if (gang := cluster.index(Gangs).of(pod)) is None:
            return None
        spec, need, (priority, may_preempt, _) = gang.group.spec, gang.need, gang.standing
        members = gang.waiting() if need > 0 else [pod]
        members = members[: max(need, MAX_GROUP_SIZE)]  # the others follow as units of their own
        sets = pod_sets(gang, members, cluster)
        group = PodGroup(gang.title, members, 1, priority, sets=sets, may_preempt=may_preempt)
        if need <= 0:
            return group._replace(has_its_minimum=True)
        timeout = spec.timeout or self.args.permit_waiting_time_seconds
        return group._replace(
            minimum=need,
            source=gang.group,
            timeout=0 if spec.min_member == 1 else timeout,
            # With members on nodes and no record of it, the gang was whole once.
            roll_back=self.args.roll_back_partial_gangs and not gang.have,
            parts=[
                ({member.uid for member in members if task_of(member) == task}, short)
                for task, short in gang.short_by_task(gang.members.placed).items()
            ],
            at_least={} if gang.have else dict(spec.min_resources),
        )

    def is_current(self, source: Record, read: Record) -> bool:
        assert isinstance(source, gangs.PodGroup) and isinstance(read, gangs.PodGroup)
        return (source.uid, source.spec) == (read.uid, read.spec)

    def progress(self, name: str, cluster: Cluster) -> GroupProgress | None:
        if (gang := cluster.index(Gangs).titled(name)) is None:
            return None
        bound, pending = gang.members.bound, gang.members.pending
        return GroupProgress(gang.missing_from(bound), [*bound.values()], [*pending.values()])

    def place(self, group: PodGroup, trial: GroupTrial) -> GroupRefusal | None:
        if len(group.members) < group.minimum:
            needs = f"{group.name} needs {group.minimum} more members"
            message = f"{needs}, and only {len(group.members)} can be tried."
            return GroupRefusal(message, WAITING_FOR_GANG, {})
        if not (short := lacking(group, trial.may_evict, trial.cluster)):
            return trial.fit()
        try:
            trial.admit(group.members[: group.minimum], group.at_least)
        except Rejected as rejected:
            return GroupRefusal(f"{group.name}: {rejected}.", rejected.reason, {})
        resource = short.gauge.resource
        wanted = f"{format_quantity(resource, group.at_least[resource])} {resource}"
        message = f"{group.name}: its minResources of {wanted} are not free or preemptible."
        return GroupRefusal(message, nominations={}, until=[Shortfall(*short)])


class _Free(NamedTuple):
    resource: str

    def read(self, cluster: Cluster) -> int:
        return _free(self.resource, cluster) or 0


class _Lack(NamedTuple):
    gauge: _Free
    needed: int


def lacking(
    group: PodGroup, could_go: Callable[[Placement], bool], cluster: Cluster
) -> _Lack | None:
    """The first of its minResources that the cluster lacks, even without such pods.

    Operators add up their pods' requests, and for those the search for nodes is the better judge.
    """
    asked = Demand.of(group.members[: group.minimum]).total if group.at_least else {}
    for resource, amount in group.at_least.items():
        if amount <= (group.minimum if resource == "pods" else asked.get(resource, 0)):
            continue
        if (free := _free(resource, cluster)) is None:
            continue
        for placement in cluster.pods.by_uid.values():
            if free >= amount:
                break
            if could_go(placement):
                free += 1 if resource == "pods" else placement.pod.held.get(resource)
        if free < amount:
            return _Lack(_Free(resource), _Free(resource).read(cluster) + amount - free)
    return None


def _free(resource: str, cluster: Cluster) -> int | None:
    """None for a quota's kind of name, such as limits.cpu, which nothing in the cluster offers."""
    table, objects = cluster.table, cluster.objects
    classes = objects[DeviceClass.kind].values()
    by_devices = any(each.extended_resource_name == resource for each in classes)
    if not (by_devices or table.may_have(resource)):
        return None
    used = table.pod_counts() if resource == "pods" else table.requested(resource)
    free = int(np.maximum(table.allocatable(resource) - used, 0).sum(dtype=np.float64))
    if by_devices:  # of any class, so that this errs on the side of trying
        allocations = (claim.allocation for claim in objects[ResourceClaim.kind].values())
        free += sum(len(part.devices) for part in objects[ResourceSlice.kind].values())
        free -= sum(len(allocation.devices) for allocation in allocations if allocation)
    return free
