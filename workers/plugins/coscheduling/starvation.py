"""Later pods pass a unit that does not fit, but not for ever.

In its turn a unit picks nodes, and keeps their room as it comes free. If time limits tell when it
will all be free, pods that end by then may use it meanwhile.
"""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from workers.plugins import (
    OVERTIME,
    SYSTEM_PRIORITY,
    UNSCHEDULABLE,
    Cluster,
    Demand,
    GroupRefusal,
    GroupTrial,
    KeptRoom,
    Parked,
    Permit,
    Placement,
    Plan,
    Pod,
    PodGroup,
    RoomKeeper,
)
from workers.plugins.coscheduling.gang import CoschedulingArgs
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.coscheduling.passing import needs_only_its_turn
from workers.plugins.coscheduling.placing import lacking
from workers.plugins.coscheduling.turns import Turns

_AFTER_ALL_ENDS = 2**40
_YOUNG = 600
"""Ages count alike up to this, and then from one doubling to the next."""
_NEVER_DONE = ("DaemonSet", "Node", "ReplicaSet", "ReplicationController", "StatefulSet")
_SKEW = 10.0  # between a decision and its bind, and between clocks
_TURNS_PLANNED_AHEAD = 16
"""A later end counts as unknown, or one pod's limit could keep nodes idle for days."""


class Starvation(RoomKeeper):
    args: CoschedulingArgs
    woken_by = ()

    def __init__(self, args: CoschedulingArgs) -> None:
        super().__init__(args)
        self._turns = Turns(args)
        self._horizon = _TURNS_PLANNED_AHEAD * args.keep_room_for_seconds
        self._overdue: set[str] = set()
        self._has_lent_room = False

    def keep_room(self, unit: PodGroup, trial: GroupTrial, refusal: GroupRefusal) -> GroupRefusal:
        cluster, pods, turns = trial.cluster, unit.members[: unit.minimum], self._turns
        if trial.only_asking:
            return refusal
        gang = cluster.index(Gangs).titled(unit.name) if unit.source else None
        if not (trial.has_a_limit or (gang and gang.group.spec.min_member > 1)):
            return refusal
        name, since = (unit.name, gang.group.created) if gang else (pods[0].uid, 0.0)
        turns.recognize(name, unit.members)
        if refusal.reason != UNSCHEDULABLE or (
            not gang and needs_only_its_turn(pods, cluster, trial.resolvable(pods[0]))
        ):
            turns.decline(name)
            return refusal
        if not turns.ask(name, pods, since, cluster):
            return refusal

        def leaves(placement: Placement) -> bool:
            fellow = gang and placement.pod.uid in gang.members.placed
            return not fellow and _can_be_expected_to_leave(placement, pods[0].priority)

        ends = partial(_likely_end_of, cluster=cluster, within=self._horizon)
        plan = None if lacking(unit, leaves, cluster) else trial.plan_without(leaves, ends)
        if plan is None:
            turns.decline(name)
            return refusal
        starts_by = self._starts_by(name, plan, cluster)
        turns.take(name, pods, plan, starts_by, cluster.now)
        self._has_lent_room = True
        return GroupRefusal(
            f"{refusal.message} {_promise(plan, starts_by)}",
            nominations=plan.nodes,
            unannounced=True,
            starts_by=starts_by,
        )

    def keeps_until(self, pod: Pod, cluster: Cluster) -> float:
        turn = self._turns.of.get(self._turns.holding([pod]))
        return turn.ends if turn else 0

    def resume(self, pods: Sequence[Pod], room: KeptRoom, cluster: Cluster) -> None:
        if room.until:  # or it is another keeper's, or was about to be let go
            self._turns.resume(pods, room)
            self._has_lent_room = True

    def _starts_by(self, unit: str, plan: Plan, cluster: Cluster) -> float:
        """0 if it is unknown. It moves later only if other pods have come to be in the way."""
        placements, turn = cluster.pods.by_uid, self._turns.of.get(unit)
        last = max(
            (_end_of(placements[pod.uid], cluster, self._horizon) for pod in plan.victims),
            default=math.inf,
        )
        if turn and turn.starts_by > cluster.now:
            known = turn.in_the_way.union(cluster.backfilled)
            if all(pod.uid in known for pod in plan.victims):
                return min(last, turn.starts_by)
        return last if last < math.inf and self._turns.lasts_until(unit, last) else 0

    def between_batches(self, parked: Parked, cluster: Cluster) -> None:
        self._turns.catch_up(parked, cluster)
        if not self._turns.of:
            if self._has_lent_room:  # or the pods are in the room of another profile's unit
                cluster.backfilled.clear()
            self._has_lent_room = False
            return
        overdue = {uid for uid, end in cluster.backfilled.items() if end <= cluster.now}
        if overdue - self._overdue:
            for turn in self._turns.of.values():
                parked.wake(turn.pods[0].uid)
        self._overdue = overdue
        later = (end for end in cluster.backfilled.values() if end > cluster.now)
        cluster.alarm(min(later, default=math.inf))

    def permit(self, demand: Demand, cluster: Cluster) -> Permit | None:
        """The unit whose room a pod has used may evict it, once it outlives its annotation."""
        if not (cluster.backfilled and self._turns.holding(demand.pods)):
            return None

        def is_overdue(placement: Placement) -> bool:
            end = cluster.backfilled.get(placement.pod.uid, math.inf)
            pod = placement.pod  # its deadline can be set after the bind
            kubelet_stops_it = pod.time_limit and pod.bound_at + pod.time_limit <= end + _SKEW
            return end <= cluster.now and not kubelet_stops_it

        placements = cluster.pods.by_uid
        if any(is_overdue(placements[uid]) for uid in cluster.backfilled if uid in placements):
            return Permit(SYSTEM_PRIORITY, is_overdue, cause=OVERTIME, forfeit=True)
        return None


def _can_be_expected_to_leave(placement: Placement, priority: int) -> bool:
    pod = placement.pod
    if placement.leaving or pod.runs_at_most:
        return True
    serves = pod.controller is not None and pod.controller.kind in _NEVER_DONE
    return not serves and placement.priority <= priority


def _end_of(placement: Placement, cluster: Cluster, within: float) -> float:
    """When its room will be free. Infinite if that is unknown."""
    pod, now = placement.pod, cluster.now
    if pod.terminating:
        return max(pod.stops_by, now)
    if pod.uid in cluster.backfilled:
        return max(cluster.backfilled[pod.uid], now) + pod.grace
    end = (pod.started or min(pod.bound_at, now)) + pod.runs_at_most + pod.grace
    return end if pod.runs_at_most and now <= end <= now + within else math.inf


def _likely_end_of(placement: Placement, cluster: Cluster, within: float) -> float:
    """For choosing nodes. Of pods with no known end, one that has run for days will run longest."""
    if (end := _end_of(placement, cluster, within)) < math.inf:
        return end
    age = cluster.now - min(placement.pod.bound_at, cluster.now)
    return _AFTER_ALL_ENDS + int(age // _YOUNG).bit_length()


def _promise(plan: Plan, starts_by: float) -> str:
    nodes = len(set(plan.nodes.values()))
    kept = f"Room is kept for it on {nodes} node{'s' * (nodes != 1)} as it frees."
    when = datetime.fromtimestamp(math.ceil(starts_by), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return f"{kept} It starts by {when}." if starts_by else kept
