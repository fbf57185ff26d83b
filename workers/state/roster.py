"""A second record of who takes up room on each node, against which the table is checked.

It has no running sums, and trials that take victims off their nodes never touch it.
"""

from workers.model import Pod
from workers.state.table import NodeInfo


class Roster(dict[str, dict[str, Pod]]):
    """By node, then by UID, the pods that are bound or hold room."""

    def add(self, node: str, pod: Pod) -> None:
        if node:
            self.setdefault(node, {})[pod.uid] = pod

    def remove(self, node: str, uid: str) -> None:
        if (pods := self.get(node)) and pods.pop(uid, None) and not pods:
            del self[node]

    def mismatch(self, node: str, info: NodeInfo) -> str:
        """How the table's sums for the node differ from a plain count, if they do."""
        pods = self.get(node, {}).values()
        requested: dict[str, int] = {}
        ports = 0
        for pod in pods:
            ports += len(pod.spec.host_ports)
            for name, amount in pod.held.resources:
                if amount:
                    requested[name] = requested.get(name, 0) + amount
        if (len(pods), ports, requested) == (info.pods, len(info.ports), info.requested):
            return ""
        return (
            f"{len(pods)} pods on {node} take {requested} and {ports} host ports, but the node"
            f" table has {info.pods} pods, {info.requested} and {len(info.ports)}"
        )
