"""What the four volume plugins share: their input, and the changes that can undo a rejection."""

from workers.model import (
    CSIDriver,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    Pod,
    Record,
    StorageClass,
    kinds_named,
)
from workers.model.base import Value
from workers.model.volumes import Attachable, Disk
from workers.plugins import Checks, Cluster, ClusterFilter, FilterState, Rejected
from workers.plugins.volumes.storage import Storage

VOLUME_KINDS = kinds_named("PersistentVolume", "PersistentVolumeClaim", "StorageClass")


class ClaimUse(Value, frozen=True):
    key: str
    name: str
    owner: tuple[str, str] | None
    """For an ephemeral volume, the key and UID of the pod that must own the claim."""

    def find(self, cluster: Cluster) -> PersistentVolumeClaim:
        claim = cluster.index(Storage).claim(self.key)
        if claim is not None:
            return claim
        if self.owner:
            raise Rejected(
                "waiting for ephemeral volume controller to create the"
                f' persistentvolumeclaim "{self.name}"'
            )
        raise Rejected(f'persistentvolumeclaim "{self.name}" not found')


class Volumes(Value, frozen=True):
    """Names only: the objects are read at the pod's turn, after earlier pods' choices."""

    claims: tuple[ClaimUse, ...]
    disks: tuple[Disk, ...]
    attachables: tuple[Attachable, ...]


def volumes_of(pod: Pod) -> Volumes | None:
    volumes = pod.spec.volumes
    if volumes is None:
        return None
    claims = tuple(
        ClaimUse(f"{pod.namespace}/{name}", name, (pod.key, pod.uid) if source.ephemeral else None)
        for source, name in zip(volumes.claims, pod.claim_names(), strict=True)
    )
    return Volumes(claims, volumes.disks, volumes.attachables)


class VolumeState(FilterState):
    def outdated_by(self, pod: Pod) -> bool:
        """Its volume choices change what the claims and volumes look like."""
        return pod.spec.volumes is not None


class FixedState(VolumeState):
    """Checks that no other pod's coming or going affects."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks

    def checks(self) -> Checks:
        return self._checks


class VolumeRule(ClusterFilter[Volumes]):
    woken_by = ()

    def reacts_to(self, pod: Pod) -> bool:
        return pod.spec.volumes is not None

    def prepare(self, pod: Pod, cluster: Cluster) -> Volumes | None:
        return volumes_of(pod)

    def may_be_helped_by(self, input: Volumes, cluster: Cluster, record: Record) -> bool:
        if isinstance(record, PersistentVolumeClaim):
            return any(use.key == record.key for use in input.claims)
        if isinstance(record, PersistentVolume):
            claims = filter(None, (cluster.index(Storage).claim(use.key) for use in input.claims))
            return any(
                claim.volume_name == record.name
                if claim.volume_name
                else record.claim_ref is None or record.is_reserved_for(claim)
                for claim in claims
            )
        return isinstance(record, StorageClass | CSIDriver | CSIStorageCapacity)
