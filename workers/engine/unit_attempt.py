"""One attempt for one unit: on free room, else by moves, by evictions, or by keeping room."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from workers.engine import holding
from workers.engine.admission import denial_of, limits_on
from workers.engine.classes import PodClass
from workers.engine.consultation import Question
from workers.engine.decider import Decider
from workers.engine.evicting import RETRY_AFTER_WRITES, Evicting, nodes_of
from workers.engine.findings import Planner
from workers.engine.moving.search import MovePlan, MoveSearch
from workers.engine.planning.evictable import Leavers, flatten
from workers.engine.state import EngineState
from workers.engine.trial import MustAsk, Pause
from workers.framework.calls import PluginError, Step
from workers.framework.groups import MAX_GROUP_SIZE, Group, GroupRefusal, Plan, PodGroup
from workers.framework.limits import OverLimit, Shortfall
from workers.framework.remedies import MovePolicy, Objection
from workers.state.holds import Reason
from workers.state.pod_index import Placement


class UnitAttempt(Evicting):
    """The engine's side of `groups.GroupTrial`, which documents the methods."""

    moves: MovePlan | None = None
    only_asking = False

    def run(self) -> GroupRefusal | Question | None:
        """With None the placements stand. Otherwise nothing has changed. Raises `Pause`."""
        with self.as_it_sees_the_cluster():
            stands = False
            try:
                outcome = self._decide_for_all() or self.open_question()
                stands = outcome is None and not self.only_asking
                return outcome
            except MustAsk as asking:
                return asking.question
            finally:
                if not stands:
                    self.roll_back()

    @contextmanager
    def as_it_sees_the_cluster(self) -> Iterator[None]:
        holds = self.state.holds
        with holds.lifted(self.class_of) as self.nominated:
            self.passed = holding.giving_way(self.state, self.members.needed)
            if self.passed:
                self.forget_refusals()
            passed = [uid for hold in self.passed for uid in hold.nodes]
            with holds.lifted(passed), self.cluster.quietly():
                yield

    def _decide_for_all(self) -> GroupRefusal | None:
        step, group = self._step, self.group
        if step is None:
            if not self.fit():
                return None
            return self._keep_room(self._move_others() or self._remedy_for_one())
        refusal = self._call(step, step.extension.place, group, self)
        if refusal is None:
            if self.removed:
                raise PluginError(step.says("it kept placements that need evictions first"))
            return None
        self.roll_back()
        if self.findings.no_fit:
            refusal = self._remedy_for_group(refusal)
            if refusal is None:
                return None
        return self._keep_room(refusal)

    def _remedy_for_group(self, refusal: GroupRefusal) -> GroupRefusal | None:
        if self.awaits_victims:
            message = f"{refusal.message} preemption: its victims are still terminating."
            return GroupRefusal(message, refusal.reason)
        if self.findings.claim_writes:
            return refusal._replace(retry_after=RETRY_AFTER_WRITES)
        if moving := self._move_others():
            return moving
        if not (self.demand.may_preempt and (found := self._evict())):
            if self.findings.claim_writes:
                return refusal._replace(retry_after=RETRY_AFTER_WRITES)
            return refusal
        if not self._is_worth_a_nomination(found):
            if self.findings.was_paused:  # room has come free since
                self.findings.searches.clear()
                self.findings.no_fit = None
                raise Pause
            return refusal
        self.findings.preemption_tried = True
        return refusal._replace(nominations=nodes_of(found), victims=self._victims_of(found))

    def _call(
        self, step: Step[Any], method: Callable[..., GroupRefusal | None], *arguments: object
    ) -> GroupRefusal | None:
        if not step.external:  # each of the trial's steps has a limit of its own
            return step.call(method, *arguments)
        with self.state.limit:
            return step.returning(GroupRefusal | None, step.call(method, *arguments))

    # By moves

    def _move_others(self) -> GroupRefusal | None:
        """Tried once in an attempt, however often that pauses."""
        findings, pods = self.findings, self.members.needed
        if findings.denial or findings.moves_tried or self.only_asking or self.awaits_victims:
            return None
        findings.moves_tried = True
        for step in self.pipeline.movers if self.demand.may_preempt else ():
            with self.state.limit:
                most = step.call(step.extension.moves_allowed, pods, self.demand, self.cluster)
            if self.cluster.moves.under_way:  # one plan at a time
                break
            if most and (plan := self._move_search(step).run(step.returning(int, most))):
                self.moves, said = plan, self._refusal_so_far()
                count = f"{len(plan.moves)} pod{'s' * (len(plan.moves) > 1)}"
                return GroupRefusal(
                    f"{said} Moving {count} will open room.", nominations=plan.nodes
                )
        return None

    def nodes_on_free_room(self) -> dict[str, str] | None:
        """For advice: by UID, if the unit fits. Nothing changes. Raises `Pause`."""
        with self.as_it_sees_the_cluster():
            try:
                return None if self.fit() else dict(self.placed)
            finally:
                self.roll_back()

    def moves_that_would_help(self) -> MovePlan | None:
        """For `berth explain`, after `run`: also with pods that lack an opt-in or a budget."""
        with self.as_it_sees_the_cluster():
            searches = (
                self._move_search(step, as_if_cured=cured)
                for cured in (False, True)
                for step in self.pipeline.movers
            )
            return next(filter(None, (each.run(MAX_GROUP_SIZE) for each in searches)), None)

    def _move_search(self, step: Step[MovePolicy], *, as_if_cured: bool = False) -> MoveSearch:
        def objection(placement: Placement) -> Objection | None:
            return step.call(step.extension.objection, placement, self.demand, self.cluster)

        if self.lone:
            self.first_refusal = self.first_refusal or self._failed_attempt()
        return MoveSearch(self, self.members, objection, as_if_cured=as_if_cured)

    def _refusal_so_far(self) -> str:
        said = self.first_refusal or self.findings.no_fit
        return said.message if said else ""

    # By waiting

    def _keep_room(self, refusal: GroupRefusal) -> GroupRefusal:
        if refusal.nominations or self.findings.claim_writes or self.awaits_victims:
            return refusal
        if self._hold and self._hold.reason is Reason.STARVATION:
            refusal = refusal._replace(nominations={})  # unless it is kept anew
        for step in self.pipeline.keepers:
            kept = self._call(step, step.extension.keep_room, self.group, self, refusal)
            if kept and kept.nominations:
                return kept
        return refusal

    @property
    def has_a_limit(self) -> bool:
        return bool(limits_on(self.state, self.group.members))

    def plan_without(
        self, leaves: Callable[[Placement], bool], ends: Callable[[Placement], float]
    ) -> Plan | None:
        leavers = Leavers(self.demand, leaves, ends, self.cluster)
        if (found := self._search("keep", leavers)) is None:
            return None
        nodes, awaited = nodes_of(found), flatten(found.victims)
        pods = [self.members.by_uid[uid].pod for uid in nodes]

        def is_admitted(more: Sequence[Placement]) -> bool:
            gone = [*awaited, *(each.pod for each in more)]
            denial = denial_of(self.state, pods, [gone], self.group.at_least)
            # Any other objection is to evicting them, and they are only waited for.
            return not (denial and isinstance(denial.rejected, OverLimit))

        if is_admitted(()):
            return Plan(nodes, awaited)
        # Its limit waits for pods on other nodes as well.
        known = {pod.uid for pod in awaited}
        others = (each for uid, each in self.cluster.pods.by_uid.items() if uid not in known)
        soonest = sorted(filter(leavers.may_go, others), key=ends)
        count = bisect_left(range(len(soonest) + 1), True, key=lambda n: is_admitted(soonest[:n]))
        if count > len(soonest):
            return None
        return Plan(nodes, [*awaited, *(each.pod for each in soonest[:count])])

    def shortfall(self) -> Shortfall | None:
        """For a refused group that keeps no room, a sum that must grow before it could start."""
        if self.lone or self.pipeline.outside_post_filters or self.findings.claim_writes:
            return None
        if self.members.has_a_choice:
            return self.members.shortfall(
                self._planner.rooms, self._evictable_for(self.members.leanest)
            )
        return self.members.shortfall(self._planner.rooms, self.evictable)


def only_asking(
    state: EngineState, step: Step[Group] | None, group: PodGroup, classes: list[PodClass]
) -> UnitAttempt:
    """An attempt that leaves nothing changed, whatever it finds."""
    planner = Planner()
    findings = planner.findings_for(group, 0)
    attempt = UnitAttempt(state, Decider(state), planner, findings, step, group, classes)
    attempt.only_asking = True
    return attempt
