"""A simulated CSI driver: disks that are made at once, of which a node can attach only one."""

from functools import partial

from cluster.lab.sandbox.api import Api, Object
from cluster.lab.sandbox.follower import Follower

DRIVER = "disk.example.com"
_CLASS = "disk"
_SIZE = {"storage": "1Gi"}
_SELECTED_NODE = "volume.kubernetes.io/selected-node"
_BIND_COMPLETED = "pv.kubernetes.io/bind-completed"


def installation(nodes: list[Object]) -> list[Object]:
    """The driver's StorageClass, and its attach limit on each of the nodes."""
    storage_class = {
        "kind": "StorageClass",
        "metadata": {"name": _CLASS},
        "provisioner": DRIVER,
        "volumeBindingMode": "WaitForFirstConsumer",
    }
    return [storage_class, *(_csi_node(node["metadata"]["name"]) for node in nodes)]


def _csi_node(name: str) -> Object:
    driver = {"name": DRIVER, "nodeID": name, "allocatable": {"count": 1}}
    return {"kind": "CSINode", "metadata": {"name": name}, "spec": {"drivers": [driver]}}


def claim(name: str) -> Object:
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": _SIZE},
        "storageClassName": _CLASS,
    }
    return {"kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def delete_claim(api: Api, name: str) -> None:
    api.delete("PersistentVolumeClaim", name)
    api.delete("PersistentVolume", name)


def follow_claims(api: Api) -> Follower:
    """Does the part of the provisioner, and that of the PersistentVolume controller."""
    return Follower(api, "PersistentVolumeClaim", partial(_provision, api))


def _provision(api: Api, claim: Object) -> None:
    metadata = claim["metadata"]
    if _SELECTED_NODE not in metadata.get("annotations", {}) or "volumeName" in claim["spec"]:
        return
    name = metadata["name"]
    if not api.find("PersistentVolumeClaim", name):
        return
    spec = {
        "accessModes": claim["spec"]["accessModes"],
        "capacity": _SIZE,
        "storageClassName": _CLASS,
        "csi": {"driver": DRIVER, "volumeHandle": name},
        "claimRef": {"namespace": metadata["namespace"], "name": name, "uid": metadata["uid"]},
    }
    api.create_missing([{"kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}])
    bound = {"metadata": {"annotations": {_BIND_COMPLETED: "yes"}}, "spec": {"volumeName": name}}
    api.patch("PersistentVolumeClaim", name, bound)
