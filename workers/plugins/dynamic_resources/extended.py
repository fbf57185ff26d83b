"""The claim that the scheduler makes for a pod's extended resources.

A node that advertises such a resource serves it as ever, through its device plugin. So the claim
asks only for what the pod's node lacks, and is named after that: making it twice does no harm.
"""

import hashlib
from collections.abc import Collection, Iterator
from typing import cast

import numpy as np
from msgspec import structs

from workers.model import Pod, kubernetes_minor, parse
from workers.model.base import Value
from workers.model.claims import EXTENDED_RESOURCE_CLAIM, FINALIZER, ResourceClaim
from workers.model.devices import Json
from workers.model.extended import served_by_classes
from workers.model.requests import ExtendedRequest
from workers.model.version import INIT_CONTAINERS_REUSE_DEVICES
from workers.plugins import Cluster, Mask, NodeTable

_LONGEST_PREFIX = 200
Use = tuple[ExtendedRequest, ExtendedRequest]
"""What a container asks for, and a request of the claim whose devices it gets."""


class Extended(Value, frozen=True):
    namespace: str
    name: str
    uid: str
    classes: tuple[tuple[str, str], ...]
    """Each resource with its class."""
    totals: tuple[int, ...]
    requests: tuple[ExtendedRequest, ...]
    reuses: bool
    """Whether an init container that runs to its end borrows the devices of later containers."""

    @classmethod
    def of(cls, pod: Pod, cluster: Cluster) -> "Extended | None":
        if not (classes := served_by_classes(pod, cluster)):
            return None
        totals = tuple(map(pod.spec.requests.get, classes))
        requests = pod.spec.extended_requests
        reuses = kubernetes_minor(cluster) >= INIT_CONTAINERS_REUSE_DEVICES
        served = tuple(classes.items())
        return cls(pod.namespace, pod.name, pod.uid, served, totals, requests, reuses)

    @property
    def resources(self) -> list[str]:
        return [resource for resource, _ in self.classes]

    def by_what_they_lack(self, table: NodeTable) -> Iterator[tuple[list[str], Mask]]:
        """The rows, grouped by which of the resources they do not advertise."""
        lacking = {resource: table.allocatable(resource) == 0 for resource in self.resources}
        left = np.ones(len(table.infos), np.bool_)
        while left.any():
            first, alike = left.argmax(), left.copy()
            for lacks in lacking.values():
                alike &= lacks == lacks[first]
            left &= ~alike
            yield [resource for resource, lacks in lacking.items() if lacks[first]], alike

    def claim_for(self, resources: Collection[str]) -> tuple[ResourceClaim, Json]:
        """The record, which has no version yet, and the object to create."""
        classes = dict(self.classes)
        requests = [
            {
                "name": self._name(own),
                "exactly": {"deviceClassName": classes[own.resource], "count": own.count},
            }
            for own in dict.fromkeys(own for _, own in self._uses(resources))
        ]
        digest = hashlib.sha256(repr((self.uid, requests)).encode()).hexdigest()[:8]
        owner = {"apiVersion": "v1", "kind": "Pod", "name": self.name, "uid": self.uid}
        made = {
            "apiVersion": "resource.k8s.io/v1",
            "kind": ResourceClaim.kind,
            "metadata": {
                "namespace": self.namespace,
                "name": f"{self.name[:_LONGEST_PREFIX].rstrip('.-')}-extended-resources-{digest}",
                "annotations": {EXTENDED_RESOURCE_CLAIM: "true"},
                "finalizers": [FINALIZER],
                "ownerReferences": [owner | {"controller": True}],
            },
            "spec": {"devices": {"requests": requests}},
        }
        return cast(ResourceClaim, parse(ResourceClaim.kind, made)), made

    def status_for(self, resources: Collection[str], claim: ResourceClaim) -> Json:
        """Tells the kubelet which container gets which request's devices."""
        mappings = [
            {
                "containerName": each.container,
                "resourceName": each.resource,
                "requestName": self._name(own),
            }
            for each, own in self._uses(resources)
        ]
        return {"resourceClaimName": claim.name, "requestMappings": mappings}

    def _name(self, request: ExtendedRequest) -> str:
        return f"container-{request.position}-request-{self.resources.index(request.resource)}"

    def _uses(self, resources: Collection[str]) -> list[Use]:
        wanted = [request for request in self.requests if request.resource in resources]
        uses = [(each, each) for each in wanted if each.keeps_running or not self.reuses]
        for resource in resources if self.reuses else ():
            uses += _borrowing([each for each in wanted if each.resource == resource])
        return uses


def _borrowing(requests: list[ExtendedRequest]) -> list[Use]:
    """For one resource's init containers. They run in turn, so they share what they still lack."""
    uses: list[Use] = []
    lacking: dict[ExtendedRequest, int] = {}
    for init in (each for each in requests if not each.keeps_running):
        left = init.count
        for lender in requests:
            if left > 0 and lender.keeps_running and lender.position > init.position:
                uses.append((init, lender))
                left -= lender.count
        if left > 0:
            lacking[init] = left
    if lacking:
        neediest = max(lacking, key=lacking.__getitem__)
        uses += [(init, structs.replace(neediest, count=lacking[neediest])) for init in lacking]
    return uses
