"""Holds a unit against its profile's limits, before any node is looked at."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from workers.engine.classes import PodRejection
from workers.engine.state import EngineState
from workers.framework.calls import Step
from workers.framework.evictions import Demand, Victims
from workers.framework.extension import UNSCHEDULABLE, Rejected
from workers.framework.limits import Limit, OverLimit
from workers.model import Pod
from workers.state.holds import Entitlement, Standing


class Denial(NamedTuple):
    step: Step[Limit]
    rejected: Rejected

    @property
    def rejection(self) -> PodRejection:
        return PodRejection.of(self.step.name, self.rejected)

    @property
    def beyond_the_cluster(self) -> int:
        """The unit's excess over a limit that comes from the cluster's size, or else 0."""
        over = self.rejected
        return over.excess if isinstance(over, OverLimit) and over.reason == UNSCHEDULABLE else 0

    def may_be_relieved(self, below: int | None) -> bool:
        """Whether evicting pods of a priority below that could get the unit within the limit."""
        if below is None or not isinstance(over := self.rejected, OverLimit):
            return False
        sums = accumulate(amount for _, amount in over.relief(below))
        return self.step.call(any, (total >= over.excess for total in sums))


def limits_on(state: EngineState, pods: Sequence[Pod]) -> dict[Step[Limit], Hashable]:
    """Those that apply to any of a unit's pods, each with the first such pod's scope."""
    found = {}
    for step in state.pipelines[pods[0].scheduler_name].limits:
        for pod in pods:
            if (scope := step.call(step.extension.scope_of, pod, state.cluster)) is not None:
                found[step] = scope
                break
    return found


def reach_of(state: EngineState, pods: Sequence[Pod]) -> float:
    """A unit's victims have a lower priority. Only a queue's or a quota's pods evict any."""
    return math.inf if limits_on(state, pods) else state.cluster.priority_of(pods[0])


def standing_of(state: EngineState, pods: Sequence[Pod]) -> Standing:
    """For pods of one unit that hold no room."""
    with state.limit:
        limits, demand = limits_on(state, pods), Demand.of(pods)
        said = (step.call(step.extension.entitlement, demand, state.cluster) for step in limits)
        entitlement = max(said, default=Entitlement.NONE)
    return Standing(demand.priority, tuple(limits.values()), entitlement)


def denial_of(
    state: EngineState, pods: Sequence[Pod], victims: Victims = (), at_least: Mapping[str, int] = {}
) -> Denial | None:
    """For pods of one unit that hold no room."""
    for step in limits_on(state, pods):
        demand = Demand.of(pods, at_least)
        try:
            with state.limit:
                step.call_or_reject(step.extension.admit, demand, victims, state.cluster)
        except Rejected as rejected:
            return Denial(step, rejected.with_traceback(None))
    return None
