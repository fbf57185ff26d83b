"""What becomes of pods when their nodes are removed, or fail."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from cluster.explain.section import some
from cluster.simulate import nodes
from cluster.simulate.objects import Inventory, Manifest

UNREACHABLE = "node.kubernetes.io/unreachable"
_EVICTED_AT = "1970-01-01T00:00:00Z"  # any time will do

_NOT_EVICTED = "tolerate an unreachable node for ever, so they stay on it, down"
_NEEDS_DELETING = "are placed here, but their controller waits until you delete them or their node"
_NEEDS_CREATING = "are placed here, but have no controller: you would have to create them again"


def remove(inventory: Inventory, gone: Collection[str]) -> None:
    """The nodes are deleted. Their pods need a new node, except those that belong to the node."""
    for name in gone:
        del inventory["Node"][name]
    for attachment in inventory.all("VolumeAttachment"):
        if attachment.spec.get("nodeName") in gone:
            inventory.remove(attachment)
    for pod in inventory.all("Pod"):
        if (pod.spec.get("nodeName") or nodes.pinned_node(pod)) not in gone:
            continue
        if nodes.is_tied_to_node(pod) or pod.terminating:
            inventory.remove(pod)
        else:
            inventory.put(_replacement(pod))


def fail(inventory: Inventory, failed: Collection[str]) -> None:
    """The nodes stop answering, and the node lifecycle controller taints them and evicts pods.

    The nodes stay, and so still count as spread domains. With no kubelet to end it, an evicted
    pod stays too, terminating, and anti-affinity still sees it.
    """
    for name in failed:
        node = inventory["Node"][name]
        taints = [taint for taint in node.spec.get("taints", ()) if taint["key"] != UNREACHABLE]
        taints += [{"key": UNREACHABLE, "effect": effect} for effect in ("NoSchedule", "NoExecute")]
        inventory.put(node.updated(spec={"taints": taints}))

    caveats = defaultdict(list)
    for pod in inventory.all("Pod"):
        if pod.spec.get("nodeName") not in failed or pod.terminating or nodes.is_tied_to_node(pod):
            continue
        if _is_never_evicted(pod):
            caveats[_NOT_EVICTED].append(pod.key)
            continue
        inventory.put(_replacement(pod))
        if pod.controller is None:
            caveats[_NEEDS_CREATING].append(pod.key)
        elif _is_replaced_only_once_gone(pod, inventory):
            caveats[_NEEDS_DELETING].append(pod.key)
        else:
            evicted = {"name": f"{pod.name}.evicted", "uid": f"{pod.key}.evicted"}
            evicted["deletionTimestamp"] = _EVICTED_AT
            inventory.put(pod.updated(metadata=evicted))
    for caveat, keys in caveats.items():
        inventory.note(f"pods that {caveat}: {some(keys)}")


def _replacement(pod: Manifest) -> Manifest:
    body = {"metadata": pod.metadata, "spec": pod.spec | {"nodeName": ""}}
    return replace(pod, body=body, moved_from=pod.spec["nodeName"])


def _is_never_evicted(pod: Manifest) -> bool:
    """The taint manager goes by the first toleration that matches."""
    for toleration in pod.spec.get("tolerations", ()):
        key, effect = toleration.get("key", ""), toleration.get("effect", "")
        if key in ("", UNREACHABLE) and effect in ("", "NoExecute") and not toleration.get("value"):
            return "tolerationSeconds" not in toleration
    return False


def _is_replaced_only_once_gone(pod: Manifest, inventory: Inventory) -> bool:
    kind, name = pod.controller or ("", "")
    if kind == "Job" and (job := inventory["Job"].get(f"{pod.namespace}/{name}")):
        return job.spec.get("podReplacementPolicy") == "Failed" or "podFailurePolicy" in job.spec
    return kind == "StatefulSet"
