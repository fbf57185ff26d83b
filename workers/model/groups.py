"""Objects that group pods: namespaces, Services, controllers and disruption budgets."""

from typing import ClassVar

from msgspec import field

from workers.model.base import Labels, Metadata, Record, Shape
from workers.model.selectors import NOTHING, Selector, SelectorShape, read_selector
from workers.model.tenancy import NO_TENANCY, Tenancy, read_tenancy

NAMESPACE_NAME = "kubernetes.io/metadata.name"


class Namespace(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "Namespace"
    labels: Labels
    tenancy: Tenancy = NO_TENANCY


class Selecting(Record, frozen=True, kw_only=True):
    """An object whose pods are spread by default."""

    selector: Selector


class Service(Selecting, frozen=True):
    kind: ClassVar[str] = "Service"


class ReplicationController(Selecting, frozen=True):
    kind: ClassVar[str] = "ReplicationController"


class ReplicaSet(Selecting, frozen=True):
    kind: ClassVar[str] = "ReplicaSet"


class StatefulSet(Selecting, frozen=True):
    kind: ClassVar[str] = "StatefulSet"


class PodDisruptionBudget(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "PodDisruptionBudget"
    selector: Selector
    disruptions_allowed: int
    disrupted_pods: frozenset[str]


class NamespaceShape(Shape):
    metadata: Metadata

    def read(self) -> Namespace:
        meta = self.metadata
        labels = {**meta.labels, NAMESPACE_NAME: meta.name}
        return Namespace(
            **meta.identity(namespaced=False), labels=labels, tenancy=read_tenancy(meta)
        )


class _MapSpec(Shape):
    selector: dict[str, str] = field(default_factory=dict)


class ServiceShape(Shape):
    metadata: Metadata
    spec: _MapSpec = field(default_factory=_MapSpec)

    def read(self) -> Service:
        selector = Selector.of(self.spec.selector) if self.spec.selector else NOTHING
        return Service(**self.metadata.identity(namespaced=True), selector=selector)


class ReplicationControllerShape(Shape):
    metadata: Metadata
    spec: _MapSpec = field(default_factory=_MapSpec)

    def read(self) -> ReplicationController:
        identity = self.metadata.identity(namespaced=True)
        return ReplicationController(**identity, selector=Selector.of(self.spec.selector))


class _SelectorSpec(Shape):
    selector: SelectorShape | None = None


class ReplicaSetShape(Shape):
    record: ClassVar[type[Selecting]] = ReplicaSet
    metadata: Metadata
    spec: _SelectorSpec = field(default_factory=_SelectorSpec)

    def read(self) -> Selecting:
        selector = read_selector(self.spec.selector or SelectorShape(), "spec.selector")
        return self.record(**self.metadata.identity(namespaced=True), selector=selector)


class StatefulSetShape(ReplicaSetShape):
    record: ClassVar[type[Selecting]] = StatefulSet


class _BudgetStatus(Shape):
    disruptions_allowed: int = 0
    disrupted_pods: dict[str, object] = field(default_factory=dict)


class PodDisruptionBudgetShape(Shape):
    metadata: Metadata
    spec: _SelectorSpec = field(default_factory=_SelectorSpec)
    status: _BudgetStatus = field(default_factory=_BudgetStatus)

    def read(self) -> PodDisruptionBudget:
        return PodDisruptionBudget(
            **self.metadata.identity(namespaced=True),
            selector=read_selector(self.spec.selector, "spec.selector"),
            disruptions_allowed=self.status.disruptions_allowed,
            disrupted_pods=frozenset(self.status.disrupted_pods),
        )
