"""Every filter on every node, for one pod: what fails where, and which nodes come nearest."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from msgspec import Struct

from workers.engine.batch_state import BatchState
from workers.engine.feasibility import Feasibility
from workers.engine.filter_runner import FilterRunner, Verdict
from workers.engine.state import EngineState
from workers.framework.api import PINNED_ELSEWHERE, Advice, Filter, Floats, Obstacle, distance_of
from workers.framework.calls import PluginError
from workers.framework.queries import Query
from workers.model import Pod
from workers.state.overrun import PLUGIN_FAULTS
from workers.state.table import Mask, Rows

Ranked = list[tuple[str, list[Obstacle]]]
"""Nodes' names with their obstacles, the nearest first."""
_NAMED_NODES = 20
_SHORTLIST = 12


class FailedRule(Struct, frozen=True):
    plugin: str
    reason: str
    count: int
    nodes: tuple[str, ...]
    """The first few by name."""


def failed_rule(state: EngineState, plugin: str, reason: str, failing: Mask) -> FailedRule:
    by_name = state.layout.rows()
    rows = by_name[failing.take(by_name)]
    names = tuple(state.table.infos[row].node.name for row in rows[:_NAMED_NODES])
    return FailedRule(plugin, reason, len(rows), names)


class Survey:
    def __init__(self, feasibility: Feasibility, runner: FilterRunner) -> None:
        self.state, self._runner = runner.engine, runner
        live = feasibility.batch.live
        self._failing: dict[Verdict, Mask] = {}
        passing = live.copy()
        for query in runner.cls.filters:
            try:
                failures = list(feasibility.failures(runner, query, live))
            except PluginError:  # a filter need only cope with nodes that passed those before it
                failures = list(feasibility.failures(runner, query, passing))
            for code, rows in failures:
                self._failing.setdefault(Verdict(query, code), np.zeros_like(live))[rows] = True
                passing[rows] = False
        self._advice: dict[Query, Advice | None] = {}
        self._held = {
            r for _, rows in feasibility.held_for_nominees(runner, passing) for r in rows.tolist()
        }

    @classmethod
    def of(cls, state: EngineState, pod: Pod) -> "Survey":
        """Lift the pod's own hold first. May raise `PodRejected`."""
        pod_class, batch = state.classifier().class_of(pod), BatchState(state)
        return cls(Feasibility(pod_class, batch), FilterRunner(pod_class, batch))

    def rules(self) -> tuple[FailedRule, ...]:
        failing: dict[tuple[str, str], Mask] = {}
        for (query, code), mask in self._failing.items():
            for reason in query.reasons(code):
                key = (query.step.name, reason)
                failing[key] = mask | failing.get(key, False)
        if self._held:
            held = np.zeros(len(self.state.table.infos), np.bool_)
            held[list(self._held)] = True
            nominator = next(reversed(self._runner.cls.pipeline.profile.post_filters), "PostFilter")
            failing[nominator, "node(s) hold their room for a nominated pod"] = held
        rules = (failed_rule(self.state, *key, mask) for key, mask in failing.items())
        return tuple(sorted(rules, key=lambda rule: (-rule.count, rule.reason)))

    def nearest(self) -> Ranked:
        """Estimate every node's distance at once, then look closely at the best few."""
        table, by_name = self.state.table, self.state.layout.rows()
        distance = np.zeros(len(table.infos))
        distance[list(self._held)] = 1
        for verdict, mask in self._failing.items():
            rows = mask.nonzero()[0]
            distance[rows] += self._estimate(verdict, rows)
        shortlist = by_name[distance.take(by_name).argsort(kind="stable")[:_SHORTLIST]].tolist()
        found = [(table.infos[row].node.name, self.obstacles(row)) for row in shortlist]
        return sorted(found, key=lambda pair: distance_of(pair[1]))

    def _estimate(self, verdict: Verdict, rows: Rows) -> Floats | float:
        query = verdict.query
        if source := self._advice_of(query) or self._runner.states.get(query):
            with _blamed_on(query):
                if (distances := source.distances(rows)) is not None:
                    return distances
        return distance_of(self._obstacles_of(verdict, rows.item(0)))

    def _advice_of(self, query: Query) -> Advice | None:
        rule = query.step.rule
        if query not in self._advice and isinstance(rule, Filter):
            with _blamed_on(query):
                self._advice[query] = rule.advise(query.input, self.state.cluster)
        return self._advice.get(query)

    def obstacles(self, row: int) -> list[Obstacle]:
        failed = [verdict for verdict, mask in self._failing.items() if mask[row]]
        # Two filters may see one cause, as with a cordon and its taint.
        found = {o.detail: o for verdict in failed for o in self._obstacles_of(verdict, row)}
        return [*found.values(), *self._held_room(row)]

    def _held_room(self, row: int) -> Iterator[Obstacle]:
        """The filters' obstacles leave out the nominees, who would take whatever came free."""
        info, cls = self.state.table.infos[row].copy(), self._runner.cls
        ahead = self.state.holds.ahead_of(cls.priority, info.node.name)
        for pod in ahead:
            info.add(pod)
        by_usage = (query for query in cls.filters if query.step.local and query.step.dynamic)
        if row in self._held or (ahead and any(query.on_node(info) for query in by_usage)):
            names = ", ".join(sorted(pod.key for pod in ahead))
            yield Obstacle(f"holds its room for {names}", f"outrank or delete {names}")

    def _obstacles_of(self, verdict: Verdict, row: int) -> list[Obstacle]:
        query, code = verdict
        rule, advice = query.step.rule, self._advice_of(query)
        with _blamed_on(query):
            if advice:
                found = list(advice.obstacles(row))
            elif isinstance(rule, Filter):
                found = list(rule.obstacles(query.input, self.state.table.infos[row], code))
            else:
                found = list(self._runner.states[query].obstacles(row))
        if found:
            return found
        reasons = query.reasons(code)
        if not query.resolvable(code):
            # Neither an eviction nor any known remedy helps, as with a volume on another node.
            return [Obstacle(reason, distance=PINNED_ELSEWHERE) for reason in reasons]
        remedy = f"satisfy {query.step.name}"
        return [Obstacle(reason.removeprefix("node(s) "), remedy) for reason in reasons]


@contextmanager
def _blamed_on(query: Query) -> Iterator[None]:
    try:
        yield
    except PLUGIN_FAULTS as error:
        raise query.step.blame(error) from error
