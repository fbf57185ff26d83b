"""Packing: a pod that asks for GPUs which queues share out goes to the fullest node.

Spread one to a node, a few small pods would void every guarantee for whole nodes. It takes the
place of the scores that spread, for such pods only.
"""

import numpy as np

from workers.model.devices import DeviceClass
from workers.model.quantity import is_extended
from workers.plugins import (
    MAX_SCORE,
    Cluster,
    ClusterScore,
    Ints,
    NodeInfo,
    Plugin,
    Pod,
    Rows,
    ScoreState,
    fair_share,
)
from workers.plugins.devices.index import Devices
from workers.plugins.fair_share.amounts import Tally
from workers.plugins.fair_share.devices import charge_of, classes_behind
from workers.plugins.fair_share.ledger import Ledger

Wanted = tuple[str, int]


class Packing(ClusterScore[Wanted]):
    woken_by = ()
    replaces = ("NodeResourcesFit", "NodeResourcesBalancedAllocation", "PodTopologySpread")

    def prepare(self, pod: Pod, cluster: Cluster) -> Wanted | None:
        if not (pod.spec.extended_requests or pod.resource_claims) or _has_its_own_wishes(pod):
            return None
        ledger, wanted = cluster.index(Ledger), Tally.of([charge_of(pod, cluster)])
        governed = (each for each in wanted.items() if ledger.governs(each[0]))
        return min((each for each in governed if is_extended(each[0])), default=None)

    def start(self, input: Wanted, cluster: Cluster) -> ScoreState:
        return _Fullness(*input, cluster)


def _has_its_own_wishes(pod: Pod) -> bool:
    spec = pod.spec
    prefers = spec.node_affinity.preferred or any(term.weight for term in spec.affinity_terms)
    return bool(spec.spread or prefers)


class _Fullness(ScoreState):
    def __init__(self, resource: str, amount: int, cluster: Cluster) -> None:
        self._resource, self._amount, self._cluster = resource, amount, cluster

    def scores(self, rows: Rows) -> Ints:
        table = self._cluster.table
        whole = table.allocatable(self._resource).take(rows)
        used = table.requested(self._resource).take(rows)
        for device_class in classes_behind(self._resource, self._cluster):
            offered, held = (self._count(device_class, held=each) for each in (False, True))
            used = np.where(whole > 0, used, held.take(rows))
            whole = np.where(whole > 0, whole, offered.take(rows))
        full = (used + float(self._amount)) / np.maximum(whole, 1)
        scores: Ints = (MAX_SCORE * full.clip(max=1) * (whole > 0)).astype(np.int64)
        return scores

    def _count(self, device_class: DeviceClass, *, held: bool) -> Ints:
        """By row, the node's devices of that class, or only those that claims hold."""
        table, index = self._cluster.table, self._cluster.index(Devices)
        pools = index.pools()

        def count(info: NodeInfo) -> int:
            return sum(
                not miss and (not held or device.id in index.holders)
                for offer in pools.offers_for(info.node)
                for device, miss in zip(
                    offer.devices, offer.select(device_class.selectors), strict=True
                )
            )

        key = ("devices", device_class.name, held, index.epoch, table.node_changes.clock)
        return table.column(key, count, index.changes)


PLUGIN = Plugin("Packing", score=Packing, indexes=fair_share.PLUGIN.indexes)
