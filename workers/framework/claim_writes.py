"""Writes to ResourceClaims.

The API server compares no two claims, so it would accept one device twice. A write that hands
devices out or takes them back therefore goes through the commit log, as a bind does.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msgspec import Struct

from workers.framework.extension import Extension, Objects
from workers.model import Pod
from workers.model.claims import DeviceUse, ResourceClaim
from workers.model.extended import served_by_classes
from workers.state.cluster import Cluster

NO_CLAIM_WRITER = "the pod needs devices, and its profile disables DynamicResources"


def needs_claims(pod: Pod, cluster: Objects) -> bool:
    return bool(pod.resource_claims or served_by_classes(pod, cluster))


class ClaimWrite(Struct, frozen=True, kw_only=True):
    """A merge patch of exactly this version of a claim."""

    claim: ResourceClaim
    patch: Mapping[str, Any]
    subresource: str = "status"
    creates: bool = False
    """The patch is the whole of a claim that does not exist yet."""
    for_pods: tuple[str, ...] = ()
    """The UIDs of the pods whose attempt fails if it is refused."""
    takes: tuple[DeviceUse, ...] = ()
    releases: tuple[str, ...] = ()
    """The UIDs of the pods that lose the claim."""

    @property
    def needs_intent(self) -> bool:
        return bool(self.takes or self.releases)


class ClaimWriter(Extension, ABC):
    """A Reserve plugin that allocates claims. A pod with claims needs one in its profile."""

    @abstractmethod
    def claim_writes(self, changed: Collection[str], cluster: Cluster) -> Iterable[ClaimWrite]:
        """The next write for each claim with one of these keys, or whose pods have changed."""
