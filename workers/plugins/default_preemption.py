"""DefaultPreemption: a unit that does not fit may evict pods of lower priority."""

from typing import Annotated

from msgspec import Meta

from workers.model import PodDisruptionBudget, kinds_named
from workers.plugins import Args, Cluster, Demand, EvictionPolicy, Permit, Plugin


class DefaultPreemptionArgs(Args, frozen=True):
    min_candidate_nodes_percentage: Annotated[int, Meta(ge=0, le=100)] = 10
    min_candidate_nodes_absolute: Annotated[int, Meta(ge=0)] = 100

    def __post_init__(self) -> None:
        if not self.min_candidate_nodes_percentage and not self.min_candidate_nodes_absolute:
            raise ValueError(
                "minCandidateNodesPercentage and minCandidateNodesAbsolute cannot both be 0"
            )


class DefaultPreemption(EvictionPolicy):
    args: DefaultPreemptionArgs
    woken_by = ()

    def permit(self, demand: Demand, cluster: Cluster) -> Permit:
        return Permit(below=demand.priority, enough_nodes=self._enough)

    def _enough(self, nodes: int) -> int:
        share = nodes * self.args.min_candidate_nodes_percentage // 100
        return max(share, self.args.min_candidate_nodes_absolute)


PLUGIN = Plugin(
    "DefaultPreemption",
    args=DefaultPreemptionArgs,
    post_filter=DefaultPreemption,
    kinds=kinds_named(PodDisruptionBudget.kind),
)
