"""What the API server does to a new pod, as far as scheduling can tell.

Defaulting, then the admission plugins that are on by default, then validation. Each step leaves
alone what is already done, so a pod from a dump passes through unchanged.
"""

from collections import defaultdict
from collections.abc import Iterator

from cluster.simulate.objects import Inventory, Json, Manifest, dig, merged
from workers.config.errors import FieldError, FieldPath, nearest, quote
from workers.model import Pod, format_quantity, parse_quantity
from workers.model.node import as_decimal
from workers.model.version import NUMERIC_TOLERATIONS

_SYSTEM_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}
_STANDARD_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_CONTAINER_LISTS = ("initContainers", "containers")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class Admission:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._limits: dict[str, list[Json]] = defaultdict(list)
        for limit_range in inventory.all("LimitRange"):
            limits = limit_range.spec.get("limits") or ()
            self._limits[limit_range.namespace] += (
                item for item in limits if item.get("type") == "Container"
            )

        # A dump often lacks the classes, but its pods show what they hold.
        self._priorities: dict[str, Json] = {
            pod.spec["priorityClassName"]: pod.spec | {"value": pod.spec["priority"]}
            for pod in inventory.all("Pod")
            if pod.spec.get("priorityClassName") and "priority" in pod.spec
        }
        self._priorities |= {name: {"value": value} for name, value in _SYSTEM_PRIORITIES.items()}
        self._priorities |= {c.name: c.body for c in inventory.all("PriorityClass")}
        defaults = [c.body for c in inventory.all("PriorityClass") if c.body.get("globalDefault")]
        self._priorities[""] = min(defaults, key=lambda c: c["value"], default={"value": 0})

    def admit(self, pod: Manifest) -> Manifest:
        """The pod as the API server would store it. Raises InputError if it would refuse it."""
        if pod.stored and pod.spec.get("nodeName"):
            return pod
        limits = [] if pod.stored else self._limits[pod.namespace]
        with pod.origin.blamed():
            spec = _map_containers(pod.spec, [])
            spec = _with_pod_level_requests(pod, spec)
            spec = _map_containers(spec, limits) if limits else spec
            spec = self._with_priority(spec)
            spec = self._with_runtime_class(spec, stored=pod.stored)
            spec = _with_default_tolerations(spec)
            if not pod.stored:
                spec = _with_label_keys(spec, pod.labels)
                self._validate(pod, spec, limits)
        return pod.with_body(pod.body | {"spec": spec})

    def _with_priority(self, spec: Json) -> Json:
        name = spec.get("priorityClassName", "")
        if "priority" in spec:
            return spec
        if name not in self._priorities:
            raise _missing("PriorityClass", "priorityClassName", name, self._priorities)
        chosen = self._priorities[name]
        if not name and (default := dig(chosen, "metadata", "name")):
            spec = spec | {"priorityClassName": default}
        policy = chosen.get("preemptionPolicy", "PreemptLowerPriority")
        return {"preemptionPolicy": policy} | spec | {"priority": chosen["value"]}

    def _with_runtime_class(self, spec: Json, *, stored: bool) -> Json:
        name, classes = spec.get("runtimeClassName"), self._inventory["RuntimeClass"]
        if not name or stored:
            return spec
        if name not in classes:
            if "overhead" in spec:
                return spec
            raise _missing("RuntimeClass", "runtimeClassName", name, classes)
        runtime = classes[name].body
        selector = dig(runtime, "scheduling", "nodeSelector") or {}
        for key, value in selector.items():
            if spec.get("nodeSelector", {}).get(key, value) != value:
                raise FieldError(
                    ("spec", "nodeSelector", key), f"RuntimeClass {name} requires {quote(value)}"
                )
        overhead = dig(runtime, "overhead", "podFixed") or {}
        spec = merged(spec, nodeSelector=selector, overhead=overhead)
        return tolerating(spec, dig(runtime, "scheduling", "tolerations") or [])

    def _validate(self, pod: Manifest, spec: Json, ranges: list[Json]) -> None:
        _check_requests(spec.get("resources", {}), ("spec", "resources"))
        for path, container in containers(spec):
            resources, path = container["resources"], (*path, "resources")
            _check_requests(resources, path)
            _check_ranges(resources, ranges, path)
            for name, request in resources["requests"].items():
                limit = resources["limits"].get(name)
                exact = limit is not None and parse_quantity(limit) == parse_quantity(request)
                if not (exact or _can_be_overcommitted(name)):
                    self._inventory.down[pod.key] = (
                        f"the API server refuses it without a limit for {name} equal to the request"
                    )
        for index, toleration in enumerate(spec["tolerations"]):
            path = ("spec", "tolerations", index)
            exists = toleration.get("operator") == "Exists"
            if not exists and not toleration.get("key"):
                raise FieldError((*path, "operator"), "must be Exists when there is no key")
            if exists and toleration.get("value"):
                raise FieldError((*path, "value"), "must be empty when the operator is Exists")
            if toleration.get("operator") in ("Gt", "Lt"):
                self._check_comparison(toleration, path)

    def _check_comparison(self, toleration: Json, path: FieldPath) -> None:
        if self._inventory.version.minor < NUMERIC_TOLERATIONS:
            needs = f"needs --kubernetes-version 1.{NUMERIC_TOLERATIONS} or later"
            raise FieldError((*path, "operator"), f"{toleration['operator']} {needs}")
        if as_decimal(value := toleration.get("value", "")) is None:
            raise FieldError((*path, "value"), f"expected an integer, got {quote(value)}")


def tolerating(spec: Json, tolerations: list[Json]) -> Json:
    own = spec.get("tolerations", [])
    return spec | {"tolerations": own + [extra for extra in tolerations if extra not in own]}


def _can_be_overcommitted(resource: str) -> bool:
    is_extended = "/" in resource and "kubernetes.io/" not in resource
    return not (is_extended or resource.startswith("hugepages-"))


def _missing(kind: str, field: str, name: str, known: Json) -> FieldError:
    match = nearest(name, filter(None, known), cutoff=0.8)
    hint = f'did you mean "{match}"?' if match else "add it to the input"
    return FieldError(("spec", field), f"there is no {kind} {quote(name)}; {hint}")


def containers(spec: Json) -> Iterator[tuple[FieldPath, Json]]:
    for field in _CONTAINER_LISTS:
        for index, container in enumerate(spec.get(field, ())):
            yield ("spec", field, index), container


def _map_containers(spec: Json, ranges: list[Json]) -> Json:
    host_network = spec.get("hostNetwork", False)
    return spec | {
        field: [_with_defaults(container, ranges, host_network) for container in spec[field]]
        for field in _CONTAINER_LISTS
        if field in spec
    }


def _with_defaults(container: Json, ranges: list[Json], host_network: bool) -> Json:
    limits = dig(container, "resources", "limits") or {}
    requests = limits | (dig(container, "resources", "requests") or {})
    for item in ranges:
        default_limits = item.get("max", {}) | item.get("default", {})
        limits = default_limits | limits
        requests = item.get("min", {}) | default_limits | item.get("defaultRequest", {}) | requests
    container = merged(container, resources={"limits": limits, "requests": requests})
    if host_network:
        container["ports"] = [
            port | {"hostPort": port.get("hostPort") or port.get("containerPort", 0)}
            for port in container.get("ports", ())
        ]
    return container


def _with_pod_level_requests(pod: Manifest, spec: Json) -> Json:
    """With pod-level limits, a missing request is the containers' total, or else the limit."""
    if not (limits := dig(spec, "resources", "limits")):
        return spec
    bare = {field: spec[field] for field in _CONTAINER_LISTS if field in spec}
    totals = pod.with_body(pod.body | {"spec": bare}).record(Pod).spec.requests.resources
    named = {name for _, c in containers(spec) for name in c["resources"]["requests"]}
    from_containers = {
        name: format_quantity(name, dict(totals).get(name, 0)) for name in named & {"cpu", "memory"}
    }
    requests = limits | from_containers | spec["resources"].get("requests", {})
    return merged(spec, resources={"requests": requests})


def _with_default_tolerations(spec: Json) -> Json:
    own = spec.get("tolerations", [])
    added = [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
        for key in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
        if not any(
            t.get("key", "") in ("", key) and t.get("effect", "") in ("", "NoExecute") for t in own
        )
    ]
    return tolerating(spec, added)


def _with_label_keys(spec: Json, labels: dict[str, str]) -> Json:
    """Fold matchLabelKeys and mismatchLabelKeys into their selectors."""

    def fold(term: Json) -> Json:
        if (selector := term.get("labelSelector")) is None:
            return term
        added = [
            {"key": key, "operator": operator, "values": [labels[key]]}
            for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn"))
            for key in term.get(field, ())
            if key in labels
        ]
        expressions = selector.get("matchExpressions", []) + added
        return merged(term, labelSelector={"matchExpressions": expressions}) if added else term

    if constraints := spec.get("topologySpreadConstraints"):
        spec = spec | {"topologySpreadConstraints": [fold(c) for c in constraints]}
    for side in ("podAffinity", "podAntiAffinity"):
        if terms := dig(spec, "affinity", side):
            folded = {
                _REQUIRED: [fold(term) for term in terms.get(_REQUIRED, ())],
                _PREFERRED: [
                    weighted | {"podAffinityTerm": fold(weighted["podAffinityTerm"])}
                    for weighted in terms.get(_PREFERRED, ())
                ],
            }
            spec = merged(spec, affinity={side: folded})
    return spec


def _check_requests(resources: Json, path: FieldPath) -> None:
    for side in ("limits", "requests"):
        for name in resources.get(side, ()):
            _check_resource_name(name, (*path, side, name))
    for name, limit in resources.get("limits", {}).items():
        request = resources.get("requests", {}).get(name, 0)
        if parse_quantity(request) > parse_quantity(limit):
            raise FieldError(
                (*path, "requests", name), f"{request} is more than the limit, {limit}"
            )


def _check_resource_name(name: str, path: FieldPath) -> None:
    if "/" in name or name.startswith("hugepages-") or name in _STANDARD_RESOURCES:
        return
    if match := nearest(name, _STANDARD_RESOURCES, cutoff=0.8):
        raise FieldError(path, f'{quote(name)} is not valid; did you mean "{match}"?')
    raise FieldError(path, f"{quote(name)} needs a domain, as in example.com/{name}")


def _check_ranges(resources: Json, ranges: list[Json], path: FieldPath) -> None:
    for item in ranges:
        for name, least in item.get("min", {}).items():
            if parse_quantity(resources["requests"][name]) < parse_quantity(least):
                raise FieldError(
                    (*path, "requests", name), f"a LimitRange requires at least {least}"
                )
        for name, most in item.get("max", {}).items():
            if parse_quantity(resources["limits"][name]) > parse_quantity(most):
                raise FieldError((*path, "limits", name), f"a LimitRange allows at most {most}")
