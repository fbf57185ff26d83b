"""Places a batch: turns each unit's attempt into held room, a parked unit or a failure."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence

from msgspec import structs

from workers.engine import holding
from workers.engine.admission import Denial, denial_of, limits_on
from workers.engine.attempt import TryOptions
from workers.engine.batch import Batch, PlannedGroup
from workers.engine.classes import PodClass
from workers.engine.consultation import Consultations, Question
from workers.engine.decider import Decider
from workers.engine.decisions import (
    Asking,
    Decision,
    Failed,
    Gated,
    GroupRef,
    Placed,
    Unfinished,
    Unschedulable,
)
from workers.engine.findings import Planner
from workers.engine.moving.carrier import Carrier
from workers.engine.order_check import OrderCheck
from workers.engine.state import EngineState
from workers.engine.trial import Pause, time_needed
from workers.engine.unit_attempt import UnitAttempt
from workers.engine.waking.parked import ParkedUnits, Reasons
from workers.framework.calls import PluginError
from workers.framework.evictions import Demand
from workers.framework.groups import GroupRefusal, PodGroup
from workers.framework.limits import OverLimit, Shortfall
from workers.framework.messages import same_cause
from workers.model import Pod
from workers.state.cluster import STUCK_AFTER
from workers.state.holds import Entitlement, Hold, Standing
from workers.state.overrun import Overrun
from workers.state.table import Change

_log = logging.getLogger("berth")
_ALONE = TryOptions()
_ONLY_TO_REFUSE = _ALONE._replace(holds_nothing=True)
_WITHIN_ANOTHER_SHARE = Standing(scopes="another queue", entitlement=Entitlement.SHARE)


class Placer:
    """For one batch. Shards that no answer covers are evaluated here."""

    def __init__(
        self,
        state: EngineState,
        planner: Planner,
        parked: ParkedUnits,
        carrier: Carrier,
        batch: Batch,
        consultations: Consultations | None,
    ) -> None:
        self._state, self._planner, self._parked, self._batch = state, planner, parked, batch
        self._cluster, self._carrier = state.cluster, carrier
        self._consultations = consultations
        self._decider = Decider(state, consultations, use_replies=True)
        self._evicted_from: set[str] = set()

    def transactions(self, order: OrderCheck | None) -> Iterator[list[Decision]]:
        """With `order`, it ends before a unit that would take room out of turn.

        Lone pods are still refused out of turn, or a backlog that does not fit would need a
        batch for each.
        """
        batch = self._batch
        if order:
            order.begin_batch()
        last_turn = {cls: turn for turn, cls in enumerate(batch.class_of)}
        last_user = {
            query: cls
            for cls in sorted(last_turn, key=last_turn.__getitem__)
            for query in cls.filters + cls.scores
        }
        turn = 0
        while turn < len(batch.pods):
            pod, cls = batch.pods[turn], batch.class_of[turn]
            if planned := batch.groups.get(turn):
                classes = batch.class_of[turn : turn + len(planned.group.members)]
                early = bool(order and order.may_be_early(planned.group.members))
                decisions = [] if early else self._place_group(planned, classes)
            else:
                early = bool(order and order.may_be_early([pod]))
                decisions = self._place_lone(pod, cls, early=early)
            if order:
                if not decisions:
                    order.end_early()
                    return
                order.note(decisions)
            if turn == last_turn[cls]:
                done = [query for query in cls.filters + cls.scores if last_user[query] is cls]
                self._decider.attempts.forget(cls, done)
            batch.rejected_winners += self._decider.take_rejected_winners()
            if self._consultations:
                self._conclude(decisions, self._consultations)
            turn += len(decisions)
            yield decisions

    def _conclude(self, decisions: list[Decision], consultations: Consultations) -> None:
        """A reply serves for one attempt. The next one asks again."""
        for decision in decisions:
            uid = decision.pod.uid
            if isinstance(decision, Asking | Unfinished):
                continue
            if (consultation := consultations.end(uid)) and consultation.objected:
                self._parked.wake_on_any_event(uid, since=consultation.events)

    def _place_lone(self, pod: Pod, cls: PodClass, *, early: bool) -> list[Decision]:
        """Nothing if it is `early` and fits."""
        state = self._state
        if placement := self._cluster.pods.by_uid.get(pod.uid):
            return [Failed(pod, f"the pod already holds room on {placement.node}")]
        self._parked.forget(pod.uid)
        if not state.is_ours(pod):
            return self._fail([pod], f"no profile is named {pod.scheduler_name!r}")
        if reason := state.gate(pod):
            return [Gated(pod, reason)]
        first = None
        try:
            # Nearly every pod fits at once, and then a trial would be all cost and no use.
            if pod.uid not in state.holds.of and not denial_of(state, [pod]):
                first = self._decider.decide(pod, cls, _ONLY_TO_REFUSE if early else _ALONE)
        except PluginError as error:
            return self._fail([pod], str(error), overran=error.overran)
        if isinstance(first, Placed):
            return [] if early else [first]
        if isinstance(first, Failed):
            return self._fail([pod], first.message, overran=first.overran)
        if isinstance(first, Question):
            return [Asking(pod, first)]
        attempt = self._attempt(None, PodGroup(pod.key, [pod], 1), [cls])
        if first:
            attempt.note_refusal(pod, first, None)
        return self._run(attempt, None)

    def _place_group(self, planned: PlannedGroup, classes: list[PodClass]) -> list[Decision]:
        group = planned.group
        for pod in group.members:
            self._parked.forget(pod.uid)
        if planned.error:
            return self._fail(group.members, planned.error)
        if self._is_outdated(planned):
            return [Unfinished(pod) for pod in group.members]
        return self._run(self._attempt(planned, group, classes), planned)

    def _is_outdated(self, planned: PlannedGroup) -> bool:
        """Whether an earlier unit of the batch has evicted members that the group counted on."""
        step, pod = planned.step, planned.group.members[0]
        if pod.namespace not in self._evicted_from:
            return False
        try:
            with self._state.limit:
                now = step.call(step.extension.group_of, pod, self._cluster)
        except PluginError:  # logged, and the next batch will report it
            return True
        return not isinstance(now, PodGroup) or _needs(now) != _needs(planned.group)

    def _attempt(
        self, planned: PlannedGroup | None, group: PodGroup, classes: list[PodClass]
    ) -> UnitAttempt:
        findings = self._planner.findings_for(group, self._parked.events)
        step = planned.step if planned else None
        return UnitAttempt(
            self._state, self._decider, self._planner, findings, step, group, classes
        )

    def _run(self, attempt: UnitAttempt, planned: PlannedGroup | None) -> list[Decision]:
        pods, stopwatch = attempt.group.members, self._state.stopwatch
        try:
            outcome = attempt.run()
            if isinstance(outcome, Question):
                return [Asking(pod, outcome) for pod in pods]
            if outcome is None:
                return self._keep(attempt, planned)
            return self._refuse(attempt, planned, outcome)
        except Pause:
            self._planner.pause(attempt.findings)
            return [Unfinished(pod) for pod in pods]
        except PluginError as error:
            self._state.suspect(error)
            return self._fail(pods, str(error), overran=error.overran)
        except Overrun as error:
            return self._fail(pods, f"deciding for {attempt.group.name}: {error}", overran=True)
        except Exception as error:
            _log.exception("Scheduling %s failed.", attempt.group.name)
            self._state.suspect(error)
            return self._fail(pods, f"internal error: {error!r}"[:500])
        finally:
            stopwatch.stop()

    def _fail(self, pods: Sequence[Pod], message: str, *, overran: bool = False) -> list[Decision]:
        for pod in () if self._state.damage else pods:  # `repair` does it, after the rebuild
            self._parked.unpark(pod.uid)
            self._state.holds.end(pod.uid)
        return [Failed(pod, message, overran) for pod in pods]

    def _keep(self, attempt: UnitAttempt, planned: PlannedGroup | None) -> list[Decision]:
        """A member that the group stands without gets an attempt of its own next."""
        ref = _ref_to(planned)
        self._overtake(attempt, attempt.placed.values())
        if attempt.backfilled:
            ends = self._cluster.now + max(pod.runs_at_most for pod in attempt.group.members)
            self._cluster.backfilled.update(dict.fromkeys(attempt.backfilled, ends))
        decisions: list[Decision] = []
        for pod in attempt.group.members:
            if placed := attempt.decisions.get(pod.uid):
                self._cluster.announce_move(self._cluster.pods.by_uid[pod.uid], Change.ADD)
                was_held = attempt.nominated.get(pod.uid) == placed.node
                decisions.append(structs.replace(placed, group=ref, was_held=was_held))
            else:
                decisions.append(Unfinished(pod))
        return decisions

    def _refuse(
        self, attempt: UnitAttempt, planned: PlannedGroup | None, refusal: GroupRefusal
    ) -> list[Decision]:
        findings, pods, ref = attempt.findings, attempt.group.members, _ref_to(planned)
        moves = attempt.moves.moves if attempt.moves else []
        moved, grounds = [move.pod for move in moves], {}
        if leaving := [*refusal.victims, *moved]:
            with self._state.holds.lifted(attempt.class_of), self._state.limit:
                grounds = attempt.evictable.grounds(refusal.victims, moved)
        displaced = self._hold(attempt, refusal, leaving)
        if moves:
            self._carrier.begin(next(iter(refusal.nominations or ())), moves, grounds)
        self._park(attempt, planned, refusal)
        alone = attempt.first_refusal
        plugins = alone.plugins if alone else frozenset([ref.plugin] if ref else ())
        message, shown = str(refusal.message), pods[0].scheduled_condition
        hold = self._state.holds.of.get(pods[0].uid)
        if refusal.starts_by and hold and hold.gives_way_to(_WITHIN_ANOTHER_SHARE):
            message += " As it would borrow, a queue that is within its share may still go first."
        if planned and shown and same_cause(shown.message, message):
            message = shown.message
        victims = tuple(refusal.victims)
        retry_after = refusal.retry_after or self._wait_for_victims(pods[0])
        if not retry_after and attempt.awaits_devices(self._state.holds.node_of):
            retry_after = STUCK_AFTER + 1
        self._evicted_from.update(pod.namespace for pod in victims)
        decisions: list[Decision] = []
        for pod in pods:
            if isinstance(own := attempt.refusals.get(pod.uid), Failed) and not refusal.nominations:
                decisions.append(own)
                continue
            node = None if refusal.nominations is None else refusal.nominations.get(pod.uid, "")
            first = pod is pods[0]
            decisions.append(
                Unschedulable(
                    pod,
                    message,
                    plugins,
                    nominated_node="" if refusal.unannounced else node,
                    victims=victims if node else (),
                    grounds=grounds,
                    displaced=displaced if first else (),
                    preemption_tried=findings.preemption_tried and first,
                    reason=refusal.reason,
                    retry_after=retry_after,
                    claim_writes=tuple(findings.claim_writes) if first else (),
                    group=ref,
                )
            )
        return decisions

    def _hold(
        self, attempt: UnitAttempt, refusal: GroupRefusal, leaving: Sequence[Pod]
    ) -> tuple[Pod, ...]:
        """Make the unit's hold what the refusal says. Returns the pods that lose theirs to it."""
        holds, nodes = self._state.holds, refusal.nominations
        if nodes is None:
            return ()
        nodes = {uid: node for uid, node in nodes.items() if node and uid in attempt.class_of}
        for uid in attempt.class_of.keys() - nodes.keys():
            holds.end(uid)
        if not nodes:
            return ()
        pods = [pod for pod in attempt.group.members if pod.uid in nodes]
        if refusal.unannounced:
            holding.keep(self._state, pods, nodes, refusal.starts_by)
            return ()
        displaced = holding.displace(self._state, nodes, attempt.demand.priority)
        overtaken = self._overtake(attempt, nodes.values())
        holding.nominate(self._state, pods, nodes, leaving, overtaken)
        return displaced

    def _overtake(self, attempt: UnitAttempt, nodes: Iterable[str]) -> list[Hold]:
        """The units whose room it has taken must plan anew. A starving one keeps its turn.

        Returns the holds that have ended.
        """
        taken, ended = set(nodes), []
        for hold in attempt.passed:
            uid = next(iter(hold.nodes))
            if self._state.holds.of.get(uid) is hold and not taken.isdisjoint(hold.nodes.values()):
                (self._state.holds.end if hold.announced else self._parked.wake)(uid)
                ended += [hold] if hold.announced else []
        return ended

    def _wait_for_victims(self, pod: Pod) -> float:
        """Seconds until the last of them counts as stuck. Nothing else would wake the unit then."""
        hold, cluster = self._state.holds.of.get(pod.uid), self._cluster
        victims = filter(None, map(cluster.pods.by_uid.get, hold.victims if hold else ()))
        ends = (each.pod.stops_by or cluster.now + each.pod.grace for each in victims)
        return max(0, max(ends, default=-math.inf) + STUCK_AFTER + 1 - cluster.now)

    def _park(
        self, attempt: UnitAttempt, planned: PlannedGroup | None, refusal: GroupRefusal
    ) -> None:
        findings, pods = attempt.findings, attempt.group.members
        reasons = Reasons(attempt.demand, planned.step if planned else None)
        reasons.scopes = tuple(limits_on(self._state, pods).values())
        reasons.time_needed = time_needed(pods)
        holds_room = any(pod.uid in self._state.holds.of for pod in pods)
        denial, spoiled = findings.denial, any(s.met_a_limit for s in findings.searches.values())
        if attempt.members.has_a_choice:  # whatever is open to any choice is open to the leanest
            leanest, at_least = attempt.members.leanest, attempt.group.at_least
            reasons.demand = reasons.demand._replace(total=Demand.of(leanest).total)
            with self._state.holds.lifted(attempt.class_of):
                denial = denial and denial_of(self._state, leanest, (), at_least)
            spoiled &= not denial
        if denial:
            # A replacement's room counts only once the pod before it has gone.
            before = self._cluster.moves.replaces.get(pods[0].uid)
            counted = holds_room and before not in self._cluster.pods.by_uid
            reasons.limit = denial.step
            reasons.shortfalls = self._awaited(denial, held=counted, any_gain=spoiled)
            reasons.by_nodes = denial.may_be_relieved(attempt.evictable.below)
        elif not planned:
            reasons.first = attempt.first_refusal
        elif refusal.until:
            reasons.shortfalls = refusal.until
        elif not holds_room and findings.no_fit and (shortfall := attempt.shortfall()):
            reasons.shortfalls, reasons.by_nodes = [shortfall], False
        # Then nothing that helps only the others can help the group. But a claim that is being
        # freed may be all that spoils a plan which evicts for those that fit nowhere.
        too_few = len(pods) - len(findings.fit_nowhere) < attempt.group.minimum
        if too_few and not (holds_room or findings.claim_writes):
            reasons.waits_for = findings.fit_nowhere
        self._parked.park(pods, attempt.class_of, reasons)
        # A pause may have hidden a change, and no gauge speaks for all choices of members.
        if findings.was_paused or (spoiled and not (denial and reasons.shortfalls)):
            self._parked.wake_on_any_event(pods[0].uid, since=findings.began_at)

    def _awaited(self, denial: Denial, *, held: bool, any_gain: bool) -> list[Shortfall]:
        """The gauges already count what a unit holds, so then they need only be out of debt.

        If victims made up part of the excess, it is unknown how much is missing: `any_gain` may do.
        """
        awaited = []
        for gauge, needed in (
            denial.rejected.until if isinstance(denial.rejected, OverLimit) else ()
        ):
            reading = denial.step.call(gauge.read, self._cluster)
            if reading < (least := reading + 1 if any_gain else 0 if held else needed):
                awaited.append(Shortfall(gauge, least))
        return awaited


def _ref_to(planned: PlannedGroup | None) -> GroupRef | None:
    if planned is None:
        return None
    group = planned.group
    return GroupRef(planned.step.name, group.name, group.timeout, group.roll_back)


def _needs(group: PodGroup) -> tuple[object, ...]:
    return group.minimum, group.source, group.priority, [least for _, least in group.parts]
