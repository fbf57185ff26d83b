"""Builders of storage objects for the end-to-end cases."""

from tests.reference.volumes import BIND_COMPLETED

DRIVER = "disk.example.com"


def _storage_object(kind, name, **fields):
    return {"apiVersion": "storage.k8s.io/v1", "kind": kind, "metadata": {"name": name}, **fields}


def storage_class(name="late", provisioner=DRIVER):
    mode = "WaitForFirstConsumer"
    return _storage_object("StorageClass", name, provisioner=provisioner, volumeBindingMode=mode)


def csi_node(node, count):
    driver = {"name": DRIVER, "nodeID": node, "allocatable": {"count": count}}
    return _storage_object("CSINode", node, spec={"drivers": [driver]})


def csi_driver():
    return _storage_object("CSIDriver", DRIVER, spec={"storageCapacity": True})


def capacity(size):
    fields = {"storageClassName": "late", "nodeTopology": {}, "capacity": size}
    return _storage_object("CSIStorageCapacity", "pool", **fields)


def attachment(volume, node):
    spec = {"attacher": DRIVER, "nodeName": node, "source": {"persistentVolumeName": volume}}
    return _storage_object("VolumeAttachment", volume, spec=spec)


def volume(name, node=None, labels=None):
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "late",
        "csi": {"driver": DRIVER, "volumeHandle": name},
    }
    if node:
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name, "labels": labels},
        "spec": spec,
        "status": {"phase": "Available"},
    }


def claim(name, mode="ReadWriteOnce"):
    resources = {"requests": {"storage": "1Gi"}}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name},
        "spec": {"accessModes": [mode], "resources": resources, "storageClassName": "late"},
    }


def bound_pair(name, mode="ReadWriteOnce", **volume_fields):
    """A volume and a claim, both of this name and bound to each other."""
    backing, made = volume(name, **volume_fields), claim(name, mode)
    backing["spec"]["claimRef"] = {"namespace": "default", "name": name}
    made["metadata"]["annotations"] = {BIND_COMPLETED: "yes"}
    made["spec"]["volumeName"] = name
    return [thing | {"status": {"phase": "Bound"}} for thing in (backing, made)]


def complete_binding(api, claim_name, volume_name):
    """Do the PersistentVolume controller's part."""
    done = {
        "metadata": {"annotations": {BIND_COMPLETED: "yes"}},
        "spec": {"volumeName": volume_name},
    }
    api.patch("PersistentVolumeClaim", claim_name, done)


def mounts(*claims):
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
