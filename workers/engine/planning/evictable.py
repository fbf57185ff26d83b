"""Which pods one unit may evict, and how much harm that would do."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from cachetools import LRUCache

from workers.engine.pipeline import Pipeline
from workers.engine.victim_rules import VictimRules
from workers.framework.evictions import (
    ANY_PRIORITY,
    PREEMPTION,
    Demand,
    Grounds,
    Guard,
    Permit,
    Victims,
)
from workers.model import Pod, PodDisruptionBudget
from workers.state.cluster import Cluster
from workers.state.pod_index import Placement

WORTH_WAITING = 600.0
"""For a pod to stop."""
_WORTH_REMEMBERING = 32
_BELOW_ALL = -ANY_PRIORITY - 1


class Harm(NamedTuple):
    """Compared field by field, and less is better. For a lone pod it is kube-scheduler's order."""

    budgets_broken: int = 0
    highest_priority: int = _BELOW_ALL
    slow_to_stop: int = 0
    size: int = 0
    """By the victim rules. Only a queue's pods have one."""
    pods_by_priority: int = 0
    """The number of pods first, then the sum of their priorities."""
    pods: int = 0
    not_spare: int = 0
    work_lost: float = -math.inf
    """Less for a later start of the most important victim."""

    def plus(self, other: "Harm") -> "Harm":
        top = max(
            (self.highest_priority, self.work_lost), (other.highest_priority, other.work_lost)
        )
        return Harm(
            self.budgets_broken + other.budgets_broken,
            top[0],
            self.slow_to_stop + other.slow_to_stop,
            self.size + other.size,
            self.pods_by_priority + other.pods_by_priority,
            self.pods + other.pods,
            self.not_spare + other.not_spare,
            top[1],
        )


NO_HARM = Harm()


def started(pod: Pod) -> float:
    """A pod that has not started is the youngest."""
    return pod.started or math.inf


def flatten(victims: Victims) -> list[Pod]:
    return [pod for pods in victims for pod in pods]


class Evictable:
    """The union of the policies' permits, under the victim rules. It follows the cluster."""

    evicts = True

    def __init__(
        self, demand: Demand, permits: Sequence[Permit], rules: VictimRules, cluster: Cluster
    ) -> None:
        self.demand, self.permits, self.rules = demand, permits, rules
        self.below = max((permit.below for permit in permits), default=None)
        """No victim has this priority or more. None if there can be no victim."""
        self.as_kube_scheduler = False
        """For a lone pod that no rule concerns. Pods that are leaving then count like others."""
        self.spent: Counter[str] = Counter()
        """By key, what the plan in hand and others under way take from each disruption budget."""
        self._cluster = cluster
        self._judged: LRUCache[Hashable, tuple[Victims, Harm | None]] = LRUCache(16)
        self._own = {pod.uid for pod in demand.pods}

    @classmethod
    def by_policy(cls, demand: Demand, pipeline: Pipeline, cluster: Cluster) -> "Evictable":
        steps = pipeline.policies if demand.may_preempt else ()
        permits = [
            step.returning(Permit, permit)
            for step in steps
            if (permit := step.call(step.extension.permit, demand, cluster))
        ]
        return cls(demand, permits, VictimRules(demand.pods[0], pipeline, cluster), cluster)

    def key(self) -> Hashable:
        return tuple((permit.below, permit.only is None) for permit in self.permits)

    def has_any(self) -> bool:
        """False if no pod anywhere has a low enough priority."""
        below = self.below
        return below is not None and any(each < below for each in self._cluster.pods.priorities)

    def enough_nodes(self, nodes: int) -> int:
        return max((permit.enough_nodes(nodes) for permit in self.permits), default=0)

    def may_go(self, placement: Placement) -> bool:
        pod = placement.pod
        if pod.uid in self._own:
            return False
        if self.is_free(pod) and not self._is_worth_waiting_for(placement):
            return False
        return self._permit_for(placement) is not None

    def _is_worth_waiting_for(self, placement: Placement) -> bool:
        """Or a tenant's pod with a long grace period would draw every plan to itself."""
        pod = placement.pod
        left = pod.stops_by - self._cluster.now if pod.terminating else pod.grace
        soon = left <= WORTH_WAITING
        return (soon or not self.evicts) and not self._cluster.is_stuck(placement)

    def _permit_for(self, placement: Placement) -> Permit | None:
        pod, rules = placement.pod, self.rules
        for permit in self.permits:
            below, only = permit.below, permit.only
            if placement.priority >= below:
                continue
            if only(placement) if only else not rules.active or self._outranks(pod, below):
                return permit
        return None

    def grounds(self, victims: Sequence[Pod], moved: Sequence[Pod]) -> dict[str, Grounds]:
        """By UID. Ask before the plan has a hold, while the victims do not count as leaving."""
        self.begin_plan()
        over, found = self.over_budget(victims), {}
        for pod in (*victims, *moved):
            permit = self._permit_for(self._cluster.pods.by_uid[pod.uid])
            facts = self.rules.facts(pod, self.demand)
            facts |= {"budget": over[pod.uid]} if pod.uid in over else {}
            cause = permit.cause if permit else PREEMPTION
            found[pod.uid] = Grounds(cause, facts.get("victim.queue", ""), facts)
        return found

    def _outranks(self, victim: Pod, priority: int) -> bool:
        return self.rules.priority_of(victim) < priority and not self.rules.protect(victim)

    def is_free(self, pod: Pod) -> bool:
        """It is leaving anyway, so counting on it does no harm."""
        if not (pod.terminating or pod.uid in self._cluster.evicted):
            return False
        return not self.as_kube_scheduler or self.rules.concern([pod])

    @cached_property
    def _guards(self) -> list[Guard]:
        return self.rules.guards(self.demand)

    def allows(self, victims: Victims, short: Collection[str]) -> bool:
        """Of pods that may each go."""
        for permit in (each for each in self.permits if each.forfeit and each.only):
            placements, only = self._cluster.pods.by_uid, permit.only or bool
            victims = [pods for pods in victims if not any(only(placements[p.uid]) for p in pods)]
        return all(guard(victims, short) for guard in self._guards)

    def judge(self, victims: Victims, short: Collection[str]) -> Harm | None:
        """None unless they may all go. The verdict on a large gang serves for each of its nodes."""
        if sum(map(len, victims)) < _WORTH_REMEMBERING:
            return self.harm(flatten(victims)) if self.allows(victims, short) else None
        sets = tuple(id(pods) if len(pods) > 1 else pods[0].uid for pods in victims)
        key = (sets, frozenset(short), self._cluster.version, self.spent.total())
        if key not in self._judged:
            harm = self.harm(flatten(victims)) if self.allows(victims, short) else None
            self._judged[key] = (victims, harm)  # while they are kept, their ids stay theirs
        return self._judged[key][1]

    def importance(self, pod: Pod) -> tuple[bool, int, float, str]:
        """The most important first."""
        return self.is_free(pod), -self.rules.priority_of(pod), started(pod), pod.key

    def harm(self, victims: Sequence[Pod], budgets_broken: int | None = None) -> Harm:
        """Of pods that are still on their nodes."""
        if not (lost := [pod for pod in victims if not self.is_free(pod)]):
            return NO_HARM
        lost.sort(key=self.importance)
        priorities = [self.rules.priority_of(pod) for pod in lost]
        sizes = list(map(self.rules.size_of, lost)) if self.rules.active else []
        for i, size in enumerate(sizes):  # or a queue could shift reclaims onto others by priority
            if size and self.rules.protect(lost[i]):
                priorities[i] = -(2**31)
        return Harm(
            len(self.over_budget(lost)) if budgets_broken is None else budgets_broken,
            max(priorities),
            0 if self.as_kube_scheduler else sum(pod.grace > WORTH_WAITING for pod in lost),
            sum(sizes),
            sum(priorities) + 2**31 * len(lost),
            len(lost),
            sum(not self.rules.is_spare(pod) for pod in lost) if self.rules.active else len(lost),
            -started(lost[0]),
        )

    # Disruption budgets

    def over_budget(self, by_importance: Iterable[Pod]) -> dict[str, str]:
        """By UID, the budget that a pod's eviction would overdraw, if all before it go too."""
        over: dict[str, str] = {}
        taken: Counter[str] = Counter()
        for pod in by_importance if self._cluster.records(PodDisruptionBudget.kind) else ():
            counted = self.is_free(pod) or self._cluster.is_doomed(pod)
            for budget in () if counted else self._budgets_of(pod):
                taken[budget.key] += 1
                if taken[budget.key] + self.spent[budget.key] > budget.disruptions_allowed:
                    over[pod.uid] = budget.name
        return over

    def begin_plan(self) -> None:
        """Call it while no member is placed, or the guards would count that one twice."""
        self._guards = self.rules.guards(self.demand)
        cluster = self._cluster
        doomed = cluster.doomed() if cluster.records(PodDisruptionBudget.kind) else ()
        self.spent = Counter(budget.key for pod in doomed for budget in self._budgets_of(pod))

    def spend(self, victims: Iterable[Pod]) -> None:
        for pod in victims if self._cluster.records(PodDisruptionBudget.kind) else ():
            if not self.is_free(pod):
                self.spent.update(budget.key for budget in self._budgets_of(pod))

    def has_spent_on(self, row: int) -> bool:
        """Whether a budget of some pod there has less room than its status shows."""
        return bool(self.spent) and any(
            budget.key in self.spent
            for each in self._cluster.pods.on(row)
            for budget in self._budgets_of(each.pod)
        )

    def _budgets_of(self, pod: Pod) -> list[PodDisruptionBudget]:
        budgets = self._cluster.selecting(PodDisruptionBudget, pod)
        return [budget for budget in budgets if pod.name not in budget.disrupted_pods]


class _ByEnd(VictimRules):
    """No rules at all, but that the pod which ends last counts as the most important."""

    def __init__(self, pod: Pod, ends: Callable[[Placement], float], cluster: Cluster) -> None:
        super().__init__(pod, None, cluster)
        self._ends = ends

    def priority_of(self, victim: Pod) -> int:
        return int(min(self._ends(self._cluster.pods.by_uid[victim.uid]), 2**62))


class Leavers(Evictable):
    """Pods that are expected to leave by themselves. The sooner, then the fewer, the better."""

    evicts = False

    def __init__(
        self,
        demand: Demand,
        leaves: Callable[[Placement], bool],
        ends: Callable[[Placement], float],
        cluster: Cluster,
    ) -> None:
        rules = _ByEnd(demand.pods[0], ends, cluster)
        super().__init__(demand, [Permit(ANY_PRIORITY, leaves)], rules, cluster)

    def key(self) -> Hashable:
        """A holder plans often. What is known of the pods' ends changes slowly."""
        return "leavers", self._cluster.now // 3600

    def may_go(self, placement: Placement) -> bool:
        return not self._cluster.is_lost(placement.node) and super().may_go(placement)

    def harm(self, victims: Sequence[Pod], budgets_broken: int | None = None) -> Harm:
        awaited = [pod for pod in victims if not self.is_free(pod)]
        last = max(map(self.rules.priority_of, awaited), default=_BELOW_ALL)
        return Harm(highest_priority=last, pods=len(awaited))

    def over_budget(self, by_importance: Iterable[Pod]) -> dict[str, str]:
        return {}
