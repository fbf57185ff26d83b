"""VolumeBinding's score: how full the volumes, or the pools that they are made in, would be."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from workers.model import CSIDriver, PersistentVolume, PersistentVolumeClaim, Pod
from workers.plugins import Cluster, Ints, Rows, ScoreState
from workers.plugins.toolkit import overrun, rows_matching
from workers.plugins.utilization import UtilizationPoint, on_curve
from workers.plugins.volumes.storage import Storage

Claim = PersistentVolumeClaim
Matches = Sequence[tuple[Claim, PersistentVolume | None]]
"""Each waiting claim with the volume that it would take, or None if one must be made."""
Total = TypeVar("Total", int, Ints)


class CapacityScores(ScoreState):
    """A node is scored by the existing volumes that it would use, or without any by its pools."""

    def __init__(
        self,
        usual: Matches,
        by_row: Iterable[tuple[Matches, list[int]]],
        shape: Sequence[UtilizationPoint],
        cluster: Cluster,
    ) -> None:
        self._shape, self._cluster = shape, cluster
        self._size = len(cluster.table.infos)
        by_pools = self._by_pools([claim for claim, _ in usual])
        self._scores = by_pools.copy()
        if (score := self._by_volumes(usual)) is not None:
            self._scores[:] = score
        for matches, rows in by_row:
            overrun.check()
            score = self._by_volumes(matches)
            self._scores[rows] = by_pools[rows] if score is None else score

    def outdated_by(self, pod: Pod) -> bool:
        return pod.spec.volumes is not None

    def scores(self, rows: Rows) -> Ints:
        return self._scores.take(rows)

    def _by_volumes(self, matches: Matches) -> int | None:
        by_class: dict[str, tuple[int, int]] = {}
        for claim, volume in matches:
            if volume:
                requested, capacity = by_class.get(volume.storage_class, (0, 0))
                by_class[volume.storage_class] = (
                    requested + claim.request,
                    capacity + volume.capacity,
                )
        scores = [self._score(requested, capacity) for requested, capacity in by_class.values()]
        return _rounded_mean(sum(scores), len(scores)) if scores else None

    def _by_pools(self, claims: Sequence[Claim]) -> Ints:
        by_class: dict[str, list[int]] = {}
        for claim in claims:
            if tracks_capacity(claim, self._cluster):
                by_class.setdefault(claim.storage_class, []).append(claim.request)
        total = np.zeros(self._size, np.int64)
        for storage_class, requests in by_class.items():
            total += self._in_pools(storage_class, requests)
        return _rounded_mean(total, len(by_class)) if by_class else total

    def _in_pools(self, storage_class: str, requests: list[int]) -> Ints:
        """Of the pools that a node reaches, kube-scheduler takes any. This takes the roomiest."""
        scores = np.zeros(self._size, np.int64)
        pools = self._cluster.index(Storage).capacities(storage_class)
        for pool in sorted(pools, key=lambda pool: pool.free):
            if (pool.largest_volume or 0) >= max(requests):
                rows = rows_matching(self._cluster.table, pool.topology)
                scores[rows] = self._score(sum(requests), pool.free)
        return scores

    def _score(self, requested: int, capacity: int) -> int:
        used = min(100, requested * 100 // capacity) if capacity else 100
        return on_curve(self._shape, used)


def tracks_capacity(claim: Claim, cluster: Cluster) -> bool:
    """Whether the claim's provisioner publishes how much room it has."""
    provisioner = cluster.index(Storage).classes[claim.storage_class].provisioner
    driver = cluster.get(CSIDriver.kind, provisioner)
    return bool(claim.request) and isinstance(driver, CSIDriver) and driver.tracks_capacity


def _rounded_mean(total: Total, count: int) -> Total:
    """Halves round up, as in Go."""
    return (2 * total + count) // (2 * count)
