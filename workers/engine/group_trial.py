"""Lets a Group plugin place its pods tentatively. `groups.GroupTrial` documents the methods."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from workers.engine.attempt import Terms
from workers.engine.batch import Batch
from workers.engine.consultation import EXTENDER, Question
from workers.engine.decider import Decider
from workers.engine.decisions import Asking, Failed, Placed, PodRejection, Unschedulable
from workers.engine.filter_runner import FilterRunner, PodRejected
from workers.engine.state import EngineState
from workers.framework.calls import PluginError
from workers.framework.cluster_rules import ClusterFilter
from workers.framework.extension import Rejected
from workers.framework.groups import GroupRefusal
from workers.model import Pod
from workers.state.overrun import Overrun
from workers.state.pod_index import Placement
from workers.state.table import Mask, Rows

_NO_ROWS = np.zeros(0, np.intp)


class _Move(NamedTuple):
    placed: str
    """A member's UID, or "" for a removal."""
    removed: Placement | None
    last_chosen: str


class _Refused(NamedTuple):
    """Until something moves, the same answer holds for the pod's like."""

    question: object
    within: Mask | None
    refusal: Unschedulable


class Trial:
    """Use it while the cluster is quiet. The members share one time limit."""

    def __init__(
        self, state: EngineState, decider: Decider, batch: Batch, turn: int, *, only_asking: bool
    ) -> None:
        self.cluster = state.cluster
        self.only_asking = only_asking
        self.placed: dict[str, str] = {}
        self.decisions: dict[str, Placed] = {}
        self.refusals: dict[str, Unschedulable | Failed] = {}
        """The latest for each member that has not fitted."""
        self.fit_nowhere: set[str] = set()
        """The members that every node's own filters refused, with none of the others placed."""
        self.rejection: PodRejection | None = None
        self.question: Question | None = None
        """The group would fit, if extenders agree. This is about the first member in doubt."""
        self._state, self._decider = state, decider
        self._planned = batch.groups[turn]
        members = self._planned.group.members
        classes = batch.class_of[turn : turn + len(members)]
        self._class_of = {pod.uid: cls for pod, cls in zip(members, classes, strict=True)}
        nominations = state.nominations
        self.nominated = {
            u: nominations.node_of[u] for u in self._class_of if u in nominations.node_of
        }
        self.awaits_victims = any(
            nominations.awaits_victims(pod, self.nominated[pod.uid])
            for pod in members
            if pod.uid in self.nominated
        )
        self._moves: list[_Move] = []
        self._last_refused: _Refused | None = None

    def run(self) -> GroupRefusal | Failed | None:
        """With None and no `question`, the placements stand. Otherwise nothing has changed."""
        step, group = self._planned.step, self._planned.group
        outcome: GroupRefusal | Failed | None
        with self._state.pods.without_nominations(self._class_of):
            try:
                with self._state.limit:
                    outcome = step.call(step.extension.place, group, self)
                    step.returning(GroupRefusal | None, outcome)
                if outcome is None and self.removed:
                    raise PluginError(step.says("it kept placements that need evictions first"))
            except PluginError as error:
                self._state.suspect(error)
                outcome = Failed(group.members[0], str(error), error.overran)
            except Overrun as error:
                outcome = Failed(
                    group.members[0], f"deciding for {group.name}: {error}", overran=True
                )
            if outcome is None:
                questions = (self._decider.questions.get(uid) for uid in self.decisions)
                self.question = next(filter(None, questions), None)
            if outcome or self.question or self.only_asking:
                self.roll_back()
        return outcome

    @property
    def removed(self) -> list[Pod]:
        return [move.removed.pod for move in self._moves if move.removed]

    @property
    def running_out_of_time(self) -> bool:
        return self._state.limit.running_out

    def nominated_node(self, pod: Pod) -> str:
        return self.nominated.get(pod.uid, "")

    def admit(self, pods: Sequence[Pod], at_least: Mapping[str, int]) -> None:
        for step in self._state.pipelines[pods[0].scheduler_name].filters if pods else ():
            if isinstance(step.rule, ClusterFilter):
                try:
                    step.call_or_reject(step.rule.admit, pods, at_least, self.cluster)
                except Rejected as rejected:
                    self.rejection = PodRejection.of(step.name, rejected)
                    raise

    def feasible(self, pod: Pod) -> Rows:
        cls, attempts = self._class_of[pod.uid], self._decider.attempts
        try:
            runner = FilterRunner(cls, attempts.batch)
        except PodRejected:
            return _NO_ROWS
        return _NO_ROWS if cls.error else attempts.feasibility(cls).rows(runner)

    def resolvable(self, pod: Pod) -> Rows:
        cls, attempts = self._class_of[pod.uid], self._decider.attempts.without_replies()
        try:
            runner = FilterRunner(cls, attempts.batch)
        except PodRejected:
            return _NO_ROWS
        return _NO_ROWS if cls.error else attempts.feasibility(cls).diagnose(runner, "").resolvable

    def place(self, pod: Pod, within: Mask | None = None) -> bool:
        question, last = (self._class_of[pod.uid], self.cluster.version), self._last_refused
        if last and last.question == question and last.within is within:
            self.refusals[pod.uid] = structs.replace(last.refusal, pod=pod)
            if last.refusal.pod.uid in self.fit_nowhere:
                self.fit_nowhere.add(pod.uid)
            return False
        decision = self._decide(pod, Terms(post_filter=False, within=within))
        if isinstance(decision, Unschedulable) and EXTENDER not in decision.plugins:
            self._last_refused = _Refused(question, within, decision)
            if within is None and not (self._moves or decision.cluster_wide or decision.rejection):
                self.fit_nowhere.add(pod.uid)
        return isinstance(decision, Placed)

    def make_room(self, pod: Pod, rest: Sequence[Pod], within: Mask | None = None) -> bool:
        decision = self._decide(pod, Terms(within=within, rest=rest))
        if not (isinstance(decision, Unschedulable) and decision.nominated_node):
            return isinstance(decision, Placed)
        mark = self.mark()
        for victim in decision.victims:
            self.remove(victim)
        if self.place(pod, self.cluster.table.only(decision.nominated_node)):
            return True
        self.roll_back(mark)
        return False

    def _decide(self, pod: Pod, terms: Terms) -> Placed | Unschedulable | Failed:
        last_chosen = self._state.ties.last_chosen
        decision = self._decider.decide(
            pod, self._class_of[pod.uid], terms._replace(tentative=True)
        )
        assert not isinstance(decision, Asking)
        if isinstance(decision, Placed):
            self.decisions[pod.uid], self.placed[pod.uid] = decision, decision.node
            self._moves.append(_Move(pod.uid, None, last_chosen))
        elif isinstance(decision, Failed) and decision.overran:
            raise PluginError(decision.message, overran=True)
        else:
            self.refusals[pod.uid] = decision
        return decision

    def remove(self, pod: Pod) -> None:
        if pod.uid in self.decisions:
            raise ValueError(f"{pod.key} is a member of the group itself")
        if placement := self.cluster.pods.by_uid.get(pod.uid):
            self.cluster.unplace(placement)
            self._moves.append(_Move("", placement, self._state.ties.last_chosen))

    def why_not(self) -> str:
        refused = (each for uid, each in self.refusals.items() if uid not in self.decisions)
        first = next(refused, None)
        return f"For {first.pod.name}: {first.message}" if first else ""

    def mark(self) -> int:
        return len(self._moves)

    def roll_back(self, mark: int = 0) -> None:
        while len(self._moves) > mark:
            move = self._moves.pop()
            if move.removed:
                self.cluster.place(move.removed.pod, move.removed.node)
            else:
                del self.decisions[move.placed], self.placed[move.placed]
                self._state.pods.release(move.placed)
            self._state.ties.last_chosen = move.last_chosen
