"""The base of plugins' arguments, as a KubeSchedulerConfiguration spells them."""

from typing import Annotated

from msgspec import Meta, Struct

Percent = Annotated[int, Meta(ge=0, le=100)]


class Args(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A plugin's `pluginConfig` entry. Subclass it; every field needs a default."""


class DefaultPreemptionArgs(Args, frozen=True):
    min_candidate_nodes_percentage: Percent = 10
    min_candidate_nodes_absolute: Annotated[int, Meta(ge=0)] = 100

    def __post_init__(self) -> None:
        if not self.min_candidate_nodes_percentage and not self.min_candidate_nodes_absolute:
            raise ValueError(
                "minCandidateNodesPercentage and minCandidateNodesAbsolute cannot both be 0"
            )
