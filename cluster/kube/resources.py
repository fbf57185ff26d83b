"""The kinds that a scheduler watches, and reading them once."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from typing import NamedTuple

from cluster.kube.client import ApiClient, ApiError, Object
from workers import model
from workers.model import ModelError, Record
from workers.outage import describe

_log = logging.getLogger("berth")
OPTIONAL_WAIT = 5.0  # how long an optional kind that does not answer holds up the others


class Resource(NamedTuple):
    """An `optional` kind may be absent, forbidden, broken or installed later.

    The `key` of a record that `parse` returns must be the object's `key_of`.
    """

    kind: str
    path: str
    field_selector: str = ""
    optional: bool = False
    parse: Callable[[Object], Record] | None = None  # by default, the model's parser for the kind

    @property
    def query(self) -> dict[str, str]:
        return {"fieldSelector": self.field_selector} if self.field_selector else {}

    def record_of(self, obj: Object) -> Record | None:
        """None for an object that cannot be read, so that it does not stop the others."""
        try:
            return self.parse(obj) if self.parse else model.parse(self.kind, obj)
        except Exception as error:  # the parser may be a plugin's
            unforeseen = not isinstance(error, ModelError)
            _log.error("Ignoring %s %s: %s", self.kind, key_of(obj), error, exc_info=unforeseen)
            return None

    def absent(self, error: ApiError) -> bool:
        """Whether a list that failed like this counts as an empty one."""
        return self.optional and error.status in (403, 404)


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
    """`Resource.record_of`, for a kind that the model parses."""
    return Resource(kind, path="").record_of(obj)


async def list_all(
    client: ApiClient, resources: Iterable[Resource] = RESOURCES
) -> AsyncIterator[tuple[str, Object]]:
    """Every object that affects scheduling, with its kind."""
    for resource in resources:
        if resource.optional:
            for obj in await _list_optional(client, resource):
                yield resource.kind, obj
            continue
        async for page in client.pages(resource.path, resource.query):
            for obj in page["items"] or ():
                yield resource.kind, obj


async def _list_optional(client: ApiClient, resource: Resource) -> list[Object]:
    """All of the kind's objects, or none. Each page has `OPTIONAL_WAIT` to arrive."""
    objects: list[Object] = []
    try:
        async with asyncio.timeout(OPTIONAL_WAIT) as deadline:
            async for page in client.pages(resource.path, resource.query):
                objects += page["items"] or ()
                deadline.reschedule(asyncio.get_running_loop().time() + OPTIONAL_WAIT)
    except TimeoutError:
        _log.warning("Going on without any %s: no answer in time", resource.kind)
    except ApiError as error:
        level = logging.INFO if resource.absent(error) else logging.WARNING
        _log.log(level, "Going on without any %s: %s", resource.kind, describe(error))
    else:
        return objects
    return []
