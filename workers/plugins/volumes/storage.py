"""Storage as the volume plugins see it: the API's objects, under the choices not yet written."""

from collections.abc import Collection, Iterator
from typing import Any, ClassVar, Self

from msgspec import Struct, structs

from workers.model import (
    SELECTED_NODE,
    CSINode,
    CSIStorageCapacity,
    Node,
    PersistentVolume,
    PersistentVolumeClaim,
    Record,
    StorageClass,
    VolumeAttachment,
)
from workers.model.storage import ClaimRef
from workers.plugins import Change, Cluster, Index, Placement
from workers.plugins.toolkit import Journal, SetsByKey


class BindVolume(Struct, frozen=True):
    """A write that asks the volume controller to bind the volume to the claim."""

    subresource: ClassVar[str] = ""
    same_version: ClassVar[bool] = True
    volume: PersistentVolume
    claim: PersistentVolumeClaim

    @property
    def target(self) -> Record:
        return self.volume

    @property
    def patch(self) -> dict[str, Any]:
        reference = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "namespace": self.claim.namespace,
            "name": self.claim.name,
            "uid": self.claim.uid,
        }
        patch: dict[str, Any] = {"spec": {"claimRef": reference}}
        if self.volume.claim_ref is None:
            patch["metadata"] = {"annotations": {"pv.kubernetes.io/bound-by-controller": "yes"}}
        return patch


class SelectNode(Struct, frozen=True):
    """A write that asks the claim's provisioner to make a volume for the node."""

    subresource: ClassVar[str] = ""
    same_version: ClassVar[bool] = True
    claim: PersistentVolumeClaim
    node: str

    @property
    def target(self) -> Record:
        return self.claim

    @property
    def patch(self) -> dict[str, Any]:
        return {"metadata": {"annotations": {SELECTED_NODE: self.node}}}


VolumeWrite = BindVolume | SelectNode


class Storage(Index):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._table, objects = cluster.table, cluster.objects
        self._volumes: dict[str, PersistentVolume] = objects[PersistentVolume.kind]
        self._claims: dict[str, PersistentVolumeClaim] = objects[PersistentVolumeClaim.kind]
        self._attachments: dict[str, VolumeAttachment] = objects[VolumeAttachment.kind]
        self._capacities: dict[str, CSIStorageCapacity] = objects[CSIStorageCapacity.kind]
        self.classes: dict[str, StorageClass] = objects[StorageClass.kind]

        self.claim_users: SetsByKey[str, Placement] = SetsByKey()
        self.disk_users: SetsByKey[tuple[str, str], Placement] = SetsByKey()
        self._index: SetsByKey[tuple[str, str], str] = SetsByKey()
        """Keys of objects, under the headings that `_headings` gives them."""

        self._choices: dict[str, tuple[VolumeWrite, ...]] = {}
        """By the UID of the reserved pod that they were made for."""
        self._choosers: SetsByKey[str, str] = SetsByKey()
        """Those UIDs by the key of the claim, and by the name of the volume."""
        self._writers: dict[str, str] = {}
        """By claim, the one of its pods that writes the choice. A second write would conflict."""
        self._selection_seen: set[str] = set()
        self.users_by_row: SetsByKey[int, Placement] = SetsByKey()
        self.stale = Journal()
        """The rows whose attached volumes or limits may have changed."""

    def carry_over(self, old: Self, reserved: Collection[str]) -> None:
        self._choices = {uid: made for uid, made in old._choices.items() if uid in reserved}
        for uid, choices in self._choices.items():
            for choice in choices:
                self._choosers.add(choice.claim.key, uid)
                if isinstance(choice, BindVolume):
                    self._choosers.add(choice.volume.name, uid)
        self._writers = {key: uid for key, uid in old._writers.items() if uid in self._choices}
        self._selection_seen = old._selection_seen & self._choosers.keys()

    def claim(self, key: str) -> PersistentVolumeClaim | None:
        claim = self._claims.get(key)
        if claim and not claim.selected_node and key not in self._selection_seen:
            for choice in self._choices_about(key):
                if isinstance(choice, SelectNode) and choice.claim.uid == claim.uid:
                    return structs.replace(claim, selected_node=choice.node)
        return claim

    def volume(self, name: str) -> PersistentVolume | None:
        volume = self._volumes.get(name)
        if volume and volume.claim_ref is None and name in self._choosers:
            claim = next(self._choices_about(name)).claim
            return structs.replace(
                volume, claim_ref=ClaimRef(claim.namespace, claim.name, claim.uid)
            )
        return volume

    def volumes_for(self, claim: PersistentVolumeClaim) -> Iterator[PersistentVolume]:
        """Those of the claim's class that are unclaimed, or already meant for this claim."""
        for heading in (("unclaimed", claim.storage_class), ("claimed by", claim.key)):
            for name in self._index.get(heading, ()):
                volume = self.volume(name)
                usable = volume and (volume.claim_ref is None or volume.is_reserved_for(claim))
                if volume and usable and volume.storage_class == claim.storage_class:
                    yield volume

    def capacities(self, storage_class: str) -> list[CSIStorageCapacity]:
        return [self._capacities[key] for key in self._index.get(("capacity", storage_class), ())]

    def attachments(self, node: str) -> list[VolumeAttachment]:
        return [self._attachments[key] for key in self._index.get(("attached to", node), ())]

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        for record, file in ((old, self._index.remove), (new, self._index.add)):
            if record is not None:
                for heading in _headings(record):
                    file(heading, record.key)
                for row in self.rows_concerned(record):
                    self.stale.touch(row)
        if isinstance(new, Node):
            self.stale.touch(self._table.row_of[new.name])
        selected = isinstance(new, PersistentVolumeClaim) and new.selected_node
        if new and selected and new.key in self._choosers:
            self._selection_seen.add(new.key)

    def rows_concerned(self, record: Record) -> list[int]:
        """The rows whose attached volumes or limits depend on this object."""
        claims: set[str]
        if isinstance(record, VolumeAttachment):
            nodes, claims = [record.node_name], set()
        elif isinstance(record, CSINode):
            nodes, claims = [record.name], set()
        elif isinstance(record, PersistentVolumeClaim):
            nodes, claims = [], {record.key}
        elif isinstance(record, PersistentVolume):
            attachments = self._index.get(("attachments of", record.name), ())
            nodes = [self._attachments[key].node_name for key in attachments]
            claims = self._index.get(("claims of", record.name), set())
        else:
            return list(self.users_by_row) if isinstance(record, StorageClass) else []
        row_of = self._table.row_of
        rows = [row_of[node] for node in nodes if node in row_of]
        return rows + [user.row for key in claims for user in self.claim_users.get(key, ())]

    def pod_moved(self, placement: Placement, change: Change) -> None:
        pod = placement.pod
        if not pod.spec.volumes:
            return
        file = SetsByKey.add if change is Change.ADD else SetsByKey.remove
        file(self.users_by_row, placement.row, placement)
        for name in pod.claim_names():
            file(self.claim_users, f"{pod.namespace}/{name}", placement)
        for disk in pod.spec.volumes.disks:
            file(self.disk_users, (disk.kind, disk.name), placement)
        self.stale.touch(placement.row)

    # Choices made for reserved pods

    def assume(self, uid: str, choices: tuple[VolumeWrite, ...]) -> tuple[VolumeWrite, ...]:
        """Hold the choices for this pod, and return those that it must write."""
        self._choices[uid] = choices
        writes: list[VolumeWrite] = []
        for choice in choices:
            claim = self._claims[choice.claim.key]
            self._choosers.add(claim.key, uid)
            if isinstance(choice, BindVolume):
                self._choosers.add(choice.volume.name, uid)
                write: VolumeWrite = BindVolume(self._volumes[choice.volume.name], claim)
            else:
                write = SelectNode(claim, choice.node)
                if claim.selected_node:
                    self._selection_seen.add(claim.key)
            if not self._is_written(write) and self._writers.setdefault(claim.key, uid) == uid:
                writes.append(write)
        return tuple(writes)

    def _is_written(self, choice: VolumeWrite) -> bool:
        if isinstance(choice, SelectNode):
            return choice.claim.key in self._selection_seen
        volume = self._volumes.get(choice.volume.name)
        return bool(volume and volume.claim_ref and volume.claim_ref.uid)

    def forget(self, uid: str) -> list[Record]:
        """Drop the pod's choices, and return the objects that they covered."""
        records: list[Record] = []
        for choice in self._choices.pop(uid, ()):
            records.append(choice.claim)
            if isinstance(choice, BindVolume):
                records.append(choice.volume)
            if self._writers.get(choice.claim.key) == uid:
                del self._writers[choice.claim.key]
        for record in records:
            self._choosers.remove(record.key, uid)
            if record.key not in self._choosers:
                self._selection_seen.discard(record.key)
        return records

    def _choices_about(self, key: str) -> Iterator[VolumeWrite]:
        for uid in self._choosers.get(key, ()):
            for choice in self._choices[uid]:
                volume = choice.volume.name if isinstance(choice, BindVolume) else None
                if key in (choice.claim.key, volume):
                    yield choice

    def choices_for(self, uid: str) -> tuple[VolumeWrite, ...]:
        return self._choices.get(uid, ())

    def is_bound(self, choice: VolumeWrite) -> bool:
        claim = self._claims.get(choice.claim.key)
        return bool(claim and claim.bound and claim.volume_name in self._volumes)

    def undone(self, choice: VolumeWrite) -> str:
        """Why the choice can no longer come true, if it cannot."""
        claim = self._claims.get(choice.claim.key)
        if claim is None or claim.uid != choice.claim.uid:
            return f'persistentvolumeclaim "{choice.claim.name}" was deleted'
        return "" if claim.bound else self._undone(choice, claim)

    def _undone(self, choice: VolumeWrite, claim: PersistentVolumeClaim) -> str:
        if not self._is_written(choice) and claim.key not in self._writers:
            return f'the pod that was binding PVC "{claim.name}" gave up'
        if isinstance(choice, SelectNode):
            if claim.key in self._selection_seen and claim.selected_node != choice.node:
                return f'provisioning failed for PVC "{claim.name}"'
            return ""
        volume = self.volume(choice.volume.name)
        if volume is None or volume.uid != choice.volume.uid:
            return f'persistentvolume "{choice.volume.name}" was deleted'
        if not volume.is_reserved_for(claim):
            return f'persistentvolume "{volume.name}" was taken by another claim'
        return ""


def _headings(record: Record) -> list[tuple[str, str]]:
    if isinstance(record, PersistentVolume):
        ref = record.claim_ref
        return [("claimed by", ref.key) if ref else ("unclaimed", record.storage_class)]
    if isinstance(record, PersistentVolumeClaim) and record.volume_name:
        return [("claims of", record.volume_name)]
    if isinstance(record, VolumeAttachment):
        return [("attached to", record.node_name), ("attachments of", record.volume_name)]
    if isinstance(record, CSIStorageCapacity):
        return [("capacity", record.storage_class)]
    return []
