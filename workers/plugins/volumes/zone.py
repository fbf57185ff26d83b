"""VolumeZone: a volume with zone or region labels can be used only in those places."""

from collections.abc import Iterator

from workers.model import PersistentVolume, Requirement, Selector
from workers.plugins import Cluster, FilterState, Plugin, Rejected
from workers.plugins.toolkit import match_labels
from workers.plugins.volumes.rule import VOLUME_KINDS, FixedState, VolumeRule, Volumes
from workers.plugins.volumes.storage import Storage

_CURRENT_KEY = {
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region": "topology.kubernetes.io/region",
}
_ELSEWHERE = 1
_NO_TOPOLOGY = Selector(tuple(Requirement(key, "DoesNotExist") for key in _CURRENT_KEY))


class VolumeZone(VolumeRule):
    reason = "node(s) had no available volume zone"

    def start(self, input: Volumes, cluster: Cluster) -> FilterState:
        table, checks = cluster.table, []
        for volume in _volumes(input, cluster):
            for key, current in _CURRENT_KEY.items():
                places = tuple(sorted(map(str.strip, volume.labels.get(key, "").split("__"))))
                if not all(places):
                    continue
                by_key = Selector((Requirement(key, "In", places),))
                by_current = Selector(
                    (Requirement(key, "DoesNotExist"), Requirement(current, "In", places))
                )
                passes = match_labels(table, by_key) | match_labels(table, by_current)
                checks.append((_ELSEWHERE, passes | match_labels(table, _NO_TOPOLOGY)))
        return FixedState(checks)

    def resolvable(self, input: Volumes, code: int) -> bool:
        return False


def _volumes(input: Volumes, cluster: Cluster) -> Iterator[PersistentVolume]:
    storage = cluster.index(Storage)
    for claim in (use.find(cluster) for use in input.claims if not use.owner):
        if claim.volume_name:
            volume = storage.volume(claim.volume_name)
            if volume is None:
                raise Rejected(f'persistentvolume "{claim.volume_name}" not found')
            yield volume
        elif not claim.storage_class:
            raise Rejected("PersistentVolumeClaim had no pv name and storageClass name")
        elif (storage_class := storage.classes.get(claim.storage_class)) is None:
            raise Rejected(f'storageclass.storage.k8s.io "{claim.storage_class}" not found')
        elif not storage_class.waits_for_consumer:
            raise Rejected("PersistentVolume had no name")


PLUGIN = Plugin("VolumeZone", filter=VolumeZone, kinds=VOLUME_KINDS, indexes=(Storage,))
