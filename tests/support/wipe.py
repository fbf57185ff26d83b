"""Returns a shared sandbox to its empty state, in a small fraction of the time of a restart."""

from cluster.lab.sandbox.api import ApiError, in_parallel
from cluster.lab.sandbox.gangs import ELASTIC_QUOTA, POD_GROUP
from cluster.lab.sandbox.queues import POD_GROUP as VOLCANO_POD_GROUP
from cluster.lab.sandbox.queues import QUEUE

NAMESPACED = (
    "Deployment",
    "ReplicaSet",
    "StatefulSet",
    "ReplicationController",
    "Pod",
    POD_GROUP,
    VOLCANO_POD_GROUP,
    ELASTIC_QUOTA,
    "Service",
    "PodDisruptionBudget",
    "PersistentVolumeClaim",
    "CSIStorageCapacity",
    "ResourceClaim",
    "ResourceClaimTemplate",
    "Lease",
    "Event",
)
CLUSTER_WIDE = (
    "Node",
    QUEUE,
    "PersistentVolume",
    "StorageClass",
    "CSINode",
    "CSIDriver",
    "VolumeAttachment",
    "PriorityClass",
    "RuntimeClass",
    "ResourceSlice",
    "DeviceClass",
    "DeviceTaintRule",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingAdmissionPolicy",
    "Namespace",
)
# Served only by some versions of Kubernetes, or only with `device_gates`.
OPTIONAL = (
    "ResourceClaim",
    "ResourceClaimTemplate",
    "ResourceSlice",
    "DeviceClass",
    "DeviceTaintRule",
)
BUILT_IN = {
    "Service": ("kubernetes",),
    "Lease": ("apiserver-",),
    "PriorityClass": ("system-",),
    "Namespace": ("default", "kube-"),
}


def wipe(sandbox):
    sandbox.stop_schedulers()
    plane = sandbox.control_plane
    plane.apiserver.thaw()
    if not plane.apiserver.alive:
        sandbox.restart_apiserver()
    for kind in NAMESPACED + CLUSTER_WIDE:
        if kind not in OPTIONAL or serves(sandbox.api, kind):
            remove_all(sandbox.api, kind)
    servers = sandbox.redis_servers
    servers.master.thaw()
    if not servers.master.alive:
        servers.restart()
    servers.client().flushall()


def serves(api, kind):
    try:
        return bool(api.path(kind))
    except ApiError:
        return False


def remove_all(api, kind):
    def remove(obj):
        name, namespace = obj["metadata"]["name"], obj["metadata"].get("namespace")
        if name.startswith(BUILT_IN.get(kind, ())):
            return
        if obj["metadata"].get("finalizers") and kind == "ResourceClaim":
            api.edit(kind, name, lambda claim: claim["metadata"].pop("finalizers", None), namespace)
        elif obj["metadata"].get("finalizers"):
            api.patch(kind, name, {"metadata": {"finalizers": None}}, namespace)
        # Orphaning, a ReplicationController's default, would wait for the garbage collector.
        options = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
        if not obj["metadata"].get("finalizers") or api.find(kind, name, namespace):
            api.request("DELETE", api.path(kind, name, namespace), options)
        if kind == "Namespace":  # no controller is there to do it
            api.replace(api.get(kind, name) | {"spec": {"finalizers": []}}, "finalize")

    in_parallel(remove, api.list(kind))
