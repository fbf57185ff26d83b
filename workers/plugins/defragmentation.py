"""Defragmentation: pods that opt in are moved to open room for a unit. See docs/queues.md.

Moves end, since each plan starts a unit and leaves nothing else pending, and only a larger pod
moves a smaller one.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Annotated, NamedTuple, Self

from cachetools import LRUCache
from msgspec import Meta

from workers.model import Namespace, PodDisruptionBudget, kinds_named
from workers.model.jobs import JOB_KIND, Job
from workers.model.tenancy import MOVABLE
from workers.plugins import (
    SYSTEM_PRIORITY,
    Args,
    Cluster,
    Demand,
    Index,
    MovePolicy,
    Objection,
    Parked,
    Placement,
    Plugin,
    Pod,
    Record,
)
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.coscheduling.passing import needs_only_its_turn

_FIRST_PAUSE = 60.0
_LONGEST_PAUSE = 300.0  # after which every parked unit is tried again anyway
_LOOK_EVERY = 1.0
_CALLED_AT_ONCE = 4
_REPLACING = (("apps", "ReplicaSet"), ("apps", "StatefulSet"), ("batch", "Job"))


class DefragmentationArgs(Args, frozen=True):
    after_seconds: Annotated[float, Meta(ge=0)] = 300
    min_run_seconds: Annotated[float, Meta(ge=0)] = 600
    max_moves_per_hour: Annotated[int, Meta(ge=0)] = 60


class OptIns(Index):
    """How many pods and namespaces have opted in. Without any, no unit is even noted."""

    count = 0

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        self.count += bool(new and new.tenancy.movable) - bool(old and old.tenancy.movable)

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        for record, change in ((old, -1), (new, +1)):
            if isinstance(record, Namespace) and record.tenancy.movable:
                self.count += change


class _Waiter(NamedTuple):
    pods: Sequence[Pod]
    total: tuple[tuple[str, int], ...]
    due: float

    @classmethod
    def of(cls, demand: Demand, due: float) -> Self:
        return cls(demand.pods, tuple(demand.total.items()), due)

    @property
    def likeness(self) -> int:
        """One search speaks for the units that ask for the same. A hash keeps no spec alive."""
        return hash((self.total, self.pods[0].spec, self.pods[0].priority))


class Defragmentation(MovePolicy):
    args: DefragmentationArgs

    def __init__(self, args: DefragmentationArgs) -> None:
        super().__init__(args)
        self._waiters: dict[str, _Waiter] = {}
        """By the UID of each unit's first pod."""
        self._pauses: LRUCache[int, float] = LRUCache(1024)
        """By likeness, after its next search. It doubles while enough is free but in vain."""
        self._looked_at = -math.inf
        self._next_due = math.inf
        self._as_of = -1

    def wake_token(self, cluster: Cluster) -> bool:
        """Units that waited before anyone opted in have not been noted."""
        return bool(cluster.index(OptIns).count)

    def moves_allowed(self, pods: Sequence[Pod], demand: Demand, cluster: Cluster) -> int:
        if not cluster.index(OptIns).count:
            return 0
        known = self._waiters.get(pods[0].uid)
        due = known.due if known else max(pod.created for pod in pods) + self.args.after_seconds
        waiter = _Waiter.of(demand, due)
        allowed = self._allowance(cluster) if due <= cluster.now else 0
        if allowed and _adds_up(waiter, cluster):
            waiter = self._rested(waiter, cluster.now)
            self._pauses[waiter.likeness] = min(2 * (waiter.due - cluster.now), _LONGEST_PAUSE)
        elif needs_only_its_turn(pods, cluster):  # there may be thousands, and none needs a call
            return 0
        else:
            allowed = 0
        self._waiters[pods[0].uid] = waiter
        self._next_due = min(self._next_due, waiter.due if waiter.due > cluster.now else math.inf)
        return allowed

    def _rested(self, waiter: _Waiter, now: float) -> _Waiter:
        return waiter._replace(due=now + self._pauses.get(waiter.likeness, _FIRST_PAUSE))

    def _allowance(self, cluster: Cluster) -> int:
        if cluster.moves.under_way:
            return 0
        return max(0, self.args.max_moves_per_hour - cluster.moves.in_the_last_hour(cluster.now))

    def between_batches(self, parked: Parked, cluster: Cluster) -> None:
        """Call the first units that are due, and for which enough is free."""
        now, as_of = cluster.now, cluster.table.changes.clock
        if cluster.moves.under_way:
            self._pauses.clear()
        if not self._waiters:
            return
        if as_of == self._as_of and now < self._next_due:
            cluster.alarm(self._next_due)
            return
        if now < self._looked_at + _LOOK_EVERY:
            cluster.alarm(self._looked_at + _LOOK_EVERY)
            return
        self._looked_at, self._as_of = now, as_of
        self._waiters = {uid: w for uid, w in self._waiters.items() if cluster.waits(w.pods[0])}
        due = [waiter for waiter in self._waiters.values() if waiter.due <= now]
        awaited, due = {waiter.likeness for waiter in due}, _with_enough(due, cluster)
        for likeness in awaited - {waiter.likeness for waiter in due}:
            self._pauses.pop(likeness, None)
        if due:
            self._call(due, parked, cluster)
        later = (waiter.due for waiter in self._waiters.values() if waiter.due > now)
        self._next_due = min((*later, now + _FIRST_PAUSE if due else math.inf))
        cluster.alarm(self._next_due)

    def _call(self, due: list[_Waiter], parked: Parked, cluster: Cluster) -> None:
        called: dict[Hashable, str] = {}
        units = (waiter.pods for waiter in due if self._allowance(cluster))
        for pods in parked.in_queue_order(units):
            waiter = self._waiters[pods[0].uid]
            if waiter.likeness in called:
                self._waiters[pods[0].uid] = self._rested(waiter, cluster.now)
            elif len(called) < _CALLED_AT_ONCE:
                called[waiter.likeness] = pods[0].uid
        for uid in called.values():
            # It is noted again if it is still short of room, and not of quota.
            del self._waiters[uid]
            parked.wake(uid)

    def objection(self, placement: Placement, demand: Demand, cluster: Cluster) -> Objection | None:
        pod, now = placement.pod, cluster.now
        if text := _why_never(pod, cluster):
            return Objection(text)
        if placement.priority > demand.priority:
            return Objection("has a higher priority")
        if not _opts_in(pod, cluster):
            return Objection(f'has not opted in with {MOVABLE}: "true"', curable=True)
        assert pod.controller
        if pod.controller.kind == Job.kind:
            job = cluster.get(Job.kind, f"{pod.namespace}/{pod.controller.name}")
            if not (isinstance(job, Job) and job.ignores_disruptions):
                text = "has a Job whose podFailurePolicy does not ignore DisruptionTarget"
                return Objection(text, curable=True)
        if pod.bound_at + self.args.min_run_seconds > now:
            self._pauses.pop(_Waiter.of(demand, now).likeness, None)  # time alone may help
            return Objection(f"has run less than {self.args.min_run_seconds:g} s", curable=True)
        if cluster.moves.left_out_until.get(pod.uid, 0) > now:
            return Objection("was in a plan that failed", curable=True)
        return None


def _why_never(pod: Pod, cluster: Cluster) -> str:
    owner = pod.controller
    if not owner or (owner.api_version.partition("/")[0], owner.kind) not in _REPLACING:
        return "has no ReplicaSet, StatefulSet or Job to replace it"
    if pod.scheduler_name not in cluster.scheduler_names:
        return "belongs to another scheduler"
    if pod.priority >= SYSTEM_PRIORITY:
        return "is system-critical"
    if pod.tenancy.pinned_by:
        return f"is pinned by {pod.tenancy.pinned_by}"
    if pod.has_local_data or pod.resource_claims or pod.extended_claim:
        return "has a local volume or a device claim"
    gang = cluster.index(Gangs).of(pod)
    if gang and max(gang.group.spec.min_member, len(gang.members.bound)) > 1:
        return "is in a gang"
    return ""


def _opts_in(pod: Pod, cluster: Cluster) -> bool:
    if pod.tenancy.movable is not None:
        return pod.tenancy.movable
    namespace = cluster.get(Namespace.kind, pod.namespace)
    return isinstance(namespace, Namespace) and bool(namespace.tenancy.movable)


def _adds_up(waiter: _Waiter, cluster: Cluster) -> bool:
    own, priority = {pod.uid for pod in waiter.pods}, waiter.pods[0].priority
    devices_first = sorted(waiter.total, key=lambda each: "/" not in each[0])  # likeliest to lack
    return bool(waiter.total) and all(
        cluster.free(name, priority, but_for=own).sum(dtype=float) >= amount
        for name, amount in devices_first
    )


def _with_enough(waiters: list[_Waiter], cluster: Cluster) -> list[_Waiter]:
    def kind(waiter: _Waiter) -> object:
        pod = waiter.pods[0]
        return waiter.total, pod.priority, pod.uid in cluster.nominees and pod.uid

    one_of_each = {kind(waiter): waiter for waiter in waiters}
    enough = {key for key, waiter in one_of_each.items() if _adds_up(waiter, cluster)}
    return [waiter for waiter in waiters if kind(waiter) in enough] if enough else []


PLUGIN = Plugin(
    "Defragmentation",
    args=DefragmentationArgs,
    post_filter=Defragmentation,
    kinds=(JOB_KIND, *kinds_named(Namespace.kind, PodDisruptionBudget.kind)),
    indexes=(Gangs, OptIns),
)
