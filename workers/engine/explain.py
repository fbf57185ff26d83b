"""Read-only answers about one pod: every node's result, and an account for people."""

from collections.abc import Sequence

from msgspec import Struct, structs

from workers.engine.admission import denial_of
from workers.engine.advising.changes import (
    Change,
    change_by_moves,
    change_for_group,
    change_for_one,
    change_for_rejected,
    remedy_of,
    shortened,
)
from workers.engine.advising.survey import FailedRule, Survey, failed_rule
from workers.engine.attempt import Attempts, TryOptions
from workers.engine.batch import plan
from workers.engine.batch_state import BatchState
from workers.engine.classes import PodRejection
from workers.engine.consultation import Question
from workers.engine.decisions import (
    Evaluation,
    Placed,
    RankedNode,
)
from workers.engine.feasibility import Feasibility
from workers.engine.filter_runner import FilterRunner, PodRejected
from workers.engine.fragmentation import Fragmentation, fragmentation
from workers.engine.scoring import Scoring
from workers.engine.state import EngineState
from workers.engine.trial import Pause
from workers.engine.unit_attempt import UnitAttempt, only_asking
from workers.framework.api import (
    IMPOSSIBLE,
    Obstacle,
    distance_of,
)
from workers.framework.calls import PluginError
from workers.framework.evictions import RECLAIM
from workers.framework.groups import GroupRefusal, PodGroup
from workers.framework.messages import NO_NODES
from workers.model import Pod
from workers.state.overrun import Overrun

_NAMED = 10
_NEAREST = 5
_CUT_SHORT = "The search for a plan takes longer than an explanation may."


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
    under_way: bool = False
    """Pods are leaving, as victims or by moves, and nothing else is needed."""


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
    is_spare: bool = False
    """Its group has its minimum without it."""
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
    fragmentation: Fragmentation | None = None

    @property
    def only_waits(self) -> bool:
        """Its room is being made, so it needs no advice."""
        return bool(self.preemption and self.preemption.under_way and not self.gate)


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
            change = change_for_one(state, pod, []).words
            return Explanation(pod=pod.key, nodes=0, message=NO_NODES, smallest_change=change)
        with state.limit, state.holds.lifted([pod.uid]) as nominated:
            options = TryOptions(nominated=nominated.get(pod.uid, ""))
            decision = denial_of(state, [pod]) or attempts.decide(pod, cls, options)
        if isinstance(decision, Placed):
            with state.limit, state.holds.lifted([pod.uid]):
                return _fits(state, decision, Survey.of(state, pod).rules())
        attempt = only_asking(state, None, PodGroup(pod.key, [pod], 1), [cls])
        refusal = _outcome(attempt)
        assert refusal is not None
        outlook = _under_way(refusal, attempt) or _outlook(refusal, attempt)
        if rejection := attempt.findings.rejection:
            return _rejected(state, pod, refusal, rejection, outlook)
        with state.limit, state.holds.lifted([pod.uid]):
            return _account(state, pod, refusal, outlook)
    except (PluginError, Overrun) as error:
        return Explanation(pod=pod.key, nodes=state.table.count, message=str(error), error=True)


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
    group = planned.group
    try:
        attempt = only_asking(state, planned.step, group, batch.class_of)
        if (refusal := _outcome(attempt)) is None:
            return alone
        outlook = _under_way(refusal, attempt)
        change = Change() if outlook else change_for_group(state, planned.step, group)
        outlook = outlook or _group_outlook(refusal, attempt, alone)
    except (PluginError, Overrun) as error:
        return structs.replace(alone, message=str(error), feasible=0, ranking=(), error=True)
    refused = structs.replace(alone, message=refusal.message, feasible=0, ranking=())
    return structs.replace(
        refused,
        group_refusal=refusal.message,
        is_spare=group.has_its_minimum,
        smallest_change=change.words,
        notes=change.notes,
        preemption=outlook,
    )


def concluded(state: EngineState, pod: Pod, found: Explanation) -> Explanation:
    """Waiting for victims is a smaller change than moves are, and moves than any other."""
    if found.feasible or found.error:
        return found
    if found.only_waits:
        return structs.replace(found, rules=(), nearest=(), smallest_change="", notes=())
    scattered = fragmentation(state, pod)
    if scattered and scattered.moves:
        found = structs.replace(found, smallest_change=change_by_moves(scattered.moves), notes=())
    return structs.replace(found, fragmentation=scattered)


def _rejected(
    state: EngineState,
    pod: Pod,
    refusal: GroupRefusal,
    rejection: PodRejection,
    outlook: PreemptionOutlook,
) -> Explanation:
    no_help = PreemptionOutlook(False, "evicting pods would not change that")
    with state.limit, state.holds.lifted([pod.uid]):
        change = change_for_rejected(state, pod, rejection.message)
    return Explanation(
        pod=pod.key,
        nodes=state.table.count,
        message=refusal.message,
        rules=(failed_rule(state, rejection.plugin, rejection.message, state.table.live()),),
        smallest_change=change.words,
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
    state: EngineState, pod: Pod, refusal: GroupRefusal, outlook: PreemptionOutlook
) -> Explanation:
    survey = Survey.of(state, pod)
    ranked = survey.nearest()
    change = change_for_one(state, pod, ranked)
    possible = (_near_miss(*each) for each in ranked if distance_of(each[1]) < IMPOSSIBLE)
    return Explanation(
        pod=pod.key,
        nodes=state.table.count,
        message=refusal.message,
        rules=survey.rules(),
        nearest=tuple(possible)[:_NEAREST],
        smallest_change=change.words,
        notes=change.notes,
        preemption=outlook,
    )


def _near_miss(node: str, obstacles: list[Obstacle]) -> NearMiss:
    named = shortened(obstacles)
    return NearMiss(
        node,
        tuple(obstacle.detail for obstacle in named),
        tuple(map(remedy_of, named)),
        tuple(obstacle.note for obstacle in named if obstacle.note),
    )


def _under_way(refusal: GroupRefusal, attempt: UnitAttempt) -> PreemptionOutlook | None:
    """Only the leader that chose the victims knows them. Any other engine finds them again."""
    if refusal.victims and all(victim.terminating for victim in refusal.victims):
        nodes = {victim.node_name for victim in refusal.victims}
    elif refusal.nominations is None and attempt.nominated and attempt.awaits_victims:
        nodes = set(attempt.nominated.values())
    else:
        return None
    whom = "pods" if attempt.nominated else "terminating pods"
    detail = f"it is waiting for {whom} to leave {_named(sorted(nodes))}"
    node = next(iter((refusal.nominations or attempt.nominated).values()), "")
    victims = tuple(victim.key for victim in refusal.victims)
    return PreemptionOutlook(True, detail, node if attempt.lone else "", victims, under_way=True)


def _group_outlook(
    refusal: GroupRefusal, attempt: UnitAttempt, alone: Explanation
) -> PreemptionOutlook | None:
    whom = "it" if attempt.group.has_its_minimum else "the whole group"
    if victims := tuple(victim.key for victim in refusal.victims):
        detail = f"evicting {_named(victims)} would make room for {whom}"
        return PreemptionOutlook(True, detail, victims=victims)
    if refusal.nominations is None and not (alone.preemption and alone.preemption.under_way):
        return alone.preemption
    return PreemptionOutlook(False, f"no evictions would let {whom} start{_no_exchange(attempt)}")


def _no_exchange(attempt: UnitAttempt) -> str:
    """Goes on from a detail, if protected pods were tried in the place of borrowers."""
    if not any(each.cause == RECLAIM and each.first for each in attempt.evictable.permits):
        return ""
    return (
        ". Protected pods go in the place of borrowers only if that leaves their queue as much"
        " of its share, and no such exchange makes room"
    )


def _named(names: Sequence[str]) -> str:
    more = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _outlook(refusal: GroupRefusal, attempt: UnitAttempt) -> PreemptionOutlook:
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
    detail = f"evicting pods of priority below {demand.priority} opens no node"
    if any(permit.cause == RECLAIM for permit in attempt.evictable.permits):
        detail = "no set of the borrowers that it may reclaim opens a node"
        detail += f", even with pods of priority below {demand.priority}"
    return PreemptionOutlook(False, detail + _no_exchange(attempt))
