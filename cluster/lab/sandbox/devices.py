"""Builders of the objects of Dynamic Resource Allocation, as plain dicts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.objects import Object

API_VERSION = "resource.k8s.io/v1"
DRIVER = "gpu.example.com"  # also the name of the class that selects all its devices
FINALIZER = "resource.kubernetes.io/delete-protection"
ADMIN_ACCESS = {"resource.kubernetes.io/admin-access": "true"}  # labels for a namespace
MAX_PER_SLICE = 128

# What is on by default from Kubernetes 1.36. Every component needs them.
GATES = (
    "DRAPartitionableDevices",
    "DRAConsumableCapacity",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRADeviceBindingConditions",
)
TAINT_RULES_API = "resource.k8s.io/v1alpha3"  # kube-scheduler 1.34 awaits it under DRADeviceTaints

Attribute = bool | int | str | Object


def device_class(name: str = DRIVER, *selectors: str, **spec: Any) -> Object:
    """It selects the devices of `DRIVER`, unless it is given CEL expressions."""
    selectors = selectors or (f'device.driver == "{DRIVER}"',)
    return _object("DeviceClass", {"name": name}, {"selectors": _cel(selectors), **spec})


def device(
    name: str,
    attributes: Mapping[str, Attribute] | None = None,
    capacity: Mapping[str, str | Object] | None = None,
    **fields: Any,
) -> Object:
    """A dict is taken as it is: `{"version": "1.0.0"}`, or a capacity with its requestPolicy."""
    types = {bool: "bool", int: "int", str: "string"}
    return {
        "name": name,
        "attributes": {
            key: value if isinstance(value, dict) else {types[type(value)]: value}
            for key, value in (attributes or {}).items()
        },
        "capacity": {
            key: value if isinstance(value, dict) else {"value": value}
            for key, value in (capacity or {}).items()
        },
        **fields,
    }


def resource_slice(
    name: str,
    devices: Sequence[Object],
    *,
    driver: str = DRIVER,
    pool: str | None = None,
    generation: int = 1,
    slice_count: int = 1,
    **spec: Any,
) -> Object:
    """Other keywords are fields of its spec, among them `nodeName`, `allNodes` or the like."""
    about = {"name": pool or name, "generation": generation, "resourceSliceCount": slice_count}
    spec = {"driver": driver, "pool": about, "devices": list(devices), **spec}
    return _object("ResourceSlice", {"name": name}, spec)


def gpus(node: str, count: int) -> Object:
    """A slice of equal GPUs on one node, shaped like those of Kubernetes' example driver."""
    attributes: dict[str, Attribute] = {
        "model": "LATEST-GPU-MODEL",
        "driverVersion": {"version": "1.0.0"},
    }
    cards = [
        device(f"gpu-{i}", attributes | {"index": i}, {"memory": "80Gi"}) for i in range(count)
    ]
    return resource_slice(f"{node}-gpus", cards, pool=node, nodeName=node)


def equip(nodes: Iterable[Object], count: int) -> list[Object]:
    """The class and the slices that give each node that many GPUs."""
    slices = [gpus(node["metadata"]["name"], count) for node in nodes]
    return [device_class(), *slices] if count else []


def request(name: str = "gpu", *selectors: str, of: str = DRIVER, **fields: Any) -> Object:
    """For devices `of` a class. Other keywords are fields of `exactly`, such as `count`."""
    return {"name": name, "exactly": {"deviceClassName": of, "selectors": _cel(selectors)} | fields}


def first_available(name: str, *requests: Object) -> Object:
    """A request that takes the first of these that can be met."""
    subrequests = [{"name": each["name"]} | each["exactly"] for each in requests]
    return {"name": name, "firstAvailable": subrequests}


def claim(name: str, *requests: Object, namespace: str = "default", **fields: Any) -> Object:
    """For one GPU, unless it is given requests. Other keywords are `constraints` and `config`."""
    spec = {"devices": {"requests": list(requests or [request()]), **fields}}
    return _object("ResourceClaim", {"name": name, "namespace": namespace}, spec)


def template(name: str, *requests: Object, **as_claim: Any) -> Object:
    """Only the controller manager makes claims from it."""
    made = claim(name, *requests, **as_claim)
    return _object("ResourceClaimTemplate", made["metadata"], {"spec": made["spec"]})


def pod(name: str, *claims: str, templates: Sequence[str] = (), **as_pod: Any) -> Object:
    """A pod that uses the named claims and templates. Other keywords are those of `objects.pod`."""
    sources = [{"resourceClaimName": each} for each in claims]
    sources += [{"resourceClaimTemplateName": each} for each in templates]
    entries = [{"name": f"claim-{i}"} | source for i, source in enumerate(sources)]
    built = objects.pod(name, resourceClaims=entries, **as_pod)
    built["spec"]["containers"][0]["resources"]["claims"] = [{"name": e["name"]} for e in entries]
    return built


def allocated(claim: Object) -> list[str]:
    """The devices that a stored claim holds, each as pool/name."""
    allocation = claim.get("status", {}).get("allocation", {})
    results = allocation.get("devices", {}).get("results", ())
    return [f"{result['pool']}/{result['device']}" for result in results]


def _object(kind: str, metadata: Object, spec: Object) -> Object:
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}


def _cel(expressions: Iterable[str]) -> list[Object]:
    return [{"cel": {"expression": expression}} for expression in expressions]
