"""Storage as the volume plugins see it: the API's objects, under the choices not yet written."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, structs

from workers.model import (
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    Pod,
    Record,
    StorageClass,
    VolumeAttachment,
)
from workers.model.storage import ClaimRef
from workers.model.volumes import MIGRATED_DRIVERS, Attachable
from workers.plugins.pod_index import Groups, Placement
from workers.plugins.table import Ints, Journal, NodeInfo, NodeTable

_UNLIMITED = 2**40


class BindVolume(Struct, frozen=True):
    """Write the claim into the volume's claimRef."""

    volume: PersistentVolume
    claim: PersistentVolumeClaim


class SelectNode(Struct, frozen=True):
    """Annotate the claim with the node, so that its provisioner makes a volume there."""

    claim: PersistentVolumeClaim
    node: str


VolumeWrite = BindVolume | SelectNode


class VolumeProgress(Struct, frozen=True):
    bound: bool = False
    error: str = ""


class Storage:
    def __init__(self, objects: dict[str, dict[str, Any]], table: NodeTable) -> None:
        self._table = table
        self._volumes: dict[str, PersistentVolume] = objects[PersistentVolume.kind]
        self._claims: dict[str, PersistentVolumeClaim] = objects[PersistentVolumeClaim.kind]
        self._attachments: dict[str, VolumeAttachment] = objects[VolumeAttachment.kind]
        self._csi_nodes: dict[str, CSINode] = objects[CSINode.kind]
        self._capacities: dict[str, CSIStorageCapacity] = objects[CSIStorageCapacity.kind]
        self.classes: dict[str, StorageClass] = objects[StorageClass.kind]

        self.claim_users: Groups[str, Placement] = Groups()
        self.disk_users: Groups[tuple[str, str], Placement] = Groups()
        self._users_by_row: Groups[int, Placement] = Groups()
        self._index: Groups[tuple[str, str], str] = Groups()
        """Keys of objects, under the headings that `_headings` gives them."""

        self._choices: dict[str, tuple[VolumeWrite, ...]] = {}
        """By the UID of the reserved pod that they were made for."""
        self._choosers: Groups[str, str] = Groups()
        """Those UIDs by the key of the claim, and by the name of the volume."""
        self._selection_seen: set[str] = set()

        self._attached: dict[int, Counter[Attachable]] = {}
        self._holders: Groups[Attachable, int] = Groups()
        self._stale = Journal()
        self._fresh_at = 0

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

    def changed(self, old: Record | None, new: Record | None) -> None:
        for record, file in ((old, self._index.remove), (new, self._index.add)):
            if record is not None:
                for heading in _headings(record):
                    file(heading, record.key)
                for row in self.rows_concerned(record):
                    self._stale.touch(row)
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
            return list(self._users_by_row) if isinstance(record, StorageClass) else []
        row_of = self._table.row_of
        rows = [row_of[node] for node in nodes if node in row_of]
        return rows + [user.row for key in claims for user in self.claim_users.get(key, ())]

    def node_changed(self, row: int) -> None:
        self._stale.touch(row)

    def count(self, placement: Placement, sign: int) -> None:
        pod = placement.pod
        file = Groups.add if sign > 0 else Groups.remove
        file(self._users_by_row, placement.row, placement)
        for name in pod.claim_names():
            file(self.claim_users, f"{pod.namespace}/{name}", placement)
        for disk in pod.spec.volumes.disks if pod.spec.volumes else ():
            file(self.disk_users, (disk.kind, disk.name), placement)
        self._stale.touch(placement.row)

    # Attach limits

    def attachable(self, claim_key: str) -> Attachable | None:
        """What the claim will attach. Until it has a volume, its class names the driver."""
        claim = self._claims.get(claim_key)
        if claim is None:
            return None
        if volume := self._volumes.get(claim.volume_name):
            return volume.attachable
        if storage_class := self.classes.get(claim.storage_class):
            provisioner = storage_class.provisioner
            return Attachable(MIGRATED_DRIVERS.get(provisioner, provisioner), f"claim {claim_key}")
        return None

    def attachables(self, pod: Pod) -> list[Attachable]:
        claimed = (self.attachable(f"{pod.namespace}/{name}") for name in pod.claim_names())
        inline = pod.spec.volumes.attachables if pod.spec.volumes else ()
        return [*filter(None, claimed), *inline]

    def attached(self, row: int) -> Counter[Attachable]:
        """The node's volumes, each with the number of pods and attachments that keep it there."""
        self._refresh()
        return self._attached.get(row) or Counter()

    def holders(self, volume: Attachable) -> list[int]:
        self._refresh()
        return list(self._holders.get(volume, ()))

    def limit(self, node: str, driver: str) -> int:
        csi_node = self._csi_nodes.get(node)
        return csi_node.limits.get(driver, _UNLIMITED) if csi_node else _UNLIMITED

    def free_slots(self, driver: str) -> Ints:
        def read(info: NodeInfo) -> int:
            used = sum(volume.driver == driver for volume in self._attached.get(info.row, ()))
            return self.limit(info.node.name, driver) - used

        self._refresh()
        return self._table.column(("free slots", driver), read, self._stale)

    def _refresh(self) -> None:
        for row in self._stale.since(self._fresh_at):
            for volume in self._attached.pop(row, ()):
                self._holders.remove(volume, row)
            if attached := Counter(self._find_attached(row)):
                self._attached[row] = attached
                for volume in attached:
                    self._holders.add(volume, row)
        self._fresh_at = self._stale.clock

    def _find_attached(self, row: int) -> Iterator[Attachable]:
        for user in self._users_by_row.get(row, ()):
            yield from self.attachables(user.pod)
        for key in self._index.get(("attached to", self._table.infos[row].node.name), ()):
            attachment = self._attachments[key]
            volume = self._volumes.get(attachment.volume_name)
            if volume and volume.attachable:
                yield Attachable(attachment.attacher, volume.attachable.handle)

    # Choices made for reserved pods

    def assume(self, uid: str, choices: tuple[VolumeWrite, ...]) -> tuple[VolumeWrite, ...]:
        """Hold the choices for this pod, and return those that the API server does not show."""
        self._choices[uid] = choices
        writes: list[VolumeWrite] = []
        for choice in choices:
            claim = self._claims[choice.claim.key]
            self._choosers.add(claim.key, uid)
            if isinstance(choice, BindVolume):
                volume = self._volumes[choice.volume.name]
                self._choosers.add(volume.name, uid)
                if volume.claim_ref is None or not volume.claim_ref.uid:
                    writes.append(BindVolume(volume, claim))
            elif claim.selected_node:
                self._selection_seen.add(claim.key)
            else:
                self._selection_seen.discard(claim.key)
                writes.append(SelectNode(claim, choice.node))
        return tuple(writes)

    def forget(self, uid: str) -> list[Record]:
        """Drop the pod's choices, and return the objects that they covered."""
        records: list[Record] = []
        for choice in self._choices.pop(uid, ()):
            records.append(choice.claim)
            if isinstance(choice, BindVolume):
                records.append(choice.volume)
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

    def progress(self, uid: str) -> VolumeProgress:
        bound = True
        for choice in self._choices.get(uid, ()):
            claim = self._claims.get(choice.claim.key)
            if claim is None or claim.uid != choice.claim.uid:
                return VolumeProgress(
                    error=f'persistentvolumeclaim "{choice.claim.name}" was deleted'
                )
            if claim.bound:
                bound &= claim.volume_name in self._volumes
            elif error := self._undone(choice, claim):
                return VolumeProgress(error=error)
            else:
                bound = False
        return VolumeProgress(bound)

    def _undone(self, choice: VolumeWrite, claim: PersistentVolumeClaim) -> str:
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
