"""What a pod asks of a node: containers, sidecars, pod-level requests, overhead and resizes."""

from collections.abc import Iterable, Mapping
from typing import Annotated, NamedTuple

from msgspec import Meta, field

from workers.model.base import Shape, Value
from workers.model.quantity import NANO, Quantity, amounts, units
from workers.model.sharing import share

Amounts = dict[str, int]
Resources = tuple[tuple[str, int], ...]
"""Positive amounts by resource name, in the order of names. CPU is in millicores."""

_DEFAULTS = {"cpu": NANO // 10, "memory": 200 * 2**20 * NANO}


class Requests(Value, frozen=True):
    resources: Resources = ()
    nonzero_cpu: int = 0
    """Like `nonzero_memory`, with a default for each container that names none. Scores use it."""
    nonzero_memory: int = 0

    def get(self, resource: str) -> int:
        for name, value in self.resources:
            if name == resource:
                return value
        return 0


class ResourcesShape(Shape):
    requests: dict[str, Quantity] = field(default_factory=dict)


class PortShape(Shape):
    host_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    hostIP: str = ""
    protocol: str = ""


class ContainerShape(Shape):
    name: str = ""
    image: str = ""
    resources: ResourcesShape | None = None
    ports: tuple[PortShape, ...] = ()
    restart_policy: str = ""


class ContainerStatusShape(Shape):
    name: str = ""
    resources: ResourcesShape | None = None
    allocated_resources: dict[str, Quantity] = field(default_factory=dict)


class _Container(NamedTuple):
    name: str
    requests: Amounts
    keeps_running: bool
    """An app container or a sidecar, as opposed to an init container that runs to its end."""


class Demand:
    """A pod's requests as written, from which each kind of total is derived."""

    def __init__(
        self,
        init_containers: Iterable[ContainerShape],
        containers: Iterable[ContainerShape],
        pod_level: ResourcesShape | None,
        overhead: Mapping[str, Quantity],
    ) -> None:
        self._containers = [
            _Container(
                c.name,
                _requests(c.resources, f"spec.initContainers[{i}]"),
                c.restart_policy == "Always",
            )
            for i, c in enumerate(init_containers)
        ] + [
            _Container(c.name, _requests(c.resources, f"spec.containers[{i}]"), True)
            for i, c in enumerate(containers)
        ]
        self._pod_level = {
            name: value
            for name, value in _requests(pod_level, "spec").items()
            if name in _DEFAULTS or name.startswith("hugepages-")
        }
        self._overhead = amounts(overhead, "spec.overhead")

    def total(self) -> Requests:
        return self._total(self._containers, self._pod_level)

    def container_total(self) -> Requests:
        """Without pod-level requests, which is how NodeResourcesFit scores an incoming pod."""
        return self._total(self._containers, {})

    def has_pod_level(self) -> bool:
        return bool(self._pod_level)

    def resized_total(self, statuses: Iterable[ContainerStatusShape], infeasible: bool) -> Requests:
        """While a resize is under way, a container holds the larger of its old and new size."""
        by_name = {status.name: status for status in statuses if status.resources}
        containers = []
        for container in self._containers:
            status = by_name.get(container.name)
            if status and status.resources and container.keeps_running:
                held = {} if infeasible else dict(container.requests)
                for field_name, reported in (
                    ("resources.requests", status.resources.requests),
                    ("allocatedResources", status.allocated_resources),
                ):
                    path = f"status.containerStatuses[].{field_name}"
                    _raise_to(held, amounts(reported, path, validated=False))
                container = container._replace(requests=held)
            containers.append(container)
        return self._total(containers, self._pod_level)

    def _total(self, containers: list[_Container], pod_level: Amounts) -> Requests:
        real = self._sum(containers, pod_level, {})
        defaults = _DEFAULTS
        if pod_level:
            defaults = {name: value for name, value in _DEFAULTS.items() if name not in real}
        nonzero = self._sum(containers, pod_level, defaults)
        resources = tuple(
            (name, units(name, value))
            for name, value in sorted(real.items())
            if value and name != "pods"
        )
        cpu, memory = (units(name, nonzero.get(name, 0)) for name in _DEFAULTS)
        return share(Requests(resources, cpu, memory))

    def _sum(self, containers: list[_Container], pod_level: Amounts, defaults: Amounts) -> Amounts:
        running: Amounts = {}
        peak: Amounts = {}
        for container in containers:
            requests = defaults | container.requests
            if container.keeps_running:
                _add(running, requests)
            else:
                # It runs beside the sidecars declared before it. A resource that only they
                # request is covered by `running`, which never falls.
                for name in requests:
                    requests[name] += running.get(name, 0)
                _raise_to(peak, requests)
        _raise_to(running, peak)
        running.update(pod_level)
        _add(running, self._overhead)
        return running


def _requests(resources: ResourcesShape | None, path: str) -> Amounts:
    return amounts(resources.requests, f"{path}.resources.requests") if resources else {}


def _add(total: Amounts, more: Amounts) -> None:
    for name, value in more.items():
        total[name] = total.get(name, 0) + value


def _raise_to(total: Amounts, floor: Amounts) -> None:
    for name, value in floor.items():
        total[name] = max(total.get(name, 0), value)
