"""NodeVolumeLimits: a CSI driver can attach only so many volumes to a node, if it is there."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from workers.model import (
    CSIDriver,
    CSINode,
    Pod,
    Record,
    ServerVersion,
    VolumeAttachment,
    kinds_named,
    kubernetes_minor,
)
from workers.model.version import REQUIRED_CSI_DRIVERS
from workers.model.volumes import Attachable
from workers.plugins import (
    Args,
    Change,
    Checks,
    Cluster,
    FilterState,
    Ints,
    Mask,
    NodeInfo,
    Obstacle,
    Plugin,
    Rows,
)
from workers.plugins.toolkit import Floats, distance_of
from workers.plugins.volumes.attachments import Attachments
from workers.plugins.volumes.rule import VOLUME_KINDS, VolumeRule, Volumes, VolumeState
from workers.plugins.volumes.storage import Storage

_OVER_LIMIT = 1
_NOT_INSTALLED = 2
"""A missing driver's code is this plus its number in `NodeVolumeLimits`."""


class _Slots(VolumeState):
    def __init__(self, volumes: Volumes, cluster: Cluster, code_of: Callable[[str], int]) -> None:
        self._table, self._attachments = cluster.table, cluster.index(Attachments)
        claimed = (self._attachments.of_claim(use.key) for use in volumes.claims)
        self._wanted: dict[str, set[Attachable]] = {}
        for volume in (*filter(None, claimed), *volumes.attachables):
            self._wanted.setdefault(volume.driver, set()).add(volume)
        self._dry_runs: dict[int, Counter[Attachable]] = {}
        self._installed = {
            driver: _installed(driver, cluster)
            for driver in sorted(self._wanted)
            if _must_be_installed(driver, cluster)
        }
        self._driver_checks = [(code_of(driver), rows) for driver, rows in self._installed.items()]
        self._checks = [(_OVER_LIMIT, self._fits(driver)) for driver in self._wanted]

    def _fits(self, driver: str) -> Mask:
        new: Ints = np.full(len(self._table.infos), len(self._wanted[driver]))
        for volume in self._wanted[driver]:
            new[self._attachments.holders(volume)] -= 1
        return new <= np.maximum(self._attachments.free_slots(driver), 0)

    def checks(self) -> Checks:
        return self._driver_checks + self._checks

    def add(self, pod: Pod, row: int, change: Change) -> None:
        if pod.spec.volumes:
            dry_run = self._dry_runs.setdefault(row, Counter())
            for volume in self._attachments.of_pod(pod):
                dry_run[volume] += change

    def _excess(self, row: int) -> Iterator[tuple[str, int, int]]:
        """For each driver that would be over its limit: its name, the count and the limit."""
        in_use = self._attachments.in_use(row) + self._dry_runs.get(row, Counter())
        attached = in_use.keys() | self._attachments.reported(row)
        for driver, wanted in self._wanted.items():
            # As in kube-scheduler, a volume that is attached but unused counts a second time.
            if new := len(wanted - in_use.keys()):
                count = new + sum(volume.driver == driver for volume in attached)
                limit = self._attachments.limit(self._table.infos[row].node.name, driver)
                if count > limit:
                    yield driver, count, limit

    def reject_row(self, row: int) -> int:
        for code, installed in self._driver_checks:
            if not installed[row]:
                return code
        return any(self._excess(row))

    def obstacles(self, row: int) -> Iterable[Obstacle]:
        name = self._table.infos[row].node.name
        for driver, installed in self._installed.items():
            if not installed[row]:
                yield Obstacle(f"lacks the CSI driver {driver}", f"install {driver} on {name}")
        for driver, count, limit in self._excess(row):
            yield Obstacle(
                f"would need {count} volumes of {driver} attached, over its limit of {limit}",
                f"detach {count - limit} of {driver}'s volumes from {name}",
                1 - limit / count,
            )

    def distances(self, rows: Rows) -> Floats:
        return np.array([distance_of(self.obstacles(row)) for row in rows])


def _must_be_installed(name: str, cluster: Cluster) -> bool:
    driver = cluster.get(CSIDriver.kind, name)
    insists = isinstance(driver, CSIDriver) and driver.must_be_installed
    return insists and kubernetes_minor(cluster) >= REQUIRED_CSI_DRIVERS


def _installed(driver: str, cluster: Cluster) -> Mask:
    def read(info: NodeInfo) -> int:
        csi_node = cluster.get(CSINode.kind, info.node.name)
        return isinstance(csi_node, CSINode) and driver in csi_node.drivers

    column = cluster.table.column(("installed", driver), read, cluster.index(Storage).stale)
    installed: Mask = column != 0
    return installed


class NodeVolumeLimits(VolumeRule):
    reason = "node(s) exceed max volume count"

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self._required_drivers: list[str] = []
        """Only ever added to, so that a code keeps its meaning."""

    def start(self, input: Volumes, cluster: Cluster) -> FilterState:
        return _Slots(input, cluster, self._code_of)

    def _code_of(self, driver: str) -> int:
        if driver not in self._required_drivers:
            self._required_drivers.append(driver)
        return _NOT_INSTALLED + self._required_drivers.index(driver)

    def reasons(self, input: Volumes, code: int) -> Sequence[str]:
        if code < _NOT_INSTALLED:
            return (self.reason,)
        driver = self._required_drivers[code - _NOT_INSTALLED]
        return (f"{driver} CSI driver is not installed on the node",)

    def may_be_helped_by(self, input: Volumes, cluster: Cluster, record: Record) -> bool:
        if isinstance(record, CSINode | ServerVersion | VolumeAttachment):
            return True
        # Other pods' claims and volumes decide what those pods attach.
        return bool(cluster.index(Storage).rows_concerned(record)) or super().may_be_helped_by(
            input, cluster, record
        )


PLUGIN = Plugin(
    "NodeVolumeLimits",
    filter=NodeVolumeLimits,
    kinds=VOLUME_KINDS + kinds_named("CSIDriver", "CSINode", "VolumeAttachment"),
    indexes=(Storage, Attachments),
)
