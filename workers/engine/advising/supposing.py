"""Tries a unit on free room as if some advice had been followed. Nothing changes."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from workers.engine.admission import Denial, denial_of
from workers.engine.attempt import Attempts, TryOptions
from workers.engine.batch_state import BatchState
from workers.engine.decider import Decider
from workers.engine.decisions import Placed
from workers.engine.findings import Planner
from workers.engine.state import EngineState
from workers.engine.trial import Pause
from workers.engine.unit_attempt import UnitAttempt
from workers.framework.calls import Step
from workers.framework.groups import Group, PodGroup
from workers.model import Node, Pod


class Result(NamedTuple):
    starts: bool
    placed: Mapping[str, str] | None = None
    """If it lacks only room, the nodes of the members that have some, by UID."""
    why_not: str = ""
    """For a group: a member that did not fit, and what the nodes said."""
    excess: int = 0
    """Over a limit that comes from the cluster's size."""


class Supposed(NamedTuple):
    state: EngineState
    group: PodGroup
    step: Step[Group] | None = None
    """None for a lone pod, whose own hold must be lifted."""

    def edited(self, edits: Iterable[Callable[[Pod], Pod]]) -> "Supposed":
        members = self.group.members
        for edit in edits:
            members = [edit(pod) for pod in members]
        return self._replace(group=self.group._replace(members=members))

    def tried(self, new_nodes: Collection[Node] = ()) -> Result:
        state, pods = self.state, self.group.members
        with state.cluster.supposing(new_nodes):
            if self.step:
                return self._as_a_group()
            with state.limit:
                if denial := denial_of(state, pods):
                    return _denied(denial)
                cls = state.classifier().class_of(pods[0])
                decision = Attempts(BatchState(state)).decide(pods[0], cls, TryOptions())
            return Result(isinstance(decision, Placed), {})

    def _as_a_group(self) -> Result:
        state, group, planner = self.state, self.group, Planner()
        classifier, findings = state.classifier(), planner.findings_for(group, 0)
        classes = [classifier.class_of(pod) for pod in group.members]
        attempt = UnitAttempt(state, Decider(state), planner, findings, self.step, group, classes)
        # A member takes up the room that its record among the pending pods asks for.
        pending = state.pods.pending
        real = {pod.uid: pending[pod.uid] for pod in group.members}
        pending.update({pod.uid: pod for pod in group.members})
        try:
            if (nodes := attempt.nodes_on_free_room()) is not None:
                return Result(True, nodes)
        except Pause:
            return Result(starts=False)
        finally:
            pending.update(real)
        if findings.denial:
            return _denied(findings.denial)
        search = findings.searches.get("fit")
        return Result(False, search.placed, search.why_not) if search else Result(starts=False)


def _denied(denial: Denial) -> Result:
    excess = denial.beyond_the_cluster
    return Result(False, {} if excess else None, excess=excess)
