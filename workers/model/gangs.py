"""PodGroups in four formats, ElasticQuotas, and the kinds that go with them.

A CRD may have been installed with a looser schema than its makers', so every field is checked
here. A faulty object is still read: its `problem` is what its pods are told.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import field

from workers.model.base import Metadata, ModelError, Record, Shape, Value, timestamp
from workers.model.kinds import Kind
from workers.model.membership import (
    GANG_SIZE,
    KAI,
    KUBERNETES,
    POD_GROUPS,
    SCHEDULER_PLUGINS,
    VOLCANO,
    Membership,
    read_membership,
)
from workers.model.quantity import amounts, units
from workers.model.requests import Resources


class GangSpec(Value, frozen=True, kw_only=True):
    min_member: int = 0
    min_resources: Resources = ()
    min_by_task: tuple[tuple[str, int], ...] = ()
    timeout: int | None = None
    priority: int | None = None
    priority_class: str = ""
    may_preempt: bool = True
    topology: str = ""
    """A node label, of which all members' nodes must have one value."""
    evicted_singly: bool = False
    evicted_whole: bool = False
    """With neither, members above the minimum go singly and the rest together."""
    queue: str = ""
    """As written, so `default` may only be the API server's filling of an empty field."""
    problem: str = ""


class PodGroup(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = SCHEDULER_PLUGINS
    created: float
    spec: GangSpec
    phase: str = ""
    conditions: tuple[Mapping[str, Any], ...] = ()


class VolcanoPodGroup(PodGroup, frozen=True, kw_only=True):
    kind: ClassVar[str] = VOLCANO


class KubernetesPodGroup(PodGroup, frozen=True, kw_only=True):
    kind: ClassVar[str] = KUBERNETES


class KaiPodGroup(PodGroup, frozen=True, kw_only=True):
    kind: ClassVar[str] = KAI


class ImpliedPodGroup(PodGroup, frozen=True, kw_only=True):
    """Made up from its pods' annotations. The API server has no such object."""

    kind: ClassVar[str] = GANG_SIZE


class ElasticQuota(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "ElasticQuota"
    created: float
    min: Mapping[str, int]
    max: Mapping[str, int]
    reported: Mapping[str, int]
    """Its `status.used`."""
    problem: str = ""


class Topology(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "Topology"
    levels: tuple[str, ...]
    """Node labels, widest first."""


class PriorityClass(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "PriorityClass"
    value: int
    may_preempt: bool = True


class ResourceQuota(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "ResourceQuota"
    scopes: tuple[tuple[str, tuple[str, ...]], ...]
    """Its requirements on a pod's priority class, each an operator with its values."""

    def is_scoped_to(self, priority_class: str) -> bool:
        return bool(self.scopes) and all(
            operator == "Exists"
            or (operator != "DoesNotExist" and (priority_class in values) == (operator == "In"))
            for operator, values in self.scopes
        )


class SucceededPod(Record, frozen=True, kw_only=True):
    """The watch of pods hides these, and a gang counts them."""

    kind: ClassVar[str] = "SucceededPod"
    membership: Membership | None
    controller_uid: str
    ran_until: float
    """When its last container ended."""


def _at(value: Any, path: str, kind: type, default: Any) -> Any:
    """The field at the path, whose first part names `value` itself."""
    _, *names = path.split(".")
    for name in names:
        if value is not None and not isinstance(value, dict):
            raise ModelError(f"{path}: must be inside an object")
        value = value.get(name) if value else None
    if value is not None and (not isinstance(value, kind) or isinstance(value, bool)):
        raise ModelError(f"{path}: must be {_TYPE_NAMES[kind]}")
    return default if value is None else value


_TYPE_NAMES = {int: "an integer", str: "a string", dict: "an object", list: "a list"}


def _count(value: Any, path: str, default: int | None = 0) -> Any:
    count = _at(value, path, int, default)
    if count is not None and count < 0:
        raise ModelError(f"{path}: must not be negative")
    return count


def _resources(value: Any, path: str) -> dict[str, int]:
    quantities = _at(value, path, dict, {})
    for name, quantity in quantities.items():
        if not isinstance(quantity, str | int | float):
            raise ModelError(f"{path}.{name}: must be a quantity")
    return {name: units(name, nanos) for name, nanos in amounts(quantities, path).items()}


class PodGroupShape(Shape):
    record: ClassVar[type[PodGroup]] = PodGroup
    metadata: Metadata
    spec: Any = None
    status: Any = None

    def read(self) -> PodGroup:
        try:
            spec = self.read_spec()
        except ModelError as error:
            spec = GangSpec(problem=str(error))
        status = self.status if isinstance(self.status, dict) else {}
        conditions = status.get("conditions") if self.record is KubernetesPodGroup else None
        return self.record(
            **self.metadata.identity(namespaced=True),
            created=timestamp(self.metadata.creation_timestamp, "metadata.creationTimestamp"),
            spec=spec,
            phase=str(status.get("phase") or "") if self.record is VolcanoPodGroup else "",
            conditions=tuple(conditions or ()),
        )

    def read_spec(self) -> GangSpec:
        return GangSpec(
            min_member=_count(self.spec, "spec.minMember"),
            min_resources=tuple(sorted(_resources(self.spec, "spec.minResources").items())),
            timeout=_count(self.spec, "spec.scheduleTimeoutSeconds", None) or None,
        )


class VolcanoPodGroupShape(PodGroupShape):
    record: ClassVar[type[PodGroup]] = VolcanoPodGroup

    def read_spec(self) -> GangSpec:
        spec = self.spec
        if _at(spec, "spec.subGroupPolicy", list, None):
            raise ModelError("spec.subGroupPolicy: not supported")
        topology = _at(spec, "spec.networkTopology", dict, None)
        if topology and topology.get("mode", "hard") == "hard":
            raise ModelError("spec.networkTopology: the hard mode is not supported")
        tasks = _at(spec, "spec.minTaskMember", dict, {})
        for task, count in tasks.items():
            if not isinstance(count, int) or count < 0:
                raise ModelError(f"spec.minTaskMember.{task}: must be an integer, 0 or more")
        min_member = _count(spec, "spec.minMember")
        return GangSpec(
            min_member=min_member,
            min_resources=tuple(sorted(_resources(spec, "spec.minResources").items())),
            # As in Volcano, tasks' minimums that add up to more than minMember are ignored.
            min_by_task=tuple(sorted(tasks.items())) if sum(tasks.values()) <= min_member else (),
            priority_class=_at(spec, "spec.priorityClassName", str, ""),
            queue=_at(spec, "spec.queue", str, ""),
        )


class KubernetesPodGroupShape(PodGroupShape):
    record: ClassVar[type[PodGroup]] = KubernetesPodGroup

    def read_spec(self) -> GangSpec:
        spec = self.spec
        if _at(spec, "spec.parentCompositePodGroupName", str, ""):
            raise ModelError("spec.parentCompositePodGroupName: not supported")
        if _at(spec, "spec.resourceClaims", list, None):
            raise ModelError("spec.resourceClaims: not supported")
        levels = _at(spec, "spec.schedulingConstraints.topology", list, [])
        whole = "all" in _at(spec, "spec.disruptionMode", dict, {})
        return GangSpec(
            min_member=_count(spec, "spec.schedulingPolicy.gang.minCount"),
            priority=_at(spec, "spec.priority", int, None),
            priority_class=_at(spec, "spec.priorityClassName", str, ""),
            may_preempt=_at(spec, "spec.preemptionPolicy", str, "") != "Never",
            topology=_at(levels[0], "topology.key", str, "") if levels else "",
            evicted_singly=not whole,
            evicted_whole=whole,
        )


class KaiPodGroupShape(PodGroupShape):
    record: ClassVar[type[PodGroup]] = KaiPodGroup

    def read_spec(self) -> GangSpec:
        spec, tasks = self.spec, {}
        for number, task in enumerate(_at(spec, "spec.subGroups", list, [])):
            path = f"subGroups[{number}]"
            if _at(task, f"{path}.parent", str, "") or _required_level(task, path):
                raise ModelError(f"spec.{path}: a parent or a required topology is not supported")
            tasks[_at(task, f"{path}.name", str, "")] = _count(task, f"{path}.minMember") or 1
        return GangSpec(
            min_member=sum(tasks.values()) or _count(spec, "spec.minMember") or 1,
            min_by_task=tuple(sorted(tasks.items())),
            priority_class=_at(spec, "spec.priorityClassName", str, ""),
            topology=_required_level(spec, "spec"),
            queue=_at(spec, "spec.queue", str, ""),
        )


def _required_level(value: Any, path: str) -> Any:
    return _at(value, f"{path}.topologyConstraint.requiredTopologyLevel", str, "")


class ElasticQuotaShape(Shape):
    metadata: Metadata
    spec: Any = None
    status: Any = None

    def read(self) -> ElasticQuota:
        least: dict[str, int] = {}
        most: dict[str, int] = {}
        problem = ""
        try:
            least, most = _resources(self.spec, "spec.min"), _resources(self.spec, "spec.max")
        except ModelError as error:
            problem = str(error)
        if over := next((name for name in least if least[name] > most.get(name, least[name])), ""):
            least, problem = {}, f"spec.min.{over}: must not be above spec.max"
        try:
            reported = _resources(self.status, "status.used")
        except ModelError:
            reported = {}  # it is about to be written again
        return ElasticQuota(
            **self.metadata.identity(namespaced=True),
            created=timestamp(self.metadata.creation_timestamp, "metadata.creationTimestamp"),
            min=least,
            max=most,
            reported=reported,
            problem=problem,
        )


class _Level(Shape):
    node_label: str = ""


class _Levels(Shape):
    levels: tuple[_Level, ...] = ()


class TopologyShape(Shape):
    metadata: Metadata
    spec: _Levels = field(default_factory=_Levels)

    def read(self) -> Topology:
        levels = tuple(level.node_label for level in self.spec.levels)
        return Topology(**self.metadata.identity(namespaced=False), levels=levels)


class PriorityClassShape(Shape):
    metadata: Metadata
    value: int = 0
    preemption_policy: str = ""

    def read(self) -> PriorityClass:
        identity, never = (
            self.metadata.identity(namespaced=False),
            self.preemption_policy == "Never",
        )
        return PriorityClass(**identity, value=self.value, may_preempt=not never)


class _Scope(Shape):
    scope_name: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()


class _ScopeSelector(Shape):
    match_expressions: tuple[_Scope, ...] = ()


class _Scopes(Shape):
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector | None = None


class ResourceQuotaShape(Shape):
    metadata: Metadata
    spec: _Scopes = field(default_factory=_Scopes)

    def read(self) -> ResourceQuota:
        selector = self.spec.scope_selector or _ScopeSelector()
        written = [
            *(_Scope(scope_name=name, operator="Exists") for name in self.spec.scopes),
            *selector.match_expressions,
        ]
        scopes = [(s.operator, s.values) for s in written if s.scope_name == PriorityClass.kind]
        return ResourceQuota(**self.metadata.identity(namespaced=True), scopes=tuple(scopes))


class _GroupName(Shape):
    pod_group_name: str = ""


class _FinishedSpec(Shape):
    scheduling_group: _GroupName | None = None


class _Terminated(Shape):
    finished_at: str | None = None


class _State(Shape):
    terminated: _Terminated | None = None


class _ContainerStatus(Shape):
    state: _State | None = None


class _FinishedStatus(Shape):
    container_statuses: tuple[_ContainerStatus, ...] = ()


class SucceededPodShape(Shape):
    metadata: Metadata
    spec: _FinishedSpec = field(default_factory=_FinishedSpec)
    status: _FinishedStatus = field(default_factory=_FinishedStatus)

    def read(self) -> SucceededPod:
        group = self.spec.scheduling_group
        membership = read_membership(self.metadata, group.pod_group_name if group else "")
        controller = self.metadata.controller()
        return SucceededPod(
            **self.metadata.identity(namespaced=True),
            membership=membership,
            controller_uid=controller.uid if controller else "",
            ran_until=self._ran_until(has_controller=controller is not None),
        )

    def _ran_until(self, *, has_controller: bool) -> float:
        """Where no kubelet has said, only a controller can tell two runs apart."""
        states = (status.state for status in self.status.container_statuses)
        ends = (state.terminated.finished_at for state in states if state and state.terminated)
        unknown = -math.inf if has_controller else math.inf
        return max((timestamp(end, "finishedAt") for end in ends if end), default=unknown)


_FORMATS = (*POD_GROUPS, GANG_SIZE)
_WITH_PRIORITY = (VOLCANO, KUBERNETES, KAI)
_PLUGINS_API = "/apis/scheduling.x-k8s.io/v1alpha1"

QUOTA_KINDS = (
    Kind(ElasticQuota.kind, f"{_PLUGINS_API}/elasticquotas", ElasticQuotaShape, optional=True),
)
GANG_KINDS = (
    Kind(SCHEDULER_PLUGINS, f"{_PLUGINS_API}/podgroups", PodGroupShape, optional=True),
    Kind(
        VOLCANO,
        "/apis/scheduling.volcano.sh/v1beta1/podgroups",
        VolcanoPodGroupShape,
        optional=True,
    ),
    Kind(
        KUBERNETES,
        "/apis/scheduling.k8s.io/v1beta1/podgroups",
        KubernetesPodGroupShape,
        optional=True,
    ),
    Kind(KAI, "/apis/scheduling.run.ai/v2alpha2/podgroups", KaiPodGroupShape, optional=True),
    Kind(
        Topology.kind,
        "/apis/kueue.x-k8s.io/v1beta2/topologies",
        TopologyShape,
        optional=True,
        only_with=_FORMATS,
    ),
    Kind(
        PriorityClass.kind,
        "/apis/scheduling.k8s.io/v1/priorityclasses",
        PriorityClassShape,
        optional=True,
        only_with=_WITH_PRIORITY,
    ),
    Kind(
        ResourceQuota.kind,
        "/api/v1/resourcequotas",
        ResourceQuotaShape,
        optional=True,
        only_with=_WITH_PRIORITY,
    ),
    Kind(
        SucceededPod.kind,
        "/api/v1/pods",
        SucceededPodShape,
        optional=True,
        field_selector="status.phase=Succeeded",
        only_with=_FORMATS,
    ),
)
