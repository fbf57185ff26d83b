"""The volumes in a pod's spec, and the disks behind them."""

from collections.abc import Iterator, Sequence

from workers.model.base import Shape, Value

MIGRATED_DRIVERS = {
    "kubernetes.io/aws-ebs": "ebs.csi.aws.com",
    "kubernetes.io/gce-pd": "pd.csi.storage.gke.io",
    "kubernetes.io/azure-disk": "disk.csi.azure.com",
    "kubernetes.io/cinder": "cinder.csi.openstack.org",
    "kubernetes.io/portworx-volume": "pxd.portworx.com",
}
"""In-tree plugins whose volumes count against a CSI driver's attach limit."""


class Attachable(Value, frozen=True):
    """A volume that takes one of a node's slots for its driver."""

    driver: str
    handle: str


class Disk(Value, frozen=True):
    """An inline disk that two pods on one node cannot both write."""

    kind: str
    name: str
    read_only: bool
    monitors: tuple[str, ...] = ()

    def clashes(self, other: "Disk") -> bool:
        if (self.kind, self.name) != (other.kind, other.name):
            return False
        if self.kind == "rbd" and set(self.monitors).isdisjoint(other.monitors):
            return False
        return not (self.read_only and other.read_only)


class ClaimSource(Value, frozen=True):
    name: str
    """The claim's name, or for an ephemeral volume the volume's."""
    ephemeral: bool

    def name_for(self, pod_name: str) -> str:
        return f"{pod_name}-{self.name}" if self.ephemeral else self.name


class PodVolumes(Value, frozen=True):
    claims: tuple[ClaimSource, ...]
    disks: tuple[Disk, ...]
    attachables: tuple[Attachable, ...]


class _Source(Shape):
    """The fields of all the sources below; each kind uses a few."""

    claim_name: str = ""
    volumeID: str = ""
    pd_name: str = ""
    diskURI: str = ""
    iqn: str = ""
    pool: str = "rbd"
    image: str = ""
    monitors: tuple[str, ...] = ()
    read_only: bool = False


class InTreeShape(Shape):
    aws_elastic_block_store: _Source | None = None
    gce_persistent_disk: _Source | None = None
    azure_disk: _Source | None = None
    cinder: _Source | None = None
    portworx_volume: _Source | None = None

    def migrated(self) -> Attachable | None:
        if source := self.aws_elastic_block_store:
            plugin, handle = "aws-ebs", source.volumeID.rpartition("/")[2]
        elif source := self.gce_persistent_disk:
            plugin, handle = "gce-pd", source.pd_name
        elif source := self.azure_disk:
            plugin, handle = "azure-disk", source.diskURI
        elif source := self.cinder:
            plugin, handle = "cinder", source.volumeID
        elif source := self.portworx_volume:
            plugin, handle = "portworx-volume", source.volumeID
        else:
            return None
        return Attachable(MIGRATED_DRIVERS[f"kubernetes.io/{plugin}"], handle)


class _EphemeralShape(Shape):
    pass


class _ImageSource(Shape):
    reference: str = ""


class _LocalSource(Shape):
    medium: str = ""


class VolumeShape(InTreeShape):
    name: str = ""
    persistent_volume_claim: _Source | None = None
    ephemeral: _EphemeralShape | None = None
    iscsi: _Source | None = None
    rbd: _Source | None = None
    image: _ImageSource | None = None
    host_path: _LocalSource | None = None
    empty_dir: _LocalSource | None = None

    def is_local(self) -> bool:
        """Whether it keeps data on the node's disk. Scratch space in memory does not."""
        return bool(self.host_path or (self.empty_dir and not self.empty_dir.medium))

    def matters(self) -> bool:
        source = self.persistent_volume_claim or self.ephemeral or self.iscsi or self.rbd
        return bool(source or self.image or self.migrated())

    def disks(self) -> Iterator[Disk]:
        if source := self.aws_elastic_block_store:
            yield Disk("awsElasticBlockStore", source.volumeID, read_only=False)
        if source := self.gce_persistent_disk:
            yield Disk("gcePersistentDisk", source.pd_name, source.read_only)
        if source := self.iscsi:
            yield Disk("iscsi", source.iqn, source.read_only)
        if source := self.rbd:
            yield Disk("rbd", f"{source.pool}/{source.image}", source.read_only, source.monitors)


def read_volumes(volumes: Sequence[VolumeShape]) -> PodVolumes | None:
    volumes = [volume for volume in volumes if not volume.image]
    if not volumes:
        return None
    claims = []
    for volume in volumes:
        if volume.persistent_volume_claim:
            claims.append(ClaimSource(volume.persistent_volume_claim.claim_name, ephemeral=False))
        elif volume.ephemeral:
            claims.append(ClaimSource(volume.name, ephemeral=True))
    return PodVolumes(
        tuple(dict.fromkeys(claims)),
        tuple(disk for volume in volumes for disk in volume.disks()),
        tuple(attachable for volume in volumes if (attachable := volume.migrated())),
    )
