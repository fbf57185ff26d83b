"""Licenses: a pod that needs a floating license is bound only once it has a seat.

A pod names a LicensePool of its namespace in a label. Berth keeps the pool's pods within its
seats, asks the license server for a seat through the pool's status, and binds when it is granted.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from msgspec import field

from workers.plugins import (
    Change,
    Checks,
    Cluster,
    ClusterFilter,
    Failure,
    FilterState,
    Index,
    Kind,
    Metadata,
    Patch,
    Placement,
    Plugin,
    Pod,
    PreBind,
    PreEnqueue,
    Progress,
    Ready,
    Record,
    Rejected,
    Reserve,
    Shape,
    Waiting,
    Write,
)

LABEL = "licenses.example.com/pool"


# The watched kind: a record, and the JSON shape that it is read from.


class LicensePool(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "LicensePool"
    seats: int
    granted: frozenset[str]
    """The UIDs of pods."""


class _Spec(Shape):
    seats: int = 0


class _Status(Shape):
    granted: tuple[str, ...] = ()


class LicensePoolShape(Shape):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    def read(self) -> LicensePool:
        identity = self.metadata.identity(namespaced=True)
        return LicensePool(
            **identity, seats=self.spec.seats, granted=frozenset(self.status.granted)
        )


POOLS = Kind(
    LicensePool.kind, "/apis/licenses.example.com/v1/licensepools", LicensePoolShape, optional=True
)


def pool_key(pod: Pod) -> str | None:
    return f"{pod.namespace}/{pod.labels[LABEL]}" if LABEL in pod.labels else None


def find_pool(key: str, cluster: Cluster) -> LicensePool | None:
    pool = cluster.get(LicensePool.kind, key)
    return pool if isinstance(pool, LicensePool) else None


class PoolExists(PreEnqueue):
    """More nodes would not help such a pod, so it is kept from the queue and from autoscalers."""

    woken_by = (LicensePool.kind,)

    def pre_enqueue(self, pod: Pod, cluster: Cluster) -> str | None:
        if (key := pool_key(pod)) and not find_pool(key, cluster):
            return f"waiting for LicensePool {key} to exist"
        return None


# The cluster-wide rule: no more pods than seats.


class SeatsTaken(Index):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.by_pool: dict[str, int] = {}

    def pod_moved(self, placement: Placement, change: Change) -> None:
        if (key := pool_key(placement.pod)) and (taken := self.by_pool.pop(key, 0) + change):
            self.by_pool[key] = taken


class FreeSeats(FilterState):
    def __init__(self, pool: LicensePool, cluster: Cluster) -> None:
        self._key, self._rows = pool.key, len(cluster.table.infos)
        self._free = pool.seats - cluster.index(SeatsTaken).by_pool.get(pool.key, 0)

    def add(self, pod: Pod, row: int, change: Change) -> None:
        """Follows the batch's earlier pods, and the victims that preemption tries out."""
        if pool_key(pod) == self._key:
            self._free -= change

    def checks(self) -> Checks:
        return [(1, np.full(self._rows, self._free > 0))]


class HasSeat(ClusterFilter[str]):
    reason = "node(s) had no free license seat"
    woken_by = (LicensePool.kind,)

    def prepare(self, pod: Pod, cluster: Cluster) -> str | None:
        return pool_key(pod)

    def start(self, input: str, cluster: Cluster) -> FilterState:
        if (pool := find_pool(input, cluster)) is None:
            raise Rejected(f"LicensePool {input} not found")
        return FreeSeats(pool, cluster)

    def may_be_helped_by_pod(self, input: str, cluster: Cluster, pod: Pod, change: Change) -> bool:
        return change is Change.REMOVE and pool_key(pod) == input


class CheckOut(Reserve, PreBind):
    def reserve(
        self, pod: Pod, node: str, state: FilterState | None, cluster: Cluster
    ) -> Sequence[Write]:
        if (key := pool_key(pod)) and (pool := find_pool(key, cluster)):
            # Each pod writes a field of its own, so the pool may have changed meanwhile.
            request = {"status": {"requested": {pod.uid: node}}}
            return [Patch(pool, request, subresource="status", same_version=False)]
        return ()

    def pre_bind(self, pod: Pod, node: str, cluster: Cluster) -> Progress:
        if (key := pool_key(pod)) is None:
            return Ready()
        if (pool := find_pool(key, cluster)) is None:
            return Failure(f"LicensePool {key} was deleted")
        if pod.uid in pool.granted:
            return Ready()
        return Waiting(f"the license server to grant a seat in {key}", timeout=120)


PLUGIN = Plugin(
    "Licenses",
    filter=HasSeat,
    pre_enqueue=PoolExists,
    reserve=CheckOut,
    pre_bind=CheckOut,
    kinds=(POOLS,),
    indexes=(SeatsTaken,),
)
