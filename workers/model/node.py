"""Nodes, their taints, and the tolerations that answer them."""

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field

from workers.model.base import Labels, Metadata, Proto, Record, Shape, Value, timestamp
from workers.model.quantity import HUGE, Quantity, amounts, units
from workers.model.selectors import as_int64
from workers.model.sharing import share

Capacity = Annotated[int, Meta(ge=0, lt=HUGE)]


class Taint(Value, frozen=True):
    key: Annotated[str, Proto(1)]
    effect: Annotated[Literal["NoSchedule", "PreferNoSchedule", "NoExecute"], Proto(3)]
    value: Annotated[str, Proto(2)] = ""

    def tolerated_by(self, tolerations: Iterable["Toleration"]) -> bool:
        return any(toleration.tolerates(self) for toleration in tolerations)

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class Toleration(Value, frozen=True):
    key: Annotated[str, Proto(1)] = ""
    operator: Annotated[str, Proto(2)] = ""
    value: Annotated[str, Proto(3)] = ""
    effect: Annotated[str, Proto(4)] = ""

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        if self.operator in ("", "Equal"):
            return self.value == taint.value
        if self.operator in ("Gt", "Lt"):
            bound, value = as_decimal(self.value), as_decimal(taint.value)
            if bound is None or value is None:
                return False
            return value > bound if self.operator == "Gt" else value < bound
        return self.operator == "Exists"


def as_decimal(text: str) -> int | None:
    """Stricter than a node selector's numbers: no plus sign and no leading zero."""
    number = as_int64(text)
    return number if str(number) == text else None


class Node(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "Node"
    created: float
    labels: Labels
    annotations: Labels
    unschedulable: bool
    taints: tuple[Taint, ...]
    """Those of the spec, and those that the node's conditions are about to bring."""
    allocatable: Mapping[str, Capacity]
    images: Mapping[str, Capacity]
    """Size in bytes under each of an image's names."""
    declared_features: frozenset[str] = frozenset()


_CONDITION_TAINTS = {
    condition: Taint(f"node.kubernetes.io/{name}", "NoSchedule")
    for condition, name in {
        ("Ready", "False"): "not-ready",
        ("Ready", "Unknown"): "unreachable",
        ("DiskPressure", "True"): "disk-pressure",
        ("MemoryPressure", "True"): "memory-pressure",
        ("PIDPressure", "True"): "pid-pressure",
    }.items()
}


class _Spec(Shape):
    unschedulable: Annotated[bool, Proto(4)] = False
    taints: Annotated[tuple[Taint, ...], Proto(5)] = ()


class _Condition(Shape):
    type: Annotated[str, Proto(1)] = ""
    status: Annotated[str, Proto(2)] = ""


class _Image(Shape):
    names: Annotated[tuple[str, ...], Proto(1)] = ()
    size_bytes: Annotated[int, Proto(2)] = 0


class _Status(Shape):
    allocatable: Annotated[dict[str, Quantity], Proto(2)] = field(default_factory=dict)
    conditions: Annotated[tuple[_Condition, ...], Proto(4)] = ()
    images: Annotated[tuple[_Image, ...], Proto(8, own=True)] = ()
    declared_features: Annotated[frozenset[str], Proto(14)] = frozenset()


class NodeShape(Shape):
    metadata: Annotated[Metadata, Proto(1)]
    spec: Annotated[_Spec, Proto(2)] = field(default_factory=_Spec)
    status: Annotated[_Status, Proto(3)] = field(default_factory=_Status)

    def read(self) -> Node:
        meta, status = self.metadata, self.status
        taints = list(self.spec.taints)
        for condition in status.conditions:
            taint = _CONDITION_TAINTS.get((condition.type, condition.status))
            if taint is not None and taint not in taints:
                taints.append(taint)
        allocatable = amounts(status.allocatable, "status.allocatable")
        return Node(
            **meta.identity(namespaced=False),
            created=timestamp(meta.creation_timestamp, "metadata.creationTimestamp"),
            labels={share(key): share(value) for key, value in meta.labels.items()},
            annotations=meta.short_annotations(),
            unschedulable=self.spec.unschedulable,
            taints=share(tuple(taints)),
            allocatable={name: min(HUGE - 1, units(name, n)) for name, n in allocatable.items()},
            images={
                share(name): max(0, min(image.size_bytes, 2**50))
                for image in status.images
                for name in image.names
            },
            declared_features=share(status.declared_features),
        )
