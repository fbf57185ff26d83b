"""Nodes as a kubelet would register them, and adding and removing them for capacity planning."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import count, islice

from cluster.simulate.objects import Inventory, Json, Manifest, merged
from workers.config.errors import InputError, nearest, quote

MAX_NODES = 20_000
HOSTNAME = "kubernetes.io/hostname"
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
            labels = {HOSTNAME: node.name} | labels
        inventory.put(
            node.updated(metadata={"labels": labels}, status={"allocatable": allocatable})
        )


def check_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise InputError(f"{nodes:,} nodes are more than the limit of {MAX_NODES:,}")


def add(inventory: Inventory, like: str, copies: int) -> Iterator[Manifest]:
    """Add fresh copies of a node, and yield the pods that each would start with.

    Those are its static pods, and the pods of DaemonSets that the input does not define.
    """
    if like not in inventory["Node"]:
        raise _no_such_node(like, inventory)
    check_count(len(inventory["Node"]) + copies)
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
    fresh = {"spec": {"taints": taints}, "status": {"allocatable": model.status["allocatable"]}}
    names = (f"{like}-new-{number}" for number in count(1))
    for name in islice((name for name in names if name not in inventory["Node"]), copies):
        metadata = {"name": name, "labels": model.labels | {HOSTNAME: name}}
        inventory.put(model.with_body({"metadata": metadata, **fresh}))
        if limits:
            inventory.put(limits.with_body({"metadata": {"name": name}, "spec": limits.spec}))
        for pod in residents:
            body = {"metadata": _renamed(pod.metadata, f"{pod.name}-{name}"), "spec": pod.spec}
            yield pod.with_body(merged(body, spec={"nodeName": name}))


def remove(inventory: Inventory, patterns: Iterable[str]) -> None:
    """Take nodes away. Their pods need a new node, except those that belong to the node."""
    gone: set[str] = set()
    for pattern in patterns:
        if not (matching := [name for name in inventory["Node"] if fnmatchcase(name, pattern)]):
            raise _no_such_node(pattern, inventory)
        gone.update(matching)
    for name in gone:
        del inventory["Node"][name]
    for attachment in inventory.all("VolumeAttachment"):
        if attachment.spec.get("nodeName") in gone:
            inventory.remove(attachment)
    for pod in inventory.all("Pod"):
        if (node := pod.spec.get("nodeName") or pinned_node(pod)) not in gone:
            continue
        if is_tied_to_node(pod) or pod.metadata.get("deletionTimestamp"):
            inventory.remove(pod)
        else:
            body = {"metadata": pod.metadata, "spec": pod.spec | {"nodeName": ""}}
            inventory.put(replace(pod, body=body, moved_from=node))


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


def _no_such_node(name: str, inventory: Inventory) -> InputError:
    match = nearest(name, inventory["Node"])
    return InputError(
        f"no node matches {quote(name)}" + (f'; did you mean "{match}"?' if match else "")
    )
