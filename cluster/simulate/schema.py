"""Checks a manifest's field names and types, and the values that scheduling depends on.

Names and types come from the OpenAPI models of the Kubernetes client. A misspelt `nodeSelecter`
would otherwise be dropped in silence, and the simulation would answer another question.
"""

from collections.abc import Collection
from datetime import UTC, datetime
from functools import cache
from typing import Any

from cluster.simulate.objects import Json
from workers.config import selectors, shapes
from workers.config.documents import Unquoted
from workers.config.errors import FieldError, FieldPath, nearest, quote
from workers.config.shapes import Shape, integer, list_of, map_of, one_of, text
from workers.model import ModelError, parse_quantity

_INT32 = 2**31 - 1


def quantity(value: Any, path: FieldPath) -> str:
    written = text(value, path).strip()
    if isinstance(value, Unquoted) and written.replace("_", "").isdecimal():
        written = written.replace("_", "")
    try:
        amount = parse_quantity(written)
    except ModelError:
        raise FieldError(
            path, f"{quote(value)} is not a quantity like 2, 0.5, 250m or 4Gi"
        ) from None
    if amount < 0:
        raise FieldError(path, f"{quote(value)} must not be negative")
    return written


def _timestamp(value: Any, path: FieldPath) -> str:
    try:
        moment = datetime.fromisoformat(text(value, path))
        if moment.tzinfo:
            moment = moment.astimezone(UTC)
    except (ValueError, OverflowError):
        raise FieldError(path, f"{quote(value)} is not a time like 2025-01-31T12:00:00Z") from None
    return moment.replace(tzinfo=None).isoformat(timespec="seconds") + "Z"


def _int_or_string(value: Any, path: FieldPath) -> Any:
    if isinstance(value, Unquoted) and value.isdecimal():
        return integer()(value, path)
    return value


def _container_resource(value: Any, path: FieldPath) -> str:
    name = selectors.qualified_name(value, path)
    if "/" in name or name.startswith("hugepages-"):
        return name
    standard = ("cpu", "memory", "ephemeral-storage")
    if name in standard or nearest(name, standard, 0.8):
        return str(one_of(*standard)(name, path))
    raise FieldError(path, f"{quote(name)} needs a domain, as in example.com/{name}")


_quantities = map_of(quantity)
_container_quantities = map_of(quantity, key=_container_resource)
_count = integer(0, _INT32)
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_access_modes = list_of(
    one_of("ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod")
)
_preemption_policy = one_of("PreemptLowerPriority", "Never")

_SCALARS: dict[str, Shape] = {
    "str": text,
    "int": integer(),
    "float": shapes.number,
    "bool": shapes.boolean,
    "datetime": _timestamp,
    "object": _int_or_string,
}

# Stricter than their OpenAPI types. A whole model, or "Model.field".
_RULES: dict[str, Shape] = {
    "V1LabelSelector": selectors.label_selector,
    "V1NodeSelectorTerm": selectors.node_selector_term,
    "V1NodeAffinity": selectors.node_affinity,
    "V1TopologySpreadConstraint": selectors.spread_constraint,
    "V1ObjectMeta.labels": selectors.labels,
    "V1ObjectMeta.managedFields": lambda value, path: [],
    "V1PodSpec.nodeSelector": selectors.labels,
    "V1PodSpec.overhead": _quantities,
    "V1PodSpec.priority": integer(-_INT32 - 1, _INT32),
    "V1PodSpec.preemptionPolicy": _preemption_policy,
    "V1ResourceRequirements.limits": _container_quantities,
    "V1ResourceRequirements.requests": _container_quantities,
    "V1ContainerStatus.allocatedResources": _quantities,
    "V1Container.restartPolicy": one_of("Always", "OnFailure", "Never"),
    "V1ContainerPort.containerPort": integer(1, 65535),
    "V1ContainerPort.hostPort": integer(0, 65535),
    "V1ContainerPort.protocol": one_of("", "TCP", "UDP", "SCTP"),
    "V1Toleration.effect": one_of("", *_EFFECTS),
    "V1Toleration.operator": one_of("", "Equal", "Exists"),
    "V1Taint.effect": one_of(*_EFFECTS),
    "V1WeightedPodAffinityTerm.weight": integer(1, 100),
    "V1PodAffinityTerm.topologyKey": selectors.qualified_name,
    "V1NodeStatus.capacity": _quantities,
    "V1NodeStatus.allocatable": _quantities,
    "V1Overhead.podFixed": _quantities,
    "V1PriorityClass.value": integer(-_INT32 - 1, _INT32),
    "V1PriorityClass.preemptionPolicy": _preemption_policy,
    "V1LimitRangeItem.default": _quantities,
    "V1LimitRangeItem.defaultRequest": _quantities,
    "V1LimitRangeItem.max": _quantities,
    "V1LimitRangeItem.min": _quantities,
    "V1VolumeResourceRequirements.requests": _quantities,
    "V1PersistentVolumeSpec.capacity": _quantities,
    "V1PersistentVolumeSpec.accessModes": _access_modes,
    "V1PersistentVolumeClaimSpec.accessModes": _access_modes,
    "V1StorageClass.volumeBindingMode": one_of("Immediate", "WaitForFirstConsumer"),
    "V1CSIStorageCapacity.capacity": quantity,
    "V1CSIStorageCapacity.maximumVolumeSize": quantity,
    "V1DeploymentSpec.replicas": _count,
    "V1ReplicaSetSpec.replicas": _count,
    "V1ReplicationControllerSpec.replicas": _count,
    "V1StatefulSetSpec.replicas": _count,
    "V1StatefulSetOrdinals.start": _count,
    "V1JobSpec.parallelism": _count,
    "V1JobSpec.completions": _count,
}

# Only what a simulation cannot do without: a container needs no image here.
_REQUIRED = {
    "V1Pod": ("spec",),
    "V1PodSpec": ("containers",),
    "V1PodTemplateSpec": ("spec",),
    "V1PodAffinityTerm": ("topologyKey",),
    "V1WeightedPodAffinityTerm": ("weight", "podAffinityTerm"),
    "V1Taint": ("key", "effect"),
    "V1NodeCondition": ("type", "status"),
    "V1PodCondition": ("type", "status"),
    "V1PersistentVolumeClaimVolumeSource": ("claimName",),
    "V1EphemeralVolumeSource": ("volumeClaimTemplate",),
    "V1PersistentVolumeClaimTemplate": ("spec",),
    "V1PersistentVolumeClaim": ("spec",),
    "V1PersistentVolume": ("spec",),
    "V1Volume": ("name",),
    "V1TopologySelectorLabelRequirement": ("key", "values"),
    "V1PriorityClass": ("value",),
    "V1StorageClass": ("provisioner",),
    **{
        name: required
        for kind in (
            "Deployment",
            "ReplicaSet",
            "ReplicationController",
            "StatefulSet",
            "DaemonSet",
            "Job",
        )
        for name, required in ((f"V1{kind}", ("spec",)), (f"V1{kind}Spec", ("template",)))
    },
}

# Mentioned where they do not belong, these have slipped an indentation level.
_PLACEMENT_FIELDS = {
    *("affinity", "nodeAffinity", "podAffinity", "podAntiAffinity", "topologySpreadConstraints"),
    *("nodeName", "nodeSelector", "tolerations", "taints", "labels", "matchLabels"),
    *("resources", "requests", "limits", "allocatable", "capacity", "volumes"),
    *("priorityClassName", "runtimeClassName", "schedulerName"),
    *("spec", "template", "replicas", "containers", "initContainers"),
}


@cache
def _model(name: str) -> Any:
    from kubernetes import client  # slow to import, and `berth --help` loads this module

    return getattr(client, name, None)


def is_builtin(kind: str) -> bool:
    return kind.isalnum() and any(_model(f"{prefix}{kind}") for prefix in ("V1", "V2", "CoreV1"))


class Schema:
    """Shapes, built as fields are first met, and the unknown fields of the latest object."""

    def __init__(self) -> None:
        self._shapes: dict[str, Shape] = {}
        self._unknown: list[tuple[FieldPath, Collection[str]]] = []

    def check(self, kind: str, value: Json, *, stored: bool) -> tuple[Json, list[FieldPath]]:
        """The typed object, and the fields that were left out of it as unknown.

        An unknown field may belong to a newer Kubernetes. It is a mistake only in an object that
        no API server has seen, and only if it resembles a field that we know.
        """
        self._unknown = []
        try:
            body = self._shape(f"V1{kind}")(value, ())
        finally:
            # A misspelling comes first, since it is often why a required field is missing.
            if not stored:
                self._refuse_misspellings()
        return body, [] if stored else [path for path, _ in self._unknown]

    def _refuse_misspellings(self) -> None:
        for path, known in self._unknown[:100]:
            name = str(path[-1])
            if name in _PLACEMENT_FIELDS:
                raise FieldError(path, "does not belong here; check its indentation")
            if match := nearest(name, known, cutoff=0.8):
                raise FieldError(path, f'unknown field; did you mean "{match}"?')

    def _shape(self, type_name: str) -> Shape:
        if type_name not in self._shapes:
            self._shapes[type_name] = self._build(type_name)
        return self._shapes[type_name]

    def _build(self, type_name: str) -> Shape:
        if known := _RULES.get(type_name) or _SCALARS.get(type_name):
            return known
        if type_name.startswith("List["):
            return list_of(self._lazy(type_name.removeprefix("List[")[:-1]))
        if type_name.startswith("Dict[str, "):
            return map_of(self._lazy(type_name.removeprefix("Dict[str, ")[:-1]))
        if (model := _model(type_name)) is None:
            return shapes.anything
        members = {
            field: _RULES.get(f"{type_name}.{field}") or self._lazy(model.openapi_types[attribute])
            for attribute, field in model.attribute_map.items()
        }
        return shapes.fields(
            members,
            _REQUIRED.get(type_name, ()),
            unknown=lambda path, known: self._unknown.append((path, known)),
        )

    def _lazy(self, type_name: str) -> Shape:
        return _SCALARS.get(type_name) or (lambda value, path: self._shape(type_name)(value, path))
