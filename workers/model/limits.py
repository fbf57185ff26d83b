"""How much one pending pod may ask the scheduler to work out.

The API server bounds only an object's bytes, and each rule below is applied to every node. The
limits are far above real use. They do not apply to a pod that has a node, whose room must be
counted and whose rules must be honoured whatever their size.
"""

from collections.abc import Iterator
from typing import NamedTuple

from workers.model.pod_spec import PodSpec

_SELECTORS = "spec.nodeSelector, spec.affinity and spec.topologySpreadConstraints"


class Limit(NamedTuple):
    field: str
    unit: str
    most: int


CONTAINERS = Limit("spec.containers and spec.initContainers", "containers", 128)
RESOURCES = Limit("spec.containers[].resources.requests", "different resources", 32)
HOST_PORTS = Limit("spec.containers[].ports", "host ports", 2048)
TOLERATIONS = Limit("spec.tolerations", "tolerations", 2048)
VOLUMES = Limit("spec.volumes", "claims and disks", 256)
SPREAD_CONSTRAINTS = Limit("spec.topologySpreadConstraints", "constraints", 32)
NODE_TERMS = Limit("spec.affinity.nodeAffinity", "terms", 256)
POD_TERMS = Limit("spec.affinity.podAffinity and podAntiAffinity", "terms", 64)
NODE_LABEL_KEYS = Limit(_SELECTORS, "different keys of node labels", 100)
REQUIREMENTS = Limit(_SELECTORS, "requirements", 512)
VALUES = Limit(_SELECTORS, "values and namespaces", 20_000)


def first_exceeded(spec: PodSpec) -> str:
    for limit, count in _counts(spec):
        if count > limit.most:
            return f"{limit.field}: {count} {limit.unit}, over Berth's limit of {limit.most}"
    return ""


def _counts(spec: PodSpec) -> Iterator[tuple[Limit, int]]:
    yield CONTAINERS, len(spec.images)
    yield RESOURCES, len(spec.requests.resources)
    yield HOST_PORTS, len(spec.host_ports)
    yield TOLERATIONS, len(spec.tolerations)
    if volumes := spec.volumes:
        yield VOLUMES, len(volumes.claims) + max(len(volumes.disks), len(volumes.attachables))
    node_terms = [preferred.term for preferred in spec.node_affinity.preferred]
    if spec.node_affinity.required:
        node_terms += spec.node_affinity.required.terms
    if not (node_terms or spec.affinity_terms or spec.spread or spec.node_selector.requirements):
        return
    yield SPREAD_CONSTRAINTS, len(spec.spread)
    yield NODE_TERMS, len(node_terms)
    yield POD_TERMS, len(spec.affinity_terms)

    requirements = list(spec.node_selector.requirements)
    for node_term in node_terms:
        requirements += node_term.labels.requirements + node_term.fields
    node_keys = {requirement.key for requirement in requirements}
    namespaces = match_label_keys = 0
    for constraint in spec.spread:
        node_keys.add(constraint.topology_key)
        requirements += constraint.selector.requirements
        match_label_keys += len(constraint.match_label_keys)
    for term in spec.affinity_terms:
        node_keys.add(term.topology_key)
        requirements += term.pods.labels.requirements
        if term.pods.namespace_selector:
            requirements += term.pods.namespace_selector.requirements
        namespaces += len(term.pods.namespaces)
    yield NODE_LABEL_KEYS, len(node_keys)
    yield REQUIREMENTS, len(requirements) + match_label_keys
    yield VALUES, sum(len(requirement.values) for requirement in requirements) + namespaces
