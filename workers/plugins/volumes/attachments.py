"""Which volumes take up each node's attach slots. A node is counted again only when it changes."""

from collections import Counter
from collections.abc import Mapping

from workers.model import CSINode, Pod
from workers.model.volumes import MIGRATED_DRIVERS, Attachable
from workers.plugins import Cluster, Index, Ints, NodeInfo
from workers.plugins.toolkit import SetsByKey
from workers.plugins.volumes.storage import Storage

_UNLIMITED = 2**40


class Attachments(Index):
    """A plugin lists it after `Storage`, whose journal it follows."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._storage, self._table = cluster.index(Storage), cluster.table
        self._csi_nodes: Mapping[str, CSINode] = cluster.objects[CSINode.kind]
        self._in_use: dict[int, Counter[Attachable]] = {}
        self._holders: SetsByKey[Attachable, int] = SetsByKey()
        self._as_of = 0

    def of_claim(self, key: str) -> Attachable | None:
        """What the claim will attach. Until it has a volume, its class names the driver."""
        claim = self._storage.claim(key)
        if claim is None:
            return None
        if volume := self._storage.volume(claim.volume_name):
            return volume.attachable
        if storage_class := self._storage.classes.get(claim.storage_class):
            provisioner = storage_class.provisioner
            return Attachable(MIGRATED_DRIVERS.get(provisioner, provisioner), f"claim {key}")
        return None

    def of_pod(self, pod: Pod) -> list[Attachable]:
        claimed = (self.of_claim(f"{pod.namespace}/{name}") for name in pod.claim_names())
        inline = pod.spec.volumes.attachables if pod.spec.volumes else ()
        return [*filter(None, claimed), *inline]

    def in_use(self, row: int) -> Counter[Attachable]:
        """The volumes of the node's pods, each with its number of users."""
        self._refresh()
        return self._in_use.get(row) or Counter()

    def reported(self, row: int) -> set[Attachable]:
        """The volumes that have a VolumeAttachment, which may outlive their pods."""
        reported = set()
        for attachment in self._storage.attachments(self._table.infos[row].node.name):
            volume = self._storage.volume(attachment.volume_name)
            if volume and volume.attachable and volume.is_csi:
                reported.add(Attachable(attachment.attacher, volume.attachable.handle))
        return reported

    def holders(self, volume: Attachable) -> list[int]:
        """The rows with a pod that uses the volume."""
        self._refresh()
        return list(self._holders.get(volume, ()))

    def limit(self, node: str, driver: str) -> int:
        csi_node = self._csi_nodes.get(node)
        return csi_node.limits.get(driver, _UNLIMITED) if csi_node else _UNLIMITED

    def free_slots(self, driver: str) -> Ints:
        def read(info: NodeInfo) -> int:
            attached = self.reported(info.row).union(self._in_use.get(info.row, ()))
            used = sum(volume.driver == driver for volume in attached)
            return self.limit(info.node.name, driver) - used

        self._refresh()
        return self._table.column(("free slots", driver), read, self._storage.stale)

    def _refresh(self) -> None:
        storage = self._storage
        for row in storage.stale.since(self._as_of):
            for volume in self._in_use.pop(row, ()):
                self._holders.remove(volume, row)
            users = storage.users_by_row.get(row, ())
            if in_use := Counter(volume for user in users for volume in self.of_pod(user.pod)):
                self._in_use[row] = in_use
                for volume in in_use:
                    self._holders.add(volume, row)
        self._as_of = storage.stale.clock
