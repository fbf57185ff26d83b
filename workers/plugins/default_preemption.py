"""DefaultPreemption: a pod that fits nowhere may evict pods of lower priority."""

from collections import Counter
from typing import Annotated

from msgspec import Meta

from workers.framework.args import Args, Percent
from workers.framework.messages import unavailable
from workers.framework.plugin import Plugin
from workers.framework.points import FailedAttempt, PostFilter, PostFilterResult
from workers.model import Pod, PodDisruptionBudget, kinds_named, kubernetes_minor
from workers.model.version import PREEMPTION_MESSAGE
from workers.plugins.victim_search import NO_VICTIMS, NOT_HELPFUL, VictimSearch, count_reasons
from workers.state.cluster import Cluster
from workers.state.pod_index import Placement


class DefaultPreemptionArgs(Args, frozen=True):
    min_candidate_nodes_percentage: Percent = 10
    min_candidate_nodes_absolute: Annotated[int, Meta(ge=0)] = 100

    def __post_init__(self) -> None:
        if not self.min_candidate_nodes_percentage and not self.min_candidate_nodes_absolute:
            raise ValueError(
                "minCandidateNodesPercentage and minCandidateNodesAbsolute cannot both be 0"
            )


class DefaultPreemption(PostFilter):
    args: DefaultPreemptionArgs
    woken_by = ()

    def __init__(self, args: DefaultPreemptionArgs) -> None:
        super().__init__(args)
        self._search = VictimSearch()

    def victims_below(self, pod: Pod, cluster: Cluster) -> int | None:
        lower = (priority < pod.priority for priority in cluster.pods.priorities)
        return pod.priority if pod.spec.may_preempt and any(lower) else None

    def post_filter(self, attempt: FailedAttempt) -> PostFilterResult:
        pod, cluster, rows = attempt.pod, attempt.cluster, attempt.resolvable
        if not pod.spec.may_preempt:
            return _refusal(None, "not eligible due to preemptionPolicy=Never.")
        if attempt.awaits_victims:
            return _refusal(None, "not eligible due to a terminating pod on the nominated node.")

        counts = Counter({NOT_HELPFUL: cluster.table.count - len(rows), NO_VICTIMS: len(rows)})
        if len(rows) and self.victims_below(pod, cluster) is not None:
            share = len(rows) * self.args.min_candidate_nodes_percentage // 100
            enough = max(share, self.args.min_candidate_nodes_absolute)
            rows = rows[cluster.lowest_priorities().take(rows) < pod.priority]
            counts[NO_VICTIMS] -= len(rows)
            rows, screened = attempt.screen(rows)
            found = self._search.search(
                attempt, rows, lambda row: _outranked(attempt, row), enough, repeatable=True
            )
            if isinstance(found, PostFilterResult):
                return _announced(found, cluster)
            counts += found + count_reasons(screened)
        return _refusal("", unavailable(cluster.table.count, counts))


def _outranked(attempt: FailedAttempt, row: int) -> list[Placement]:
    priority, rules = attempt.pod.priority, attempt.victim_rules
    lower = [each for each in attempt.cluster.pods.on(row) if each.pod.priority < priority]
    if not rules.active:
        return lower
    return [
        each
        for each in lower
        if rules.priority_of(each.pod) < priority and not rules.protect(each.pod)
    ]


def _announced(found: PostFilterResult, cluster: Cluster) -> PostFilterResult:
    if not found.node or kubernetes_minor(cluster) < PREEMPTION_MESSAGE:
        return found
    return found._replace(
        message=f"preemption: found a potential placement for pod on node {found.node},"
        f" preempting {len(found.victims)} victims"
    )


def _refusal(node: str | None, why: str) -> PostFilterResult:
    return PostFilterResult(node, message=f"preemption: {why}")


PLUGIN = Plugin(
    "DefaultPreemption",
    args=DefaultPreemptionArgs,
    post_filter=DefaultPreemption,
    kinds=kinds_named(PodDisruptionBudget.kind),
)
