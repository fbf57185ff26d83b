"""Read-only answers about one pod: every node's result, and an account for people."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from msgspec import Struct, structs

from workers.engine.admission import denial_of
from workers.engine.attempt import Attempts, TryOptions
from workers.engine.batch import plan
from workers.engine.batch_state import BatchState
from workers.engine.classes import PodClass, PodRejection
from workers.engine.consultation import Question
from workers.engine.decider import Decider
from workers.engine.decisions import (
    Evaluation,
    Placed,
    RankedNode,
)
from workers.engine.feasibility import Feasibility
from workers.engine.filter_runner import FilterRunner, PodRejected, Verdict
from workers.engine.findings import Planner
from workers.engine.scoring import Scoring
from workers.engine.state import EngineState
from workers.engine.trial import Pause
from workers.engine.unit_attempt import UnitAttempt
from workers.framework.api import (
    IMPOSSIBLE,
    PINNED_ELSEWHERE,
    Advice,
    Filter,
    Floats,
    Obstacle,
    distance_of,
)
from workers.framework.calls import PluginError, Step
from workers.framework.groups import Group, GroupRefusal, PodGroup
from workers.framework.messages import NO_NODES
from workers.framework.queries import Query
from workers.model import Pod
from workers.state.overrun import PLUGIN_FAULTS, Overrun
from workers.state.table import Mask, Rows

_NAMED_NODES = 20
_NAMED_VICTIMS = 10
_SHORTLIST = 12
_NEAREST = 5
_CUT_SHORT = "The search for a plan takes longer than an explanation may."
_OBSTACLES_NAMED = 8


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
    notes: tuple[str, ...] = ()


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
    details: tuple[str, ...] = ()
    """What plugins have to add, such as who holds a quota."""
    gate: str = ""
    """Why the pod is not being tried. The rest says what would happen if it were."""
    group_refusal: str = ""
    """Why its group cannot be placed. The rules and the nearest nodes are for the pod alone."""
    feasible: int = 0
    ranking: tuple[RankedNode, ...] = ()
    rules: tuple[FailedRule, ...] = ()
    """A node is listed under every rule that it fails, not only the first."""
    nearest: tuple[NearMiss, ...] = ()
    """Only nodes that the pod could go to after a likely change."""
    smallest_change: str = ""
    notes: tuple[str, ...] = ()
    """Background to the smallest change."""
    preemption: PreemptionOutlook | None = None


def evaluate(state: EngineState, pod: Pod) -> Evaluation:
    cls, batch, infos = state.classifier().class_of(pod), BatchState(state), state.table.infos
    if cls.error:
        raise PluginError(cls.error)
    with state.holds.lifted([pod.uid]) as nominated:
        nominated_node = nominated.get(pod.uid, "")
        try:
            runner = FilterRunner(cls, batch)
            if denial := denial_of(state, [pod]):
                raise PodRejected(denial.rejection)
        except PodRejected as rejected:
            names = (infos[row].node.name for row in state.layout.rows())
            return Evaluation(dict.fromkeys(names, (str(rejected),)), {})
        feasibility = Feasibility(cls, batch)
        reasons = {
            infos[row].node.name: rejection.reasons
            for rejection in feasibility.diagnose(runner, nominated_node).rejections
            for row in rejection.rows
        }
        if not len(rows := feasibility.rows(runner)):
            return Evaluation(reasons, {})
        rating, weights = Scoring(cls, batch).rate(rows), cls.pipeline.profile.scores
        scores = {
            infos[row].node.name: {name: s * weights[name] for name, s in rating.scores(i).items()}
            for i, row in enumerate(rows)
        }
        return Evaluation(reasons, scores)


def explain(state: EngineState, pod: Pod) -> Explanation:
    """For the pod alone, whatever its group would do."""
    cls, attempts = state.classifier().class_of(pod), Attempts(BatchState(state))
    try:
        if not state.table.count and not cls.error:
            return Explanation(pod=pod.key, nodes=0, message=NO_NODES, smallest_change="add a node")
        with state.limit, state.holds.lifted([pod.uid]) as nominated:
            options = TryOptions(nominated=nominated.get(pod.uid, ""))
            decision = denial_of(state, [pod]) or attempts.decide(pod, cls, options)
        if isinstance(decision, Placed):
            return _fits(state, decision, _survey(state, pod, cls).rules())
        attempt = _only_asking(state, None, PodGroup(pod.key, [pod], 1), [cls])
        refusal = _outcome(attempt)
        assert refusal is not None
        outlook = _outlook(refusal, attempt, options.nominated)
        if rejection := attempt.findings.rejection:
            return _rejected(state, pod, refusal, rejection, outlook)
        with state.limit, state.holds.lifted([pod.uid]):
            return _account(_survey(state, pod, cls), pod, refusal, outlook)
    except (PluginError, Overrun) as error:
        return Explanation(pod=pod.key, nodes=state.table.count, message=str(error), error=True)


def _survey(state: EngineState, pod: Pod, cls: PodClass) -> "_Survey":
    with state.limit, state.holds.lifted([pod.uid]):
        batch = BatchState(state)
        return _Survey(Feasibility(cls, batch), FilterRunner(cls, batch))


def _only_asking(
    state: EngineState, step: Step[Group] | None, group: PodGroup, classes: list[PodClass]
) -> UnitAttempt:
    planner = Planner()
    findings = planner.findings_for(group, 0)
    attempt = UnitAttempt(state, Decider(state), planner, findings, step, group, classes)
    attempt.only_asking = True
    return attempt


def _outcome(attempt: UnitAttempt) -> GroupRefusal | None:
    try:
        outcome = attempt.run()
    except Pause:
        said = attempt.first_refusal or attempt.findings.no_fit
        return GroupRefusal(f"{said.message} {_CUT_SHORT}" if said else _CUT_SHORT)
    assert not isinstance(outcome, Question)
    return outcome


def held_back(alone: Explanation, gate: str) -> Explanation:
    message = f"is held back: {gate}" if alone.feasible else alone.message
    return structs.replace(alone, gate=gate, message=message)


def with_its_group(state: EngineState, pod: Pod, alone: Explanation) -> Explanation:
    """What would help one pod says little about its group, so the group's outlook replaces it."""
    batch = plan(state, [pod], lambda: True)
    if (planned := batch.groups.get(0)) is None:
        return alone
    try:
        refusal = _outcome(_only_asking(state, planned.step, planned.group, batch.class_of))
    except (PluginError, Overrun) as error:
        return structs.replace(alone, message=str(error), feasible=0, ranking=(), error=True)
    if refusal is None:
        return alone
    refused = structs.replace(alone, message=refusal.message, feasible=0, ranking=())
    outlook: PreemptionOutlook | None
    if victims := tuple(victim.key for victim in refusal.victims):
        more = len(victims) - _NAMED_VICTIMS
        named = ", ".join(victims[:_NAMED_VICTIMS]) + (f" and {more:,} more" if more > 0 else "")
        detail = f"evicting {named} would make room for the whole group"
        outlook = PreemptionOutlook(True, detail, victims=victims)
    elif refusal.nominations is None:
        outlook = alone.preemption
    else:
        outlook = PreemptionOutlook(False, "no evictions would let the whole group start")
    return structs.replace(
        refused, group_refusal=refusal.message, smallest_change="", notes=(), preemption=outlook
    )


def _rejected(
    state: EngineState,
    pod: Pod,
    refusal: GroupRefusal,
    rejection: PodRejection,
    outlook: PreemptionOutlook,
) -> Explanation:
    no_help = PreemptionOutlook(False, "evicting pods would not change that")
    return Explanation(
        pod=pod.key,
        nodes=state.table.count,
        message=refusal.message,
        rules=(_failed_rule(state, rejection.plugin, rejection.message, state.table.live()),),
        smallest_change=f"no node can help until this is resolved: {rejection.message}",
        preemption=outlook if outlook.helps else no_help,
    )


def _fits(state: EngineState, decision: Placed, rules: tuple[FailedRule, ...]) -> Explanation:
    return Explanation(
        pod=decision.pod.key,
        nodes=state.table.count,
        message=f"fits now, and would go to {decision.node}",
        feasible=decision.feasible,
        ranking=decision.ranking,
        rules=rules,
    )


def _account(
    survey: "_Survey", pod: Pod, refusal: GroupRefusal, outlook: PreemptionOutlook
) -> Explanation:
    ranked = survey.nearest()
    node, obstacles = ranked[0]
    possible = [
        _near_miss(name, found) for name, found in ranked if distance_of(found) < IMPOSSIBLE
    ]
    if possible:
        change = f"to fit on {node}, {' and '.join(possible[0].remedies)}"
        notes = possible[0].notes
    else:
        worst = max(obstacles, key=lambda obstacle: obstacle.distance)
        change = worst.remedy or f"no node can help until this is resolved: {worst.detail}"
        notes = (worst.note,) if worst.note else ()
        if distance_of(obstacles) < PINNED_ELSEWHERE and _is_only_candidate(ranked):
            change = f"let it go to other nodes: it is tied to {node}, which {worst.detail}"
    return Explanation(
        pod=pod.key,
        nodes=survey.state.table.count,
        message=refusal.message,
        rules=survey.rules(),
        nearest=tuple(possible[:_NEAREST]),
        smallest_change=change,
        notes=notes,
        preemption=outlook,
    )


def _is_only_candidate(ranked: list[tuple[str, list[Obstacle]]]) -> bool:
    return len(ranked) > 1 and distance_of(ranked[1][1]) >= PINNED_ELSEWHERE


def _near_miss(node: str, obstacles: list[Obstacle]) -> NearMiss:
    named = obstacles[:_OBSTACLES_NAMED]
    if more := len(obstacles) - len(named):
        named.append(Obstacle(f"has {more:,} more obstacles", f"resolve {more:,} more obstacles"))
    return NearMiss(
        node,
        tuple(obstacle.detail for obstacle in named),
        tuple(obstacle.remedy or f'resolve "{obstacle.detail}"' for obstacle in named),
        tuple(obstacle.note for obstacle in named if obstacle.note),
    )


def _outlook(refusal: GroupRefusal, attempt: UnitAttempt, nominated: str) -> PreemptionOutlook:
    demand = attempt.demand
    if node := next(iter((refusal.nominations or {}).values()), ""):
        victims = tuple(victim.key for victim in refusal.victims)
        detail = f"evicting {', '.join(victims)} would make room on {node}"
        return PreemptionOutlook(True, detail, node, victims)
    if refusal.message.endswith(_CUT_SHORT):
        return PreemptionOutlook(False, "the search for victims was cut short")
    if not attempt.findings.preemption_tried:
        return PreemptionOutlook(False, "preemption is off in this profile")
    if not demand.may_preempt:
        return PreemptionOutlook(False, "the pod's preemptionPolicy is Never")
    if refusal.nominations is None and nominated:
        detail = f"the pod is waiting for its victims to leave {nominated}"
        return PreemptionOutlook(True, detail, nominated)
    detail = f"evicting pods of priority below {demand.priority} opens no node"
    return PreemptionOutlook(False, detail)


def _failed_rule(state: EngineState, plugin: str, reason: str, failing: Mask) -> FailedRule:
    by_name = state.layout.rows()
    rows = by_name[failing.take(by_name)]
    names = tuple(state.table.infos[row].node.name for row in rows[:_NAMED_NODES])
    return FailedRule(plugin, reason, len(rows), names)


class _Survey:
    """Every filter on every node."""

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
        rules = (_failed_rule(self.state, *key, mask) for key, mask in failing.items())
        return tuple(sorted(rules, key=lambda rule: (-rule.count, rule.reason)))

    def nearest(self) -> list[tuple[str, list[Obstacle]]]:
        """Estimate every node's distance at once, then look closely at the best few."""
        table, by_name = self.state.table, self.state.layout.rows()
        distance = np.zeros(len(table.infos))
        distance[list(self._held)] = 1
        for verdict, mask in self._failing.items():
            rows = mask.nonzero()[0]
            distance[rows] += self._estimate(verdict, rows)
        shortlist = by_name[distance.take(by_name).argsort(kind="stable")[:_SHORTLIST]].tolist()
        found = [(table.infos[row].node.name, self._obstacles(row)) for row in shortlist]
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

    def _obstacles(self, row: int) -> list[Obstacle]:
        if row in self._held:
            node = self.state.table.infos[row].node.name
            ahead = self.state.holds.ahead_of(self._runner.cls.priority, node)
            names = ", ".join(sorted(pod.key for pod in ahead))
            return [Obstacle(f"holds its room for {names}", f"outrank or delete {names}")]
        failed = [verdict for verdict, mask in self._failing.items() if mask[row]]
        # Two filters may see one cause, as with a cordon and its taint.
        return list(dict.fromkeys(o for v in failed for o in self._obstacles_of(v, row)))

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
