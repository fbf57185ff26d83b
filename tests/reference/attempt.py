"""What every rule of the reference sees: one pod, its profile and the cluster."""

from dataclasses import dataclass, field
from enum import Enum

from tests.reference.objects import dig, name

DEFAULT_WEIGHTS = {
    "TaintToleration": 3,
    "NodeAffinity": 2,
    "PodTopologySpread": 2,
    "InterPodAffinity": 2,
    "NodeResourcesFit": 1,
    "NodeResourcesBalancedAllocation": 1,
    "ImageLocality": 1,
}


class Quirk(Enum):
    """Something that kube-scheduler 1.34 does and Berth, on purpose, does not."""

    NODE_CONDITIONS = "node conditions act only through taints"
    NAMESPACE_SELECTOR = "a namespaceSelector that accepts no labels matches every namespace"
    EMPTY_BUDGET = "disruption budgets skip empty selectors and unlabelled pods"
    SPREAD_UPDATES = "what-if spread counts include terminating pods and empty selectors"
    NOMINATED_ANTI_AFFINITY = "a nominated pod's anti-affinity is skipped if no other applies"
    NOMINATED_CLAIM = "a nominated pod's ReadWriteOncePod claim is skipped if no other rule applies"


@dataclass(frozen=True)
class Rejection:
    reasons: tuple
    resolvable: bool  # whether evicting pods might help


def unschedulable(*reasons):
    return Rejection(reasons, resolvable=True)


def unresolvable(*reasons):
    return Rejection(reasons, resolvable=False)


@dataclass
class Attempt:
    cluster: object
    profile: dict
    pod: dict
    quirks: frozenset = frozenset()
    nodes: list = field(init=False)
    placed: dict = field(init=False)  # node name -> its pods

    def __post_init__(self):
        self.nodes = self.cluster.all("Node")
        self.placed = {name(node): [] for node in self.nodes}
        for pod in self.cluster.all("Pod"):
            self.placed.get(pod["spec"].get("nodeName"), []).append(pod)

    def pods_by_node(self, changed=None, pods=None):
        """Each node with its pods, imagining that the node `changed` holds `pods`."""
        return [(n, pods if n is changed else self.placed[name(n)]) for n in self.nodes]

    def args(self, plugin):
        entries = self.profile.get("pluginConfig", [])
        return next((entry["args"] for entry in entries if entry["name"] == plugin), {})

    def enabled(self, plugin, point):
        return not any(
            entry["name"] == plugin
            for where in (point, "multiPoint")
            for entry in dig(self.profile, f"plugins.{where}.disabled", [])
        )

    def weight(self, plugin):
        for where in ("score", "multiPoint"):
            for entry in dig(self.profile, f"plugins.{where}.enabled", []):
                if entry["name"] == plugin:
                    return entry["weight"]
        return DEFAULT_WEIGHTS[plugin]
