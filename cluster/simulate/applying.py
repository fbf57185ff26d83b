"""What `kubectl apply` makes of an object that is already there."""

from dataclasses import replace

from cluster.simulate.objects import Inventory, Json, Manifest
from cluster.simulate.operators.kinds import OPERATOR_KINDS

# The cluster itself changes the specs of the other kinds, so there a difference is no edit.
_EDITED_BY_USERS = (
    "Deployment", "ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet",
    "Job", "CronJob", "PodDisruptionBudget", *OPERATOR_KINDS,
)  # fmt: skip


def applied(earlier: Manifest, later: Manifest, inventory: Inventory) -> Manifest:
    """`later`, with the parts of `earlier` that the cluster filled in."""
    if not earlier.stored:
        inventory.note(f"{later.origin}: defined twice; the later one is used")
    original = earlier if earlier.stored else earlier.applied_over
    if original is None:
        return later
    if later.stored:
        if later.kind not in _EDITED_BY_USERS or later.spec == original.spec:
            return later
        later = _as_written(later)

    kept: Json = {"status": earlier.status | later.status}
    if later.kind == "PodDisruptionBudget":
        kept = {}  # its status follows from the new spec
    elif later.kind in ("PersistentVolume", "PersistentVolumeClaim"):
        kept["spec"] = earlier.spec | later.spec
    elif later.kind == "Pod" and earlier.spec.get("nodeName"):
        inventory.note(f"{later.origin}: replaces the running pod of that name")
        return later
    elif "replicas" in earlier.spec:  # left out of a manifest when an autoscaler sets it
        kept["spec"] = {"replicas": earlier.spec["replicas"]} | later.spec
    metadata = {
        "labels": earlier.labels | later.labels,
        "annotations": earlier.annotations | later.annotations,
    }
    if uid := earlier.metadata.get("uid"):
        metadata["uid"] = uid
    later = later.with_body(later.body | kept).updated(metadata=metadata)
    return replace(later, applied_over=original)


def _as_written(exported: Manifest) -> Manifest:
    """An object that was exported and edited, without what marks it as the cluster's."""
    marks = ("resourceVersion", "creationTimestamp")
    metadata = {field: value for field, value in exported.metadata.items() if field not in marks}
    return exported.with_body(exported.body | {"metadata": metadata, "status": {}})
