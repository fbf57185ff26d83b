"""Each plan of moves in the Lease: its pods have opted in, and their budgets have room for all."""

from collections import defaultdict
from collections.abc import Iterator

from cluster.lab.audit.history import Clock, History
from cluster.lab.audit.labels import matches
from cluster.lab.audit.objects import MovePlan, Pod
from cluster.lab.audit.result import Check, Violation

_REPLACING = ("ReplicaSet ", "StatefulSet ", "Job ")


class Moves:
    def __init__(self, history: History, lag: float) -> None:
        self.judged = 0
        self._history, self._lag = history, lag

    def check(self) -> Iterator[Violation]:
        writes = [each for each in self._history.lease.all_versions() if each.value.moves]
        clock, known = Clock(self._history) if writes else None, set()
        for write in writes:
            plan = write.value.moves
            assert plan and clock
            if write.watched and plan.since not in known:
                low = clock.version_at(min(write.at, plan.since) - self._lag)
                for pod, problem in self._problems(plan, low, write.start):
                    yield Violation(
                        Check.MOVES, pod.key, f"it was to move, but {problem}", write.at
                    )
            known.add(plan.since)

    def _problems(self, plan: MovePlan, low: int, high: int) -> Iterator[tuple[Pod, str]]:
        """A pod is excused by any version of it that the scheduler may have seen."""
        budgets = self._history.budgets
        # A controller's pods move one after the other, so they count once.
        controllers: defaultdict[str, set[str]] = defaultdict(set)
        for move in plan.moves:
            if not (versions := self._history.pods.during(move.uid, low, high)):
                continue
            self.judged += 1
            pod = versions[-1]
            if all(objections := [self._objection(each, low, high) for each in versions]):
                yield pod, objections[-1]
            covering = [key for key in budgets.versions if self._covers(key, versions, low, high)]
            if len(covering) > 1:
                yield pod, "two disruption budgets cover it"
            for key in covering:
                controllers[key].add(pod.controller)
                allowed = max(each.allowed for each in budgets.during(key, low, high))
                if len(controllers[key]) > allowed:
                    yield pod, f"the disruption budget {key} has no room for it"

    def _objection(self, pod: Pod, low: int, high: int) -> str:
        namespaces = self._history.namespaces.during(pod.namespace, low, high)
        by_namespace = pod.tenancy.movable is None and any(n.tenancy.movable for n in namespaces)
        if not (pod.tenancy.movable or by_namespace):
            return "it has not opted in"
        if pod.tenancy.pinned:
            return "an annotation pins it"
        return "" if pod.controller.startswith(_REPLACING) else "no controller would replace it"

    def _covers(self, key: str, versions: list[Pod], low: int, high: int) -> bool:
        log = self._history.budgets
        existed = key.startswith(f"{versions[0].namespace}/") and log.during(key, low, low)
        return bool(existed and log.during(key, high, high)) and all(
            matches(budget.selector, pod.labels)
            for budget in log.during(key, low, high)
            for pod in versions
        )
