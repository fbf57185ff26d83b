"""DefaultPreemption: find the node where evicting lower-priority pods does the least harm."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from workers.framework.args import DefaultPreemptionArgs
from workers.framework.messages import unavailable
from workers.framework.plugin import Plugin
from workers.framework.points import FailedAttempt, PostFilter, PostFilterResult, Verdict
from workers.model import Pod, PodDisruptionBudget, kinds_named
from workers.state.cluster import Cluster
from workers.state.pod_index import Placement
from workers.state.table import Rows

_NOT_HELPFUL = "Preemption is not helpful for scheduling"
_NO_VICTIMS = "No preemption victims found for incoming pod"


class _Harm(NamedTuple):
    """Compared field by field, and less is better."""

    budget_violations: int
    highest_priority: int
    sum_of_priorities: int
    victims: int
    age: float


class _Candidate(NamedTuple):
    harm: _Harm
    row: int
    victims: list[Placement]


@dataclass
class _DryRuns:
    """One class's results by row. They last until the row or a disruption budget changes."""

    as_of: int
    by_row: dict[int, _Candidate | Verdict] = field(default_factory=dict)


class DefaultPreemption(PostFilter):
    args: DefaultPreemptionArgs
    woken_by = ()

    def __init__(self, args: DefaultPreemptionArgs) -> None:
        super().__init__(args)
        self._dry_runs: LRUCache[Hashable, _DryRuns] = LRUCache(16)
        self._searched: LRUCache[str, int] = LRUCache(1024)
        """By UID, how many nodes a search had tried in vain when it ran out of time."""

    def victims_below(self, pod: Pod, cluster: Cluster) -> int | None:
        lower = (priority < pod.priority for priority in cluster.pods.priorities)
        return pod.priority if pod.spec.may_preempt and any(lower) else None

    def post_filter(self, attempt: FailedAttempt) -> PostFilterResult:
        pod, table, rows = attempt.pod, attempt.cluster.table, attempt.resolvable
        if not pod.spec.may_preempt:
            return _refusal(None, "not eligible due to preemptionPolicy=Never.")
        if attempt.awaits_victims:
            return _refusal(None, "not eligible due to a terminating pod on the nominated node.")

        counts = Counter({_NOT_HELPFUL: table.count - len(rows), _NO_VICTIMS: len(rows)})
        if len(rows) and self.victims_below(pod, attempt.cluster) is not None:
            share = len(rows) * self.args.min_candidate_nodes_percentage // 100
            enough = max(share, self.args.min_candidate_nodes_absolute)
            rows = rows[attempt.cluster.lowest_priorities().take(rows) < pod.priority]
            counts[_NO_VICTIMS] -= len(rows)
            rows, screened = attempt.screen(rows)
            skipped = self._searched.pop(pod.uid, 0)
            rows = attempt.shuffled(rows)[skipped:]
            candidates, verdicts, untried = self._search(attempt, rows, enough)
            if candidates:
                best = min(candidates, key=lambda candidate: candidate.harm)
                node = table.infos[best.row].node.name
                return PostFilterResult(node, tuple(victim.pod for victim in best.victims))
            if untried:
                self._searched[pod.uid] = skipped + len(rows) - untried
                message = "preemption: the search for victims goes on in the next attempt."
                return PostFilterResult(message=message, unfinished=True)
            counts[_NOT_HELPFUL] += skipped
            for verdict, count in (Counter(verdicts) + Counter(screened)).items():
                counts.update(dict.fromkeys(verdict.reasons, count))
        return _refusal("", unavailable(table.count, counts))

    def _search(
        self, attempt: FailedAttempt, rows: Rows, enough: int
    ) -> tuple[list[_Candidate], list[Verdict], int]:
        """Try rows until there are enough candidates. Also says how many time left untried."""
        key, repeatable = attempt.repeatable()
        known = self._known(key, attempt.cluster)
        candidates: list[_Candidate] = []
        verdicts: list[Verdict] = []
        harmless = False
        for tried, row in enumerate(rows.tolist()):
            if not repeatable.item(row) or (result := known.get(row)) is None:
                if tried and attempt.running_out_of_time:
                    return candidates, verdicts, len(rows) - tried
                result = _select_victims(attempt, row)
                if repeatable.item(row):
                    known[row] = result
            if not isinstance(result, _Candidate):
                verdicts.append(result)
            elif result.victims:
                candidates.append(result)
                harmless = harmless or not result.harm.budget_violations
                if harmless and len(candidates) >= enough:
                    break
        return candidates, verdicts, 0

    def _known(self, key: Hashable, cluster: Cluster) -> dict[int, _Candidate | Verdict]:
        changes = cluster.table.changes
        key = (key, cluster.version_of([PodDisruptionBudget.kind]))
        dry_runs = self._dry_runs.setdefault(key, _DryRuns(changes.clock))
        for row in changes.since(dry_runs.as_of):
            dry_runs.by_row.pop(row, None)
        dry_runs.as_of = changes.clock
        return dry_runs.by_row


def _refusal(node: str | None, why: str) -> PostFilterResult:
    return PostFilterResult(node, message=f"preemption: {why}")


def _select_victims(attempt: FailedAttempt, row: int) -> _Candidate | Verdict:
    """Take all lower-priority pods off, then put back as many as still leave room."""
    cluster, priority = attempt.cluster, attempt.pod.priority
    lower = [placement for placement in cluster.pods.on(row) if placement.pod.priority < priority]
    with attempt.dry_run(row) as dry_run:
        for placement in lower:
            dry_run.remove(placement.pod)
        if verdict := dry_run.verdict():
            return verdict
        lower.sort(key=_importance)
        protected = _protected(lower, cluster)
        victims = []
        for placement in sorted(lower, key=lambda placement: placement not in protected):
            dry_run.add(placement.pod)
            if dry_run.verdict():
                dry_run.remove(placement.pod)
                victims.append(placement)
    victims.sort(key=_importance)
    priorities = [victim.pod.priority for victim in victims]
    harm = _Harm(
        len(protected.intersection(victims)),
        max(priorities, default=0),
        sum(priorities) + 2**31 * len(victims),
        len(victims),
        -_started(victims[0].pod) if victims else 0,
    )
    return _Candidate(harm, row, victims)


def _protected(by_importance: list[Placement], cluster: Cluster) -> set[Placement]:
    """The pods whose eviction would overdraw a disruption budget."""
    protected: set[Placement] = set()
    used: dict[str, int] = {}
    for placement in by_importance if cluster.records(PodDisruptionBudget.kind) else ():
        for budget in cluster.selecting(PodDisruptionBudget, placement.pod):
            if placement.pod.name not in budget.disrupted_pods:
                used[budget.key] = used.get(budget.key, 0) + 1
                if used[budget.key] > budget.disruptions_allowed:
                    protected.add(placement)
    return protected


def _started(pod: Pod) -> float:
    """A pod that has not started is the youngest."""
    return pod.started or math.inf


def _importance(placement: Placement) -> tuple[int, float, str]:
    pod = placement.pod
    return -pod.priority, _started(pod), pod.key


PLUGIN = Plugin(
    "DefaultPreemption",
    args=DefaultPreemptionArgs,
    post_filter=DefaultPreemption,
    kinds=kinds_named(PodDisruptionBudget.kind),
)
