"""Which nodes can give a pod its devices, which are best, and what to do if none can."""

from collections.abc import Hashable, Iterable, Sequence

from workers.model import Pod, Record, ServerVersion, kubernetes_minor
from workers.model.claims import OpenClaimIntent, ResourceClaim
from workers.model.devices import DeviceClass, DeviceTaintRule, ResourceSlice
from workers.plugins import (
    Cluster,
    ClusterScore,
    FailedAttempt,
    FilterState,
    Mask,
    PostFilter,
    PostFilterResult,
    ScoreState,
)
from workers.plugins.devices.index import Devices
from workers.plugins.dynamic_resources.allocations import (
    INSUFFICIENT,
    NOT_AVAILABLE,
    TAKEN,
    Allocations,
    reach_of,
)
from workers.plugins.dynamic_resources.args import DynamicResourcesArgs
from workers.plugins.dynamic_resources.claims import claims_of, existing_claims
from workers.plugins.dynamic_resources.needs import Claimant
from workers.plugins.dynamic_resources.reclaiming import may_use_devices
from workers.plugins.dynamic_resources.searches import (
    CANNOT_ALLOCATE,
    INVALID_POOLS,
    TIMED_OUT,
    TIMED_OUT_REASON,
)
from workers.plugins.toolkit import ClaimWrite, DeviceFilter

_REASONS = {
    CANNOT_ALLOCATE: "cannot allocate all claims",
    TAKEN: "cannot allocate all claims",
    INVALID_POOLS: "invalid resource pools were encountered",
    TIMED_OUT: TIMED_OUT_REASON,
    NOT_AVAILABLE: "resourceclaim not available on the node",
}


class DevicesFit(DeviceFilter[Claimant]):
    woken_by = (DeviceClass.kind, ServerVersion.kind)
    args: DynamicResourcesArgs

    def prepare(self, pod: Pod, cluster: Cluster) -> Claimant | None:
        return Claimant.of(pod, cluster)

    def start(self, input: Claimant, cluster: Cluster) -> FilterState:
        return Allocations(input, self.args, cluster)

    def likeness(self, input: Claimant, cluster: Cluster) -> Hashable:
        index, extended = cluster.index(Devices), input.extended
        claims = filter(None, map(index.claim, input.claims))
        asked = tuple(claim.key if index.allocation_of(claim) else claim.spec for claim in claims)
        return asked, extended and (extended.classes, extended.totals)

    def reasons(self, input: Claimant, code: int) -> Sequence[str]:
        if code >= INSUFFICIENT and input.extended:
            return (f"Insufficient {input.extended.resources[code - INSUFFICIENT]}",)
        return (_REASONS[code],)

    def resolvable(self, input: Claimant, code: int) -> bool:
        return code == TAKEN or code >= INSUFFICIENT

    def reacts_to(self, pod: Pod) -> bool:
        return may_use_devices(pod)

    def may_be_helped_by(self, input: Claimant, cluster: Cluster, record: Record) -> bool:
        if isinstance(record, ResourceClaim):
            if record.key in input.claims or record.controller_uid == input.uid:
                return True
            uses = record.allocation.uses if record.allocation else ()
        elif isinstance(record, OpenClaimIntent):
            uses = record.uses
        else:
            return isinstance(record, ResourceSlice | DeviceClass | DeviceTaintRule | ServerVersion)
        return bool(uses) and uses != cluster.index(Devices).uses_of(record.uid)

    def explain_pod(self, pod: Pod, cluster: Cluster) -> Iterable[str]:
        index = cluster.index(Devices)
        for claim in existing_claims(pod, index):
            if (allocation := index.allocation_of(claim)) and allocation.devices:
                devices = ", ".join("/".join(result.device) for result in allocation.devices)
                yield f"Claim {claim.key} is allocated, so the pod must go where {devices} can."


class EarlierSubrequests(ClusterScore[Claimant]):
    """Prefers the nodes that can serve the subrequests listed first."""

    woken_by = ()
    first_minor = 35
    args: DynamicResourcesArgs

    def prepare(self, pod: Pod, cluster: Cluster) -> Claimant | None:
        if not pod.resource_claims or kubernetes_minor(cluster) < self.first_minor:
            return None
        claims = claims_of(pod, cluster.index(Devices))
        has_choice = any(len(each) > 1 for claim in claims for each in claim.spec.requests)
        return Claimant.of(pod, cluster) if has_choice else None

    def start(self, input: Claimant, cluster: Cluster) -> ScoreState:
        return Allocations(input, self.args, cluster)


class Deallocation(PostFilter):
    """Frees one claim that ties the pod to nodes which cannot take it."""

    woken_by = ()
    args: DynamicResourcesArgs

    def post_filter(self, attempt: FailedAttempt) -> PostFilterResult:
        pod, index = attempt.pod, attempt.cluster.index(Devices)
        if not (claims := existing_claims(pod, index)):
            return PostFilterResult(node="")
        rejected = attempt.rejected_by("DynamicResources")
        for claim in claims:
            reach = reach_of(claim, self.args, index)
            in_the_way = ~reach | claim.for_extended_resources
            if (
                claim.allocation
                and claim.uid not in index.users
                and all(consumer.uid == pod.uid for consumer in claim.reserved_for)
                and (in_the_way.take(rejected).any() or _is_stranded(reach, attempt.cluster))
            ):
                cleared = {"status": {"allocation": None, "reservedFor": None, "devices": None}}
                write = ClaimWrite(claim=claim, patch=cleared, releases=(pod.uid,))
                note = "deallocation of ResourceClaim completed"
                return PostFilterResult(node="", note=note, claim_writes=(write,))
        return PostFilterResult(node="", note="still not schedulable")

    def victims_below(self, pod: Pod, cluster: Cluster) -> None:
        return None


def _is_stranded(reach: Mask, cluster: Cluster) -> bool:
    """Then it is in the way even on full nodes, where another filter answers first."""
    infos = cluster.table.infos
    return all(cluster.is_lost(infos[row].node.name) for row in reach.nonzero()[0])
