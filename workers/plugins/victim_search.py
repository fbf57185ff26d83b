"""Finds the node where evicting pods does the least harm. The caller says which pods may go."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from workers.framework.points import FailedAttempt, PostFilterResult, Verdict, Victims
from workers.model import Pod, PodDisruptionBudget
from workers.state.cluster import Cluster
from workers.state.pod_index import Placement
from workers.state.table import Rows

NOT_HELPFUL = "Preemption is not helpful for scheduling"
NO_VICTIMS = "No preemption victims found for incoming pod"
_NOT_APPROVED = "node(s) had victims that an extender did not approve"
_ENOUGH_FOR_A_MEMBER = 32
"""A group searches once for each member, within the time that one pod has."""

Evictable = Callable[[int], list[Placement]]
"""The pods on a row that may be evicted."""


class _Harm(NamedTuple):
    """Compared field by field, and less is better."""

    budget_violations: int
    highest_priority: int
    sum_of_priorities: int
    victims: int
    not_spare: int
    age: float


class _Candidate(NamedTuple):
    harm: _Harm
    row: int
    victims: list[Pod]


@dataclass
class _DryRuns:
    """One class's results by row. They last until the row or a disruption budget changes."""

    as_of: int
    by_row: dict[int, _Candidate | Verdict] = field(default_factory=dict)


class VictimSearch:
    def __init__(self) -> None:
        self._dry_runs: LRUCache[Hashable, _DryRuns] = LRUCache(16)
        self._searched: LRUCache[str, int] = LRUCache(1024)
        """By UID, how many nodes a search had tried in vain when it ran out of time."""

    def search(
        self,
        attempt: FailedAttempt,
        rows: Rows,
        evictable: Evictable,
        enough: int,
        *,
        repeatable: bool,
    ) -> PostFilterResult | Counter[str]:
        """A node with its victims, an unfinished search, or else the nodes' reasons.

        `repeatable` says that `evictable` depends on nothing but the row and the victim rules.
        """
        pod, cluster = attempt.pod, attempt.cluster
        key, stable = attempt.repeatable()
        known = self._known(key, cluster) if repeatable else {}
        skipped = self._searched.pop(pod.uid, 0)
        order = attempt.shuffled(rows)[skipped:].tolist()
        enough = enough if attempt.rest is None else min(enough, _ENOUGH_FOR_A_MEMBER)
        candidates: list[_Candidate] = []
        verdicts: Counter[Verdict] = Counter()
        reasons = Counter({NOT_HELPFUL: skipped})
        harmless = False
        for tried, row in enumerate(order):
            if not stable.item(row) or (result := known.get(row)) is None:
                if tried and attempt.running_out_of_time:
                    if candidates:
                        break
                    self._searched[pod.uid] = skipped + tried
                    message = "preemption: the search for victims goes on in the next attempt."
                    return PostFilterResult(message=message, unfinished=True)
                if not (placements := evictable(row)):
                    reasons[NO_VICTIMS] += 1
                    continue
                result = _select_victims(attempt, row, placements)
                if stable.item(row) and not _has_ties_elsewhere(attempt, row):
                    known[row] = result
            if not isinstance(result, _Candidate):
                verdicts[result] += 1
            elif result.victims:
                candidates.append(result)
                harmless = harmless or not result.harm.budget_violations
                if harmless and len(candidates) >= enough:
                    break
        if best := _best(attempt, candidates):
            return best
        reasons[_NOT_APPROVED] = len(candidates)
        return reasons + count_reasons(verdicts)

    def _known(self, key: Hashable, cluster: Cluster) -> dict[int, _Candidate | Verdict]:
        changes = cluster.table.changes
        key = (key, cluster.version_of([PodDisruptionBudget.kind]))
        dry_runs = self._dry_runs.setdefault(key, _DryRuns(changes.clock))
        for row in changes.since(dry_runs.as_of):
            dry_runs.by_row.pop(row, None)
        dry_runs.as_of = changes.clock
        return dry_runs.by_row


def count_reasons(verdicts: Mapping[Verdict, int]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for verdict, count in verdicts.items():
        counts.update(dict.fromkeys(verdict.reasons, count))
    return counts


def _best(attempt: FailedAttempt, candidates: list[_Candidate]) -> PostFilterResult | None:
    if candidates and attempt.needs_review:
        candidates = _reviewed(attempt, candidates)
    if not candidates:
        return None
    best = min(candidates, key=lambda candidate: candidate.harm)
    return PostFilterResult(attempt.cluster.table.infos[best.row].node.name, tuple(best.victims))


def _reviewed(attempt: FailedAttempt, candidates: list[_Candidate]) -> list[_Candidate]:
    """An extender sees the victims on each node. The rules then add those that must go too."""
    table, placements = attempt.cluster.table, attempt.cluster.pods.by_uid
    proposed = {}
    for harm, row, victims in candidates:
        here = tuple(victim for victim in victims if placements[victim.uid].row == row)
        proposed[table.infos[row].node.name] = Victims(here, harm.budget_violations)
    approved, reviewed = attempt.review(proposed), []
    for node in [node for node in proposed if node in approved]:
        pods, violations = approved[node]
        victims = sorted([*pods, *attempt.victim_rules.entailed(pods)], key=_importance)
        harm = _harm(attempt, victims, violations, tied=attempt.victim_rules.active)
        reviewed.append(_Candidate(harm, table.row_of[node], victims))
    return reviewed


def _has_ties_elsewhere(attempt: FailedAttempt, row: int) -> bool:
    rules = attempt.victim_rules
    return rules.active and rules.concern(each.pod for each in attempt.cluster.pods.on(row))


def _select_victims(
    attempt: FailedAttempt, row: int, evictable: list[Placement]
) -> _Candidate | Verdict:
    """Take all those pods off, then put back as many as still leave room."""
    rules, tied = attempt.victim_rules, _has_ties_elsewhere(attempt, row)
    pods = [placement.pod for placement in evictable]

    def importance_under_rules(pod: Pod) -> tuple[int, bool, bool, float, str]:
        """A pod that takes others with it is put back first, and a spare one last."""
        alone, spare = not rules.entailed([pod]), rules.is_spare(pod)
        return -rules.priority_of(pod), alone, spare, _started(pod), pod.key

    with attempt.dry_run(row) as dry_run:
        for pod in pods:
            dry_run.remove(pod)
        if verdict := dry_run.verdict():
            return verdict
        pods.sort(key=importance_under_rules if tied else _importance)
        protected = _protected(pods, attempt.cluster)
        victims = []
        for pod in sorted(pods, key=lambda pod: pod.uid not in protected):
            dry_run.add(pod)
            if dry_run.verdict():
                dry_run.remove(pod)
                victims.append(pod)
    if tied:
        victims += rules.entailed(victims)
        protected |= _protected(victims, attempt.cluster)
    victims.sort(key=_importance)
    violations = sum(victim.uid in protected for victim in victims)
    return _Candidate(_harm(attempt, victims, violations, tied=tied), row, victims)


def _harm(attempt: FailedAttempt, victims: list[Pod], violations: int, *, tied: bool) -> _Harm:
    rules = attempt.victim_rules
    priorities = [rules.priority_of(victim) if tied else victim.priority for victim in victims]
    return _Harm(
        violations,
        max(priorities, default=0),
        sum(priorities) + 2**31 * len(victims),
        len(victims),
        sum(not rules.is_spare(victim) for victim in victims) if tied else len(victims),
        -_started(victims[0]) if victims else 0,
    )


def _protected(by_importance: list[Pod], cluster: Cluster) -> set[str]:
    """The UIDs of the pods whose eviction would overdraw a disruption budget."""
    protected: set[str] = set()
    used: dict[str, int] = {}
    for pod in by_importance if cluster.records(PodDisruptionBudget.kind) else ():
        for budget in cluster.selecting(PodDisruptionBudget, pod):
            if pod.name not in budget.disrupted_pods:
                used[budget.key] = used.get(budget.key, 0) + 1
                if used[budget.key] > budget.disruptions_allowed:
                    protected.add(pod.uid)
    return protected


def _started(pod: Pod) -> float:
    """A pod that has not started is the youngest."""
    return pod.started or math.inf


def _importance(pod: Pod) -> tuple[int, float, str]:
    return -pod.priority, _started(pod), pod.key
