"""Nodes as a kubelet would register them, and copies of them for capacity planning."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count, cycle, islice

from cluster.simulate.objects import Inventory, Json, Manifest, dig, merged
from cluster.simulate.selection import select
from workers.config.errors import InputError
from workers.model import ModelError, ServerVersion

MAX_NODES = 20_000
HOSTNAME = "kubernetes.io/hostname"
_ZONE = "topology.kubernetes.io/zone"
_KUBELET_MAX_PODS = "110"


def register(inventory: Inventory) -> None:
    check_count(len(inventory["Node"]))
    for node in inventory.all("Node"):
        allocatable = node.status.get("allocatable") or node.status.get("capacity") or {}
        labels = node.labels
        if not node.stored:
            if not allocatable:
                inventory.note(f"{node.origin}: has no status.allocatable or status.capacity")
            pods = node.status.get("capacity", {}).get("pods", _KUBELET_MAX_PODS)
            allocatable = {"pods": pods} | allocatable
            labels = _kubelet_labels(node) | labels
        inventory.put(
            node.updated(metadata={"labels": labels}, status={"allocatable": allocatable})
        )
    if (newest := kubelets_version(inventory).minor) > (rules := inventory.version.minor):
        inventory.note(f"nodes run Kubernetes 1.{newest}, and these are the rules of 1.{rules}")


def kubelets_version(inventory: Inventory) -> ServerVersion:
    """The inventory's version, raised to its nodes': no kubelet is newer than its control plane."""
    newest = inventory.version.minor
    for node in inventory.all("Node"):
        with suppress(ModelError):
            kubelet = dig(node.status, "nodeInfo", "kubeletVersion") or ""
            newest = max(newest, ServerVersion.parse(kubelet).minor)
    return ServerVersion.of(newest)


def _kubelet_labels(node: Manifest) -> dict[str, str]:
    labels = {HOSTNAME: node.name}
    for name, field, usual in (
        ("os", "operatingSystem", "linux"),
        ("arch", "architecture", "amd64"),
    ):
        keys = (f"kubernetes.io/{name}", f"beta.kubernetes.io/{name}")
        stated = [node.labels.get(key) for key in keys] + [dig(node.status, "nodeInfo", field)]
        labels |= dict.fromkeys(keys, next(filter(None, stated), usual))
    return labels


def check_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise InputError(f"{nodes:,} nodes are more than the limit of {MAX_NODES:,}")


def models(inventory: Inventory, written: str) -> list[str]:
    """Which of the nodes that a flag selects are copied: the first in each zone."""
    by_zone: dict[str | None, str] = {}
    for name in select(inventory, written):
        by_zone.setdefault(inventory["Node"][name].labels.get(_ZONE), name)
    return list(by_zone.values())


def add(inventory: Inventory, wanted: Mapping[str, int]) -> Iterator[Manifest]:
    """Add so many nodes for each selection, its models taking turns, and yield their pods."""
    check_count(len(inventory["Node"]) + sum(wanted.values()))
    shares: Counter[str] = Counter()
    for written, copies in wanted.items():
        shares.update(islice(cycle(models(inventory, written)), copies))
    for like, copies in shares.items():
        yield from _copy(inventory, like, copies)


def _copy(inventory: Inventory, like: str, copies: int) -> Iterator[Manifest]:
    """Add fresh copies of a node, and yield the pods that each would start with.

    Those are its static pods, and the pods of DaemonSets that the input does not define.
    """
    model, limits = inventory["Node"][like], inventory["CSINode"].get(like)
    residents = [
        pod
        for pod in inventory.all("Pod")
        if pod.spec.get("nodeName") == like
        and is_tied_to_node(pod)
        and not _has_daemon_set(pod, inventory)
    ]
    # A new node is healthy, uncordoned and has pulled no images, whatever its model's state.
    taints = [t for t in model.spec.get("taints", ()) if not _is_passing(t["key"])]
    status = {f: model.status[f] for f in ("allocatable", "declaredFeatures") if f in model.status}
    fresh = {"spec": {"taints": taints}, "status": status}
    names = (f"{like}-new-{number}" for number in count(1))
    for name in islice((name for name in names if name not in inventory["Node"]), copies):
        inventory.copied_from[name] = like
        metadata = {"name": name, "labels": model.labels | {HOSTNAME: name}}
        inventory.put(model.with_body({"metadata": metadata, **fresh}))
        if limits:
            inventory.put(limits.with_body({"metadata": {"name": name}, "spec": limits.spec}))
        for pod in residents:
            body = {"metadata": _renamed(pod.metadata, f"{pod.name}-{name}"), "spec": pod.spec}
            yield pod.with_body(merged(body, spec={"nodeName": name}))


def healthy(node: Manifest) -> Json:
    """A registered node as another API server would take it, whatever state a dump found it in."""
    taints = [t for t in node.spec.get("taints", ()) if not _is_passing(t["key"])]
    allocatable = node.status["allocatable"]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": node.name, "labels": node.labels},
        "spec": {"taints": taints},
        "status": {
            "capacity": allocatable | node.status.get("capacity", {}),
            "allocatable": allocatable,
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
        },
    }


def is_tied_to_node(pod: Manifest) -> bool:
    return (owner := pod.controller) is not None and owner[0] in ("DaemonSet", "Node")


def pinned_node(pod: Manifest) -> str:
    """The node that a DaemonSet made this pod for."""
    if not is_tied_to_node(pod):
        return ""
    affinity = (pod.spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    for term in required.get("nodeSelectorTerms", ()):
        for field in term.get("matchFields", ()):
            return str(field["values"][0])
    return ""


def _has_daemon_set(pod: Manifest, inventory: Inventory) -> bool:
    kind, name = pod.controller or ("", "")
    return kind == "DaemonSet" and f"{pod.namespace}/{name}" in inventory[kind]


def _is_passing(taint: str) -> bool:
    return taint.startswith("node.kubernetes.io/") or taint.endswith("ClusterAutoscaler")


def _renamed(metadata: Json, name: str) -> Json:
    return metadata | {"name": name, "uid": f"{metadata['namespace']}/{name}"}
