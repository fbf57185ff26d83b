"""DefaultPreemption: find the node where evicting lower-priority pods does the least harm."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from workers.engine.classes import PodClass
from workers.engine.diagnosis import Diagnosis, unavailable
from workers.engine.judge import Judge, Verdict
from workers.engine.round import World
from workers.framework.args import DefaultPreemptionArgs
from workers.model import Pod, PodDisruptionBudget
from workers.model.base import Pool
from workers.state.pod_index import Placement
from workers.state.table import NodeInfo, Rows

_NOT_HELPFUL = "Preemption is not helpful for scheduling"
_NO_VICTIMS = "No preemption victims found for incoming pod"


class Outcome(NamedTuple):
    node: str | None
    """The node to nominate. "" if there is none, and None if the pod may not preempt now."""
    victims: tuple[Pod, ...] = ()
    message: str = ""


class _Candidate(NamedTuple):
    harm: tuple[int, int, int, int, float]
    """Lower is better: budget violations, top priority, sum of priorities, victims, lateness."""
    row: int
    victims: list[Placement]


@dataclass
class _Trials:
    """One class's results by row. They last until the row or a disruption budget changes."""

    as_of: int
    by_row: dict[int, _Candidate | Verdict] = field(default_factory=dict)


class Preemption:
    def __init__(self, world: World) -> None:
        self._world = world
        self._trials: Pool[Hashable, _Trials] = Pool(8)

    def is_possible(self, cls: PodClass) -> bool:
        """Whether the class may preempt, and any placed pod ranks below it."""
        if not (cls.may_preempt and cls.pipeline.profile.preemption):
            return False
        priorities = self._world.cluster.pods.priorities
        return bool(priorities) and min(priorities) < cls.priority

    def helps(self, judge: Judge, row: int) -> bool:
        return isinstance(self._select_victims(judge, row), _Candidate)

    def attempt(
        self, pod: Pod, nominated_node: str, judge: Judge | None, diagnosis: Diagnosis
    ) -> Outcome:
        """Changes nothing. `judge` is None for a pod that was ruled out everywhere."""
        world, rows = self._world, diagnosis.resolvable
        if not pod.spec.may_preempt:
            return Outcome(None, message="not eligible due to preemptionPolicy=Never.")
        if (
            nominated_node
            and world.nominations.awaits_victims(pod, nominated_node)
            and world.table.row_of[nominated_node] in rows
        ):
            message = "not eligible due to a terminating pod on the nominated node."
            return Outcome(None, message=message)

        counts = Counter({_NOT_HELPFUL: world.table.count - len(rows), _NO_VICTIMS: len(rows)})
        if judge and len(rows) and self.is_possible(judge.cls):
            limit = _candidate_limit(judge, len(rows))
            rows = self.with_victims(rows, pod.priority)
            counts[_NO_VICTIMS] -= len(rows)
            rows, failures = judge.screen(rows, evicted=True)
            candidates, verdicts = self._search(pod, judge, rows, limit)
            if candidates:
                best = min(candidates, key=lambda candidate: candidate.harm)
                node = world.table.infos[best.row].node.name
                return Outcome(node, tuple(victim.pod for victim in best.victims))
            tally = Counter(verdicts) + Counter({v: len(failed) for v, failed in failures})
            for (query, code), count in tally.items():
                counts.update(dict.fromkeys(query.reasons(code), count))
        return Outcome("", message=unavailable(world.table.count, counts))

    def with_victims(self, rows: Rows, priority: int) -> Rows:
        """Those of the rows that hold a pod of lower priority."""
        pods, table = self._world.cluster.pods, self._world.table

        def lowest(info: NodeInfo) -> int:
            return min([placement.pod.priority for placement in pods.on(info.row)], default=2**40)

        return rows[table.column("lowest priority", lowest, table.changes).take(rows) < priority]

    def _search(
        self, pod: Pod, judge: Judge, rows: Rows, limit: int
    ) -> tuple[list[_Candidate], list[Verdict]]:
        """Try rows in the pod's own random order until there are enough candidates."""
        known = self._known_trials(judge)
        candidates, verdicts, harmless = [], [], False
        for row in rows.take(self._world.ties.random_ranks(pod, rows).argsort()[::-1]).tolist():
            if (result := known.get(row)) is None:
                result = known[row] = self._select_victims(judge, row)
            if isinstance(result, Verdict):
                verdicts.append(result)
            elif result.victims:
                candidates.append(result)
                harmless = harmless or not result.harm[0]
                if harmless and len(candidates) >= limit:
                    break
        return candidates, verdicts

    def _known_trials(self, judge: Judge) -> dict[int, _Candidate | Verdict]:
        if judge.checks or any(state.reads_storage for state in judge.states.values()):
            return {}  # a change elsewhere in the cluster could alter a row's result
        changes = self._world.table.changes
        key = (judge.cls.filter_key(), self._world.cluster.policy_version)
        trials = self._trials.get(key) or self._trials.put(key, _Trials(changes.clock))
        for row in changes.since(trials.as_of):
            trials.by_row.pop(row, None)
        trials.as_of = changes.clock
        return trials.by_row

    def _select_victims(self, judge: Judge, row: int) -> _Candidate | Verdict:
        """Take all lower-priority pods off, then put back as many as still leave room."""
        priority = judge.cls.priority
        lower = [p for p in self._world.cluster.pods.on(row) if p.pod.priority < priority]
        with judge.trial(row) as trial:
            for placement in lower:
                trial.add(placement.pod, -1)
            if verdict := trial.verdict():
                return verdict
            trial.skip_static_filters()
            lower.sort(key=_importance)
            protected = self._protected(lower)
            victims = []
            for placement in sorted(lower, key=lambda p: p not in protected):
                trial.add(placement.pod, 1)
                if trial.verdict():
                    trial.add(placement.pod, -1)
                    victims.append(placement)
        victims.sort(key=_importance)
        priorities = [victim.pod.priority for victim in victims]
        harm = (
            len(protected.intersection(victims)),
            max(priorities, default=0),
            sum(priorities) + 2**31 * len(victims),
            len(victims),
            -_started(victims[0].pod) if victims else 0,
        )
        return _Candidate(harm, row, victims)

    def _protected(self, by_importance: list[Placement]) -> set[Placement]:
        """The pods whose eviction would overdraw a disruption budget."""
        cluster = self._world.cluster
        protected: set[Placement] = set()
        used: dict[str, int] = {}
        for placement in by_importance if cluster.records(PodDisruptionBudget.kind) else ():
            for budget in cluster.selecting(PodDisruptionBudget, placement.pod):
                if placement.pod.name not in budget.disrupted_pods:
                    used[budget.key] = used.get(budget.key, 0) + 1
                    if used[budget.key] > budget.disruptions_allowed:
                        protected.add(placement)
        return protected


def _candidate_limit(judge: Judge, nodes: int) -> int:
    args = judge.cls.pipeline.profile.args_of("DefaultPreemption")
    assert isinstance(args, DefaultPreemptionArgs)
    share = nodes * args.min_candidate_nodes_percentage // 100
    return max(share, args.min_candidate_nodes_absolute)


def _started(pod: Pod) -> float:
    """A pod that has not started is the youngest."""
    return pod.started or math.inf


def _importance(placement: Placement) -> tuple[int, float, str]:
    pod = placement.pod
    return -pod.priority, _started(pod), pod.key
