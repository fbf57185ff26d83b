"""A gang's priority, which it has everywhere: in the queue, as preemptor and as victim."""

from collections.abc import Iterable
from typing import NamedTuple

from workers.model.gangs import PodGroup, PriorityClass, ResourceQuota
from workers.plugins import SYSTEM_PRIORITY, Cluster

_HIGHEST_OF_USERS = 1_000_000_000
_SYSTEM_CLASSES = {
    "system-cluster-critical": SYSTEM_PRIORITY,
    "system-node-critical": SYSTEM_PRIORITY + 1000,
}


class Standing(NamedTuple):
    priority: int
    may_preempt: bool = True
    problem: str = ""


def standing_of(
    group: PodGroup, lowest: int | None, quotas: Iterable[ResourceQuota], cluster: Cluster
) -> Standing:
    """`lowest` is among its members' priorities, and `quotas` are its namespace's.

    ResourceQuotas guard only pods. So a group gets a guarded class only if its members have it.
    """
    spec = group.spec
    priority, may_preempt = spec.priority, spec.may_preempt
    named = cluster.get(PriorityClass.kind, spec.priority_class) if spec.priority_class else None
    if spec.priority_class and PriorityClass.kind in cluster.unread:
        may_preempt = False  # for all that is known, its class says so
    if isinstance(named, PriorityClass):
        priority = named.value if priority is None else priority
        may_preempt = may_preempt and named.may_preempt
    elif priority is None:  # every cluster has these, though a simulation's input may not
        priority = _SYSTEM_CLASSES.get(spec.priority_class)
    if priority is None:
        is_missing = spec.priority_class and PriorityClass.kind not in cluster.unread
        problem = f"its priority class {spec.priority_class} does not exist" if is_missing else ""
        return Standing(lowest or 0, may_preempt, problem)
    if lowest is None or priority <= lowest:
        return Standing(priority, may_preempt)
    guard = next((each for each in quotas if each.is_scoped_to(spec.priority_class)), None)
    if priority > _HIGHEST_OF_USERS:
        why = "is a system class"
    elif guard and spec.priority_class:
        why = f"is limited by ResourceQuota {guard.key}"
    elif spec.priority_class and ResourceQuota.kind in cluster.unread:
        why = "may be limited by a ResourceQuota, which Berth cannot read"
    else:
        return Standing(priority, may_preempt)
    name = spec.priority_class or priority
    problem = f"its priority class {name} {why}, so its pods must have that class too"
    return Standing(lowest, may_preempt, problem)
