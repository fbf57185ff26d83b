"""What becomes of pods when their nodes are removed, or fail."""

from collections.abc import Collection
from dataclasses import replace

from cluster.simulate import nodes
from cluster.simulate.objects import Inventory, Manifest, dig

UNREACHABLE = "node.kubernetes.io/unreachable"
_EVICTED_AT = "1970-01-01T00:00:00Z"  # any time will do

_NOT_EVICTED = "it tolerates an unreachable node for ever, so it stays on it"
_NEEDS_DELETING = "its controller waits until you delete it or its node"
_MAY_NEED_DELETING = "its {} is not simulated, and may wait until you delete it or its node"
_NEEDS_CREATING = "it has no controller, so you would have to create it again"
_NEEDS_DETACHING = "its volume stays attached to the failed node until you delete it or that node"
_REPLACE_TERMINATING_PODS = ("ReplicaSet", "ReplicationController", "Job")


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
            if pod.controller is None:
                inventory.down[pod.key] = _NEEDS_CREATING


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

    stuck = _claims_attached_to(failed, inventory)
    for pod in inventory.all("Pod"):
        if pod.spec.get("nodeName") not in failed or pod.terminating or nodes.is_tied_to_node(pod):
            continue
        if _is_never_evicted(pod):
            inventory.down[pod.key] = _NOT_EVICTED
            continue
        inventory.put(_replacement(pod))
        if reason := _why_not_replaced(pod, inventory):
            inventory.down[pod.key] = reason
            continue
        evicted = {"name": f"{pod.name}.evicted", "uid": f"{pod.key}.evicted"}
        evicted["deletionTimestamp"] = _EVICTED_AT
        inventory.put(pod.updated(metadata=evicted))
        claims = (dig(v, "persistentVolumeClaim", "claimName") for v in pod.spec.get("volumes", ()))
        if any((pod.namespace, claim) in stuck for claim in claims):
            inventory.down[pod.key] = _NEEDS_DETACHING


def _claims_attached_to(failed: Collection[str], inventory: Inventory) -> set[tuple[str, str]]:
    """Those whose volume can be attached to no second node."""
    attached = {
        dig(attachment.spec, "source", "persistentVolumeName")
        for attachment in inventory.all("VolumeAttachment")
        if attachment.spec.get("nodeName") in failed
    }
    exclusive = {
        volume.name
        for volume in inventory.all("PersistentVolume")
        if volume.name in attached
        and {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(volume.spec.get("accessModes", ()))
    }
    return {
        (claim.namespace, claim.name)
        for claim in inventory.all("PersistentVolumeClaim")
        if claim.spec.get("volumeName") in exclusive
    }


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


def _why_not_replaced(pod: Manifest, inventory: Inventory) -> str | None:
    """None if its controller makes another as soon as the pod is terminating."""
    if pod.controller is None:
        return _NEEDS_CREATING
    kind, name = pod.controller
    if kind == "Job" and (job := inventory["Job"].get(f"{pod.namespace}/{name}")):
        waits = job.spec.get("podReplacementPolicy") == "Failed" or "podFailurePolicy" in job.spec
        return _NEEDS_DELETING if waits else None
    if kind == "StatefulSet":
        return _NEEDS_DELETING
    return None if kind in _REPLACE_TERMINATING_PODS else _MAY_NEED_DELETING.format(kind)
