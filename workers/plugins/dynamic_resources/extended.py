"""The claim that the scheduler makes for a pod's extended resources.

A node that advertises such a resource serves it as ever, through its device plugin. So the claim
asks only for what the pod's node lacks, and is named after that: making it twice does no harm.
"""

import hashlib
from collections.abc import Collection, Iterator
from typing import cast

import numpy as np

from workers.model import Pod, parse
from workers.model.base import Value
from workers.model.claims import EXTENDED_RESOURCE_CLAIM, FINALIZER, ResourceClaim
from workers.model.devices import Json
from workers.model.extended import served_by_classes
from workers.model.requests import ExtendedRequest
from workers.state.cluster import Cluster
from workers.state.table import Mask, NodeTable

_LONGEST_PREFIX = 200


class Extended(Value, frozen=True):
    namespace: str
    name: str
    uid: str
    classes: tuple[tuple[str, str], ...]
    """Each resource with its class."""
    totals: tuple[int, ...]
    requests: tuple[ExtendedRequest, ...]

    @classmethod
    def of(cls, pod: Pod, cluster: Cluster) -> "Extended | None":
        if not (classes := served_by_classes(pod, cluster)):
            return None
        totals = tuple(map(pod.spec.requests.get, classes))
        requests = pod.spec.extended_requests
        return cls(pod.namespace, pod.name, pod.uid, tuple(classes.items()), totals, requests)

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
                "name": name,
                "exactly": {"deviceClassName": classes[request.resource], "count": request.count},
            }
            for name, request in self._named(resources)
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
            {"containerName": each.container, "resourceName": each.resource, "requestName": name}
            for name, each in self._named(resources)
        ]
        return {"resourceClaimName": claim.name, "requestMappings": mappings}

    def _named(self, resources: Collection[str]) -> Iterator[tuple[str, ExtendedRequest]]:
        for request in self.requests:
            if request.resource in resources:
                number = self.resources.index(request.resource)
                yield f"container-{request.position}-request-{number}", request
