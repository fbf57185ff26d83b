"""A pod's claims: finding them, and holding the pod back until they can be used."""

from workers.model import Pod
from workers.model.claims import CLAIMS_BEHIND, ClaimsBehind, OpenClaimIntent, ResourceClaim
from workers.model.devices import DeviceClass
from workers.model.extended import served_by_classes
from workers.plugins import SCHEDULER_ERROR, Cluster, Held, PreEnqueue, Rejected
from workers.plugins.devices.index import Devices

_UNREADABLE = (
    "the API server does not serve resource.k8s.io/v1, or does not let Berth list and watch"
    " resourceclaims"
)


def claims_of(pod: Pod, index: Devices) -> list[ResourceClaim]:
    """Each once. Raises `Rejected` if one cannot be used yet."""
    claims = {}
    for entry in pod.resource_claims:
        if not entry.claim_name:
            raise Rejected(f'pod "{pod.key}": ResourceClaim not created yet')
        claim = index.claim(f"{pod.namespace}/{entry.claim_name}")
        if claim is None:
            raise Rejected(f'could not find ResourceClaim "{pod.namespace}/{entry.claim_name}"')
        if claim.terminating:
            raise Rejected(f'resourceclaim "{claim.name}" is being deleted')
        if entry.from_template and claim.controller_uid != pod.uid:
            problem = f"was not created for pod {pod.key} (pod is not owner)"
            raise Rejected(f"ResourceClaim {claim.key} {problem}")
        claims[claim.key] = claim
    return list(claims.values())


def existing_claims(pod: Pod, index: Devices) -> list[ResourceClaim]:
    """Those that it names, and those that were made for its extended resources."""
    named = (index.claim(f"{pod.namespace}/{entry.claim_name}") for entry in pod.resource_claims)
    return [*filter(None, named), *index.extended_claims(pod.uid).values()]


def has_failed_to_bind(claim: ResourceClaim, timeout: float, now: float) -> str:
    """What went wrong with an allocation that has binding conditions."""
    if claim.allocation is None:
        return ""
    for result in claim.allocation.devices:
        true = claim.true_conditions.get((result.device, result.share_id), frozenset())
        if failed := true.intersection(result.binding_failure_conditions):
            return f"device {'/'.join(result.device)} reports {min(failed)}"
    made = claim.allocation.made
    if made and now - made > timeout and (awaited := awaited_condition(claim)):
        return f"timed out after {timeout:g} s waiting for {awaited}"
    return ""


def awaited_condition(claim: ResourceClaim) -> str:
    for result in claim.allocation.devices if claim.allocation else ():
        true = claim.true_conditions.get((result.device, result.share_id), ())
        for condition in result.binding_conditions:
            if condition not in true:
                return f"device {'/'.join(result.device)} to report {condition}"
    return ""


class ClaimsExist(PreEnqueue):
    woken_by = (ResourceClaim.kind, OpenClaimIntent.kind, ClaimsBehind.kind, DeviceClass.kind)

    def pre_enqueue(self, pod: Pod, cluster: Cluster) -> str | Held | None:
        if not pod.resource_claims and not served_by_classes(pod, cluster):
            return None
        behind = cluster.get(ClaimsBehind.kind, CLAIMS_BEHIND.key)
        if ResourceClaim.kind not in cluster.served and (behind or pod.resource_claims):
            return Held(SCHEDULER_ERROR, f"cannot allocate the pod's devices: {_UNREADABLE}")
        if behind:
            return "the scheduler is catching up with what earlier leaders wrote to ResourceClaims"
        index = cluster.index(Devices)
        try:
            claims_of(pod, index)
        except Rejected as rejected:
            return str(rejected)
        for claim in existing_claims(pod, index):
            if index.has_open_intent(claim) and claim.uid not in index.users:
                return f'an earlier write to resourceclaim "{claim.name}" may still take effect'
        return None
