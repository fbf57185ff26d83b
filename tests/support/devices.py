"""Short ways to write device objects, for the engine's tests and the end-to-end cases alike."""

from cluster.lab.sandbox import objects

DRIVER = "gpu.example"
_TYPES = {bool: "bool", int: "int", str: "string"}


def _thing(kind, name, spec):
    metadata = {"name": name}
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def selectors(*expressions):
    own = f'device.attributes["{DRIVER}"]'
    return [{"cel": {"expression": text.replace("$", own)}} for text in expressions]


def growing(step, last):
    """A short selector that the API server accepts, in which `a` grows by `step` 20 times."""
    return "cel.bind(a, [1], " + f"cel.bind(a, {step}, " * 20 + last + ")" * 21


def device_class(name="gpu", **spec):
    spec.setdefault("selectors", selectors(f'device.driver == "{DRIVER}"'))
    return _thing("DeviceClass", name, spec)


def device(name, fields=None, **attributes):
    typed = {key: {_TYPES[type(value)]: value} for key, value in attributes.items()}
    return {"name": name, "attributes": typed, **(fields or {})}


def offer(where, *devices, name=None, generation=1, slices=1, **spec):
    """A slice of a pool named after its node, unless `spec` says which nodes it serves."""
    if not {"allNodes", "nodeSelector", "perDeviceNodeSelection"} & spec.keys():
        spec["nodeName"] = where
    pool = {"name": where, "generation": generation, "resourceSliceCount": slices}
    listed = [device(each) if isinstance(each, str) else each for each in devices]
    return _thing(
        "ResourceSlice", name or where, {"driver": DRIVER, "pool": pool, "devices": listed, **spec}
    )


def wanting(*expressions, **fields):
    return {"deviceClassName": "gpu", "selectors": selectors(*expressions), **fields}


def claim(name, *requests, **devices):
    """The requests are named r0, r1..., and a list of them is a `firstAvailable` of s0, s1..."""
    named = [
        {"name": f"r{i}", "exactly": request}
        if isinstance(request, dict)
        else {
            "name": f"r{i}",
            "firstAvailable": [{"name": f"s{j}", **sub} for j, sub in enumerate(request)],
        }
        for i, request in enumerate(requests or [wanting()])
    ]
    devices.setdefault("config", [{"opaque": {"driver": DRIVER, "parameters": {"for": name}}}])
    return _thing("ResourceClaim", name, {"devices": {"requests": named, **devices}})


def user(name, *claims, **spec):
    """A pod that uses these claims, or else the one of its own name."""
    entries = [{"name": each, "resourceClaimName": each} for each in claims or [name]]
    return objects.pod(name, resourceClaims=entries, **spec)


def allocated(claim):
    """Each device of a claim's allocation, as "pool/device"."""
    allocation = claim.get("status", {}).get("allocation") or {"devices": {}}
    return [f"{r['pool']}/{r['device']}" for r in allocation["devices"].get("results", [])]
