"""Pods. The replicas of one template share a single `PodSpec`, which is read only once."""

import math
from collections.abc import Iterator
from hashlib import blake2b
from typing import Annotated, Any, ClassVar
from weakref import WeakValueDictionary

from msgspec import Meta, field, structs

from workers.model.base import Labels, Metadata, Owner, Proto, Record, Shape, Value, timestamp
from workers.model.claims import PodClaim, PodClaimShape, PodClaimStatusShape, read_pod_claims
from workers.model.constraints import AffinityShape, SpreadShape
from workers.model.limits import first_exceeded
from workers.model.membership import Membership, read_membership
from workers.model.node import Toleration
from workers.model.pod_spec import ANY_IP, HostPort, PodSpec
from workers.model.quantity import Quantity
from workers.model.requests import (
    ContainerShape,
    Demand,
    Requests,
    ResourcesShape,
)
from workers.model.resize import ContainerStatusShape, HeldByVersion, Sizes, held_by_version
from workers.model.selectors import NodeAffinity, Selector
from workers.model.sharing import NO_LABELS, ByContent, encode, share, share_labels
from workers.model.tenancy import NO_TENANCY, Tenancy, read_tenancy
from workers.model.version import (
    BIND_MOUNT_OPTIONS,
    RESTART_ALL_CONTAINERS,
    USER_NAMESPACES_ON_HOST_NETWORK,
)
from workers.model.volumes import VolumeShape, read_volumes

FENCE_CONDITION = "berth/Fenced"


class Condition(Value, frozen=True):
    status: str
    reason: str
    message: str
    observed_generation: int
    last_transition: str


class Pod(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "Pod"
    created: float
    generation: int
    labels: Labels
    annotations: Labels
    """Kept only while the pod has no node."""
    annotation_bytes: int = 0
    """The size of all its annotations as the API server counts it, while it has no node."""
    controller: Owner | None
    membership: Membership | None = None
    resource_claims: tuple[PodClaim, ...] = ()
    extended_claim: str = ""
    """The ResourceClaim that its status names for its extended resources."""
    spec: PodSpec
    held: Requests
    """What it occupies on a node: its requests, or more during an in-place resize."""
    held_by_version: HeldByVersion = ()
    """Empty unless versions of Kubernetes differ on that."""
    node_name: str
    bound_by_berth: bool = False
    """It has a node, and the annotation that Berth's binds carry where they can."""
    scheduler_name: str
    priority: int
    gated: bool
    terminating: bool
    stops_by: float = 0
    """If it is terminating, the end of its grace period."""
    preempted: bool
    """Marked as a scheduler's victim."""
    evicted_by_api: bool = False
    """Marked by the Eviction API, as in a move or a drain."""
    started: float
    """0 until a kubelet has accepted it."""
    time_limit: int = 0
    """Its activeDeadlineSeconds."""
    grace: int = 30
    """Its terminationGracePeriodSeconds."""
    tenancy: Tenancy = NO_TENANCY
    has_local_data: bool = False
    ready: bool = False
    nominated_node: str
    scheduled_condition: Condition | None
    fenced: bool = False
    """A leader has changed it, only so that no earlier bind could succeed."""

    @property
    def runs_at_most(self) -> int:
        """Seconds, by the kubelet's deadline or else its own word. 0 if it has neither."""
        return self.time_limit or self.tenancy.run_seconds

    @property
    def bound_at(self) -> float:
        """Infinite while it has no node."""
        if not self.node_name:
            return math.inf
        scheduled = self.scheduled_condition
        when = scheduled.last_transition if scheduled and scheduled.status == "True" else ""
        return timestamp(when, "lastTransitionTime") or self.started or self.created

    def as_of(self, minor: int) -> "Pod":
        """With `held` as that version of Kubernetes counts it."""
        held = [requests for since, requests in self.held_by_version if since <= minor]
        return structs.replace(self, held=held[-1]) if held else self

    def claim_names(self) -> tuple[str, ...]:
        """Its PersistentVolumeClaims, those of ephemeral volumes included."""
        volumes = self.spec.volumes
        return tuple(claim.name_for(self.name) for claim in volumes.claims) if volumes else ()


class _Named(Shape):
    name: Annotated[str, Proto(1)] = ""


class _GroupName(Shape):
    pod_group_name: Annotated[str, Proto(1)] = ""


class _Spec(Shape):
    scheduling_group: Annotated[_GroupName | None, Proto(43)] = None
    node_name: Annotated[str, Proto(10, own=True)] = ""
    scheduler_name: Annotated[str, Proto(19)] = ""
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1), Proto(25)] = 0
    preemption_policy: Annotated[str, Proto(31)] = ""
    scheduling_gates: Annotated[tuple[_Named, ...], Proto(38)] = ()
    resource_claims: Annotated[tuple[PodClaimShape, ...], Proto(39)] = ()
    init_containers: Annotated[tuple[ContainerShape, ...], Proto(20)] = ()
    containers: Annotated[tuple[ContainerShape, ...], Proto(2)] = ()
    resources: Annotated[ResourcesShape | None, Proto(40)] = None
    overhead: Annotated[dict[str, Quantity], Proto(32)] = field(default_factory=dict)
    node_selector: Annotated[dict[str, str], Proto(7)] = field(default_factory=dict)
    affinity: Annotated[AffinityShape | None, Proto(18)] = None
    tolerations: Annotated[tuple[Toleration, ...], Proto(22)] = ()
    topology_spread_constraints: Annotated[tuple[SpreadShape, ...], Proto(33)] = ()
    volumes: Annotated[tuple[VolumeShape, ...], Proto(1, own=True)] = ()
    active_deadline_seconds: Annotated[int, Proto(5)] = 0
    termination_grace_period_seconds: Annotated[int, Proto(4)] = 30
    host_network: Annotated[bool, Proto(11)] = False
    host_users: Annotated[bool, Proto(37)] = True

    def demand(self) -> Demand:
        return Demand(self.init_containers, self.containers, self.resources, self.overhead)

    def node_features(self) -> Iterator[str]:
        containers = (*self.init_containers, *self.containers)
        rules = (rule for container in containers for rule in container.restart_policy_rules)
        if any(rule.action == "RestartAllContainers" for rule in rules):
            yield RESTART_ALL_CONTAINERS
        if self.host_network and not self.host_users:
            yield USER_NAMESPACES_ON_HOST_NETWORK
        if any(mount.bind_mount_options for c in containers for mount in c.volume_mounts):
            yield BIND_MOUNT_OPTIONS

    def read(self, namespace: str) -> PodSpec:
        demand = self.demand()
        requests = demand.total()
        affinity = self.affinity or AffinityShape()
        node_affinity = NodeAffinity()
        if affinity.node_affinity:
            node_affinity = affinity.node_affinity.read("spec.affinity.nodeAffinity")
        sidecars = (c for c in self.init_containers if c.restart_policy == "Always")
        spec = PodSpec(
            requests=requests,
            container_requests=demand.container_total() if demand.pod_level else requests,
            extended_requests=demand.extended(),
            node_selector=Selector.of(self.node_selector),
            node_affinity=share(node_affinity),
            tolerations=share(self.tolerations),
            host_ports=tuple(
                HostPort(port.protocol or "TCP", port.host_port, port.hostIP or ANY_IP)
                for container in (*sidecars, *self.containers)
                for port in container.ports
                if port.host_port
            ),
            images=share(
                tuple(_tagged(c.image) for c in (*self.init_containers, *self.containers))
            ),
            affinity_terms=affinity.pod_terms(namespace),
            spread=tuple(
                share(constraint.read(f"spec.topologySpreadConstraints[{i}]"))
                for i, constraint in enumerate(self.topology_spread_constraints)
            ),
            volumes=read_volumes(self.volumes),
            volume_images=tuple(_tagged(v.image.reference) for v in self.volumes if v.image),
            node_features=tuple(self.node_features()),
            may_preempt=self.preemption_policy != "Never",
        )
        problem = first_exceeded(spec)
        return structs.replace(spec, problem=problem) if problem else spec


def _size_of(annotations: Labels) -> int:
    return sum(len(key.encode()) + len(value.encode()) for key, value in annotations.items())


def _tagged(image: str) -> str:
    return image if image.rfind(":") > image.rfind("/") else f"{image}:latest"


class _Condition(Shape):
    type: Annotated[str, Proto(1)] = ""
    status: Annotated[str, Proto(2)] = ""
    reason: Annotated[str, Proto(5)] = ""
    message: Annotated[str, Proto(6)] = ""
    observed_generation: Annotated[int, Proto(7)] = 0
    last_transition_time: Annotated[str, Proto(4, time=True)] = ""


class _ExtendedClaim(Shape):
    resource_claim_name: Annotated[str, Proto(2)] = ""


class _Status(Shape):
    nominated_node_name: Annotated[str, Proto(11)] = ""
    start_time: Annotated[str, Proto(7, time=True, own=True)] = ""
    extended_resource_claim_status: Annotated[_ExtendedClaim | None, Proto(18)] = None
    resource_claim_statuses: Annotated[tuple[PodClaimStatusShape, ...], Proto(15)] = ()
    conditions: Annotated[tuple[_Condition, ...], Proto(2, own=True)] = ()
    init_container_statuses: Annotated[tuple[ContainerStatusShape, ...], Proto(10)] = ()
    container_statuses: Annotated[tuple[ContainerStatusShape, ...], Proto(8)] = ()
    resources: Annotated[ResourcesShape | None, Proto(20)] = None
    allocated_resources: Annotated[dict[str, Quantity] | None, Proto(19)] = None


_specs: WeakValueDictionary[bytes, PodSpec] = WeakValueDictionary()
"""By a digest of what each was read from, for as long as a pod has it."""
_held: ByContent[HeldByVersion] = ByContent(2 * 2**20)
_alike: ByContent[Pod] = ByContent(2**18)
_BLANKS: dict[str, Any] = dict.fromkeys(
    (
        *Record.__struct_fields__,
        "created",
        "annotations",
        "node_name",
        "preempted",
        "started",
        "scheduled_condition",
    )
)


class PodShape(Shape):
    metadata: Annotated[Metadata, Proto(1)]
    spec: Annotated[_Spec, Proto(2)] = field(default_factory=_Spec)
    status: Annotated[_Status, Proto(3)] = field(default_factory=_Status)

    def read(self, likeness: bytes = b"") -> Pod:
        """Shapes with the same `likeness`, if one is given, differ only in their `own` fields."""
        meta, raw, status = self.metadata, self.spec, self.status
        identity = meta.identity(namespaced=True)
        scheduled, disruption, infeasible, ready, fenced = None, "", False, False, False
        for c in status.conditions:
            if c.type == "PodScheduled":
                timestamp(c.last_transition_time, "status.conditions.lastTransitionTime")
                scheduled = share(
                    Condition(
                        c.status, c.reason, c.message, c.observed_generation, c.last_transition_time
                    )
                )
            elif c.type == FENCE_CONDITION:
                fenced = True
            elif c.type == "Ready":
                ready = c.status == "True"
            elif c.type == "DisruptionTarget":
                disruption = c.reason if c.status == "True" else ""
            elif c.type == "PodResizePending":
                infeasible = c.reason == "Infeasible"

        volumes = tuple(filter(VolumeShape.matters, raw.volumes))
        bound, group = bool(raw.node_name), raw.scheduling_group
        key = likeness + encode((volumes, infeasible))
        if (alike := _alike.get(key)) is None:
            alike = self._read_common(identity["namespace"], volumes, infeasible)
            if likeness:
                _alike.put(key, alike)
        return structs.replace(
            alike,
            **identity,
            created=timestamp(meta.creation_timestamp, "metadata.creationTimestamp"),
            annotations=NO_LABELS if bound else meta.short_annotations(),
            annotation_bytes=0 if bound else _size_of(meta.annotations),
            bound_by_berth=bound and "berth/epoch" in meta.annotations,
            membership=read_membership(meta, group.pod_group_name if group else ""),
            tenancy=read_tenancy(meta),
            node_name=share(raw.node_name),
            preempted=disruption == "PreemptionByScheduler",
            evicted_by_api=disruption == "EvictionByEvictionAPI",
            started=timestamp(status.start_time, "status.startTime"),
            has_local_data=any(map(VolumeShape.is_local, raw.volumes)),
            ready=ready,
            fenced=fenced,
            scheduled_condition=scheduled,
        )

    def _read_common(
        self, namespace: str, volumes: tuple[VolumeShape, ...], infeasible: bool
    ) -> Pod:
        """Of the `own` fields, this may know only its arguments."""
        meta, raw, status = self.metadata, self.spec, self.status
        claims, extended = raw.resource_claims, status.extended_resource_claim_status
        # What remains after these differences is the same for all replicas of a template.
        common = structs.replace(
            raw, node_name="", scheduling_group=None, resource_claims=(), volumes=volumes
        )
        template = blake2b(encode((namespace, common)), digest_size=20).digest()
        if (spec := _specs.get(template)) is None:
            spec = _specs[template] = common.read(namespace)
        held = self._held(template, infeasible)
        return Pod(
            **_BLANKS,
            generation=meta.generation,
            labels=share_labels(meta.labels),
            controller=meta.controller(),
            resource_claims=read_pod_claims(claims, status.resource_claim_statuses)
            if claims
            else (),
            extended_claim=extended.resource_claim_name if extended else "",
            spec=spec,
            held=held[0][1] if held else spec.requests,
            held_by_version=held if len(held) > 1 else (),
            scheduler_name=share(raw.scheduler_name or "default-scheduler"),
            priority=raw.priority,
            gated=bool(raw.scheduling_gates),
            terminating=bool(meta.deletion_timestamp),
            stops_by=timestamp(meta.deletion_timestamp, "metadata.deletionTimestamp"),
            time_limit=raw.active_deadline_seconds,
            grace=raw.termination_grace_period_seconds,
            nominated_node=status.nominated_node_name,
        )

    def _held(self, template: bytes, infeasible: bool) -> HeldByVersion:
        """Empty if no kubelet has reported on the pod."""
        status = self.status
        containers = status.container_statuses + status.init_container_statuses
        if not (containers or status.resources):
            return ()
        sizes = (containers, status.resources, status.allocated_resources, infeasible)
        key = template + encode(sizes)
        return _held.get(key) or _held.put(key, held_by_version(self.spec.demand(), Sizes(*sizes)))
