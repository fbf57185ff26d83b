"""A pod's hard placement rules, and the facts about a node that they read."""

import re
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from cluster.lab.audit.labels import (
    Json,
    Labels,
    NodeSelector,
    Selector,
    equal_to,
    label_selector,
    matches,
    node_selector,
)
from cluster.lab.audit.resources import Amounts, allocatable

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,18}")
_CONDITION_TAINTS = {
    ("Ready", "False"): "not-ready",
    ("Ready", "Unknown"): "unreachable",
    ("DiskPressure", "True"): "disk-pressure",
    ("MemoryPressure", "True"): "memory-pressure",
    ("PIDPressure", "True"): "pid-pressure",
}


class Taint(NamedTuple):
    key: str
    value: str = ""
    effect: str = "NoSchedule"


class Node(NamedTuple):
    name: str
    labels: Labels
    allocatable: Amounts
    taints: tuple[Taint, ...]  # those that forbid
    cordon: tuple[Taint, ...]
    conditions: tuple[Taint, ...]  # the bad ones, which Berth reads as taints


def read_node(node: Json) -> Node:
    spec, status = node.get("spec") or {}, node.get("status") or {}
    conditions = (
        _CONDITION_TAINTS.get((condition["type"], condition["status"]))
        for condition in status.get("conditions") or ()
    )
    return Node(
        name=node["metadata"]["name"],
        labels=node["metadata"].get("labels") or {},
        allocatable=allocatable(status),
        taints=tuple(
            Taint(taint["key"], taint.get("value", ""), taint["effect"])
            for taint in spec.get("taints") or ()
            if taint["effect"] != "PreferNoSchedule"
        ),
        cordon=(Taint("node.kubernetes.io/unschedulable"),) if spec.get("unschedulable") else (),
        conditions=tuple(Taint(f"node.kubernetes.io/{name}") for name in conditions if name),
    )


class Toleration(NamedTuple):
    key: str
    value: str | None  # None tolerates any
    effect: str
    operator: str = ""

    def covers(self, taint: Taint) -> bool:
        if self.key not in ("", taint.key) or self.effect not in ("", taint.effect):
            return False
        if self.operator not in ("Gt", "Lt"):
            return self.value in (None, taint.value)
        if not (_DECIMAL.fullmatch(taint.value) and _DECIMAL.fullmatch(self.value or "")):
            return False
        value, bound = int(taint.value), int(self.value or "")
        return value < 2**63 and (value > bound if self.operator == "Gt" else value < bound)


class NodeRules(NamedTuple):
    selector: Selector
    affinity: NodeSelector | None
    tolerations: tuple[Toleration, ...]

    def selects(self, node: Node) -> bool:
        return matches(self.selector, node.labels) and (
            self.affinity is None or self.affinity.admits(node.name, node.labels)
        )

    def tolerates(self, taints: Iterable[Taint]) -> bool:
        return all(any(mine.covers(taint) for mine in self.tolerations) for taint in taints)

    def objection(self, node: Node, disabled: Container[str] = ()) -> str | None:
        """`disabled` are the names of filters that do not run."""
        if "NodeAffinity" not in disabled and not self.selects(node):
            return "does not match the pod's node selector or affinity"
        if "TaintToleration" not in disabled and not self.tolerates(node.taints):
            return "has a taint that the pod does not tolerate"
        if "NodeUnschedulable" not in disabled and not self.tolerates(node.cordon):
            return "is cordoned"
        return None


class PodSelector(NamedTuple):
    labels: Selector | None
    namespaces: frozenset[str]
    namespace_labels: Selector | None = None


class Topology(NamedTuple):
    """Sorts nodes into domains by a label. Spread constraints leave some nodes out."""

    key: str
    needs: frozenset[str] = frozenset()
    selected_by: NodeRules | None = None
    tolerated_by: NodeRules | None = None

    def domain(self, node: Node) -> str | None:
        counts = (
            self.needs <= node.labels.keys()
            and (self.selected_by is None or self.selected_by.selects(node))
            and (self.tolerated_by is None or self.tolerated_by.tolerates(node.taints))
        )
        return node.labels.get(self.key) if counts else None


class AffinityTerm(NamedTuple):
    pods: PodSelector
    topology: Topology


class Spread(NamedTuple):
    pods: PodSelector
    topology: Topology
    max_skew: int
    min_domains: int
    itself: int  # 1 if the pod matches its own selector


class Rules(NamedTuple):
    node: NodeRules
    affinity: tuple[AffinityTerm, ...]
    anti_affinity: tuple[AffinityTerm, ...]
    spread: tuple[Spread, ...]


def read_rules(spec: Json, namespace: str, labels: Labels, minor: int) -> Rules:
    fields = ("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints")
    relevant = {name: spec[name] for name in fields if spec.get(name)}
    own_labels = labels if "topologySpreadConstraints" in relevant else {}
    return _shared_rules(msgspec.json.encode([relevant, namespace, own_labels, minor]))


@lru_cache(maxsize=1 << 14)
def _shared_rules(encoded: bytes) -> Rules:
    spec, namespace, labels, minor = msgspec.json.decode(encoded)
    affinity = spec.get("affinity", {})

    def required(kind: str) -> Json | None:
        rule: Json | None = (affinity.get(kind) or {}).get(_REQUIRED)
        return rule

    def terms(kind: str) -> tuple[AffinityTerm, ...]:
        listed = (affinity.get(kind) or {}).get(_REQUIRED) or ()
        return tuple(_term(term, namespace) for term in listed)

    node = NodeRules(
        equal_to(spec.get("nodeSelector", {})),
        node_selector(required("nodeAffinity")),
        tuple(map(_toleration, spec.get("tolerations", ()))),
    )
    hard = [
        constraint
        for constraint in spec.get("topologySpreadConstraints", ())
        if constraint["whenUnsatisfiable"] == "DoNotSchedule"
    ]
    keys = frozenset(constraint["topologyKey"] for constraint in hard)
    spread = tuple(_spread(constraint, keys, node, namespace, labels, minor) for constraint in hard)
    return Rules(node, terms("podAffinity"), terms("podAntiAffinity"), spread)


def _toleration(spec: Json) -> Toleration:
    value = None if spec.get("operator") == "Exists" else spec.get("value", "")
    return Toleration(spec.get("key", ""), value, spec.get("effect", ""), spec.get("operator", ""))


def _term(spec: Json, namespace: str) -> AffinityTerm:
    by_labels = label_selector(spec.get("namespaceSelector"))
    named = frozenset(spec.get("namespaces") or ([namespace] if by_labels is None else []))
    pods = PodSelector(label_selector(spec.get("labelSelector")), named, by_labels)
    return AffinityTerm(pods, Topology(spec["topologyKey"]))


def _spread(
    spec: Json, keys: frozenset[str], node: NodeRules, namespace: str, labels: Labels, minor: int
) -> Spread:
    selector = label_selector(spec.get("labelSelector"))
    if selector is not None:
        own = {key: labels[key] for key in spec.get("matchLabelKeys") or () if key in labels}
        selector |= equal_to(own)
    topology = Topology(
        spec["topologyKey"],
        needs=keys,
        selected_by=None if spec.get("nodeAffinityPolicy") == "Ignore" else node,
        tolerated_by=node if spec.get("nodeTaintsPolicy") == "Honor" else None,
    )
    # Before 1.38, an empty selector counts no pod, although the pod itself matches it.
    counted = PodSelector(selector if selector or minor >= 38 else None, frozenset([namespace]))
    itself = int(matches(selector, labels))
    return Spread(counted, topology, spec["maxSkew"], spec.get("minDomains") or 1, itself)
