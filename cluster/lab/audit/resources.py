"""What a pod takes from its node: resources and host ports."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from kubernetes.utils import parse_quantity

from cluster.lab.audit.labels import Json

Amounts = Mapping[str, int]  # millicores of cpu, whole units of the rest
_Exact = dict[str, Decimal]

_quantity = lru_cache(maxsize=1 << 16)(parse_quantity)


def allocatable(status: Json) -> Amounts:
    return _rounded(_exact(status.get("allocatable")))


def amounts(quantities: Json | None) -> Amounts:
    """With the zeros, which are limits too."""
    exact = _exact(quantities)
    return {**dict.fromkeys(exact, 0), **_rounded(exact)}


def requests(spec: Json, status: Json) -> Amounts:
    """The pod's effective requests, and one of `pods`."""
    granted = _granted(status)
    infeasible = any(
        condition["type"] == "PodResizePending" and condition.get("reason") == "Infeasible"
        for condition in status.get("conditions") or ()
    )

    def running(container: Json) -> _Exact:
        """During a resize, a container holds the larger of what it wants and what it has."""
        has = granted.get(container["name"])
        if has is None:
            return _asked(container)
        return has if infeasible else _largest(has, _asked(container))

    sidecars: _Exact = {}
    starting: _Exact = {}
    for container in spec.get("initContainers") or ():
        if _is_sidecar(container):
            sidecars = _sum(sidecars, running(container))
        else:
            starting = _largest(starting, _sum(sidecars, _asked(container)))
    total = _largest(starting, _sum(sidecars, *map(running, spec["containers"])))
    total = _sum(total | _asked(spec), _exact(spec.get("overhead")))
    # An extended resource that a ResourceClaim serves is not the node's to give.
    for mapping in (status.get("extendedResourceClaimStatus") or {}).get("requestMappings") or ():
        total.pop(mapping["resourceName"], None)
    return {**_rounded(total), "pods": 1}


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


def _granted(status: Json) -> dict[str, _Exact]:
    return {
        container["name"]: _largest(_asked(container), _exact(container.get("allocatedResources")))
        for field in ("containerStatuses", "initContainerStatuses")
        for container in status.get(field) or ()
        if "resources" in container
    }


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


def _largest(one: _Exact, other: _Exact) -> _Exact:
    return one | {name: max(amount, one.get(name, amount)) for name, amount in other.items()}


def _rounded(amounts: _Exact) -> Amounts:
    return {
        name: math.ceil(amount * 1000 if name == "cpu" else amount)
        for name, amount in amounts.items()
        if amount
    }
