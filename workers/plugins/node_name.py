"""NodeName: a pod that names its node fits no other."""

from workers.model import Pod
from workers.plugins import Filter, NodeInfo, Objects, Plugin


class NodeName(Filter[str]):
    woken_by = ()
    reason = "node(s) didn't match the requested node name"
    reads_usage = False

    def prepare(self, pod: Pod, cluster: Objects) -> str | None:
        return pod.node_name or None

    def reject_node(self, input: str, info: NodeInfo) -> int:
        return info.node.name != input


PLUGIN = Plugin("NodeName", filter=NodeName)
