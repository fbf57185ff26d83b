"""Holds a unit against its profile's limits, before any node is looked at."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from workers.engine.classes import PodRejection
from workers.engine.state import EngineState
from workers.framework.calls import Step
from workers.framework.evictions import Demand, Victims
from workers.framework.extension import Rejected
from workers.framework.limits import Limit, OverLimit
from workers.model import Pod


class Denial(NamedTuple):
    step: Step[Limit]
    rejected: Rejected

    @property
    def rejection(self) -> PodRejection:
        return PodRejection.of(self.step.name, self.rejected)

    def may_be_relieved(self, below: int | None) -> bool:
        """Whether evicting pods of a priority below that could get the unit within the limit."""
        if below is None or not isinstance(over := self.rejected, OverLimit):
            return False
        sums = accumulate(amount for _, amount in over.relief(below))
        return self.step.call(any, (total >= over.excess for total in sums))


def limits_on(state: EngineState, pod: Pod) -> list[Step[Limit]]:
    steps = state.pipelines[pod.scheduler_name].limits
    return [step for step in steps if step.call(step.extension.applies_to, pod, state.cluster)]


def denial_of(
    state: EngineState, pods: Sequence[Pod], victims: Victims = (), at_least: Mapping[str, int] = {}
) -> Denial | None:
    """For pods of one unit that hold no room."""
    for step in limits_on(state, pods[0]):
        demand = Demand.of(pods, at_least)
        try:
            with state.limit:
                step.call_or_reject(step.extension.admit, demand, victims, state.cluster)
        except Rejected as rejected:
            return Denial(step, rejected.with_traceback(None))
    return None
