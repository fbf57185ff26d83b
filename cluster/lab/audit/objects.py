"""The few facts that the checks read from each kind of object."""

import re
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from cluster.lab.audit import device_objects, tenancy
from cluster.lab.audit.labels import Json, Labels, NodeSelector, node_selector
from cluster.lab.audit.resources import (
    DEFAULT_MINOR,
    Amounts,
    HostPort,
    amounts,
    host_ports,
    requests,
)
from cluster.lab.audit.rules import Rules, read_node, read_rules

_INLINE_DISKS = {"awsElasticBlockStore", "azureDisk", "cinder", "gcePersistentDisk", "iscsi", "rbd"}

# Reasons of the condition PodScheduled=False that a pod may rest at.
REFUSALS = ("Unschedulable", "WaitingForGang", "QuotaExceeded")
GANG_SIZE = "berth/gang-size"
_MAY_BE_UNSUPPORTED = (
    "subGroupPolicy", "networkTopology", "parentCompositePodGroupName", "resourceClaims",
    "subGroups",
)  # fmt: skip


class GroupName(NamedTuple):
    kind: str
    key: str

    def __str__(self) -> str:
        return f"{self.kind} {self.key}"


class PodSet(NamedTuple):
    """Members of a gang that must share one value of a node label."""

    label: str
    name: tuple[str, ...]


class Pod(NamedTuple):
    uid: str
    key: str
    namespace: str
    labels: Labels
    scheduler: str
    node: str
    priority: int
    requests: Amounts
    ports: tuple[HostPort, ...]
    rules: Rules
    claims: tuple[str, ...]
    inline_disks: bool
    needs_node_features: bool
    device_claims: tuple[str, ...]
    gated: bool
    terminating: bool
    finished: bool
    succeeded: bool
    group: GroupName | None
    gang_size: int  # if that annotation is what gives it a group
    misstates_gang_size: bool
    created: float
    controller: str  # such as "Job default/train"
    pod_set: PodSet | None
    evicted_by: str  # the scheduler that preempted it
    nominated: str
    reason: str  # of the condition PodScheduled=False
    error: str  # that condition's message, if the reason is SchedulerError
    epoch: int | None
    tenancy: tenancy.Tenancy
    bound_at: str  # in whole seconds, as the scheduler reads it

    @property
    def may_hold_room(self) -> bool:
        """A pod may do so while its volumes are made, or its devices prepared."""
        prepares = (self.claims or self.device_claims) and not self.reason
        return bool(self.node or self.nominated or prepares) and not self.finished


def read_pod(pod: Json, minor: int = DEFAULT_MINOR) -> Pod:
    meta, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
    namespace, labels = meta["namespace"], meta.get("labels") or {}
    volumes = spec.get("volumes") or ()
    epoch = (meta.get("annotations") or {}).get("berth/epoch", "")
    refusals = [
        condition
        for condition in status.get("conditions") or ()
        if condition["type"] == "PodScheduled" and condition["status"] == "False"
    ]
    reason = refusals[0].get("reason", "") if refusals else ""
    bound_at = [
        condition.get("lastTransitionTime") or ""
        for condition in status.get("conditions") or ()
        if condition["type"] == "PodScheduled" and condition["status"] == "True"
    ]
    evicted_by = [
        condition.get("message", "").partition(":")[0]
        for condition in status.get("conditions") or ()
        if condition.get("reason") == "PreemptionByScheduler" and condition["status"] == "True"
    ]
    owners = [owner for owner in meta.get("ownerReferences") or () if owner.get("controller")]
    controller = f"{owners[0]['kind']} {namespace}/{owners[0]['name']}" if owners else ""
    group, gang_size = _group_name(meta, spec), 0
    if group is None and owners and (gang_size := _gang_size(meta)):
        group = GroupName(f"{owners[0]['kind']} gang", f"{namespace}/{owners[0]['name']}")
    return Pod(
        uid=meta.get("uid", ""),
        key=f"{namespace}/{meta['name']}",
        namespace=namespace,
        labels=labels,
        scheduler=spec.get("schedulerName", "default-scheduler"),
        node=spec.get("nodeName", ""),
        priority=spec.get("priority", 0),
        requests=requests(spec, status, minor),
        ports=host_ports(spec),
        rules=read_rules(spec, namespace, labels, minor),
        claims=tuple(
            f"{namespace}/{meta['name']}-{volume['name']}"
            if "ephemeral" in volume
            else f"{namespace}/{volume['persistentVolumeClaim']['claimName']}"
            for volume in volumes
            if "ephemeral" in volume or "persistentVolumeClaim" in volume
        ),
        inline_disks=any(_INLINE_DISKS & volume.keys() for volume in volumes),
        needs_node_features=minor >= 36 and _needs_node_features(spec),
        device_claims=device_objects.claims_of(pod),
        gated=bool(spec.get("schedulingGates")),
        terminating="deletionTimestamp" in meta,
        finished=status.get("phase") in ("Succeeded", "Failed"),
        succeeded=status.get("phase") == "Succeeded",
        group=group,
        gang_size=gang_size,
        misstates_gang_size=not group and GANG_SIZE in (meta.get("annotations") or {}),
        created=_created(pod),
        controller=controller,
        pod_set=_pod_set(meta, controller),
        evicted_by=evicted_by[0] if evicted_by else "",
        nominated=status.get("nominatedNodeName", ""),
        reason=reason,
        error=refusals[0].get("message", "") if reason == "SchedulerError" else "",
        epoch=int(epoch) if epoch.isdecimal() and len(epoch) < 19 else None,
        tenancy=tenancy.read_tenancy(meta),
        bound_at=bound_at[0] if bound_at else "",
    )


def _group_name(meta: Json, spec: Json) -> GroupName | None:
    names = {
        "Kubernetes PodGroup": (spec.get("schedulingGroup") or {}).get("podGroupName"),
        "PodGroup": (meta.get("labels") or {}).get("scheduling.x-k8s.io/pod-group"),
        "Volcano PodGroup": (meta.get("annotations") or {}).get("scheduling.k8s.io/group-name"),
        "KAI PodGroup": (meta.get("annotations") or {}).get("pod-group-name"),
    }
    for kind, name in names.items():
        if name:
            return GroupName(kind, f"{meta['namespace']}/{name}")
    return None


def _gang_size(meta: Json) -> int:
    written = (meta.get("annotations") or {}).get(GANG_SIZE, "").strip()
    return int(written) if re.fullmatch("[0-9]{1,9}", written) else 0


def _pod_set(meta: Json, controller: str) -> PodSet | None:
    annotations = meta.get("annotations") or {}
    label = annotations.get("kueue.x-k8s.io/podset-required-topology")
    if not label or "kueue.x-k8s.io/podset" in (meta.get("labels") or {}):  # Kueue has placed it
        return None
    if tie := annotations.get("kueue.x-k8s.io/podset-group-name"):
        return PodSet(label, (tie,))
    sub_group = (meta.get("labels") or {}).get("kai.scheduler/subgroup-name", "")
    return PodSet(label, (controller, annotations.get("volcano.sh/task-spec", sub_group)))


class Group(NamedTuple):
    created: float
    minimum: int
    timeout: int  # 0 for the scheduler's default
    asks_for_more: bool  # than a number of members
    queue: str = ""
    refusable: tuple[str, ...] = ()  # what it names that a scheduler may refuse it for


class _GangPolicy(msgspec.Struct, rename="camel"):
    min_count: int = 0


class _SubGroup(msgspec.Struct, rename="camel"):
    min_member: int = 1


class _GroupSpec(msgspec.Struct, rename="camel"):
    """Of any of the four formats."""

    min_member: int = 0
    scheduling_policy: dict[str, _GangPolicy] = {}
    schedule_timeout_seconds: int = 0
    min_resources: Any = None
    min_task_member: Any = None
    sub_groups: list[_SubGroup] = []
    queue: str = ""
    priority_class_name: str = ""


def read_group(group: Json) -> Group:
    written = group.get("spec") or {}
    try:
        spec = msgspec.convert(written, _GroupSpec)
        refusable = [f"spec.{field}" for field in _MAY_BE_UNSUPPORTED if written.get(field)]
    except msgspec.ValidationError:  # a loose definition let it in, and it binds nobody
        spec, refusable = _GroupSpec(), ["spec"]
    if spec.priority_class_name:
        refusable.append(f"priority class {spec.priority_class_name} ")
    gang = spec.scheduling_policy.get("gang")
    in_sub_groups = sum(each.min_member for each in spec.sub_groups)
    return Group(
        created=_created(group),
        minimum=gang.min_count if gang else in_sub_groups or spec.min_member,
        timeout=spec.schedule_timeout_seconds,
        asks_for_more=bool(spec.min_resources or spec.min_task_member or spec.sub_groups),
        queue=spec.queue,
        refusable=tuple(refusable),
    )


class Quota(NamedTuple):
    namespace: str
    name: str
    created: float
    min: Amounts
    max: Amounts


def read_quota(quota: Json) -> Quota:
    meta, spec = quota["metadata"], quota.get("spec") or {}
    try:
        least, most = amounts(spec.get("min")), amounts(spec.get("max"))
    except (ValueError, TypeError, AttributeError, ArithmeticError):  # as for a group
        least = most = {}
    return Quota(meta["namespace"], meta["name"], _created(quota), least, most)


def _created(obj: Json) -> float:
    text = obj["metadata"].get("creationTimestamp")
    return datetime.fromisoformat(text).timestamp() if text else 0


def _needs_node_features(spec: Json) -> bool:
    """Whether only a node that declares some feature can run it."""
    containers = (*spec["containers"], *(spec.get("initContainers") or ()))
    rules = (rule for c in containers for rule in c.get("restartPolicyRules") or ())
    mounts = (mount for c in containers for mount in c.get("volumeMounts") or ())
    return (
        (spec.get("hostNetwork") is True and spec.get("hostUsers") is False)
        or any(rule["action"] == "RestartAllContainers" for rule in rules)
        or any(mount.get("bindMountOptions") for mount in mounts)
    )


class Intent(NamedTuple):
    namespace: str
    name: str
    uid: str
    version: int
    node: str


class OpenGroup(msgspec.Struct, array_like=True):
    plugin: str
    name: str


class ClaimIntent(msgspec.Struct, array_like=True, frozen=True):
    namespace: str
    name: str
    uid: str
    version: int


class Move(NamedTuple):
    uid: str
    namespace: str
    controller: str
    requests: Any
    destination: str


class MovePlan(NamedTuple):
    preemptor: str
    since: float
    moves: tuple[Move, ...]


class CommitLog(msgspec.Struct):
    epoch: int = 0
    watermark: int = 0
    intents: tuple[Intent, ...] = ()
    groups: tuple[OpenGroup, ...] = ()
    claims: tuple[ClaimIntent, ...] = ()
    moves: MovePlan | None = None
    recovering: bool = False
    holder: str = ""


def read_lease(lease: Json) -> CommitLog:
    text = (lease["metadata"].get("annotations") or {}).get("berth/commit-log", "{}")
    try:
        log = msgspec.json.decode(text, type=CommitLog)
    except msgspec.DecodeError:  # then it vouches for no bind, which the checks will report
        log = CommitLog()
    log.holder = (lease.get("spec") or {}).get("holderIdentity") or ""
    return log


class Claim(NamedTuple):
    volume: str  # empty until bound
    selected_node: str  # where its volume is to be provisioned
    exclusive: bool
    terminating: bool


def read_claim(claim: Json) -> Claim:
    meta, spec = claim["metadata"], claim["spec"]
    annotations = meta.get("annotations") or {}
    bound = "pv.kubernetes.io/bind-completed" in annotations
    return Claim(
        volume=spec.get("volumeName", "") if bound else "",
        selected_node="" if bound else annotations.get("volume.kubernetes.io/selected-node", ""),
        exclusive="ReadWriteOncePod" in (spec.get("accessModes") or ()),
        terminating="deletionTimestamp" in meta,
    )


class Volume(NamedTuple):
    driver: str  # empty unless CSI
    handle: str
    reach: NodeSelector | None
    legacy: bool  # an in-tree disk or zone labels, whose rules the audit does not know


def read_volume(volume: Json) -> Volume:
    spec, labels = volume["spec"], volume["metadata"].get("labels") or {}
    csi = spec.get("csi") or {}
    zoned = any(key.endswith(("kubernetes.io/zone", "kubernetes.io/region")) for key in labels)
    return Volume(
        driver=csi.get("driver", ""),
        handle=csi.get("volumeHandle", ""),
        reach=node_selector((spec.get("nodeAffinity") or {}).get("required")),
        legacy=zoned or bool(_INLINE_DISKS & spec.keys()),
    )


def read_volume_limits(csi_node: Json) -> Amounts:
    return {
        driver["name"]: (driver.get("allocatable") or {}).get("count", sys.maxsize)
        for driver in csi_node["spec"].get("drivers") or ()
    }


class Attachment(NamedTuple):
    node: str
    volume: str


def read_attachment(attachment: Json) -> Attachment:
    spec = attachment["spec"]
    return Attachment(spec["nodeName"], spec["source"].get("persistentVolumeName", ""))


READERS: dict[str, Callable[[Json], Any]] = {
    "Pod": read_pod,
    "Node": read_node,
    "Lease": read_lease,
    "Namespace": tenancy.read_namespace,
    "Queue": tenancy.read_queue,
    "PodDisruptionBudget": tenancy.read_budget,
    "PersistentVolume": read_volume,
    "PersistentVolumeClaim": read_claim,
    "CSINode": read_volume_limits,
    "VolumeAttachment": read_attachment,
    "PodGroup": read_group,
    "Volcano PodGroup": read_group,
    "Kubernetes PodGroup": read_group,
    "KAI PodGroup": read_group,
    "ElasticQuota": read_quota,
    "ResourceClaim": device_objects.read_device_claim,
    "ResourceSlice": device_objects.read_slice,
    "DeviceClass": device_objects.read_device_class,
    "DeviceTaintRule": lambda rule: rule["metadata"]["name"],
}
