"""The claims that a pod needs, which differ from node to node only by extended resources."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from workers.model import Pod
from workers.model.base import Value
from workers.model.claims import MAX_CONSUMERS, ResourceClaim
from workers.model.devices import Json
from workers.plugins import (
    Cluster,
    Mask,
    Rejected,
)
from workers.plugins.devices.index import Devices
from workers.plugins.dynamic_resources.claims import claims_of
from workers.plugins.dynamic_resources.extended import Extended
from workers.plugins.dynamic_resources.searches import (
    Searches,
)


class Claimant(Value, frozen=True):
    """Stands for the pod. Its claims are read at its turn, after earlier pods' allocations."""

    uid: str
    key: str
    claims: tuple[str, ...]
    extended: Extended | None

    @classmethod
    def of(cls, pod: Pod, cluster: Cluster) -> "Claimant | None":
        extended = Extended.of(pod, cluster) if pod.spec.extended_requests else None
        if not pod.resource_claims and extended is None:
            return None
        claims = claims_of(pod, cluster.index(Devices))
        return cls(pod.uid, pod.key, tuple(claim.key for claim in claims), extended)


@dataclass
class Needs:
    """What the pod needs on some of the nodes. They differ only by extended resources."""

    rows: Mask
    claims: list[ResourceClaim]
    extended_status: Json | None = None
    to_create: Json | None = None
    """The last of the claims, if it does not exist yet."""
    unallocated: tuple[ResourceClaim, ...] = ()
    searches: Searches | None = None

    @property
    def allocated(self) -> frozenset[str]:
        """The UIDs of the claims that have their devices."""
        return frozenset({c.uid for c in self.claims} - {c.uid for c in self.unallocated})


def needs_of(pod: Claimant, index: Devices) -> Iterator[Needs]:
    claims = [_usable(key, pod.uid, index) for key in pod.claims]
    if pod.extended is None:
        yield Needs(np.ones(len(index.cluster.table.infos), np.bool_), claims)
        return
    for resources, rows in pod.extended.by_what_they_lack(index.cluster.table):
        if not resources:
            yield Needs(rows, claims)
            continue
        claim, to_create = pod.extended.claim_for(resources)
        status = pod.extended.status_for(resources, claim)
        if (made := index.claim(claim.key)) is None:
            yield Needs(rows, [*claims, claim], status, to_create)
        elif made.terminating or (made.controller_uid, made.spec) != (pod.uid, claim.spec):
            raise Rejected(f'resourceclaim "{made.name}" is being deleted, or is another\'s')
        else:
            yield Needs(rows, [*claims, made], status)


def _usable(key: str, pod_uid: str, index: Devices) -> ResourceClaim:
    claim = index.claim(key)
    if claim is None:
        raise Rejected(f'could not find ResourceClaim "{key}"')
    users = index.users.get(claim.uid, {})
    if len(claim.reserved_for) + len(users) >= MAX_CONSUMERS:
        consumers = {pod_uid, *users, *(consumer.uid for consumer in claim.reserved_for)}
        if len(consumers) > MAX_CONSUMERS:
            raise Rejected("resourceclaim in use")
    return claim
