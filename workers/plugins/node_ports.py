"""NodePorts: two pods on one node cannot use the same host port."""

from collections.abc import Iterable

import numpy as np

from workers.framework.api import Filter, Objects, Obstacle, Plugin
from workers.model import HostPort, Pod
from workers.state.table import Mask, NodeInfo, NodeTable, Rows

Ports = tuple[HostPort, ...]


class NodePorts(Filter[Ports]):
    reason = "node(s) didn't have free ports for the requested pod ports"

    def prepare(self, pod: Pod, cluster: Objects) -> Ports | None:
        return pod.spec.host_ports or None

    def reject_node(self, input: Ports, info: NodeInfo) -> int:
        return any(wanted.clashes(used) for used in info.ports for wanted in input)

    def reject(self, input: Ports, table: NodeTable, rows: Rows) -> Mask:
        # Most nodes use no port that shares a bit with these, and need no closer look.
        used = table.column("ports", lambda info: _summary(info.ports), table.changes).take(rows)
        rejected = np.zeros(len(rows), np.bool_)
        for i in np.flatnonzero(used & _summary(input)).tolist():
            rejected[i] = self.reject_node(input, table.infos[rows[i]])
        return rejected

    def obstacles(self, input: Ports, info: NodeInfo, code: int) -> Iterable[Obstacle]:
        for wanted in input:
            if any(wanted.clashes(used) for used in info.ports):
                port = f"host port {wanted.port}/{wanted.protocol}"
                yield Obstacle(f"has {port} in use", f"give up {port}")


def _summary(ports: Ports) -> int:
    """A bit for each port number, modulo the bits of a signed word."""
    return sum({1 << port.port % 63 for port in ports})


PLUGIN = Plugin("NodePorts", filter=NodePorts)
