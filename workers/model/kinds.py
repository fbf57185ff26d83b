"""The kinds of API object that a scheduler watches."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from workers.model import claims, devices, groups, storage
from workers.model.base import Record
from workers.model.node import NodeShape
from workers.model.pod import PodShape


class Readable(Protocol):
    def read(self) -> Record: ...


class Kind(NamedTuple):
    name: str
    """The `kind` of its records."""
    path: str
    """Of its collection across all namespaces."""
    shape: type[Readable]
    optional: bool = False
    """If the server does not serve it, or never lets it be listed, there are no such objects."""
    field_selector: str = ""
    only_with: tuple[str, ...] = ()
    """It is not watched until one of these kinds is served, or a gang of this format is seen."""

    @property
    def plural(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def query(self) -> dict[str, str]:
        return {"fieldSelector": self.field_selector} if self.field_selector else {}

    def path_of(self, record: Record) -> str:
        scope = f"/namespaces/{record.namespace}" if record.namespace else ""
        return f"{self.path.rpartition('/')[0]}{scope}/{self.plural}/{record.name}"


_CORE, _APPS, _STORAGE = "/api/v1", "/apis/apps/v1", "/apis/storage.k8s.io/v1"
_RESOURCE = "/apis/resource.k8s.io/v1"
# A finished pod holds no room, and leaves this selector as a deletion.
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"

_TABLE = (
    Kind("Node", f"{_CORE}/nodes", NodeShape),
    Kind("Namespace", f"{_CORE}/namespaces", groups.NamespaceShape),
    Kind("Service", f"{_CORE}/services", groups.ServiceShape),
    Kind(
        "ReplicationController",
        f"{_CORE}/replicationcontrollers",
        groups.ReplicationControllerShape,
    ),
    Kind("ReplicaSet", f"{_APPS}/replicasets", groups.ReplicaSetShape),
    Kind("StatefulSet", f"{_APPS}/statefulsets", groups.StatefulSetShape),
    Kind(
        "PodDisruptionBudget",
        "/apis/policy/v1/poddisruptionbudgets",
        groups.PodDisruptionBudgetShape,
    ),
    Kind("PersistentVolume", f"{_CORE}/persistentvolumes", storage.PersistentVolumeShape),
    Kind(
        "PersistentVolumeClaim",
        f"{_CORE}/persistentvolumeclaims",
        storage.PersistentVolumeClaimShape,
    ),
    Kind("StorageClass", f"{_STORAGE}/storageclasses", storage.StorageClassShape),
    Kind("CSINode", f"{_STORAGE}/csinodes", storage.CSINodeShape),
    Kind("CSIDriver", f"{_STORAGE}/csidrivers", storage.CSIDriverShape),
    Kind("CSIStorageCapacity", f"{_STORAGE}/csistoragecapacities", storage.CSIStorageCapacityShape),
    Kind("VolumeAttachment", f"{_STORAGE}/volumeattachments", storage.VolumeAttachmentShape),
    Kind("Pod", f"{_CORE}/pods", PodShape, field_selector=_UNFINISHED),
)
KINDS: Mapping[str, Kind] = {kind.name: kind for kind in _TABLE}
"""The built-in kinds by name. Plugins say which of them they need, and may bring more."""

DEVICE_KINDS: Mapping[str, Kind] = {
    name: Kind(name, f"{_RESOURCE}/{plural}", shape, optional=True)
    for name, plural, shape in (
        ("DeviceClass", "deviceclasses", devices.DeviceClassShape),
        ("DeviceTaintRule", "devicetaintrules", devices.DeviceTaintRuleShape),
        ("ResourceSlice", "resourceslices", devices.ResourceSliceShape),
        ("ResourceClaim", "resourceclaims", claims.ResourceClaimShape),
    )
}
"""Apart from the others, since a server may lack them."""


def kinds_named(*names: str) -> tuple[Kind, ...]:
    return tuple(KINDS[name] for name in names)
