"""VolumeRestrictions: inline disks that cannot be shared, and ReadWriteOncePod claims."""

from collections.abc import Iterable, Sequence

import numpy as np

from workers.model import Pod
from workers.model.volumes import Disk
from workers.plugins import Change, Checks, Cluster, FilterState, Obstacle, Plugin
from workers.plugins.toolkit import ABSENT, add_count
from workers.plugins.volumes.rule import VOLUME_KINDS, VolumeRule, Volumes, VolumeState
from workers.plugins.volumes.storage import Storage

_DISK, _IN_USE = 1, 2
_REASONS = {
    _DISK: "node(s) had no available disk",
    _IN_USE: "node(s) unavailable due to PersistentVolumeClaim with ReadWriteOncePod access mode"
    " already in-use by another pod",
}


class _Conflicts(VolumeState):
    def __init__(self, volumes: Volumes, cluster: Cluster) -> None:
        storage = cluster.index(Storage)
        self._size = len(cluster.table.infos)
        self._disks: dict[tuple[str, str], list[Disk]] = {}
        for disk in volumes.disks:
            self._disks.setdefault((disk.kind, disk.name), []).append(disk)
        self._exclusive = {
            use.key
            for use in volumes.claims
            if not use.owner and "ReadWriteOncePod" in use.find(cluster).access_modes
        }
        self._rivals: dict[str, int] = {}
        self._clashes: dict[int, int] = {}
        users = {user for key in self._exclusive for user in storage.claim_users.get(key, ())}
        for key in self._disks:
            users.update(storage.disk_users.get(key, ()))
        for user in users:
            if cluster.table.infos[user.row].node is not ABSENT:
                self.add(user.pod, user.row, Change.ADD)

    def add(self, pod: Pod, row: int, change: Change) -> None:
        if volumes := pod.spec.volumes:
            if any(map(self._clashes_with, volumes.disks)):
                add_count(self._clashes, row, change)
            if any(f"{pod.namespace}/{name}" in self._exclusive for name in pod.claim_names()):
                add_count(self._rivals, pod.key, change)

    def _clashes_with(self, theirs: Disk) -> bool:
        return any(ours.clashes(theirs) for ours in self._disks.get((theirs.kind, theirs.name), ()))

    def checks(self) -> Checks:
        checks = []
        if self._clashes:
            free = np.ones(self._size, np.bool_)
            free[list(self._clashes)] = False
            checks.append((_DISK, free))
        if self._rivals:
            checks.append((_IN_USE, np.zeros(self._size, np.bool_)))
        return checks

    def reject_row(self, row: int) -> int:
        if row in self._clashes:
            return _DISK
        return _IN_USE if self._rivals else 0

    def obstacles(self, row: int) -> Iterable[Obstacle]:
        if row in self._clashes:
            yield Obstacle("has a pod that uses the same disk", "move the pod that uses the disk")
        for rival in sorted(self._rivals):
            yield Obstacle(
                f"cannot mount a ReadWriteOncePod claim that {rival} uses", f"delete {rival}"
            )


class VolumeRestrictions(VolumeRule):
    def start(self, input: Volumes, cluster: Cluster) -> FilterState:
        return _Conflicts(input, cluster)

    def reasons(self, input: Volumes, code: int) -> Sequence[str]:
        return (_REASONS[code],)

    def may_be_helped_by_pod(
        self, input: Volumes, cluster: Cluster, pod: Pod, change: Change
    ) -> bool:
        if change is Change.ADD or not pod.spec.volumes:
            return False
        keys = {f"{pod.namespace}/{name}" for name in pod.claim_names()}
        return any(use.key in keys for use in input.claims)


PLUGIN = Plugin(
    "VolumeRestrictions", filter=VolumeRestrictions, kinds=VOLUME_KINDS, indexes=(Storage,)
)
