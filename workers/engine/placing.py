"""Places a batch: turns each decision into held room, a parked pod or a failure."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from workers.engine.attempt import ALONE
from workers.engine.batch import Batch, PlannedGroup
from workers.engine.classes import PodClass
from workers.engine.consultation import Consultations
from workers.engine.decider import Decider
from workers.engine.decisions import (
    Asking,
    Decision,
    Failed,
    Gated,
    GroupTerms,
    Placed,
    Unschedulable,
)
from workers.engine.group_trial import Trial
from workers.engine.state import EngineState
from workers.engine.unschedulable import UnschedulablePods
from workers.framework.groups import GroupRefusal
from workers.model import Pod
from workers.state.table import Change


class Placer:
    """For one batch. Shards that no answer covers are evaluated here."""

    def __init__(
        self,
        state: EngineState,
        parked: UnschedulablePods,
        batch: Batch,
        consultations: Consultations | None,
    ) -> None:
        self._state, self._parked, self._batch = state, parked, batch
        self._cluster = state.cluster
        self._consultations = consultations
        self._decider = Decider(state, consultations, use_replies=True)

    def transactions(self) -> Iterator[list[Decision]]:
        batch = self._batch
        last_turn = {cls: turn for turn, cls in enumerate(batch.class_of)}
        last_user = {
            query: cls
            for cls in sorted(last_turn, key=last_turn.__getitem__)
            for query in cls.filters + cls.scores
        }
        turn = 0
        while turn < len(batch.pods):
            pod, cls = batch.pods[turn], batch.class_of[turn]
            decisions = self._place_group(turn) if turn in batch.groups else [self._place(pod, cls)]
            if turn == last_turn[cls]:
                done = [query for query in cls.filters + cls.scores if last_user[query] is cls]
                self._decider.attempts.forget(cls, done)
            if nodes := self._decider.take_rejected_winners():
                batch.rejected_winners += len(nodes)
                batch.rejected_nodes += nodes
            if self._consultations:
                self._conclude(decisions, self._consultations)
            turn += len(decisions)
            yield decisions

    def _conclude(self, decisions: list[Decision], consultations: Consultations) -> None:
        """A reply serves for one attempt. The next one asks again."""
        for decision in decisions:
            uid = decision.pod.uid
            if isinstance(decision, Asking):
                self._parked.unpark(uid)
            elif (consultation := consultations.end(uid)) and consultation.objected:
                self._parked.wake_on_any_event(uid, since=consultation.events)

    def _place(self, pod: Pod, cls: PodClass) -> Decision:
        if placement := self._cluster.pods.by_uid.get(pod.uid):
            return Failed(pod, f"the pod already holds room on {placement.node}")
        if not self._state.is_ours(pod):
            return self._fail(Failed(pod, f"no profile is named {pod.scheduler_name!r}"))
        if reason := self._state.gates.check(pod):
            self._parked.unpark(pod.uid)
            return Gated(pod, reason)
        decision = self._decider.decide(pod, cls, ALONE)
        if isinstance(decision, Unschedulable):
            self._nominate(decision, decision.nominated_node, decision.victims)
            self._parked.park(decision, cls)
        return self._fail(decision) if isinstance(decision, Failed) else decision

    def _fail(self, failure: Failed) -> Failed:
        self._parked.unpark(failure.pod.uid)
        self._state.pods.nominate(failure.pod.uid, "")
        return failure

    def _nominate(self, decision: Unschedulable, node: str | None, victims: Iterable[Pod]) -> None:
        pods = self._state.pods
        if node is not None:
            pods.nominate(decision.pod.uid, node)
        if node and victims:
            pods.nominations.evict(decision.pod, victims)
        for rival in decision.displaced:
            pods.nominate(rival.uid, "")
            self._parked.wake(rival.uid)

    # A group

    def _place_group(self, turn: int) -> list[Decision]:
        planned = self._batch.groups[turn]
        group, members = planned.group, planned.group.members
        if planned.error:
            return [self._fail(Failed(pod, planned.error)) for pod in members]
        with self._cluster.quietly():
            trial = Trial(self._state, self._decider, self._batch, turn, only_asking=False)
            outcome = trial.run()
        if isinstance(outcome, Failed):
            return [self._fail(structs.replace(outcome, pod=pod)) for pod in members]
        if trial.question:
            return [Asking(pod, trial.question) for pod in members]
        terms = GroupTerms(planned.step.name, group.name, group.timeout, group.roll_back)
        decisions: list[Decision] = []
        victims = tuple(outcome.victims) if outcome else ()
        # Then nothing that helps only the others can help the group.
        blocked = (
            outcome is not None
            and not outcome.nominations
            and len(members) - len(trial.fit_nowhere) < group.minimum <= len(members)
        )
        for pod, cls in zip(members, self._batch.class_of[turn:], strict=False):
            decision: Decision | None = trial.decisions.get(pod.uid) or trial.refusals.get(pod.uid)
            if isinstance(decision, Placed):
                decision = structs.replace(decision, group=terms)
                self._announce(decision, trial.nominated_node(pod))
            elif isinstance(decision, Failed) and not (outcome and outcome.nominations):
                self._fail(decision)
            else:
                decision = self._refusal(pod, planned, trial, outcome, terms)
                self._nominate(decision, _node_for(pod, outcome), victims)
                self._parked.park(decision, cls, planned.step)
                if blocked and pod.uid not in trial.fit_nowhere:
                    self._parked.leave_to_its_group(pod.uid)
            decisions.append(decision)
        return decisions

    def _announce(self, placed: Placed, nominated_node: str) -> None:
        self._parked.unpark(placed.pod.uid)
        self._cluster.announce_move(self._cluster.pods.by_uid[placed.pod.uid], Change.ADD)
        if nominated_node not in ("", placed.node):
            self._cluster.listener.room_freed(nominated_node)

    def _refusal(
        self,
        pod: Pod,
        planned: PlannedGroup,
        trial: Trial,
        refusal: GroupRefusal | None,
        terms: GroupTerms,
    ) -> Unschedulable:
        plugins = frozenset([planned.step.name])
        if refusal is None:
            # The group stands without this pod, which gets an attempt of its own next.
            own = trial.refusals.get(pod.uid)
            if not isinstance(own, Unschedulable):
                own = Unschedulable(pod, f"{terms.name} was placed without this pod.", plugins)
            return structs.replace(own, unfinished=bool(trial.decisions), group=terms)
        node = _node_for(pod, refusal)
        rivals = self._state.nominations.on(node) if node and refusal.victims else ()
        return Unschedulable(
            pod,
            str(refusal.message),
            plugins,
            nominated_node="" if refusal.unannounced else node,
            victims=tuple(refusal.victims) if node else (),
            displaced=tuple(rival for rival in rivals if rival.priority < pod.priority),
            preemption_tried=bool(refusal.victims) and pod is planned.group.members[0],
            rejection=trial.rejection,
            cluster_wide=True,
            reason=refusal.reason,
            retry_after=refusal.retry_after,
            group=terms,
        )


def _node_for(pod: Pod, refusal: GroupRefusal | None) -> str | None:
    if refusal is None or refusal.nominations is None:
        return None
    return refusal.nominations.get(pod.uid, "")
