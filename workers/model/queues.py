"""Volcano's Queue. Without Volcano's webhook nothing checks one, so every field is checked here."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta, field, structs

from workers.model.base import Metadata, ModelError, Record, Shape, Value
from workers.model.kinds import Kind
from workers.model.parsing import convert
from workers.model.quantity import Quantity, amounts, units
from workers.model.requests import Resources

ROOT = "root"
NAMESPACES = "berth/namespaces"


class QueueSpec(Value, frozen=True, kw_only=True):
    parent: str = ROOT
    guarantee: Resources = ()
    deserved: Resources = ()
    capability: Resources = ()
    weight: int = 1
    priority: int = 0
    reclaimable: bool = True
    namespaces: frozenset[str] | None = None
    """Who may use it and its descendants. None is everyone."""
    state: str = "Open"
    problem: str = ""


class Queue(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "Queue"
    spec: QueueSpec
    status: Mapping[str, Any]


class _Guarantee(Shape):
    resource: dict[str, Any] = field(default_factory=dict)


class _Spec(Shape):
    guarantee: _Guarantee = field(default_factory=_Guarantee)
    deserved: dict[str, Any] = field(default_factory=dict)
    capability: dict[str, Any] = field(default_factory=dict)
    parent: str = ""
    weight: Annotated[int, Meta(ge=0, le=65535)] = 1
    priority: int = 0
    reclaimable: bool = True
    affinity: dict[str, Any] = field(default_factory=dict)

    def read(self) -> QueueSpec:
        if any(self.affinity.values()):
            raise ModelError("spec.affinity: not supported")
        guarantee = read_amounts(self.guarantee.resource, "spec.guarantee.resource")
        capability = read_amounts(self.capability, "spec.capability")
        for name, amount in guarantee:
            if amount > dict(capability).get(name, amount):
                problem = "must not be above spec.capability"
                raise ModelError(f"spec.guarantee.resource.{name}: {problem}")
        return QueueSpec(
            guarantee=guarantee,
            deserved=read_amounts(self.deserved, "spec.deserved"),
            capability=capability,
            weight=self.weight or 1,  # Volcano cannot tell 0 from none
            priority=self.priority,
            reclaimable=self.reclaimable,
        )


class _WithSpec(Shape):
    spec: _Spec = field(default_factory=_Spec)


def read_amounts(quantities: Mapping[str, Quantity], path: str) -> Resources:
    nanos = amounts(quantities, path)
    if unknown := quantities.keys() - nanos.keys():  # such as "gpu", which would limit nothing
        raise ModelError(f"{path}.{min(unknown)[:80]}: no pod can ask for such a resource")
    return tuple(sorted((name, units(name, amount)) for name, amount in nanos.items()))


class QueueShape(Shape):
    metadata: Metadata
    spec: Any = None
    status: Any = None

    def read(self) -> Queue:
        """A faulty one keeps its place in the tree, so that only its own subtree stops."""
        try:
            spec = convert({"spec": self.spec}, _WithSpec).spec.read()
        except ModelError as error:
            spec = QueueSpec(problem=str(error))
        parent = self.spec.get("parent") if isinstance(self.spec, dict) else None
        status = self.status if isinstance(self.status, dict) else {}
        listed = self.metadata.annotations.get(NAMESPACES)
        spec = structs.replace(
            spec,
            parent=str(parent or ROOT)[:253],
            namespaces=None if listed is None else frozenset(listed.replace(",", " ").split()),
            state=str(status.get("state") or "Open")[:63],
        )
        return Queue(**self.metadata.identity(namespaced=False), spec=spec, status=status)


QUEUE_KIND = Kind(
    Queue.kind, "/apis/scheduling.volcano.sh/v1beta1/queues", QueueShape, optional=True
)
