"""What scheduling reads of a pod's spec."""

from workers.model.base import Value
from workers.model.constraints import AffinityTerm, SpreadConstraint
from workers.model.node import Node, Toleration
from workers.model.requests import (
    ExtendedRequest,
    Requests,
)
from workers.model.selectors import NodeAffinity, Selector
from workers.model.volumes import PodVolumes

ANY_IP = "0.0.0.0"


class HostPort(Value, frozen=True):
    protocol: str
    port: int
    ip: str


class PodSpec(Value, frozen=True, kw_only=True, gc=True, weakref=True):
    requests: Requests
    container_requests: Requests
    """`requests` as they would be without pod-level requests."""
    node_selector: Selector
    node_affinity: NodeAffinity
    tolerations: tuple[Toleration, ...]
    host_ports: tuple[HostPort, ...]
    images: tuple[str, ...]
    """One for each init and app container, with ":latest" where it has no tag."""
    affinity_terms: tuple[AffinityTerm, ...]
    spread: tuple[SpreadConstraint, ...]
    volumes: PodVolumes | None
    may_preempt: bool
    extended_requests: tuple[ExtendedRequest, ...] = ()
    volume_images: tuple[str, ...] = ()
    node_features: tuple[str, ...] = ()
    """Those that it uses and that a node's `declared_features` may lack."""
    problem: str = ""
    """Why a pending pod is not tried: it is past a limit, or its rules cannot be read."""

    def selects(self, node: Node) -> bool:
        """Whether the node meets the nodeSelector and the required node affinity."""
        required = self.node_affinity.required
        if required is not None and not required.matches(node.name, node.labels):
            return False
        return self.node_selector.matches(node.labels)
