"""Checks a manifest's field names and types, and the values that scheduling depends on.

Names and types come from the OpenAPI models of the Kubernetes client. A misspelt `nodeSelecter`
would otherwise be dropped in silence, and the simulation would answer another question.
"""

from collections.abc import Collection
from datetime import datetime
from functools import cache
from types import GenericAlias
from typing import Annotated, Any, Literal, get_origin

from msgspec import Meta, defstruct

from cluster.simulate.objects import AUTOSCALER, KINDS, Json
from workers.config import selectors, validation
from workers.config.errors import FieldError, FieldPath, nearest
from workers.config.validation import INT32_MAX, NOT_EMPTY, Count

Outline = dict[str, Any]
"""A mapping's fields. A name that ends in ! is required. Each has a type, the name of an OpenAPI
model, an outline of its own, or a list that holds one of these."""


def _tidy_quantity(written: str) -> str:
    """Kubernetes trims a quantity, and YAML lets a number be written as 1_000."""
    digits = written.replace("_", "")
    return digits if digits.isdecimal() else written.strip()


_Quantity = Annotated[
    str,
    Meta(
        pattern=r"\A\+?([0-9]{1,400}(\.[0-9]{0,400})?|\.[0-9]{1,400})"
        r"([eE][-+]?[0-9]{1,3}|[numkMGTPE]|[KMGTPE]i)?\Z",
        description="a quantity of zero or more, like 2, 0.5, 250m or 4Gi",
        extra={"zero": "0", "tidy": _tidy_quantity},
    ),
]
QUANTITIES = dict[selectors.QualifiedName, _Quantity]
_Int32 = Annotated[int, Meta(ge=-INT32_MAX - 1, le=INT32_MAX)]
_Effect = Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]
_AccessModes = list[Literal["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"]]
_PreemptionPolicy = Literal["PreemptLowerPriority", "Never"]

_SCALARS: dict[str, Any] = {
    "str": str,
    "int": Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)],
    "float": float,
    "bool": bool,
    "datetime": Annotated[datetime, Meta(tz=True)],
    "object": int | str,  # a port or a budget
}

# Stricter than their OpenAPI types. A whole model, or "Model.field".
_RULES: dict[str, Any] = {
    "V1LabelSelector": selectors.LabelSelector,
    "V1NodeSelectorTerm": selectors.NodeSelectorTerm,
    "V1NodeAffinity": selectors.NodeAffinity,
    "V1TopologySpreadConstraint": selectors.SpreadConstraint,
    "V1ObjectMeta.labels": selectors.Labels,
    "V1ObjectMeta.managedFields": Any,
    "V1PodSpec.nodeSelector": selectors.Labels,
    "V1PodSpec.overhead": QUANTITIES,
    "V1PodSpec.priority": _Int32,
    "V1PodSpec.preemptionPolicy": _PreemptionPolicy,
    "V1ResourceRequirements.limits": QUANTITIES,
    "V1ResourceRequirements.requests": QUANTITIES,
    "V1ContainerStatus.allocatedResources": QUANTITIES,
    "V1PodStatus.allocatedResources": QUANTITIES,
    "V1Container.restartPolicy": Literal["Always", "OnFailure", "Never"],
    "V1ContainerPort.containerPort": Annotated[int, Meta(ge=1, le=65535)],
    "V1ContainerPort.hostPort": Annotated[int, Meta(ge=0, le=65535)],
    "V1ContainerPort.protocol": Literal["", "TCP", "UDP", "SCTP"],
    "V1Toleration.effect": Literal["", _Effect],
    "V1Toleration.operator": Literal["", "Equal", "Exists", "Gt", "Lt"],
    "V1Taint.effect": _Effect,
    "V1WeightedPodAffinityTerm.weight": selectors.Weight,
    "V1PodAffinityTerm.topologyKey": selectors.QualifiedName,
    "V1NodeStatus.capacity": QUANTITIES,
    "V1NodeStatus.allocatable": QUANTITIES,
    "V1Overhead.podFixed": QUANTITIES,
    "V1PriorityClass.value": _Int32,
    "V1PriorityClass.preemptionPolicy": _PreemptionPolicy,
    "V1LimitRangeItem.default": QUANTITIES,
    "V1LimitRangeItem.defaultRequest": QUANTITIES,
    "V1LimitRangeItem.max": QUANTITIES,
    "V1LimitRangeItem.min": QUANTITIES,
    "V1VolumeResourceRequirements.requests": QUANTITIES,
    "V1PersistentVolumeSpec.capacity": QUANTITIES,
    "V1PersistentVolumeSpec.accessModes": _AccessModes,
    "V1PersistentVolumeClaimSpec.accessModes": _AccessModes,
    "V1StorageClass.volumeBindingMode": Literal["Immediate", "WaitForFirstConsumer"],
    "V1CSIStorageCapacity.capacity": _Quantity,
    "V1CSIStorageCapacity.maximumVolumeSize": _Quantity,
    "V1VolumeResourceRequirements.limits": QUANTITIES,
    "V1EmptyDirVolumeSource.sizeLimit": _Quantity,
    "V1ResourceFieldSelector.divisor": _Quantity,
    "V1ResourceQuotaSpec.hard": dict[str, _Quantity],
    "V1ResourceQuotaStatus.used": dict[str, _Quantity],
    "V1OpaqueDeviceConfiguration.parameters": Any,
    "V1AllocatedDeviceStatus.data": Any,
    "V1DeviceCapacity.value": _Quantity,
    "V1Counter.value": _Quantity,
    "V1DeploymentSpec.replicas": Count,
    "V1ReplicaSetSpec.replicas": Count,
    "V1ReplicationControllerSpec.replicas": Count,
    "V1StatefulSetSpec.replicas": Count,
    "V1StatefulSetOrdinals.start": Count,
    "V1JobSpec.parallelism": Count,
    "V1JobSpec.completions": Count,
    "V2HorizontalPodAutoscalerSpec.metrics": Any,
    "V2HorizontalPodAutoscalerSpec.behavior": Any,
    "V1beta1DisruptionMode": dict[Literal["single", "all"], Any],
    "V1beta1PodGroupSchedulingPolicy.basic": dict[str, Any],
}

# The specs of custom resources, for which the client has no models.
_CUSTOM_SPECS: dict[str, Outline] = {
    "PodGroup": {"minMember": Count, "minResources": QUANTITIES, "scheduleTimeoutSeconds": Count},
    "VolcanoPodGroup": {
        "minMember": Count,
        "minResources": QUANTITIES,
        "minTaskMember": dict[str, Count],
        "priorityClassName": str,
        "queue": str,
        "networkTopology": Any,
        "subGroupPolicy": Any,
    },
    "KaiPodGroup": {
        "minMember": Count,
        "priorityClassName": str,
        "queue": str,
        "topologyConstraint": Any,
        "subGroups": Any,
        **dict.fromkeys(("preemptibility", "markUnschedulable", "schedulingBackoff"), Any),
        **dict.fromkeys(("parallelism", "completions", "backoffLimit"), Any),
    },
    "ElasticQuota": {"min": QUANTITIES, "max": QUANTITIES},
    "Queue": {
        "parent": str,
        "deserved": QUANTITIES,
        "guarantee": dict[Literal["resource"], QUANTITIES],
        "capability": QUANTITIES,
        "weight": Annotated[int, Meta(ge=0, le=65535)],
        "priority": _Int32,
        "reclaimable": bool,
        **dict.fromkeys(("affinity", "dequeueStrategy", "type", "extendClusters"), Any),
    },
    "Topology": {"levels": list[dict[Literal["nodeLabel"], str]]},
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
    "V1PodResourceClaim": ("name",),
    "V1PodResourceClaimStatus": ("name",),
    "V1ResourceClaimConsumerReference": ("name", "uid"),
    "V1ResourceClaimTemplate": ("spec",),
    "V1ResourceClaimTemplateSpec": ("spec",),
    "V1ResourceSlice": ("spec",),
    "V1ResourceSliceSpec": ("driver", "pool"),
    "V1ResourcePool": ("name", "resourceSliceCount"),
    "V1TopologySelectorLabelRequirement": ("key", "values"),
    "V1CronJob": ("spec",),
    "V1CronJobSpec": ("jobTemplate",),
    "V1JobTemplateSpec": ("spec",),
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
    "affinity", "nodeAffinity", "podAffinity", "podAntiAffinity", "topologySpreadConstraints",
    "nodeName", "nodeSelector", "tolerations", "taints", "labels", "matchLabels",
    "resources", "requests", "limits", "allocatable", "capacity", "volumes",
    "priorityClassName", "runtimeClassName", "schedulerName",
    "spec", "template", "replicas", "containers", "initContainers",
}  # fmt: skip


@cache
def _model(name: str) -> Any:
    from kubernetes import client  # slow to import, and `berth --help` loads this module

    return getattr(client, name, None)


def is_builtin(kind: str) -> bool:
    return kind.isalnum() and any(_model(f"{prefix}{kind}") for prefix in ("V1", "V2", "CoreV1"))


def check(
    kind: str, value: Json, spec: Outline | None = None, *, stored: bool
) -> tuple[Json, list[FieldPath]]:
    """The typed object, and the fields that were left out of it as unknown.

    `spec` outlines that of an operator's kind.
    An unknown field may belong to a newer Kubernetes. It is a mistake only in an object that
    no API server has seen, and only if it resembles a field that we know.
    """
    unknown: dict[FieldPath, Collection[str]] = {}
    if isinstance(metadata := value.get("metadata"), dict):
        value = value | {"metadata": metadata | {"managedFields": None}}  # large, and of no use
    try:
        body = validation.check(value, _object_type(kind, value, spec), unknown=unknown.__setitem__)
    finally:
        # A misspelling comes first, since it is often why a required field is missing.
        if not stored:
            _refuse_misspellings(unknown)
    return body, [] if stored else list(unknown)


def _object_type(kind: str, value: Json, spec: Outline | None) -> Any:
    if kind == "ResourceClaim":  # V1ResourceClaim is a container's reference to one
        return _type("ResourceV1ResourceClaim")
    if kind in KINDS:
        return _type(f"V1{kind}")
    if kind == AUTOSCALER:
        return _type(f"{'V1' if value.get('apiVersion') == 'autoscaling/v1' else 'V2'}{kind}")
    if kind == "KubernetesPodGroup":
        return _type("V1beta1PodGroup")
    if spec:
        parts = {"spec!": spec, "status": Any}
    elif kind in _CUSTOM_SPECS:
        parts = {"spec": _CUSTOM_SPECS[kind], "status": Any}
    else:  # of an external plugin's kind, only its own reader knows more than the metadata
        parts = dict.fromkeys(value, Any)
    if (key := (kind, *parts)) not in _custom_types:
        header = {"apiVersion": Any, "kind": Any, "metadata": "V1ObjectMeta"}
        _custom_types[key] = _outlined(parts | header)
    return _custom_types[key]


_custom_types: dict[tuple[str, ...], Any] = {}


def _outlined(part: Any) -> Any:
    if isinstance(part, str):
        return _type(part)
    if isinstance(part, list):
        return GenericAlias(list, _outlined(part[0]))
    if not isinstance(part, dict):
        return part
    written = {f"field{number}": name for number, name in enumerate(part)}
    fields: list[Any] = [
        (attribute, _outlined(part[name]), *(() if name.endswith("!") else (None,)))
        for attribute, name in written.items()
    ]
    names = {attribute: name.removesuffix("!") for attribute, name in written.items()}
    return defstruct("Custom", fields, kw_only=True, rename=names)


def _refuse_misspellings(unknown: dict[FieldPath, Collection[str]]) -> None:
    for path, known in list(unknown.items())[:100]:
        name = str(path[-1])
        if name in _PLACEMENT_FIELDS:
            raise FieldError(path, "does not belong here; check its indentation")
        if match := nearest(name, known, cutoff=0.8):
            raise FieldError(path, f'unknown field; did you mean "{match}"?')


@cache
def _type(name: str) -> Any:
    """The msgspec type for an OpenAPI type, such as V1Pod or List[V1Container]."""
    if known := _RULES.get(name) or _SCALARS.get(name):
        return known
    if name.startswith("List["):
        return GenericAlias(list, _type(name.removeprefix("List[")[:-1]))
    if name.startswith("Dict[str, "):
        return GenericAlias(dict, (str, _type(name.removeprefix("Dict[str, ")[:-1])))
    if (model := _model(name)) is None:
        return Any
    fields: list[Any] = []
    for attribute, field in model.attribute_map.items():
        member = _RULES.get(f"{name}.{field}") or _type(model.openapi_types[attribute])
        if field not in _REQUIRED.get(name, ()):
            fields.append((attribute, member, None))
        elif member is str or get_origin(member) is list:
            fields.append((attribute, Annotated[member, NOT_EMPTY]))
        else:
            fields.append((attribute, member))
    return defstruct(name, fields, kw_only=True, rename=model.attribute_map)
