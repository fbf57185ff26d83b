"""The kinds that a profile's plugins bring, such as PodGroups and ElasticQuotas."""

from collections.abc import Iterator, Mapping

from cluster.explain.section import some
from cluster.simulate.objects import KINDS, Inventory, Json, Manifest, Origin, merged
from workers.engine import SchedulerConfig
from workers.model import Kind, Pod, Record
from workers.model.gangs import PriorityClass, SucceededPod
from workers.model.membership import GANG_SIZE


def of(config: SchedulerConfig) -> Mapping[str, Kind]:
    known = {*KINDS, SucceededPod.kind}
    return {name: kind for name, kind in config.kinds.items() if name not in known}


def named(inventory: Inventory, api_version: str, written: str) -> Kind | None:
    """Several APIs have a PodGroup, so Berth's name for a kind need not be the written one."""
    for kind in inventory.plugin_kinds.values():
        same_api = kind.path == f"/apis/{api_version}/{kind.plural}"
        if same_api and (written == kind.name or f"{written.lower()}s" == kind.plural):
            return kind
    return None


def records(inventory: Inventory, config: SchedulerConfig) -> Iterator[Record]:
    """What the plugins watch beyond the built-in kinds."""
    kinds = config.kinds
    also_simulated = (
        "Job",
        "PriorityClass",
        "ResourceQuota",
        "DeviceClass",
        "ResourceSlice",
        "ResourceClaim",
    )
    for name in (*inventory.plugin_kinds, *also_simulated):
        for manifest in inventory.all(name) if name in kinds else ():
            yield manifest.record(Record, kinds[name])
    if PriorityClass.kind in kinds:
        for manifest in _classes_that_pods_show(inventory):
            yield manifest.record(Record, kinds[PriorityClass.kind])
    for pod in inventory.succeeded if SucceededPod.kind in kinds else ():
        yield pod.record(Record, kinds[SucceededPod.kind])


def _classes_that_pods_show(inventory: Inventory) -> Iterator[Manifest]:
    """A dump often lacks the classes, and a group that names a missing one would wait."""
    known = {"", None, *(each.name for each in inventory.all(PriorityClass.kind))}
    for pod in inventory.all("Pod"):
        if (name := pod.spec.get("priorityClassName")) not in known and "priority" in pod.spec:
            known.add(name)
            body = {"metadata": {"name": name}, "value": pod.spec["priority"]}
            body["preemptionPolicy"] = pod.spec.get("preemptionPolicy", "PreemptLowerPriority")
            yield Manifest(PriorityClass.kind, body, pod.origin)


def names_a_gang(template: Json, origin: Origin) -> bool:
    model = Manifest("Pod", merged(template, metadata={"name": "model"}), origin)
    return GANG_SIZE in model.annotations or model.record(Pod).membership is not None


def lacks_format(inventory: Inventory, pod: Pod) -> bool:
    """The pod names a PodGroup, and nothing says that the cluster has that API."""
    kind = pod.membership.kind if pod.membership else ""
    return kind in inventory.plugin_kinds and not (inventory[kind] or kind in inventory.served)


def note_missing_groups(inventory: Inventory, pods: list[Pod]) -> None:
    missing = {p.membership.key for p in pods if p.membership and lacks_format(inventory, p)}
    if missing:
        reason = "the input has no PodGroup of this format, so its pods are placed one by one"
        inventory.cannot_check("PodGroup", some(sorted(missing)), reason)
