"""Read-only answers about one pod: every node's result, and an account for people."""

import numpy as np
from msgspec import Struct

from workers.engine.attempt import Attempts
from workers.engine.classes import PodClass
from workers.engine.decisions import Evaluation, Placed, RankedNode, Unschedulable
from workers.engine.diagnosis import NO_NODES
from workers.engine.judge import Judge, RuledOut, Verdict
from workers.engine.preemption import Preemption
from workers.engine.queries import PluginError
from workers.engine.round import Round, World
from workers.engine.view import View
from workers.framework.api import Filter, Obstacle
from workers.model import Pod
from workers.plugins.node_resources_fit import Fit, shortfall
from workers.state.table import Mask

_NAMED_NODES = 20
_SHORTLIST = 12
_NEAREST = 5


class FailedRule(Struct, frozen=True):
    plugin: str
    reason: str
    count: int
    nodes: tuple[str, ...]
    """The first few by name."""


class NearMiss(Struct, frozen=True):
    node: str
    obstacles: tuple[str, ...]
    """Each follows the node's name: "lacks 200m cpu"."""
    remedies: tuple[str, ...]


class PreemptionOutlook(Struct, frozen=True):
    helps: bool
    detail: str
    node: str = ""
    victims: tuple[str, ...] = ()


class Explanation(Struct, frozen=True, kw_only=True):
    pod: str
    nodes: int
    message: str
    """The FailedScheduling message that an attempt would give now, or where the pod would go."""
    error: bool = False
    """The attempt would end in a SchedulerError."""
    feasible: int = 0
    ranking: tuple[RankedNode, ...] = ()
    rules: tuple[FailedRule, ...] = ()
    """A node is listed under every rule that it fails, not only the first."""
    nearest: tuple[NearMiss, ...] = ()
    smallest_change: str = ""
    preemption: PreemptionOutlook | None = None


def evaluate(world: World, pod: Pod) -> Evaluation:
    cls, round, infos = world.planner.classify(pod), Round(world), world.table.infos
    if cls.error:
        raise PluginError(cls.error)
    with world.nominations.lifted(pod) as nominated_node:
        try:
            judge = Judge(cls, round)
        except RuledOut as out:
            return Evaluation({infos[r].node.name: (str(out),) for r in world.layout.rows()}, {})
        view = View(cls, round)
        reasons = {
            infos[row].node.name: rejection.reasons
            for rejection in view.diagnose(judge, nominated_node).rejections
            for row in rejection.rows
        }
        if not len(rows := view.feasible(judge)):
            return Evaluation(reasons, {})
        rating, weights = view.rate(rows), cls.pipeline.profile.scores
        scores = {
            infos[row].node.name: {name: s * weights[name] for name, s in rating.scores(i).items()}
            for i, row in enumerate(rows)
        }
        return Evaluation(reasons, scores)


def explain(world: World, preemption: Preemption, pod: Pod) -> Explanation:
    cls, attempts = world.planner.classify(pod), Attempts(Round(world), preemption)
    try:
        decision = attempts.decide(pod, cls)
        with world.nominations.lifted(pod) as nominated_node:
            try:
                survey = _Survey(attempts.view(cls), Judge(cls, attempts.round))
            except RuledOut as out:
                return _ruled_out(world, decision, out)
            return _account(survey, decision, cls, nominated_node)
    except PluginError as error:
        return Explanation(pod=pod.key, nodes=world.table.count, message=str(error), error=True)


def _ruled_out(world: World, decision: Placed | Unschedulable, out: RuledOut) -> Explanation:
    assert isinstance(decision, Unschedulable)
    return Explanation(
        pod=decision.pod.key,
        nodes=world.table.count,
        message=decision.message,
        rules=(_failed_rule(world, out.plugin, str(out), world.table.live()),),
        smallest_change=f"no node can help until this is resolved: {out}",
        preemption=PreemptionOutlook(False, "evicting pods would not change that"),
    )


def _account(
    survey: "_Survey", decision: Placed | Unschedulable, cls: PodClass, nominated_node: str
) -> Explanation:
    world, key = survey.world, decision.pod.key
    if isinstance(decision, Placed):
        return Explanation(
            pod=key,
            nodes=world.table.count,
            message=f"fits now, and would go to {decision.node}",
            feasible=decision.feasible,
            ranking=decision.ranking,
            rules=survey.rules(),
        )
    if decision.message == NO_NODES:
        return Explanation(pod=key, nodes=0, message=NO_NODES, smallest_change="add a node")
    nearest = survey.nearest()
    remedies = " and ".join(nearest[0].remedies)
    return Explanation(
        pod=key,
        nodes=world.table.count,
        message=decision.message,
        rules=survey.rules(),
        nearest=nearest,
        smallest_change=f"to fit on {nearest[0].node}, {remedies}",
        preemption=_outlook(decision, cls, nominated_node),
    )


def _outlook(decision: Unschedulable, cls: PodClass, nominated_node: str) -> PreemptionOutlook:
    if node := decision.nominated_node:
        victims = tuple(victim.key for victim in decision.victims)
        detail = f"evicting {', '.join(victims)} would make room on {node}"
        return PreemptionOutlook(True, detail, node, victims)
    if not cls.pipeline.profile.preemption:
        return PreemptionOutlook(False, "preemption is off in this profile")
    if not cls.may_preempt:
        return PreemptionOutlook(False, "the pod's preemptionPolicy is Never")
    if node is None:
        detail = f"the pod is waiting for its victims to leave {nominated_node}"
        return PreemptionOutlook(True, detail, nominated_node)
    return PreemptionOutlook(False, f"evicting pods of priority below {cls.priority} opens no node")


def _failed_rule(world: World, plugin: str, reason: str, failing: Mask) -> FailedRule:
    by_name = world.layout.rows()
    rows = by_name[failing.take(by_name)]
    names = tuple(world.table.infos[row].node.name for row in rows[:_NAMED_NODES])
    return FailedRule(plugin, reason, len(rows), names)


class _Survey:
    """Every filter on every node."""

    def __init__(self, view: View, judge: Judge) -> None:
        self.world, self._judge = judge.world, judge
        live = view.round.live
        self._failing: dict[Verdict, Mask] = {}
        for query in judge.cls.filters:
            for code, rows in view.failures(judge, query, live):
                self._failing.setdefault(Verdict(query, code), np.zeros_like(live))[rows] = True
        passing = np.logical_and.reduce([live, *(~mask for mask in self._failing.values())])
        self._held = {
            r for _, rows in view.held_for_nominees(judge, passing) for r in rows.tolist()
        }

    def rules(self) -> tuple[FailedRule, ...]:
        failing: dict[tuple[str, str], Mask] = {}
        for (query, code), mask in self._failing.items():
            for reason in query.reasons(code):
                key = (query.step.name, reason)
                failing[key] = mask | failing.get(key, False)
        if self._held:
            held = np.zeros(len(self.world.table.infos), np.bool_)
            held[list(self._held)] = True
            failing["DefaultPreemption", "node(s) hold their room for a nominated pod"] = held
        rules = (_failed_rule(self.world, *key, mask) for key, mask in failing.items())
        return tuple(sorted(rules, key=lambda rule: (-rule.count, rule.reason)))

    def nearest(self) -> tuple[NearMiss, ...]:
        """Estimate every node's distance at once, then look closely at the best few."""
        table, by_name = self.world.table, self.world.layout.rows()
        distance = np.zeros(len(table.infos))
        distance[list(self._held)] = 1
        for (query, _), mask in self._failing.items():
            if isinstance(query.step.rule, Fit):
                short = shortfall(query.input, table)
                distance += mask * np.where(short > 0, short, 1)
            else:
                distance += mask
        shortlist = by_name[distance.take(by_name).argsort(kind="stable")[:_SHORTLIST]].tolist()
        obstacles = {row: self._obstacles(row) for row in shortlist}
        shortlist.sort(key=lambda row: sum(obstacle.distance for obstacle in obstacles[row]))
        return tuple(
            NearMiss(
                table.infos[row].node.name,
                tuple(obstacle.detail for obstacle in obstacles[row]),
                tuple(o.remedy or f'resolve "{o.detail}"' for o in obstacles[row]),
            )
            for row in shortlist[:_NEAREST]
        )

    def _obstacles(self, row: int) -> list[Obstacle]:
        info = self.world.table.infos[row]
        if row in self._held:
            ahead = self.world.nominations.ahead_of(self._judge.cls.priority, info.node.name)
            names = ", ".join(sorted(pod.key for pod in ahead))
            return [Obstacle(f"holds its room for {names}", f"outrank or delete {names}")]
        obstacles: list[Obstacle] = []
        for (query, code), mask in self._failing.items():
            if mask[row]:
                step = query.step
                try:
                    if isinstance(step.rule, Filter):
                        found = list(step.rule.obstacles(query.input, info, code))
                    else:
                        found = list(self._judge.states[query].obstacles(row))
                except Exception as error:
                    raise step.blame(error) from error
                obstacles += found or [
                    Obstacle(reason.removeprefix("node(s) "), f"satisfy {step.name}")
                    for reason in query.reasons(code)
                ]
        return obstacles
