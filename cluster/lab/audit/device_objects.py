"""The facts that the checks read from the objects of Dynamic Resource Allocation."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from kubernetes.utils import parse_quantity

from cluster.lab.audit.labels import Json, Labels, NodeSelector, node_selector

_BY_DRIVER = re.compile(r"""\s*device\.driver\s*==\s*(["'])([-.\w]+)\1\s*""")
_PLAIN_FIELDS = {"deviceClassName", "allocationMode", "count"}

Quantities = Mapping[str, Decimal]


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str

    def __str__(self) -> str:
        return "/".join(self)


class Device(NamedTuple):
    id: DeviceId
    node: str
    selector: NodeSelector | None  # with neither, every node reaches it
    shareable: bool
    capacity: Quantities
    draws: Quantities  # on its pool's counters, each named set/counter
    plain: bool  # any request that selects it can have it, if it is free

    def reaches(self, node: str, labels: Labels) -> bool:
        return self.selector.admits(node, labels) if self.selector else self.node in ("", node)


class Slice(NamedTuple):
    pool: tuple[str, str]  # with its driver
    generation: int
    slices_in_pool: int
    devices: tuple[Device, ...]
    counters: Quantities


def read_slice(resource_slice: Json) -> Slice:
    spec = resource_slice["spec"]
    return Slice(
        pool=(spec["driver"], spec["pool"]["name"]),
        generation=spec["pool"].get("generation", 0),
        slices_in_pool=spec["pool"]["resourceSliceCount"],
        devices=tuple(_read_device(device, spec) for device in spec.get("devices") or ()),
        counters=_counters(spec.get("sharedCounters"), "name"),
    )


def _read_device(device: Json, spec: Json) -> Device:
    place = device if spec.get("perDeviceNodeSelection") else spec
    capacity = device.get("capacity") or {}
    special = ("taints", "consumesCounters", "allowMultipleAllocations", "bindingConditions")
    return Device(
        id=DeviceId(spec["driver"], spec["pool"]["name"], device["name"]),
        node=place.get("nodeName", ""),
        selector=node_selector(place.get("nodeSelector")),
        shareable=bool(device.get("allowMultipleAllocations")),
        capacity={name: parse_quantity(each["value"]) for name, each in capacity.items()},
        draws=_counters(device.get("consumesCounters"), "counterSet"),
        plain=not any(device.get(field) for field in special),
    )


def _counters(sets: list[Json] | None, name_field: str) -> Quantities:
    return {
        f"{each[name_field]}/{name}": parse_quantity(counter["value"])
        for each in sets or ()
        for name, counter in each["counters"].items()
    }


class Grant(NamedTuple):
    """One device of an allocation."""

    device: DeviceId
    admin: bool  # such access occupies nothing
    share: Quantities | None  # None for the whole device


class DeviceClaim(NamedTuple):
    uid: str
    grants: tuple[Grant, ...] | None  # None until it is allocated
    reach: NodeSelector | None
    consumers: frozenset[str]  # UIDs
    for_a_group: bool  # it is reserved for something other than pods
    terminating: bool
    wants: tuple[str, int] | None  # a class and a count, if that is all that it asks for


def read_device_claim(claim: Json) -> DeviceClaim:
    status = claim.get("status") or {}
    allocation, consumers = status.get("allocation"), status.get("reservedFor") or ()
    results = ((allocation or {}).get("devices") or {}).get("results") or ()
    return DeviceClaim(
        uid=claim["metadata"]["uid"],
        grants=None if allocation is None else tuple(map(_read_grant, results)),
        reach=node_selector((allocation or {}).get("nodeSelector")),
        consumers=frozenset(consumer["uid"] for consumer in consumers),
        for_a_group=any(consumer["resource"] != "pods" for consumer in consumers),
        terminating="deletionTimestamp" in claim["metadata"],
        wants=_plain_request(claim["spec"].get("devices") or {}),
    )


def _read_grant(result: Json) -> Grant:
    consumed = result.get("consumedCapacity") or {}
    share = {name: parse_quantity(amount) for name, amount in consumed.items()}
    return Grant(
        device=DeviceId(result["driver"], result["pool"], result["device"]),
        admin=bool(result.get("adminAccess")),
        share=share if result.get("shareID") else None,
    )


def _plain_request(wanted: Json) -> tuple[str, int] | None:
    requests = wanted.get("requests") or []
    if len(requests) != 1 or wanted.get("constraints") or "exactly" not in requests[0]:
        return None
    request = {field: value for field, value in requests[0]["exactly"].items() if value}
    if request.keys() - _PLAIN_FIELDS or request.get("allocationMode") == "All":
        return None
    return request["deviceClassName"], request.get("count", 1)


class DeviceClass(NamedTuple):
    driver: str  # empty unless the class selects by driver alone: the audit evaluates no CEL


def read_device_class(device_class: Json) -> DeviceClass:
    selectors = device_class["spec"].get("selectors") or ()
    expression = " && ".join(each.get("cel", {}).get("expression", "") for each in selectors)
    found = _BY_DRIVER.fullmatch(expression)
    return DeviceClass(found[2] if found else "")


def claims_of(pod: Json) -> tuple[str, ...]:
    """Their keys. One that is yet to be made from its template has an empty name."""
    status = pod.get("status") or {}
    made = {
        entry["name"]: entry.get("resourceClaimName")  # None if the pod turned out not to need it
        for entry in status.get("resourceClaimStatuses") or ()
    }
    names = [
        entry.get("resourceClaimName") or made.get(entry["name"], "")
        for entry in pod["spec"].get("resourceClaims") or ()
    ]
    names.append((status.get("extendedResourceClaimStatus") or {}).get("resourceClaimName"))
    namespace = pod["metadata"]["namespace"]
    return tuple(f"{namespace}/{name}" for name in dict.fromkeys(names) if name is not None)
