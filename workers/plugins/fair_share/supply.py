"""What the cluster has to share out: its usable nodes' room, less what other pods take."""

from collections.abc import Mapping

import numpy as np

from workers.plugins import Cluster, Mask, Node, Placement
from workers.plugins.fair_share.amounts import Amounts, Tally
from workers.plugins.fair_share.devices import DeviceCounts
from workers.plugins.fair_share.queue import QueueAccount


class Supply:
    def __init__(self, cluster: Cluster) -> None:
        self.devices = DeviceCounts(cluster)
        self.stranded = Amounts()
        """What queues' pods use on nodes that are not usable. It is no part of the supply."""
        self._cluster = cluster
        self._as_of: tuple[int, int] | None = None
        self._resources, self._last = frozenset[str](), Amounts()

    @property
    def have_changed(self) -> bool:
        return self._as_of != (self._cluster.node_version, self.devices.version)

    def forget(self) -> None:
        self._as_of = None

    def pod_moved(self, placement: Placement, queue: QueueAccount | None) -> None:
        """What a queue's pod takes of a node's free room stays in the supply, as its use."""
        pod, node = placement.pod, self._cluster.table.infos[placement.row].node
        has, usable = node.allocatable, self._is_usable(node)
        from_node = not pod.resource_claims and all(has.get(r) for r, _ in pod.held.resources)
        if not (queue and queue.is_attached and from_node and usable):
            self.forget()

    def returns_to_it(self, placement: Placement) -> bool:
        """Whether the room of a pod that is leaving will join the supply."""
        node = self._cluster.table.infos[placement.row].node
        return self._is_usable(node) and not self._cluster.is_stuck(placement)

    def left_for(
        self, root: QueueAccount, charged: Mapping[str, QueueAccount], resources: frozenset[str]
    ) -> Amounts | None:
        """None while devices are still being counted."""
        if not self.have_changed and resources == self._resources:
            return self._last
        table, usable = self._cluster.table, self._usable()
        elsewhere = (
            (charged.get(placement.pod.uid), placement.pod.uid)
            for row in (~usable).nonzero()[0].tolist()
            for placement in self._cluster.pods.on(row)
        )
        self.stranded = stranded = Tally.of(
            queue.charges[uid] for queue, uid in elsewhere if queue and queue.is_attached
        )
        held = Amounts(root.in_use)
        held.add(stranded.items(), -1)
        for queue in root.tree.nominating:
            held.add(queue.nominated.items() if queue.is_attached else (), -1)
        supply = Amounts()
        for resource in resources:
            if (free_devices := self.devices.free(resource, usable)) is None:
                return None
            whole = table.allocatable(resource)
            used = table.pod_counts() if resource == "pods" else table.requested(resource)
            # Where a node has none, devices serve the pods that ask for it.
            free = sum((whole - used)[usable & (whole > 0)].tolist())
            supply[resource] = max(0, free + free_devices + held[resource])
        self._as_of = (self._cluster.node_version, self.devices.version)
        self._resources, self._last = resources, supply
        return supply

    def _usable(self) -> Mask:
        column = self._cluster.table.column("takes pods", lambda info: self._is_usable(info.node))
        return column.astype(np.bool_)

    def _is_usable(self, node: Node) -> bool:
        return not (node.unschedulable or self._cluster.is_lost(node.name))
