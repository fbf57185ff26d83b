"""Devices as resources: under `deviceclass/NAME`, and under their class's extended resource."""

from collections import Counter
from collections.abc import Iterator

from workers.model.claims import MAX_DEVICES, ResourceClaim
from workers.model.devices import DeviceClass, DeviceId, ResourceSlice
from workers.model.extended import resource_names, served_by_classes
from workers.model.requests import Resources
from workers.plugins import Cluster, Mask, Pod
from workers.plugins.devices.index import Devices
from workers.plugins.devices.outlook import Outlook
from workers.plugins.fair_share.amounts import Amounts, Charge
from workers.plugins.toolkit import overrun

_COUNT_FOR = 1 / 4  # of the limit for one pod


def claim_keys(pod: Pod) -> Iterator[str]:
    return (f"{pod.namespace}/{each.claim_name}" for each in pod.resource_claims if each.claim_name)


def uses_devices(pod: Pod, cluster: Cluster) -> bool:
    return bool(pod.resource_claims or served_by_classes(pod, cluster))


def charge_of(pod: Pod, cluster: Cluster) -> Charge:
    resources = pod.held.resources
    # A pod that was bound without a claim is served by its node's device plugin.
    if pod.spec.extended_requests and (pod.extended_claim or not pod.node_name):
        resources += tuple(
            (name, pod.held.get(asked))
            for asked, class_name in served_by_classes(pod, cluster).items()
            for name in resource_names(class_name, cluster)
            if name != asked
        )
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
            if count is None:
                count = _most_on_a_node(request.device_class, cluster)
            for name in resource_names(request.device_class, cluster):
                most[name] = max(most[name], count)
        total.add(most.items())
    return tuple(sorted(total.items()))


def classes_behind(resource: str, cluster: Cluster) -> list[DeviceClass]:
    classes: dict[str, DeviceClass] = cluster.objects[DeviceClass.kind]
    return [each for name, each in classes.items() if resource in resource_names(name, cluster)]


def _most_on_a_node(class_name: str, cluster: Cluster) -> int:
    """What `All` could be given. Devices that there is no time to match count as the class's."""
    index = cluster.index(Devices)
    key = (class_name, cluster.version_of((DeviceClass.kind, ResourceSlice.kind)))
    if key not in index.most_on_a_node and (device_class := index.device_class(class_name)):
        has_time, by_node = cluster.limit.timer(_COUNT_FOR), Counter[str]()
        for offer in (offer for pool in index.pools().by_id.values() for offer in pool.offers):
            misses = offer.select(device_class.selectors) if has_time() else ()
            by_node[offer.reach.node_name] += len(offer.devices) - sum(map(bool, misses))
        from_anywhere = by_node.pop("", 0)
        index.most_on_a_node[key] = from_anywhere + max(by_node.values(), default=0)
    return min(max(index.most_on_a_node.get(key, 0), 1), MAX_DEVICES)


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
        # Those that outlast their pods are charged to nobody. Left out, they would shrink shares.
        index, offered = cluster.index(Devices), self._offered[resource][1]
        outlook = Outlook(index)
        return len(offered) - sum(id in outlook for id in offered.intersection(index.holders))

    def _select(self, classes: list[DeviceClass], usable: Mask) -> Iterator[DeviceId]:
        rows, pools = self._cluster.table.row_of, self._cluster.index(Devices).pools()
        for offer in (offer for pool in pools.by_id.values() for offer in pool.offers):
            node = offer.reach.node_name
            for each in classes if not node or (node in rows and usable[rows[node]]) else ():
                misses = offer.select(each.selectors)
                yield from (d.id for d, miss in zip(offer.devices, misses, strict=True) if not miss)
