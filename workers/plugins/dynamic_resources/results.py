"""The allocator's choices as a claim's `status.allocation`."""

import uuid
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec

from workers.model import Requirement, format_quantity
from workers.model.claims import AllocationShape, ResourceClaim
from workers.model.devices import Device, Json
from workers.model.quantity import NANO
from workers.plugins.devices.index import Assumed, Devices
from workers.plugins.dynamic_resources.allocator import Choice


def assume(claim: ResourceClaim, choices: Sequence[Choice], node: str, index: Devices) -> Assumed:
    devices = [choice.candidate.device for choice in choices]
    written: Json = {"devices": {"results": [_result(choice) for choice in choices]}}
    if config := _config(claim, choices, index):
        written["devices"]["config"] = config
    if term := _node_term(devices, node):
        written["nodeSelector"] = {"nodeSelectorTerms": [term]}
    # Always: where the server keeps it, kube-scheduler cannot share an allocation that lacks it.
    now = datetime.fromtimestamp(index.cluster.now, UTC)
    written["allocationTimestamp"] = now.strftime("%Y-%m-%dT%H:%M:%SZ")
    return Assumed(claim, msgspec.convert(written, AllocationShape).read(), written)


def _result(choice: Choice) -> Json:
    request, device, share = choice.request, choice.candidate.device, choice.candidate.share
    driver, pool, name = device.id
    optional = {
        "adminAccess": request.admin_access,
        "tolerations": msgspec.to_builtins(list(request.tolerations)),
        "skipNodeOperations": list(device.skip_node_operations),
        "bindingConditions": list(device.binding_conditions),
        "bindingFailureConditions": list(device.binding_failure_conditions),
        "shareID": share is not None and str(uuid.uuid4()),
        "consumedCapacity": {name: _quantity(amount) for name, amount in share or ()},
    }
    result = {"request": request.name, "driver": driver, "pool": pool, "device": name}
    return result | {field: value for field, value in optional.items() if value}


def _quantity(nanos: int) -> str:
    return f"{nanos}n" if nanos % NANO else format_quantity("memory", nanos // NANO)


def _config(claim: ResourceClaim, choices: Sequence[Choice], index: Devices) -> list[Json]:
    chosen = list(dict.fromkeys(choice.request for choice in choices))
    by_class: dict[str, list[str]] = {}
    for request in chosen:
        by_class.setdefault(request.device_class, []).append(request.name)
    config = [
        entry | {"source": "FromClass", "requests": requests}
        for name, requests in by_class.items()
        if (device_class := index.device_class(name))
        for entry in device_class.config
    ]
    for entry in claim.config:
        names = tuple(entry.get("requests") or ())
        if not names or any(request.is_among(names) for request in chosen):
            config.append(entry | {"source": "FromClaim"})
    return config


def _node_term(devices: Sequence[Device], node: str) -> Json:
    if any(device.reach.node_name or device.binds_to_node for device in devices):
        return {"matchFields": _requirements([Requirement("metadata.name", "In", (node,))])}
    selectors = filter(None, (device.reach.selector for device in devices))
    terms = [term for selector in selectors for term in selector.terms]
    parts = {
        "matchExpressions": _requirements(r for term in terms for r in term.labels.requirements),
        "matchFields": _requirements(r for term in terms for r in term.fields),
    }
    return {field: requirements for field, requirements in parts.items() if requirements}


def _requirements(requirements: Iterable[Requirement]) -> list[Json]:
    return [
        {"key": rule.key, "operator": rule.operator, "values": list(rule.values)}
        for rule in dict.fromkeys(requirements)
    ]
