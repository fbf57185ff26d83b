"""The kinds that a scheduler watches, and reading them once."""

import logging
from collections.abc import AsyncIterator
from typing import NamedTuple

from cluster.kube.client import ApiClient, Object
from workers.model import ModelError, Record, parse

_log = logging.getLogger("berth")


class Resource(NamedTuple):
    kind: str
    path: str
    field_selector: str = ""

    @property
    def query(self) -> dict[str, str]:
        return {"fieldSelector": self.field_selector} if self.field_selector else {}


# A finished pod holds no room, and leaves this selector as a deletion.
PODS = Resource("Pod", "/api/v1/pods", "status.phase!=Succeeded,status.phase!=Failed")
RESOURCES = (
    Resource("Node", "/api/v1/nodes"),
    Resource("Namespace", "/api/v1/namespaces"),
    Resource("Service", "/api/v1/services"),
    Resource("ReplicationController", "/api/v1/replicationcontrollers"),
    Resource("PersistentVolume", "/api/v1/persistentvolumes"),
    Resource("PersistentVolumeClaim", "/api/v1/persistentvolumeclaims"),
    Resource("ReplicaSet", "/apis/apps/v1/replicasets"),
    Resource("StatefulSet", "/apis/apps/v1/statefulsets"),
    Resource("PodDisruptionBudget", "/apis/policy/v1/poddisruptionbudgets"),
    Resource("StorageClass", "/apis/storage.k8s.io/v1/storageclasses"),
    Resource("CSINode", "/apis/storage.k8s.io/v1/csinodes"),
    Resource("CSIDriver", "/apis/storage.k8s.io/v1/csidrivers"),
    Resource("CSIStorageCapacity", "/apis/storage.k8s.io/v1/csistoragecapacities"),
    Resource("VolumeAttachment", "/apis/storage.k8s.io/v1/volumeattachments"),
    PODS,
)


def key_of(obj: Object) -> str:
    metadata = obj["metadata"]
    namespace = metadata.get("namespace")
    return f"{namespace}/{metadata['name']}" if namespace else str(metadata["name"])


def record_of(kind: str, obj: Object) -> Record | None:
    """None for an object that cannot be read, so that it does not stop the others."""
    try:
        return parse(kind, obj)
    except ModelError as error:
        _log.error("Ignoring %s %s: %s", kind, key_of(obj), error)
        return None


async def list_all(client: ApiClient) -> AsyncIterator[tuple[str, Object]]:
    """Every object that affects scheduling, with its kind."""
    for resource in RESOURCES:
        async for page in client.pages(resource.path, resource.query):
            for obj in page["items"] or ():
                yield resource.kind, obj
