"""ResourceClaims: the devices that they ask for, and those that they have been given."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, NamedTuple

from msgspec import field

from workers.model.base import Metadata, ModelError, Proto, Record, Shape, Value, timestamp
from workers.model.devices import (
    Amounts,
    DeviceId,
    DeviceSelectorShape,
    Json,
    read_amounts,
    read_selectors,
)
from workers.model.node import Toleration
from workers.model.quantity import Quantity
from workers.model.selectors import NodeSelector, NodeSelectorShape

FINALIZER = "resource.kubernetes.io/delete-protection"
EXTENDED_RESOURCE_CLAIM = "resource.kubernetes.io/extended-resource-claim"
MAX_CONSUMERS = 256
MAX_DEVICES = 32


class PodClaim(Value, frozen=True):
    """An entry of a pod's `resourceClaims`."""

    name: str
    claim_name: str
    """Empty until the controller has made the claim from its template."""
    from_template: bool


class DeviceToleration(Toleration, frozen=True, rename="camel", omit_defaults=True):
    toleration_seconds: int | None = None
    """The eviction controller reads it from the allocation. None is for ever, and 0 is at once."""


class Request(Value, frozen=True, kw_only=True):
    """An `exactly` request, or one of the subrequests of `firstAvailable`."""

    name: str
    """As results name it: "request", or "request/subrequest"."""
    device_class: str
    selectors: tuple[str, ...] = ()
    count: int | None = 1
    """None asks for all matching devices."""
    unknown_mode: str = ""
    """An `allocationMode` that a later Kubernetes has added."""
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: Amounts = ()

    def is_among(self, names: tuple[str, ...]) -> bool:
        """An empty list means every request, and a request's name covers its subrequests."""
        return not names or self.name in names or self.name.partition("/")[0] in names


class Constraint(Value, frozen=True):
    attribute: str
    distinct: bool
    requests: tuple[str, ...]


class DeviceClaim(Value, frozen=True):
    """All of a claim's spec that decides which devices it gets."""

    requests: tuple[tuple[Request, ...], ...]
    """Each with its alternatives, in order of preference."""
    constraints: tuple[Constraint, ...] = ()


class DeviceUse(NamedTuple):
    device: DeviceId
    share: Amounts | None = None
    """The capacity that it consumes. None takes the whole device."""


class AllocatedDevice(Value, frozen=True):
    device: DeviceId
    admin_access: bool
    share_id: str
    consumed: Amounts
    binding_conditions: tuple[str, ...]
    binding_failure_conditions: tuple[str, ...]
    request: str = ""


class Allocation(Value, frozen=True):
    devices: tuple[AllocatedDevice, ...]
    node_selector: NodeSelector | None
    made: float
    """0 unless the API server has binding conditions enabled."""

    @property
    def uses(self) -> tuple[DeviceUse, ...]:
        return tuple(
            DeviceUse(result.device, result.consumed if result.share_id else None)
            for result in self.devices
            if not result.admin_access
        )


class Consumer(Value, frozen=True, rename="camel", omit_defaults=True):
    resource: str = ""
    name: str = ""
    uid: str = ""
    api_group: str = ""


class ResourceClaim(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "ResourceClaim"
    terminating: bool
    controller_uid: str
    for_extended_resources: bool
    finalizers: tuple[str, ...]
    spec: DeviceClaim
    config: tuple[Json, ...]
    allocation: Allocation | None
    reserved_for: tuple[Consumer, ...]
    true_conditions: Mapping[tuple[DeviceId, str], frozenset[str]]
    """What the drivers report, by device and share ID."""

    def is_reserved_for(self, uid: str) -> bool:
        return any(consumer.uid == uid for consumer in self.reserved_for)


class OpenClaimIntent(Record, frozen=True, kw_only=True):
    """No API object: the leader's note that a write to this version of a claim may yet land.

    Its key is the claim's UID.
    """

    kind: ClassVar[str] = "OpenClaimIntent"
    uses: tuple[DeviceUse, ...]


class ClaimsBehind(Record, frozen=True, kw_only=True):
    """No API object: the leader's note that it may not know all that earlier leaders allocated."""

    kind: ClassVar[str] = "ClaimsBehind"


CLAIMS_BEHIND = ClaimsBehind(uid="", namespace="", name="", key="", resource_version=0)


class _CapacityRequests(Shape):
    requests: dict[str, Quantity] = field(default_factory=dict)


class _Exact(Shape):
    name: str = ""
    device_class_name: str = ""
    selectors: tuple[DeviceSelectorShape, ...] = ()
    allocation_mode: str = ""
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: _CapacityRequests = field(default_factory=_CapacityRequests)

    def read(self, name: str, path: str) -> Request:
        if self.count < 0:
            raise ModelError(f"{path}.count: must be greater than zero")
        mode = self.allocation_mode
        return Request(
            name=name,
            device_class=self.device_class_name,
            selectors=read_selectors(self.selectors),
            count=None if mode == "All" else self.count or 1,
            unknown_mode="" if mode in ("ExactCount", "All") else mode,
            admin_access=self.admin_access,
            tolerations=self.tolerations,
            capacity=read_amounts(self.capacity.requests, f"{path}.capacity.requests"),
        )


class _Request(Shape):
    name: str = ""
    exactly: _Exact | None = None
    first_available: tuple[_Exact, ...] = ()

    def read(self, path: str) -> tuple[Request, ...]:
        """Empty for a kind of request that a later Kubernetes has added."""
        if self.exactly:
            return (self.exactly.read(self.name, f"{path}.exactly"),)
        return tuple(
            option.read(f"{self.name}/{option.name}", f"{path}.firstAvailable[{i}]")
            for i, option in enumerate(self.first_available)
        )


class _Constraint(Shape):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""

    def read(self) -> Constraint:
        attribute = self.match_attribute or self.distinct_attribute
        return Constraint(attribute, bool(self.distinct_attribute), self.requests)


class _Devices(Shape):
    requests: tuple[_Request, ...] = ()
    constraints: tuple[_Constraint, ...] = ()
    config: tuple[Json, ...] = ()


class _Spec(Shape):
    devices: _Devices = field(default_factory=_Devices)


class _Named(Shape):
    driver: str = ""
    pool: str = ""
    device: str = ""
    share_id: str = field(default="", name="shareID")

    @property
    def id(self) -> DeviceId:
        return self.driver, self.pool, self.device


class _Result(_Named):
    request: str = ""
    admin_access: bool = False
    consumed_capacity: dict[str, Quantity] = field(default_factory=dict)
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()


class _Results(Shape):
    results: tuple[_Result, ...] = ()


class AllocationShape(Shape):
    devices: _Results = field(default_factory=_Results)
    node_selector: NodeSelectorShape | None = None
    allocation_timestamp: str = ""

    def read(self) -> Allocation:
        path = "status.allocation"
        devices = tuple(
            AllocatedDevice(
                result.id,
                result.admin_access,
                result.share_id,
                read_amounts(result.consumed_capacity, f"{path}.devices.consumedCapacity"),
                result.binding_conditions,
                result.binding_failure_conditions,
                result.request,
            )
            for result in self.devices.results
        )
        selector = self.node_selector.read(f"{path}.nodeSelector") if self.node_selector else None
        made = timestamp(self.allocation_timestamp, f"{path}.allocationTimestamp")
        return Allocation(devices, selector, made)


class _Condition(Shape):
    type: str = ""
    status: str = ""


class _DeviceStatus(_Named):
    conditions: tuple[_Condition, ...] = ()


class _Status(Shape):
    allocation: AllocationShape | None = None
    reserved_for: tuple[Consumer, ...] = ()
    devices: tuple[_DeviceStatus, ...] = ()


class _ClaimMetadata(Metadata):
    finalizers: tuple[str, ...] = ()


class ResourceClaimShape(Shape):
    metadata: _ClaimMetadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    def read(self) -> ResourceClaim:
        meta, devices, status = self.metadata, self.spec.devices, self.status
        controller = meta.controller()
        return ResourceClaim(
            **meta.identity(namespaced=True),
            terminating=bool(meta.deletion_timestamp),
            controller_uid=controller.uid if controller else "",
            for_extended_resources=meta.annotations.get(EXTENDED_RESOURCE_CLAIM) == "true",
            finalizers=meta.finalizers,
            spec=DeviceClaim(
                tuple(
                    r.read(f"spec.devices.requests[{i}]") for i, r in enumerate(devices.requests)
                ),
                tuple(constraint.read() for constraint in devices.constraints),
            ),
            config=devices.config,
            allocation=status.allocation.read() if status.allocation else None,
            reserved_for=status.reserved_for,
            true_conditions={
                (device.id, device.share_id): frozenset(
                    condition.type for condition in device.conditions if condition.status == "True"
                )
                for device in status.devices
            },
        )


class PodClaimShape(Shape):
    name: Annotated[str, Proto(1)] = ""
    resource_claim_name: Annotated[str, Proto(3)] = ""


class PodClaimStatusShape(Shape):
    name: Annotated[str, Proto(1)] = ""
    resource_claim_name: Annotated[str, Proto(2)] = ""


def read_pod_claims(
    entries: tuple[PodClaimShape, ...], statuses: tuple[PodClaimStatusShape, ...]
) -> tuple[PodClaim, ...]:
    """A status without a claim's name says that the entry needs no claim."""
    generated = {status.name: status.resource_claim_name for status in statuses}
    return tuple(
        PodClaim(
            entry.name,
            entry.resource_claim_name or generated.get(entry.name, ""),
            from_template=not entry.resource_claim_name,
        )
        for entry in entries
        if entry.resource_claim_name or generated.get(entry.name) != ""
    )
