"""The built-in plugins' arguments, as a KubeSchedulerConfiguration spells them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from workers.model.constraints import SpreadShape
from workers.model.selectors import NodeAffinityShape

Percent = Annotated[int, Meta(ge=0, le=100)]


class Args(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A plugin's `pluginConfig` entry. Subclass it; every field needs a default."""


class ResourceWeight(Args, frozen=True):
    name: str
    weight: Percent = 1
    """0 means 1, as an absent weight does."""


_CPU_AND_MEMORY = (ResourceWeight("cpu"), ResourceWeight("memory"))


class ShapePoint(Args, frozen=True):
    utilization: Percent = 0
    score: Annotated[int, Meta(ge=0, le=10)] = 0


class RequestedToCapacityRatio(Args, frozen=True):
    shape: tuple[ShapePoint, ...] = ()

    def __post_init__(self) -> None:
        points = [point.utilization for point in self.shape]
        if not points or points != sorted(set(points)):
            raise ValueError("shape needs at least one point, in increasing order of utilization")


class ScoringStrategy(Args, frozen=True):
    type: Literal["LeastAllocated", "MostAllocated", "RequestedToCapacityRatio"] = "LeastAllocated"
    resources: tuple[ResourceWeight, ...] = _CPU_AND_MEMORY
    requested_to_capacity_ratio: RequestedToCapacityRatio | None = None

    def __post_init__(self) -> None:
        if self.type == "RequestedToCapacityRatio" and not self.requested_to_capacity_ratio:
            raise ValueError("type RequestedToCapacityRatio needs requestedToCapacityRatio.shape")


class NodeResourcesFitArgs(Args, frozen=True):
    ignored_resources: tuple[str, ...] = ()
    ignored_resource_groups: tuple[str, ...] = ()
    scoring_strategy: ScoringStrategy = field(default_factory=ScoringStrategy)

    def __post_init__(self) -> None:
        if any("/" in group for group in self.ignored_resource_groups):
            raise ValueError("ignoredResourceGroups: a group's name cannot contain '/'")


class NodeResourcesBalancedAllocationArgs(Args, frozen=True):
    resources: tuple[ResourceWeight, ...] = _CPU_AND_MEMORY

    def __post_init__(self) -> None:
        if len({resource.name for resource in self.resources}) < len(self.resources):
            raise ValueError("resources: a resource is listed twice")


class NodeAffinityArgs(Args, frozen=True):
    added_affinity: NodeAffinityShape | None = None

    def __post_init__(self) -> None:
        if self.added_affinity:
            self.added_affinity.read("addedAffinity")


class PodTopologySpreadArgs(Args, frozen=True):
    default_constraints: tuple[SpreadShape, ...] = ()
    defaulting_type: Literal["System", "List"] = "System"

    def __post_init__(self) -> None:
        constraints = self.default_constraints
        if constraints and self.defaulting_type == "System":
            raise ValueError("defaultConstraints need defaultingType: List")
        if any(constraint.label_selector for constraint in constraints):
            raise ValueError("defaultConstraints take no labelSelector: it is deduced for each pod")
        if len({(c.topology_key, c.when_unsatisfiable) for c in constraints}) < len(constraints):
            raise ValueError("defaultConstraints repeat a topologyKey and whenUnsatisfiable")


class InterPodAffinityArgs(Args, frozen=True):
    hard_pod_affinity_weight: Percent = 1
    ignore_preferred_terms_of_existing_pods: bool = False


class VolumeBindingArgs(Args, frozen=True):
    bind_timeout_seconds: Annotated[int, Meta(ge=0)] = 600


class DefaultPreemptionArgs(Args, frozen=True):
    min_candidate_nodes_percentage: Percent = 10
    min_candidate_nodes_absolute: Annotated[int, Meta(ge=0)] = 100

    def __post_init__(self) -> None:
        if not self.min_candidate_nodes_percentage and not self.min_candidate_nodes_absolute:
            raise ValueError(
                "minCandidateNodesPercentage and minCandidateNodesAbsolute cannot both be 0"
            )
