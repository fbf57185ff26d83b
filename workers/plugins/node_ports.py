"""NodePorts: two pods on one node cannot use the same host port."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from workers.model import HostPort, Pod
from workers.model.pod_spec import ANY_IP
from workers.plugins import Filter, Mask, NodeInfo, NodeTable, Objects, Obstacle, Plugin, Rows

Ports = tuple[HostPort, ...]


class _PortSet:
    """Two clash if they share a protocol and a port, on one IP or with either on all IPs."""

    def __init__(self, ports: Ports) -> None:
        self._ips: dict[tuple[str, int], set[str]] = {}
        for port in ports:
            self._ips.setdefault((port.protocol, port.port), set()).add(port.ip)

    def clashes_with_any(self, others: Iterable[HostPort]) -> bool:
        for other in others:
            ips = self._ips.get((other.protocol, other.port))
            if ips and (other.ip == ANY_IP or other.ip in ips or ANY_IP in ips):
                return True
        return False


# One pod's ports are asked about for node after node.
_port_set = lru_cache(maxsize=8)(_PortSet)


class NodePorts(Filter[Ports]):
    woken_by = ()
    reason = "node(s) didn't have free ports for the requested pod ports"

    def prepare(self, pod: Pod, cluster: Objects) -> Ports | None:
        return pod.spec.host_ports or None

    def reject_node(self, input: Ports, info: NodeInfo) -> int:
        return bool(info.ports) and _port_set(input).clashes_with_any(info.ports)

    def reject(self, input: Ports, table: NodeTable, rows: Rows) -> Mask:
        # Most nodes use no port that shares a bit with these, and need no closer look.
        used = table.column("ports", lambda info: _summary(info.ports), table.changes).take(rows)
        rejected = np.zeros(len(rows), np.bool_)
        wanted = _port_set(input)
        for i in np.flatnonzero(used & _summary(input)).tolist():
            rejected[i] = wanted.clashes_with_any(table.infos[rows[i]].ports)
        return rejected

    def obstacles(self, input: Ports, info: NodeInfo, code: int) -> Iterable[Obstacle]:
        used = _PortSet(info.ports)
        for wanted in input:
            if used.clashes_with_any([wanted]):
                port = f"host port {wanted.port}/{wanted.protocol}"
                yield Obstacle(f"has {port} in use", f"give up {port}")


def _summary(ports: Ports) -> int:
    """A bit for each port number, modulo the bits of a signed word."""
    return sum({1 << port.port % 63 for port in ports})


PLUGIN = Plugin("NodePorts", filter=NodePorts)
