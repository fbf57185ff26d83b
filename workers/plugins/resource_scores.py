"""Scores by how full a node gets, which from 1.35 count devices that serve an extended resource.

Which devices are held is known only to the leader. So for a pod that asks for such a resource, if
the configuration scores it, the same formula runs there, on nodes that have their devices added.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from msgspec import structs

from workers.model import Node, Pod, kubernetes_minor
from workers.model.extended import served_by_classes
from workers.model.version import DEVICES_IN_RESOURCE_SCORES
from workers.plugins import (
    Args,
    Cluster,
    ClusterScore,
    Ints,
    NodeInfo,
    Objects,
    Rows,
    Score,
    ScoreState,
)
from workers.plugins.devices.index import Devices
from workers.plugins.resource_usage import ResourceWeight
from workers.plugins.toolkit import Input

Served = tuple[tuple[str, str], ...]
"""Each resource with its DeviceClass."""


class ResourceScore(Score[Input]):
    woken_by = ()
    resources: Sequence[ResourceWeight]

    def input_for(self, pod: Pod, cluster: Objects) -> Input | None:
        raise NotImplementedError

    def prepare(self, pod: Pod, cluster: Objects) -> Input | None:
        if pod.spec.extended_requests and self.served_as_devices(pod, cluster):
            return None
        return self.input_for(pod, cluster)

    def served_as_devices(self, pod: Pod, cluster: Objects) -> Served:
        if kubernetes_minor(cluster) < DEVICES_IN_RESOURCE_SCORES:
            return ()
        classes = served_by_classes(pod, cluster)
        return tuple((r.name, classes[r.name]) for r in self.resources if r.name in classes)


class _Scored(NamedTuple):
    input: Any
    served: Served


class WithDevices(ClusterScore[_Scored]):
    """Takes the pods that `formula` sits out."""

    woken_by = ()
    formula: ClassVar[type[ResourceScore[Any]]]

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self._score = self.formula(args)

    def prepare(self, pod: Pod, cluster: Cluster) -> _Scored | None:
        if pod.spec.extended_requests and (served := self._score.served_as_devices(pod, cluster)):
            return _Scored(self._score.input_for(pod, cluster), served)
        return None

    def start(self, input: _Scored, cluster: Cluster) -> ScoreState:
        return _NodesWithDevices(self._score, input, cluster)


class _NodesWithDevices(ScoreState):
    def __init__(self, score: ResourceScore[Any], scored: _Scored, cluster: Cluster) -> None:
        self._score, self._scored = score, scored
        self._table, self._index = cluster.table, cluster.index(Devices)

    def scores(self, rows: Rows) -> Ints:
        infos = (self._with_devices(self._table.infos[row]) for row in rows.tolist())
        return np.array([self._score.score_node(self._scored.input, info) for info in infos])

    def _with_devices(self, info: NodeInfo) -> NodeInfo:
        info, node = info.copy(), info.node
        allocatable = dict(node.allocatable)
        for resource, class_name in self._scored.served:
            if not allocatable.get(resource):
                allocatable[resource], info.requested[resource] = self._count(class_name, node)
        info.node = structs.replace(node, allocatable=allocatable)
        return info

    def _count(self, class_name: str, node: Node) -> tuple[int, int]:
        """The node's devices of that class, and how many of them are held."""
        device_class = self._index.device_class(class_name)
        assert device_class
        members = [
            device.id
            for offer in self._index.pools().offers_for(node)
            for device, miss in zip(
                offer.devices, offer.select(device_class.selectors), strict=True
            )
            if not miss
        ]
        return len(members), sum(id in self._index.holders for id in members)
