"""Puts a generated cluster on a real API server, and reads back what the server made of it."""

from copy import deepcopy

from cluster.lab.sandbox.api import in_parallel
from tests.reference.objects import Cluster, dig, name, namespace, terminating

GATE = [{"name": "example.com/not-yet"}]
STATUS_IS_DROPPED = ("Pod", "PersistentVolume", "PersistentVolumeClaim", "PodDisruptionBudget")
NEEDED_BY_ADMISSION = ("Namespace", "PriorityClass", "RuntimeClass")


def upload(api, objects):
    """Create the objects, pending pods behind a scheduling gate. Returns the stored ones."""
    uids, stored = {}, []

    def stage(obj):
        return 0 if obj["kind"] in NEEDED_BY_ADMISSION else 1 if obj["kind"] == "Pod" else 2

    # Pods come before claims, which name a pod's UID as their owner.
    for current in range(3):
        some = [obj for obj in objects if stage(obj) == current]
        stored += in_parallel(lambda obj: _create(api, obj, uids), some)
    return Cluster(stored)


def _create(api, original, uids):
    obj, kind = deepcopy(original), original["kind"]
    for assigned in ("uid", "resourceVersion", "creationTimestamp", "deletionTimestamp"):
        obj["metadata"].pop(assigned, None)
    for owner in dig(obj, "metadata.ownerReferences", []):
        owner["uid"] = uids.get(owner["uid"], owner["uid"])
    if kind == "Pod" and "nodeName" not in obj["spec"]:
        obj["spec"]["schedulingGates"] = GATE
    stored = api.create(obj, fieldValidation="Strict")
    uids[original["metadata"]["uid"]] = stored["metadata"]["uid"]
    if kind in STATUS_IS_DROPPED:
        stored = api.patch(kind, name(obj), {"status": obj["status"]}, namespace(obj), "status")
    if terminating(original):
        api.delete(kind, name(obj), namespace(obj), grace=None)  # no kubelet will finish it
        stored = api.get(kind, name(obj), namespace(obj))
    return stored
