"""Devices as resources: under `deviceclass/NAME`, and under their class's extended resource."""

from collections.abc import Iterator

from workers.model.claims import MAX_DEVICES, ResourceClaim
from workers.model.devices import DeviceClass, DeviceId, ResourceSlice
from workers.model.extended import served_by_classes
from workers.model.requests import Resources
from workers.plugins import Cluster, Mask, Pod
from workers.plugins.devices.index import Devices
from workers.plugins.dynamic_resources.selection import Matcher
from workers.plugins.fair_share.amounts import Amounts, Charge
from workers.plugins.toolkit import overrun

PREFIX = "deviceclass/"


def claim_keys(pod: Pod) -> Iterator[str]:
    return (f"{pod.namespace}/{each.claim_name}" for each in pod.resource_claims if each.claim_name)


def charge_of(pod: Pod, cluster: Cluster) -> Charge:
    resources = pod.held.resources
    if pod.spec.extended_requests and (served := served_by_classes(pod, cluster)):
        resources += tuple((PREFIX + name, pod.held.get(each)) for each, name in served.items())
    if not pod.resource_claims:
        return Charge(resources)
    claims = (cluster.get(ResourceClaim.kind, key) for key in dict.fromkeys(claim_keys(pod)))
    found = [claim for claim in claims if isinstance(claim, ResourceClaim)]
    return Charge(resources, tuple((claim.key, _devices_of(claim, cluster)) for claim in found))


def _devices_of(claim: ResourceClaim, cluster: Cluster) -> Resources:
    """What it has, or else the most that it could be given."""
    given = [each.request for each in claim.allocation.devices] if claim.allocation else None
    total = Amounts()
    for alternatives in claim.spec.requests:
        most = Amounts()
        for request in (each for each in alternatives if not each.admin_access):
            count = given.count(request.name) if given is not None else request.count
            for name in _names_of(request.device_class, cluster):
                most[name] = max(most[name], _largest_pool(cluster) if count is None else count)
        total.add(most.items())
    return tuple(sorted(total.items()))


def _names_of(class_name: str, cluster: Cluster) -> Iterator[str]:
    yield PREFIX + class_name
    device_class = cluster.get(DeviceClass.kind, class_name)
    if isinstance(device_class, DeviceClass) and device_class.extended_resource_name:
        yield device_class.extended_resource_name


def classes_behind(resource: str, cluster: Cluster) -> list[DeviceClass]:
    classes: dict[str, DeviceClass] = cluster.objects[DeviceClass.kind]
    return [each for name, each in classes.items() if resource in _names_of(name, cluster)]


def _largest_pool(cluster: Cluster) -> int:
    pools = cluster.index(Devices).pools().by_id.values()
    sizes = (sum(len(offer.devices) for offer in pool.offers) for pool in pools)
    return min(max(sizes, default=1), MAX_DEVICES)


class DeviceCounts:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._offered: dict[str, tuple[tuple[int, int], frozenset[DeviceId]]] = {}

    @property
    def version(self) -> int:
        return self._cluster.version_of((DeviceClass.kind, ResourceSlice.kind, ResourceClaim.kind))

    def free(self, resource: str, usable: Mask) -> int | None:
        """None if it ran out of time. Verdicts are kept, so the next call gets further."""
        cluster = self._cluster
        if not (named := classes_behind(resource, cluster)):
            return 0
        as_of = (cluster.version_of((DeviceClass.kind, ResourceSlice.kind)), cluster.node_version)
        if resource not in self._offered or self._offered[resource][0] != as_of:
            try:
                with cluster.limit.afresh:
                    self._offered[resource] = (as_of, frozenset(self._select(named, usable)))
            except overrun.Overrun:
                return None
        return len(self._offered[resource][1].difference(cluster.index(Devices).holders))

    def _select(self, classes: list[DeviceClass], usable: Mask) -> Iterator[DeviceId]:
        rows, pools = self._cluster.table.row_of, self._cluster.index(Devices).pools()
        for offer in (offer for pool in pools.by_id.values() for offer in pool.offers):
            node = offer.reach.node_name
            for each in classes if not node or (node in rows and usable[rows[node]]) else ():
                misses = Matcher().select(each.selectors, offer)
                yield from (d.id for d, miss in zip(offer.devices, misses, strict=True) if not miss)
