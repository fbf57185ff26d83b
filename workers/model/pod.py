"""Pods. The replicas of one template share a single `PodSpec`, which is read only once."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar
from weakref import WeakValueDictionary

from msgspec import Meta, field, structs

from workers.model.base import Labels, Metadata, Owner, Record, Shape, Value, timestamp
from workers.model.claims import PodClaim, PodClaimShape, read_pod_claims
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
    name: str = ""


class _GroupName(Shape):
    pod_group_name: str = ""


class _Spec(Shape):
    scheduling_group: _GroupName | None = None
    node_name: str = ""
    scheduler_name: str = ""
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] = 0
    preemption_policy: str = ""
    scheduling_gates: tuple[_Named, ...] = ()
    resource_claims: tuple[PodClaimShape, ...] = ()
    init_containers: tuple[ContainerShape, ...] = ()
    containers: tuple[ContainerShape, ...] = ()
    resources: ResourcesShape | None = None
    overhead: dict[str, Quantity] = field(default_factory=dict)
    node_selector: dict[str, str] = field(default_factory=dict)
    affinity: AffinityShape | None = None
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[SpreadShape, ...] = ()
    volumes: list[VolumeShape] = field(default_factory=list)
    active_deadline_seconds: int = 0
    termination_grace_period_seconds: int = 30
    host_network: bool = False
    host_users: bool = True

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
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    observed_generation: int = 0
    last_transition_time: str = ""


class _Status(Shape):
    nominated_node_name: str = ""
    start_time: str = ""
    extended_resource_claim_status: PodClaimShape | None = None
    resource_claim_statuses: tuple[PodClaimShape, ...] = ()
    conditions: tuple[_Condition, ...] = ()
    init_container_statuses: tuple[ContainerStatusShape, ...] = ()
    container_statuses: tuple[ContainerStatusShape, ...] = ()
    resources: ResourcesShape | None = None
    allocated_resources: dict[str, Quantity] | None = None


_specs: ByContent[PodSpec] = ByContent(2 * 2**20)
_large_specs: WeakValueDictionary[bytes, PodSpec] = WeakValueDictionary()
"""Those too large for `_specs`, for as long as a pod has them."""
_held: ByContent[HeldByVersion] = ByContent(2 * 2**20)


class PodShape(Shape):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    def read(self) -> Pod:
        meta, raw, status = self.metadata, self.spec, self.status
        identity = meta.identity(namespaced=True)
        scheduled, disruption, infeasible, ready = None, "", False, False
        for c in status.conditions:
            if c.type == "PodScheduled":
                timestamp(c.last_transition_time, "status.conditions.lastTransitionTime")
                scheduled = share(
                    Condition(
                        c.status, c.reason, c.message, c.observed_generation, c.last_transition_time
                    )
                )
            elif c.type == "Ready":
                ready = c.status == "True"
            elif c.type == "DisruptionTarget":
                disruption = c.reason if c.status == "True" else ""
            elif c.type == "PodResizePending":
                infeasible = c.reason == "Infeasible"

        # What remains after these differences is the same for all replicas of a template.
        node_name, raw.node_name = raw.node_name, ""
        group, raw.scheduling_group = raw.scheduling_group, None
        extended = status.extended_resource_claim_status
        claims, raw.resource_claims = raw.resource_claims, ()
        has_local_data = any(volume.is_local() for volume in raw.volumes)
        raw.volumes = [volume for volume in raw.volumes if volume.matters()]
        template = encode((identity["namespace"], raw))
        spec = _specs.get(template) or self._read_spec(template, identity["namespace"])
        held = self._held(template, infeasible)
        return Pod(
            **identity,
            created=timestamp(meta.creation_timestamp, "metadata.creationTimestamp"),
            generation=meta.generation,
            labels=share_labels(meta.labels),
            annotations=NO_LABELS if node_name else meta.short_annotations(),
            annotation_bytes=0 if node_name else _size_of(meta.annotations),
            controller=meta.controller(),
            membership=read_membership(meta, group.pod_group_name if group else ""),
            resource_claims=read_pod_claims(claims, status.resource_claim_statuses)
            if claims
            else (),
            extended_claim=extended.resource_claim_name if extended else "",
            spec=spec,
            held=held[0][1] if held else spec.requests,
            held_by_version=held if len(held) > 1 else (),
            node_name=share(node_name),
            bound_by_berth=bool(node_name) and "berth/epoch" in meta.annotations,
            scheduler_name=share(raw.scheduler_name or "default-scheduler"),
            priority=raw.priority,
            gated=bool(raw.scheduling_gates),
            terminating=bool(meta.deletion_timestamp),
            stops_by=timestamp(meta.deletion_timestamp, "metadata.deletionTimestamp"),
            preempted=disruption == "PreemptionByScheduler",
            evicted_by_api=disruption == "EvictionByEvictionAPI",
            started=timestamp(status.start_time, "status.startTime"),
            time_limit=raw.active_deadline_seconds,
            grace=raw.termination_grace_period_seconds,
            tenancy=read_tenancy(meta),
            has_local_data=has_local_data,
            ready=ready,
            nominated_node=status.nominated_node_name,
            scheduled_condition=scheduled,
        )

    def _read_spec(self, template: bytes, namespace: str) -> PodSpec:
        if _specs.admits(template):
            return _specs.put(template, self.spec.read(namespace))
        if (spec := _large_specs.get(template)) is None:
            spec = _large_specs[template] = self.spec.read(namespace)
        return spec

    def _held(self, template: bytes, infeasible: bool) -> HeldByVersion:
        """Empty if no kubelet has reported on the pod."""
        status = self.status
        containers = status.container_statuses + status.init_container_statuses
        if not (containers or status.resources):
            return ()
        sizes = (containers, status.resources, status.allocated_resources, infeasible)
        key = template + encode(sizes)
        return _held.get(key) or _held.put(key, held_by_version(self.spec.demand(), Sizes(*sizes)))
