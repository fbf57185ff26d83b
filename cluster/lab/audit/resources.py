"""What a pod takes from its node: resources and host ports."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from kubernetes.utils import parse_quantity

from cluster.lab.audit.labels import Json

Amounts = Mapping[str, int]  # millicores of cpu, whole units of the rest
_Exact = dict[str, Decimal]
_Size = Callable[[Json], _Exact]

DEFAULT_MINOR = 34
_quantity = lru_cache(maxsize=1 << 16)(parse_quantity)


def allocatable(status: Json) -> Amounts:
    return _rounded(_exact(status.get("allocatable")))


def amounts(quantities: Json | None) -> Amounts:
    """With the zeros, which are limits too."""
    exact = _exact(quantities)
    return {**dict.fromkeys(exact, 0), **_rounded(exact)}


def requests(spec: Json, status: Json, minor: int = DEFAULT_MINOR) -> Amounts:
    """The pod's effective requests as Kubernetes 1.`minor` counts them, and one of `pods`."""
    reported = {
        container["name"]: container
        for field in ("containerStatuses", "initContainerStatuses")
        for container in status.get(field) or ()
    }
    infeasible = any(
        condition["type"] == "PodResizePending" and condition.get("reason") == "Infeasible"
        for condition in status.get("conditions") or ()
    )

    def wanted(holder: Json) -> _Exact:
        return {} if infeasible else _asked(holder)

    def resizing(holder: Json, has: Json) -> _Exact:
        """During a resize, it holds the larger of what it wants and what it has."""
        if "resources" not in has:
            return _asked(holder)
        return _largest(wanted(holder), _allocated(has), _asked(has))

    def allocated(container: Json) -> _Exact:
        return _allocated(reported.get(container["name"], {})) or wanted(container)

    def applied(container: Json) -> _Exact:
        return _asked(reported.get(container["name"], {})) or allocated(container)

    if minor < 37:
        total = _over_containers(spec, lambda c: resizing(c, reported.get(c["name"], {})), _asked)
    elif _allocated(status) and _asked(status):
        total = _largest(_over_containers(spec, wanted, wanted), _allocated(status), _asked(status))
    else:
        total = _largest(*(_over_containers(spec, f, f) for f in (wanted, allocated, applied)))

    if pod_level := _asked(spec):
        held = resizing(spec, status) if minor >= 35 else pod_level
        names = filter(_is_pod_level, held) if minor >= 37 else pod_level
        total |= {name: held.get(name, Decimal(0)) for name in names}
    total = _sum(total, _exact(spec.get("overhead")))
    # An extended resource that a ResourceClaim serves is not the node's to give.
    for mapping in (status.get("extendedResourceClaimStatus") or {}).get("requestMappings") or ():
        total.pop(mapping["resourceName"], None)
    return {**_rounded(total), "pods": 1}


def _over_containers(spec: Json, running: _Size, initializing: _Size) -> _Exact:
    sidecars: _Exact = {}
    starting: _Exact = {}
    for container in spec.get("initContainers") or ():
        if _is_sidecar(container):
            sidecars = _sum(sidecars, running(container))
        else:
            starting = _largest(starting, _sum(sidecars, initializing(container)))
    return _largest(starting, _sum(sidecars, *map(running, spec["containers"])))


def total(amounts: Iterable[Amounts]) -> Counter[str]:
    used: Counter[str] = Counter()
    for each in amounts:
        for name, amount in each.items():
            used[name] += amount
    return used


def excess(name: str, used: int, limit: int) -> str:
    unit = "m" if name == "cpu" else ""
    return f"{name} {used}{unit} of {limit}{unit}"


class HostPort(NamedTuple):
    protocol: str
    port: int
    ip: str

    def clashes(self, other: "HostPort") -> bool:
        same_address = self.ip == other.ip or "0.0.0.0" in (self.ip, other.ip)
        return self[:2] == other[:2] and same_address


def host_ports(spec: Json) -> tuple[HostPort, ...]:
    sidecars = filter(_is_sidecar, spec.get("initContainers") or ())
    return tuple(
        HostPort(port.get("protocol") or "TCP", port["hostPort"], port.get("hostIP") or "0.0.0.0")
        for container in (*spec["containers"], *sidecars)
        for port in container.get("ports") or ()
        if port.get("hostPort")
    )


def _allocated(status: Json) -> _Exact:
    return _exact(status.get("allocatedResources"))


def _is_pod_level(name: str) -> bool:
    return name in ("cpu", "memory") or name.startswith("hugepages-")


def _is_sidecar(container: Json) -> bool:
    return container.get("restartPolicy") == "Always"


def _asked(holder: Json) -> _Exact:
    return _exact((holder.get("resources") or {}).get("requests"))


def _exact(quantities: Json | None) -> _Exact:
    return {name: _quantity(text) for name, text in (quantities or {}).items()}


def _sum(*parts: _Exact) -> _Exact:
    result: _Exact = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = result.get(name, 0) + amount
    return result


def _largest(*parts: _Exact) -> _Exact:
    result: _Exact = {}
    for part in parts:
        for name, amount in part.items():
            result[name] = max(amount, result.get(name, amount))
    return result


def _rounded(amounts: _Exact) -> Amounts:
    return {
        name: math.ceil(amount * 1000 if name == "cpu" else amount)
        for name, amount in amounts.items()
        if amount
    }
