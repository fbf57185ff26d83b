"""Places a unit's pods and removes its victims tentatively, and takes that back without trace."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from workers.engine.attempt import TryOptions
from workers.engine.classes import PodClass
from workers.engine.consultation import EXTENDER, Question
from workers.engine.decider import Decider
from workers.engine.decisions import Failed, Placed
from workers.engine.failed_attempt import FailedAttempt
from workers.engine.filter_runner import FilterRunner, PodRejected
from workers.engine.state import EngineState
from workers.framework.calls import PluginError
from workers.framework.groups import PodGroup
from workers.model import Pod
from workers.state.holds import Hold
from workers.state.pod_index import Placement
from workers.state.table import Mask, Rows

_NO_ROWS = np.zeros(0, np.intp)


class Pause(BaseException):
    """The unit has had its time for now. Like `Overrun`, it passes through plugins' frames."""


class MustAsk(BaseException):
    """Nothing more can be decided for the unit until extenders have answered."""

    def __init__(self, question: Question) -> None:
        self.question = question


class _Undo(NamedTuple):
    placed: str
    """A member's UID, or "" for a removal."""
    removed: Placement | None
    last_chosen: str


class _Refused(NamedTuple):
    """Until something moves, the same answer holds for the pod's like."""

    version: int
    within: Mask | None
    attempt: FailedAttempt


def time_needed(pods: Sequence[Pod]) -> float:
    """Seconds until a unit that starts now has surely left. Infinite unless all have limits."""
    return max((pod.runs_at_most or math.inf) + pod.grace for pod in pods)


class Trial:
    """Use it while the cluster is quiet and the unit's own hold is lifted."""

    passed: Sequence[Hold] = ()
    """The holds that give way to it."""

    def __init__(
        self,
        state: EngineState,
        decider: Decider,
        group: PodGroup,
        classes: Sequence[PodClass],
        *,
        lone: bool,
    ) -> None:
        self.state, self.cluster = state, state.cluster
        self.group, self.lone = group, lone
        self.class_of = {pod.uid: cls for pod, cls in zip(group.members, classes, strict=True)}
        self.pipeline = classes[0].pipeline
        self.nominated: dict[str, str] = {}
        """The nodes of the unit's hold, by UID."""
        self.placed: dict[str, str] = {}
        self.decisions: dict[str, Placed] = {}
        self.refusals: dict[str, FailedAttempt | Failed] = {}
        """The latest for each member that has not fitted."""
        self.fit_nowhere: set[str] = set()
        """The members that every node's own filters refused, with none of the others placed."""
        self._decider = decider
        self._undo: list[_Undo] = []
        self._refused: dict[PodClass, _Refused] = {}

    @property
    def removed(self) -> list[Pod]:
        return [undo.removed.pod for undo in self._undo if undo.removed]

    def nominated_node(self, pod: Pod) -> str:
        return self.nominated.get(pod.uid, "")

    def runner(self, pod: Pod) -> FilterRunner | None:
        """None for a pod that cannot be tried on any node."""
        cls = self.class_of.get(pod.uid) or self.state.classifier().class_of(pod)
        try:
            return None if cls.error else FilterRunner(cls, self._decider.attempts.batch)
        except PodRejected:
            return None

    def feasible(self, pod: Pod) -> Rows:
        """The pod need not be a member."""
        with self.state.limit:
            if (runner := self.runner(pod)) is None:
                return _NO_ROWS
            return self._decider.attempts.feasibility(runner.cls).rows(runner)

    def resolvable(self, pod: Pod) -> Rows:
        with self.state.limit:
            if (runner := self.runner(pod)) is None:
                return _NO_ROWS
            return self._decider.attempts.feasibility(runner.cls).diagnose(runner, "").resolvable

    def place(self, pod: Pod, within: Mask | None = None) -> bool:
        return isinstance(self.attempt(pod, within), Placed)

    def attempt(self, pod: Pod, within: Mask | None = None) -> Placed | FailedAttempt | Failed:
        last = self._refused.get(self.class_of[pod.uid])
        if last and last.version == self.cluster.version and last.within is within:
            return self.note_refusal(pod, last.attempt, within)
        nominated = self.nominated_node(pod) if self.lone else ""
        result = self._decide(pod, TryOptions(within, nominated, tentative=not self.lone))
        if isinstance(result, FailedAttempt):
            self.note_refusal(pod, result, within)
        return result

    def note_refusal(self, pod: Pod, attempt: FailedAttempt, within: Mask | None) -> FailedAttempt:
        self.refusals[pod.uid] = attempt
        if self.lone or EXTENDER not in attempt.plugins:
            self._refused[attempt.cls] = _Refused(self.cluster.version, within, attempt)
            if within is None and not (self._undo or attempt.cluster_wide):
                self.fit_nowhere.add(pod.uid)
        return attempt

    def forget_refusals(self) -> None:
        """Held room has changed, which the cluster's version does not show."""
        self._refused.clear()

    def place_on(self, pod: Pod, node: str, scored: Placed | None = None) -> bool:
        """Looks at no other node. `scored` is an earlier decision for it, with its ranking."""
        options = TryOptions(nominated=node, nowhere_else=True, tentative=not self.lone)
        if not isinstance(placed := self._decide(pod, options), Placed):
            return False
        if scored:
            ranked = structs.replace(placed, ranking=scored.ranking, feasible=scored.feasible)
            self.decisions[pod.uid] = ranked
        return True

    def _decide(self, pod: Pod, options: TryOptions) -> Placed | FailedAttempt | Failed:
        last_chosen = self.state.ties.last_chosen
        result = self._decider.decide(pod, self.class_of[pod.uid], options)
        if isinstance(result, Question):
            raise MustAsk(result)
        if isinstance(result, Placed):
            self.decisions[pod.uid], self.placed[pod.uid] = result, result.node
            self._undo.append(_Undo(pod.uid, None, last_chosen))
        elif isinstance(result, Failed):
            if result.overran or self.lone:
                raise PluginError(result.message, overran=result.overran)
            self.refusals[pod.uid] = result
        return result

    def open_question(self) -> Question | None:
        """What extenders must still say about the first placed member that is in doubt."""
        return next(filter(None, map(self._decider.questions.get, self.decisions)), None)

    def remove(self, pod: Pod) -> None:
        if pod.uid in self.decisions:
            raise ValueError(f"{pod.key} is a member of the group itself")
        if placement := self.cluster.pods.by_uid.get(pod.uid):
            self.cluster.unplace(placement)
            self._undo.append(_Undo("", placement, self.state.ties.last_chosen))

    def why_not(self) -> str:
        names = {pod.uid: pod.name for pod in self.group.members}
        for uid, refusal in self.refusals.items():
            if uid not in self.decisions:
                return f"For {names[uid]}: {refusal.message}"
        return ""

    def mark(self) -> int:
        return len(self._undo)

    def roll_back(self, mark: int = 0) -> None:
        while len(self._undo) > mark:
            undo = self._undo.pop()
            if undo.removed:
                self.cluster.place(undo.removed.pod, undo.removed.node)
            else:
                del self.decisions[undo.placed], self.placed[undo.placed]
                self.state.pods.release(undo.placed)
            self.state.ties.last_chosen = undo.last_chosen
