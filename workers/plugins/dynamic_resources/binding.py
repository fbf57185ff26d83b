"""Holds the chosen devices, says what to write to the claims, and lets the pod be bound after."""

from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec import structs

from workers.model import Node, Pod, Record
from workers.model.claims import FINALIZER, Consumer, ResourceClaim
from workers.model.devices import Json
from workers.plugins import (
    Cluster,
    Failure,
    FilterState,
    Patch,
    PreBind,
    Progress,
    Reserve,
    Waiting,
    Write,
)
from workers.plugins.devices.index import Devices
from workers.plugins.dynamic_resources.allocations import Allocations
from workers.plugins.dynamic_resources.args import DynamicResourcesArgs
from workers.plugins.dynamic_resources.claims import awaited_condition, has_failed_to_bind
from workers.plugins.dynamic_resources.results import assume
from workers.plugins.toolkit import READY, ClaimWrite, ClaimWriter

_SPAN = "allocate devices"


class DeviceBinder(Reserve, PreBind, ClaimWriter):
    args: DynamicResourcesArgs

    def reserve(
        self, pod: Pod, node: str, state: FilterState | None, cluster: Cluster
    ) -> Sequence[Write]:
        extended_status = None
        if isinstance(state, Allocations):
            index, row = cluster.index(Devices), cluster.table.row_of[node]
            needs, choices = state.needs_on(row), state.choices(row)
            allocations = [
                assume(claim, [choice for choice in choices if choice.claim == i], node, index)
                for i, claim in enumerate(needs.unallocated)
            ]
            if needs.to_create:
                allocations[-1] = allocations[-1]._replace(to_create=needs.to_create)
            index.reserve(pod, needs.claims, allocations)
            extended_status = needs.extended_status
        if pod.extended_claim == (extended_status["resourceClaimName"] if extended_status else ""):
            return ()
        return [Patch(pod, {"status": {"extendedResourceClaimStatus": extended_status}}, "status")]

    def unreserve(self, pod: Pod, cluster: Cluster) -> Sequence[Record]:
        dropped = cluster.index(Devices).unreserve(pod)
        return [structs.replace(each.claim, allocation=each.allocation) for each in dropped]

    def pre_bind(self, pod: Pod, node: str, cluster: Cluster) -> Progress:
        index = cluster.index(Devices)
        claims = index.claims_of(pod.uid)
        if not claims and not pod.extended_claim:
            return READY
        progress: Progress = READY
        if pod.extended_claim != next((c.name for c in claims if c.for_extended_resources), ""):
            progress = Waiting("the write to its own status", self.args.binding_seconds, _SPAN)
        for chosen in claims:
            said = self._progress_of(chosen, pod, node, index)
            if isinstance(said, Failure):
                return said
            progress = said if progress is READY else progress
        return progress

    def _progress_of(self, chosen: ResourceClaim, pod: Pod, node: str, index: Devices) -> Progress:
        claim, cluster = index.claim(chosen.key), index.cluster
        name, timeout = f'resourceclaim "{chosen.name}"', self.args.binding_seconds
        if claim is None and index.is_unmade(chosen.key):
            return Waiting(f"the creation of {name}", timeout, _SPAN)
        if claim is None or claim.uid != chosen.uid or claim.terminating:
            return Failure(f"{name} was deleted")
        if (allocation := index.allocation_of(claim)) is None:
            return Failure(f"{name} was deallocated")
        # A plan counts on its victims' devices, and is always rolled back.
        if claim.allocation is None and not cluster.planning and (rival := index.rival_of(claim)):
            return Failure(f"the devices chosen for {name} have gone to claim {rival}")
        target = cluster.get(Node.kind, node)
        selector = allocation.node_selector
        if isinstance(target, Node) and selector and not selector.matches(node, target.labels):
            return Failure(f"{name} was allocated for other nodes")
        if not claim.is_reserved_for(pod.uid) or index.has_open_intent(claim):
            return Waiting(f"the write to {name}", timeout, _SPAN, for_claim_write=True)
        if problem := has_failed_to_bind(claim, timeout, cluster.now):
            return Failure(f"{name}: {problem}")
        if awaited := awaited_condition(claim):
            return Waiting(awaited, timeout, _SPAN)
        return READY

    def claim_writes(self, changed: Collection[str], cluster: Cluster) -> Iterable[ClaimWrite]:
        index = cluster.index(Devices)
        keys, index.due = index.due | dict.fromkeys(changed), {}
        return [write for key in keys if (write := _next_write(key, index))]


def _next_write(key: str, index: Devices) -> ClaimWrite | None:
    claim = index.claim(key)
    if claim is None and index.is_unmade(key):
        unmade, pods = index.assumed[key], tuple(index.users[key])
        return ClaimWrite(
            claim=unmade.claim, patch=unmade.to_create or {}, creates=True, for_pods=pods
        )
    if claim is None or index.has_open_intent(claim):
        return None
    users = index.users.get(claim.uid, {})
    reserved = {consumer.uid for consumer in claim.reserved_for}
    newcomers = [
        Consumer("pods", pod.name, uid) for uid, pod in users.items() if uid not in reserved
    ]
    if newcomers and not claim.terminating:
        return _reservation(claim, newcomers, index)
    return _removal(claim, index)


def _reservation(claim: ResourceClaim, pods: list[Consumer], index: Devices) -> ClaimWrite | None:
    uids = tuple(pod.uid for pod in pods)
    status: Json = {"reservedFor": msgspec.to_builtins([*claim.reserved_for, *pods])}
    if claim.allocation:
        return ClaimWrite(claim=claim, patch={"status": status}, for_pods=uids)
    if (assumed := index.assumed.get(claim.uid)) is None or index.rival_of(claim):
        return None
    # The finalizer goes first and alone. Were it written under an intent, it would look like the
    # change that closes the intent, while the allocation was still on its way.
    if FINALIZER not in claim.finalizers:
        patch = {"metadata": {"finalizers": [*claim.finalizers, FINALIZER]}}
        return ClaimWrite(claim=claim, patch=patch, subresource="", for_pods=uids)
    status["allocation"] = assumed.written
    uses = assumed.allocation.uses
    return ClaimWrite(claim=claim, patch={"status": status}, for_pods=uids, takes=uses)


def _removal(claim: ResourceClaim, index: Devices) -> ClaimWrite | None:
    """A pod that has lost its room must not keep others from deallocating the claim.

    One that is leaving is left to the controller, which then frees the devices as well.
    """
    given_up = index.given_up.pop(claim.uid, ())
    leaving = tuple(
        consumer.uid
        for consumer in claim.reserved_for
        if consumer.uid in given_up and _awaits_a_node(consumer, claim.namespace, index.cluster)
    )
    if not leaving:
        return None
    staying = [consumer for consumer in claim.reserved_for if consumer.uid not in leaving]
    patch = {"status": {"reservedFor": msgspec.to_builtins(staying)}}
    return ClaimWrite(claim=claim, patch=patch, releases=leaving)


def _awaits_a_node(consumer: Consumer, namespace: str, cluster: Cluster) -> bool:
    pod = cluster.get(Pod.kind, f"{namespace}/{consumer.name}")
    if not isinstance(pod, Pod) or pod.uid != consumer.uid:
        return False
    return not pod.terminating and pod.uid not in cluster.pods.by_uid
