"""What a pod holds on its node during an in-place resize. Versions count it differently.

Each container has three sizes: the spec's, the one that the kubelet has allocated, and the one
that the runtime has applied. An Infeasible resize will never happen, so its spec is left out.
"""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

from msgspec import field

from workers.model.base import Proto, Shape
from workers.model.quantity import Quantity, amounts
from workers.model.requests import (
    Amounts,
    Container,
    Demand,
    Requests,
    ResourcesShape,
    at_pod_level,
    largest,
)
from workers.model.version import POD_LEVEL_RESIZE, POD_WIDE_RESIZE_SUMS

HeldByVersion = tuple[tuple[int, Requests], ...]
"""Pairs of a minor version and what the pod holds from that version on, oldest first."""


class ContainerStatusShape(Shape):
    name: Annotated[str, Proto(1)] = ""
    resources: Annotated[ResourcesShape | None, Proto(11)] = None
    allocated_resources: Annotated[dict[str, Quantity], Proto(10)] = field(default_factory=dict)


class Sizes(NamedTuple):
    """The part of a pod's status that tells its size."""

    containers: tuple[ContainerStatusShape, ...]
    resources: ResourcesShape | None
    allocated_resources: dict[str, Quantity] | None
    infeasible: bool


class _Reported(NamedTuple):
    allocated: Amounts
    applied: Amounts
    has_resources: bool


_NOT_REPORTED = _Reported({}, {}, has_resources=False)


def held_by_version(demand: Demand, sizes: Sizes) -> HeldByVersion:
    resize = _Resize(demand, sizes)
    if resize.is_settled():
        return ((0, demand.total()),)
    held = [(0, resize.sum_of_largest(demand.pod_level))]
    for minor, requests in (
        (POD_LEVEL_RESIZE, resize.sum_of_largest(resize.named_at_pod_level())),
        (POD_WIDE_RESIZE_SUMS, resize.largest_of_sums()),
    ):
        if requests != held[-1][1]:
            held.append((minor, requests))
    return tuple(held)


class _Resize:
    def __init__(self, demand: Demand, sizes: Sizes) -> None:
        self._demand, self._infeasible = demand, sizes.infeasible
        self._pod = _read(sizes.resources, sizes.allocated_resources or {}, "status")
        by_name = {
            status.name: _read(
                status.resources, status.allocated_resources, "status.containerStatuses[]"
            )
            for status in sizes.containers
        }
        self._containers = [(c, by_name.get(c.name, _NOT_REPORTED)) for c in demand.containers]

    def is_settled(self) -> bool:
        """Nothing is reported that the spec does not say, so every version counts the spec."""
        return not (self._infeasible or self._pod.allocated or self._pod.applied) and all(
            not size or size == container.requests
            for container, reported in self._containers
            for size in (reported.allocated, reported.applied)
        )

    def sum_of_largest(self, pod_level: Amounts) -> Requests:
        """Until 1.36: each container that keeps running holds the largest of its own sizes."""
        containers = [
            container._replace(requests=self._largest(container.requests, reported))
            if reported.has_resources and container.keeps_running
            else container
            for container, reported in self._containers
        ]
        return self._demand.total_of([containers], pod_level)

    def named_at_pod_level(self) -> Amounts:
        held = self._pod_level()
        return {name: held.get(name, 0) for name in self._demand.pod_level}

    def largest_of_sums(self) -> Requests:
        """From 1.37, so that moving CPU from one container to another takes no extra room."""
        versions: list[list[Container]] = [] if self._infeasible else [self._demand.containers]
        if self._pod.allocated and self._pod.applied:  # the kubelet has made the sums
            floor = largest(self._pod.allocated, self._pod.applied)
            return self._demand.total_of(versions, self._pod_level(), floor)
        allocated, applied = [], []
        for container, reported in self._containers:
            granted = reported.allocated or self._wanted(container.requests)
            allocated.append(container._replace(requests=granted))
            applied.append(container._replace(requests=reported.applied or granted))
        return self._demand.total_of([*versions, allocated, applied], self._pod_level())

    def _pod_level(self) -> Amounts:
        requests = self._demand.pod_level
        if requests and self._pod.has_resources:
            return at_pod_level(self._largest(requests, self._pod))
        return requests

    def _largest(self, requests: Amounts, reported: _Reported) -> Amounts:
        return largest(self._wanted(requests), reported.allocated, reported.applied)

    def _wanted(self, requests: Amounts) -> Amounts:
        return {} if self._infeasible else requests


def _read(
    resources: ResourcesShape | None, allocated: Mapping[str, Quantity], path: str
) -> _Reported:
    applied = resources.requests if resources else {}
    return _Reported(
        amounts(allocated, f"{path}.allocatedResources", validated=False),
        amounts(applied, f"{path}.resources.requests", validated=False),
        has_resources=resources is not None,
    )
