"""The volumes in a pod's spec, and the disks behind them."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from workers.model.base import Proto, Shape, Value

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


class _Present(Shape):
    """A source of which only the kind matters."""


class _ById(Shape):
    volumeID: Annotated[str, Proto(1)] = ""


class _GceDisk(Shape):
    pd_name: Annotated[str, Proto(1)] = ""
    read_only: Annotated[bool, Proto(4)] = False


class _AzureDisk(Shape):
    diskURI: Annotated[str, Proto(2)] = ""


class _Iscsi(Shape):
    iqn: Annotated[str, Proto(2)] = ""
    read_only: Annotated[bool, Proto(6)] = False


class _Rbd(Shape):
    monitors: Annotated[tuple[str, ...], Proto(1)] = ()
    image: Annotated[str, Proto(2)] = ""
    pool: Annotated[str, Proto(4)] = "rbd"
    read_only: Annotated[bool, Proto(8)] = False


class _Claim(Shape):
    claim_name: Annotated[str, Proto(1)] = ""


class _Image(Shape):
    reference: Annotated[str, Proto(1)] = ""


class _EmptyDir(Shape):
    medium: Annotated[str, Proto(1)] = ""


def _source(number: int) -> Proto:
    """A field of the VolumeSource in a pod's volume."""
    return Proto(number, inline_in=2)


class InTreeShape(Shape):
    aws_elastic_block_store: Annotated[_ById | None, _source(4)] = None
    gce_persistent_disk: Annotated[_GceDisk | None, _source(3)] = None
    azure_disk: Annotated[_AzureDisk | None, _source(22)] = None
    cinder: Annotated[_ById | None, _source(13)] = None
    portworx_volume: Annotated[_ById | None, _source(24)] = None

    def migrated(self) -> Attachable | None:
        if aws := self.aws_elastic_block_store:
            plugin, handle = "aws-ebs", aws.volumeID.rpartition("/")[2]
        elif gce := self.gce_persistent_disk:
            plugin, handle = "gce-pd", gce.pd_name
        elif azure := self.azure_disk:
            plugin, handle = "azure-disk", azure.diskURI
        elif cinder := self.cinder:
            plugin, handle = "cinder", cinder.volumeID
        elif portworx := self.portworx_volume:
            plugin, handle = "portworx-volume", portworx.volumeID
        else:
            return None
        return Attachable(MIGRATED_DRIVERS[f"kubernetes.io/{plugin}"], handle)


class VolumeShape(InTreeShape):
    name: Annotated[str, Proto(1)] = ""
    persistent_volume_claim: Annotated[_Claim | None, _source(10)] = None
    ephemeral: Annotated[_Present | None, _source(29)] = None
    iscsi: Annotated[_Iscsi | None, _source(8)] = None
    rbd: Annotated[_Rbd | None, _source(11)] = None
    image: Annotated[_Image | None, _source(30)] = None
    host_path: Annotated[_Present | None, _source(1)] = None
    empty_dir: Annotated[_EmptyDir | None, _source(2)] = None

    def is_local(self) -> bool:
        """Whether it keeps data on the node's disk. Scratch space in memory does not."""
        return bool(self.host_path or (self.empty_dir and not self.empty_dir.medium))

    def matters(self) -> bool:
        source = self.persistent_volume_claim or self.ephemeral or self.iscsi or self.rbd
        return bool(source or self.image or self.migrated())

    def disks(self) -> Iterator[Disk]:
        if aws := self.aws_elastic_block_store:
            yield Disk("awsElasticBlockStore", aws.volumeID, read_only=False)
        if gce := self.gce_persistent_disk:
            yield Disk("gcePersistentDisk", gce.pd_name, gce.read_only)
        if iscsi := self.iscsi:
            yield Disk("iscsi", iscsi.iqn, iscsi.read_only)
        if rbd := self.rbd:
            yield Disk("rbd", f"{rbd.pool}/{rbd.image}", rbd.read_only, rbd.monitors)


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
