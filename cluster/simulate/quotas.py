"""ResourceQuota admission: the new pods and claims that the API server would refuse to create."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from cluster.simulate.admission import containers
from cluster.simulate.objects import Inventory, Json, Manifest, dig
from workers.model import PersistentVolumeClaim, Pod, format_quantity, parse_quantity
from workers.model.quantity import units

# A quota on one of these also makes every container state it.
_MANDATORY = {
    "cpu": ("requests", "cpu"),
    "memory": ("requests", "memory"),
    "requests.cpu": ("requests", "cpu"),
    "requests.memory": ("requests", "memory"),
    "limits.cpu": ("limits", "cpu"),
    "limits.memory": ("limits", "memory"),
}


@dataclass(slots=True)
class _Quota:
    name: str
    hard: dict[str, int]
    scopes: list[Json]
    used: Counter[str]

    def covers(self, manifest: Manifest) -> bool:
        return all(manifest.kind == "Pod" and _in_scope(manifest, s) for s in self.scopes)

    def refusal(self, manifest: Manifest, usage: Counter[str]) -> str | None:
        """In the API server's words."""
        if missing := _unstated(manifest, self.hard):
            return f"failed quota: {self.name}: must specify {','.join(missing)}"
        over = [
            name
            for name, most in sorted(self.hard.items())
            if usage[name] and self.used[name] + usage[name] > most
        ]
        if not over:
            return None

        def listed(amounts: dict[str, int]) -> str:
            return ",".join(f"{n}={format_quantity(_resource(n), amounts[n])}" for n in over)

        return (
            f"exceeded quota: {self.name}, requested: {listed(usage)}, "
            f"used: {listed(self.used)}, limited: {listed(self.hard)}"
        )


class Quotas:
    """Made before anything is changed, while the input's objects still match each `status`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._quotas: dict[str, list[_Quota]] = defaultdict(list)
        for manifest in inventory.all("ResourceQuota"):
            spec = manifest.spec
            scopes = [{"scopeName": scope} for scope in spec.get("scopes", ())]
            scopes += dig(spec, "scopeSelector", "matchExpressions") or ()
            used = Counter(_amounts(manifest.status.get("used", {})))
            quota = _Quota(manifest.name, _amounts(spec.get("hard", {})), scopes, used)
            self._quotas[manifest.namespace].append(quota)
        # Leave in `used` only the share of objects that the input lacks.
        for kind, usage_of in _USAGE.items():
            for manifest in inventory.all(kind):
                if manifest.exists:
                    for quota in self._covering(manifest):
                        quota.used -= usage_of(manifest)

    def admit(self, kind: str) -> list[tuple[Manifest, str]]:
        """Create the new objects in the order written. Removes and returns those refused."""
        refused = []
        charged = (m for m in self._inventory.all(kind) if m.namespace in self._quotas)
        for manifest in sorted(charged, key=lambda m: (not m.exists, m.origin.position)):
            if manifest.terminating:
                continue
            quotas, usage = self._covering(manifest), _USAGE[kind](manifest)
            refusals = (quota.refusal(manifest, usage) for quota in quotas)
            if not manifest.exists and (reason := next(filter(None, refusals), None)):
                self._inventory.remove(manifest)
                refused.append((manifest, reason))
            else:
                for quota in quotas:
                    quota.used += usage
        return refused

    def _covering(self, manifest: Manifest) -> list[_Quota]:
        return [q for q in self._quotas.get(manifest.namespace, ()) if q.covers(manifest)]


def _resource(quota_name: str) -> str:
    return quota_name.removeprefix("requests.").removeprefix("limits.")


def _amounts(quantities: Json) -> dict[str, int]:
    return {name: units(_resource(name), parse_quantity(q)) for name, q in quantities.items()}


def _pod_usage(pod: Manifest) -> Counter[str]:
    usage = Counter({"pods": 1, "count/pods": 1})
    for name, amount in pod.record(Pod).spec.requests.resources:
        usage[name] = usage[f"requests.{name}"] = amount

    # Limits add up over containers by the same rule as requests.
    def with_limits_as_requests(holder: Json) -> Json:
        return holder | {"resources": {"requests": dig(holder, "resources", "limits") or {}}}

    spec: Json = with_limits_as_requests(pod.spec) | {"overhead": {}}
    for field in ("initContainers", "containers"):
        spec[field] = [with_limits_as_requests(container) for container in spec.get(field, ())]
    overhead = _amounts(pod.spec.get("overhead", {}))
    for name, amount in (
        pod.with_body(pod.body | {"spec": spec}).record(Pod).spec.requests.resources
    ):
        usage[f"limits.{name}"] = amount + overhead.get(name, 0)
    return usage


def _claim_usage(manifest: Manifest) -> Counter[str]:
    claim = manifest.record(PersistentVolumeClaim)
    usage = Counter({"count/persistentvolumeclaims": 1})
    for prefix in ("", f"{claim.storage_class}.storageclass.storage.k8s.io/"):
        usage[f"{prefix}persistentvolumeclaims"] = 1
        usage[f"{prefix}requests.storage"] = claim.request
    return usage


_USAGE: dict[str, Callable[[Manifest], Counter[str]]] = {
    "Pod": _pod_usage,
    "PersistentVolumeClaim": _claim_usage,
}


def _unstated(manifest: Manifest, hard: dict[str, int]) -> list[str]:
    if manifest.kind != "Pod" or manifest.spec.get("resources"):
        return []
    return [
        name
        for name, place in sorted(_MANDATORY.items())
        if name in hard
        and any(dig(c, "resources", *place) is None for _, c in containers(manifest.spec))
    ]


def _in_scope(pod: Manifest, requirement: Json) -> bool:
    spec = pod.spec
    match requirement.get("scopeName"):
        case "Terminating":
            return "activeDeadlineSeconds" in spec
        case "NotTerminating":
            return "activeDeadlineSeconds" not in spec
        case "BestEffort":
            return _is_best_effort(spec)
        case "NotBestEffort":
            return not _is_best_effort(spec)
        case "CrossNamespacePodAffinity":
            return _names_other_namespaces(spec.get("affinity"))
        case "PriorityClass":
            name = spec.get("priorityClassName")
            operator: str = requirement.get("operator", "Exists")
            if operator in ("In", "NotIn"):
                return (name in requirement.get("values", ())) == (operator == "In")
            return bool(name) == (operator == "Exists")
    return False


def _is_best_effort(spec: Json) -> bool:
    holders = [spec, *(container for _, container in containers(spec))]
    return not any(
        parse_quantity(dig(holder, "resources", *place) or 0)
        for holder in holders
        for place in _MANDATORY.values()
    )


def _names_other_namespaces(affinity: object) -> bool:
    if isinstance(affinity, dict):
        if affinity.get("namespaces") or "namespaceSelector" in affinity:
            return True
        affinity = list(affinity.values())
    return isinstance(affinity, list) and any(map(_names_other_namespaces, affinity))
