"""What a pod asks of a node: containers, sidecars, pod-level requests and overhead."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, field

from workers.model.base import Proto, Shape, Value
from workers.model.quantity import NANO, Quantity, amounts, is_extended, units
from workers.model.sharing import share

Amounts = dict[str, int]
Resources = tuple[tuple[str, int], ...]
"""Positive amounts by resource name, in the order of names. CPU is in millicores."""

CLASS_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"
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


class ExtendedRequest(Value, frozen=True):
    """One container's request for a resource that a DeviceClass could serve."""

    position: int
    """The container's, with init containers first."""
    container: str
    resource: str
    count: int
    keeps_running: bool


class ResourcesShape(Shape):
    requests: Annotated[dict[str, Quantity], Proto(2)] = field(default_factory=dict)


class PortShape(Shape):
    host_port: Annotated[int, Meta(ge=0, le=65535), Proto(2)] = 0
    hostIP: Annotated[str, Proto(5)] = ""
    protocol: Annotated[str, Proto(4)] = ""


class _RestartRule(Shape):
    action: Annotated[str, Proto(1)] = ""


class _Mount(Shape, omit_defaults=True):
    bind_mount_options: Annotated[tuple[str, ...], Proto(8)] = ()


class ContainerShape(Shape, omit_defaults=True):
    name: Annotated[str, Proto(1)] = ""
    image: Annotated[str, Proto(2)] = ""
    resources: Annotated[ResourcesShape | None, Proto(8)] = None
    ports: Annotated[tuple[PortShape, ...], Proto(6)] = ()
    restart_policy: Annotated[str, Proto(24)] = ""
    restart_policy_rules: Annotated[tuple[_RestartRule, ...], Proto(25)] = ()
    volume_mounts: Annotated[tuple[_Mount, ...], Proto(9)] = ()


class Container(NamedTuple):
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
        self.containers = [
            Container(
                c.name,
                _requests(c.resources, f"spec.initContainers[{i}]"),
                c.restart_policy == "Always",
            )
            for i, c in enumerate(init_containers)
        ] + [
            Container(c.name, _requests(c.resources, f"spec.containers[{i}]"), True)
            for i, c in enumerate(containers)
        ]
        self.pod_level = at_pod_level(_requests(pod_level, "spec"))
        self._overhead = amounts(overhead, "spec.overhead")

    def total(self) -> Requests:
        return self.total_of([self.containers], self.pod_level)

    def extended(self) -> tuple[ExtendedRequest, ...]:
        return tuple(
            ExtendedRequest(
                position, container.name, name, units(name, nanos), container.keeps_running
            )
            for position, container in enumerate(self.containers)
            for name, nanos in container.requests.items()
            if nanos and (is_extended(name) or name.startswith(CLASS_RESOURCE_PREFIX))
        )

    def container_total(self) -> Requests:
        """Without pod-level requests, which is how NodeResourcesFit scores an incoming pod."""
        return self.total_of([self.containers], {})

    def total_of(
        self,
        sizes: Sequence[Sequence[Container]],
        pod_level: Amounts,
        floor: Amounts | None = None,
    ) -> Requests:
        """`sizes` has the containers once for each size that they may have. The largest counts."""

        def with_defaults(defaults: Amounts) -> Amounts:
            total = dict(floor or ())
            for containers in sizes:
                _raise_to(total, _sum(containers, defaults))
            total.update(pod_level)
            _add(total, self._overhead)
            return total

        real = with_defaults({})
        defaults = _DEFAULTS
        if pod_level:
            defaults = {name: value for name, value in _DEFAULTS.items() if name not in real}
        nonzero = with_defaults(defaults)
        resources = tuple(
            (name, units(name, value))
            for name, value in sorted(real.items())
            if value and name != "pods"
        )
        cpu, memory = (units(name, nonzero.get(name, 0)) for name in _DEFAULTS)
        return share(Requests(resources, cpu, memory))


def at_pod_level(requests: Amounts) -> Amounts:
    """Those of them that a pod as a whole can request."""
    return {
        name: value
        for name, value in requests.items()
        if name in _DEFAULTS or name.startswith("hugepages-")
    }


def largest(*sizes: Amounts) -> Amounts:
    total: Amounts = {}
    for size in sizes:
        _raise_to(total, size)
    return total


def _sum(containers: Iterable[Container], defaults: Amounts) -> Amounts:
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
    return running


def _requests(resources: ResourcesShape | None, path: str) -> Amounts:
    return amounts(resources.requests, f"{path}.resources.requests") if resources else {}


def _add(total: Amounts, more: Amounts) -> None:
    for name, value in more.items():
        total[name] = total.get(name, 0) + value


def _raise_to(total: Amounts, floor: Amounts) -> None:
    for name, value in floor.items():
        if name not in total or value > total[name]:
            total[name] = value
