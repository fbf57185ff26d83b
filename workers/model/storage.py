"""Persistent volumes, claims, storage classes and the CSI objects."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import field

from workers.model.base import Labels, Metadata, Record, Shape, Value
from workers.model.quantity import Quantity, amount, units
from workers.model.requests import ResourcesShape
from workers.model.selectors import (
    EVERYTHING,
    NOTHING,
    NodeSelector,
    NodeSelectorShape,
    NodeTerm,
    Requirement,
    Selector,
    SelectorShape,
    read_selector,
)
from workers.model.sharing import share, share_labels
from workers.model.volumes import Attachable, InTreeShape

SELECTED_NODE = "volume.kubernetes.io/selected-node"
_BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"


class ClaimRef(Value, frozen=True):
    namespace: str = ""
    name: str = ""
    uid: str = ""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class PersistentVolume(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "PersistentVolume"
    labels: Labels
    capacity: int
    access_modes: frozenset[str]
    storage_class: str
    attributes_class: str
    volume_mode: str
    node_affinity: NodeSelector | None
    attachable: Attachable | None
    is_csi: bool
    claim_ref: ClaimRef | None
    phase: str
    terminating: bool

    def is_reserved_for(self, claim: "PersistentVolumeClaim") -> bool:
        ref = self.claim_ref
        return ref is not None and ref.key == claim.key and ref.uid in ("", claim.uid)


class PersistentVolumeClaim(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "PersistentVolumeClaim"
    request: int
    access_modes: frozenset[str]
    storage_class: str
    attributes_class: str
    volume_mode: str
    selector: Selector
    volume_name: str
    bound: bool
    """It names a volume, and the volume controller has completed the binding."""
    selected_node: str
    controller_uid: str
    phase: str
    terminating: bool


class StorageClass(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "StorageClass"
    provisioner: str
    waits_for_consumer: bool
    allowed_topologies: NodeSelector | None


class CSINode(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "CSINode"
    limits: Mapping[str, int]
    drivers: frozenset[str] = frozenset()


class CSIDriver(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "CSIDriver"
    tracks_capacity: bool
    must_be_installed: bool = False
    """Its volumes' pods may go only to nodes whose CSINode lists it."""


class CSIStorageCapacity(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "CSIStorageCapacity"
    storage_class: str
    topology: Selector
    largest_volume: int | None
    free: int = 0


class VolumeAttachment(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "VolumeAttachment"
    node_name: str
    attacher: str
    volume_name: str


def _bytes(quantity: Quantity, path: str, *, validated: bool = True) -> int:
    return units("storage", amount(quantity, path, validated=validated))


class _Phase(Shape):
    phase: str = ""


class _CSISource(Shape):
    driver: str = ""
    volume_handle: str = ""


class _VolumeAffinity(Shape):
    required: NodeSelectorShape | None = None


class _VolumeSpec(InTreeShape):
    capacity: dict[str, Quantity] = field(default_factory=dict)
    access_modes: frozenset[str] = frozenset()
    storage_class_name: str = ""
    volume_attributes_class_name: str = ""
    volume_mode: str = "Filesystem"
    node_affinity: _VolumeAffinity = field(default_factory=_VolumeAffinity)
    csi: _CSISource | None = None
    claim_ref: ClaimRef | None = None


class PersistentVolumeShape(Shape):
    metadata: Metadata
    spec: _VolumeSpec = field(default_factory=_VolumeSpec)
    status: _Phase = field(default_factory=_Phase)

    def read(self) -> PersistentVolume:
        meta, spec = self.metadata, self.spec
        required, csi = spec.node_affinity.required, spec.csi
        return PersistentVolume(
            **meta.identity(namespaced=False),
            labels=share_labels(meta.labels),
            capacity=_bytes(spec.capacity.get("storage", 0), "spec.capacity.storage"),
            access_modes=share(spec.access_modes),
            storage_class=share(meta.annotations.get(_BETA_CLASS, spec.storage_class_name)),
            attributes_class=spec.volume_attributes_class_name,
            volume_mode=share(spec.volume_mode),
            node_affinity=required.read("spec.nodeAffinity.required") if required else None,
            attachable=Attachable(share(csi.driver), csi.volume_handle) if csi else spec.migrated(),
            is_csi=csi is not None,
            claim_ref=spec.claim_ref,
            phase=share(self.status.phase),
            terminating=bool(meta.deletion_timestamp),
        )


class _ClaimSpec(Shape):
    resources: ResourcesShape = field(default_factory=ResourcesShape)
    access_modes: frozenset[str] = frozenset()
    storage_class_name: str = ""
    volume_attributes_class_name: str = ""
    volume_mode: str = "Filesystem"
    selector: SelectorShape | None = None
    volume_name: str = ""


class PersistentVolumeClaimShape(Shape):
    metadata: Metadata
    spec: _ClaimSpec = field(default_factory=_ClaimSpec)
    status: _Phase = field(default_factory=_Phase)

    def read(self) -> PersistentVolumeClaim:
        meta, spec = self.metadata, self.spec
        request = spec.resources.requests.get("storage", 0)
        controller = meta.controller()
        return PersistentVolumeClaim(
            **meta.identity(namespaced=True),
            request=_bytes(request, "spec.resources.requests.storage"),
            access_modes=share(spec.access_modes),
            storage_class=share(meta.annotations.get(_BETA_CLASS, spec.storage_class_name)),
            attributes_class=spec.volume_attributes_class_name,
            volume_mode=share(spec.volume_mode),
            selector=read_selector(spec.selector, "spec.selector") if spec.selector else EVERYTHING,
            volume_name=spec.volume_name,
            bound=bool(spec.volume_name) and _BIND_COMPLETED in meta.annotations,
            selected_node=meta.annotations.get(SELECTED_NODE, ""),
            controller_uid=controller.uid if controller else "",
            phase=share(self.status.phase),
            terminating=bool(meta.deletion_timestamp),
        )


class _TopologyRequirement(Shape):
    key: str = ""
    values: tuple[str, ...] = ()


class _TopologyTerm(Shape):
    match_label_expressions: tuple[_TopologyRequirement, ...] = ()

    def read(self) -> NodeTerm:
        required = [
            Requirement(e.key, "In", tuple(sorted(set(e.values))))
            for e in self.match_label_expressions
        ]
        return NodeTerm(Selector.of({}, required) if required else NOTHING)


class StorageClassShape(Shape):
    metadata: Metadata
    provisioner: str = ""
    volume_binding_mode: str = ""
    allowed_topologies: tuple[_TopologyTerm, ...] = ()

    def read(self) -> StorageClass:
        terms = tuple(term.read() for term in self.allowed_topologies)
        return StorageClass(
            **self.metadata.identity(namespaced=False),
            provisioner=self.provisioner,
            waits_for_consumer=self.volume_binding_mode == "WaitForFirstConsumer",
            allowed_topologies=NodeSelector(terms) if terms else None,
        )


class _Count(Shape):
    count: int | None = None


class _NodeDriver(Shape):
    name: str = ""
    allocatable: _Count = field(default_factory=_Count)


class _CSINodeSpec(Shape):
    drivers: tuple[_NodeDriver, ...] = ()


class CSINodeShape(Shape):
    metadata: Metadata
    spec: _CSINodeSpec = field(default_factory=_CSINodeSpec)

    def read(self) -> CSINode:
        counts = ((share(driver.name), driver.allocatable.count) for driver in self.spec.drivers)
        limits = {name: max(0, min(count, 2**31)) for name, count in counts if count is not None}
        drivers = share(frozenset(driver.name for driver in self.spec.drivers))
        return CSINode(**self.metadata.identity(namespaced=False), limits=limits, drivers=drivers)


class _DriverSpec(Shape):
    storage_capacity: bool = False
    prevent_pod_scheduling_if_missing: bool = False


class CSIDriverShape(Shape):
    metadata: Metadata
    spec: _DriverSpec = field(default_factory=_DriverSpec)

    def read(self) -> CSIDriver:
        return CSIDriver(
            **self.metadata.identity(namespaced=False),
            tracks_capacity=self.spec.storage_capacity,
            must_be_installed=self.spec.prevent_pod_scheduling_if_missing,
        )


class CSIStorageCapacityShape(Shape):
    metadata: Metadata
    storage_class_name: str = ""
    node_topology: SelectorShape | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None

    def read(self) -> CSIStorageCapacity:
        largest = free = None if self.capacity is None else _bytes(self.capacity, "capacity")
        if self.maximum_volume_size is not None:
            largest = _bytes(self.maximum_volume_size, "maximumVolumeSize", validated=False)
        return CSIStorageCapacity(
            **self.metadata.identity(namespaced=True),
            storage_class=self.storage_class_name,
            topology=read_selector(self.node_topology, "nodeTopology"),
            largest_volume=largest,
            free=free or 0,
        )


class _AttachmentSource(Shape):
    persistent_volume_name: str = ""


class _AttachmentSpec(Shape):
    attacher: str = ""
    node_name: str = ""
    source: _AttachmentSource = field(default_factory=_AttachmentSource)


class VolumeAttachmentShape(Shape):
    metadata: Metadata
    spec: _AttachmentSpec = field(default_factory=_AttachmentSpec)

    def read(self) -> VolumeAttachment:
        return VolumeAttachment(
            **self.metadata.identity(namespaced=False),
            node_name=share(self.spec.node_name),
            attacher=share(self.spec.attacher),
            volume_name=self.spec.source.persistent_volume_name,
        )
