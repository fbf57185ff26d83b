"""NodeUnschedulable: keeps pods off cordoned nodes."""

from collections.abc import Iterable

from workers.model import Pod, Taint
from workers.plugins import Filter, Ints, NodeInfo, NodeTable, Objects, Obstacle, Plugin, Rows
from workers.plugins.advice.taints import CORDONED

_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")


class NodeUnschedulable(Filter[bool]):
    woken_by = ()
    reason = "node(s) were unschedulable"
    reads_usage = False

    def prepare(self, pod: Pod, cluster: Objects) -> bool | None:
        return None if _CORDON.tolerated_by(pod.spec.tolerations) else True

    def reject_node(self, input: bool, info: NodeInfo) -> int:
        return info.node.unschedulable

    def reject(self, input: bool, table: NodeTable, rows: Rows) -> Ints:
        return table.column("unschedulable", lambda info: info.node.unschedulable).take(rows)

    def obstacles(self, input: bool, info: NodeInfo, code: int) -> Iterable[Obstacle]:
        yield CORDONED


PLUGIN = Plugin("NodeUnschedulable", filter=NodeUnschedulable)
