"""Which nodes can give a pod its devices, and what to do if none can."""

from collections.abc import Iterable, Sequence

import numpy as np

from workers.framework.api import Obstacle, scale_to_max
from workers.framework.calls import PluginError
from workers.framework.claim_writes import ClaimWrite
from workers.framework.cluster_rules import (
    Checks,
    ClusterFilter,
    ClusterScore,
    FilterState,
    ScoreState,
)
from workers.framework.extension import Rejected
from workers.framework.points import FailedAttempt, PostFilter, PostFilterResult
from workers.model import Pod, Record, ServerVersion, kubernetes_minor
from workers.model.base import Value
from workers.model.claims import MAX_CONSUMERS, MAX_DEVICES, OpenClaimIntent, ResourceClaim
from workers.model.devices import DeviceClass, DeviceTaintRule, ResourceSlice
from workers.plugins.dynamic_resources.allocator import AllocationError, Choice
from workers.plugins.dynamic_resources.args import DynamicResourcesArgs
from workers.plugins.dynamic_resources.claims import claims_of, has_failed_to_bind
from workers.plugins.dynamic_resources.obstacles import Obstacles
from workers.plugins.dynamic_resources.searches import (
    CANNOT_ALLOCATE,
    FAULTY,
    TIMED_OUT,
    Problem,
    Searches,
)
from workers.state.cluster import Cluster
from workers.state.devices import Devices
from workers.state.matching import match_any
from workers.state.table import Ints, Mask, Rows

_NOT_AVAILABLE = 4
_REASONS = {
    CANNOT_ALLOCATE: "cannot allocate all claims",
    TIMED_OUT: "timed out trying to allocate devices",
    _NOT_AVAILABLE: "resourceclaim not available on the node",
}


class Claimant(Value, frozen=True):
    """Stands for the pod. Its claims are read at its turn, after earlier pods' allocations."""

    uid: str
    claims: tuple[str, ...]

    @classmethod
    def of(cls, pod: Pod, cluster: Cluster) -> "Claimant | None":
        if not pod.resource_claims:
            return None
        return cls(pod.uid, tuple(claim.key for claim in claims_of(pod, cluster.index(Devices))))


def _fault(problem: str) -> PluginError:
    return PluginError(f'running Filter plugin "DynamicResources": {problem}')


class Allocations(FilterState, ScoreState):
    def __init__(self, pod: Claimant, args: DynamicResourcesArgs, cluster: Cluster) -> None:
        self._index = index = cluster.index(Devices)
        self._table = cluster.table
        self.claims = [_usable(key, pod.uid, index) for key in pod.claims]
        self.unallocated = [claim for claim in self.claims if not index.allocation_of(claim)]
        self._reaches = {
            claim.key: reach_of(claim, args, index)
            for claim in self.claims
            if index.allocation_of(claim)
        }
        checks: list[tuple[int, Mask]] = []
        self._searches: Searches | None = None
        if self.unallocated:
            for claim in self.unallocated:
                _check_requests(claim, index)
            specs = [claim.spec for claim in self.unallocated]
            self._searches = Searches.of(Problem.of(specs, args.search_steps, index), index)
            self._searches.refresh()
            outcomes = self._searches.outcomes
            checks += [(code, outcomes != code) for code in (CANNOT_ALLOCATE, TIMED_OUT)]
        checks += [(_NOT_AVAILABLE, reach) for reach in self._reaches.values()]
        self._checks = [(code, passes) for code, passes in checks if not passes.all()]

    def outdated_by(self, pod: Pod) -> bool:
        return bool(self._index.claims_of(pod.uid))

    def checks(self) -> Checks:
        return self._checks

    def confirm(self, rows: Rows) -> None:
        if self._searches and len(faulty := rows[self._searches.outcomes.take(rows) == FAULTY]):
            self.choices(faulty.item(0))

    def choices(self, row: int) -> list[Choice]:
        """For a row that passes."""
        if self._searches is None:
            return []
        problem, node = self._searches.problem, self._table.infos[row].node
        try:
            choices = problem.solve(problem.offers(node, self._index), self._index)
        except AllocationError as error:
            if error.claim is None:
                raise _fault(str(error)) from None
            raise _fault(f"claim {self.unallocated[error.claim].key}: {error}") from None
        assert choices is not None
        return choices

    def scores(self, rows: Rows) -> Ints | None:
        return scale_to_max(self._searches.preferences.take(rows)) if self._searches else None

    def obstacles(self, row: int) -> Iterable[Obstacle]:
        if self._searches is None:
            return ()
        if self._searches.outcomes[row] == TIMED_OUT:
            detail = "has too many combinations of devices to try"
            return [Obstacle(detail, "simplify the claims, or raise filterTimeout")]
        if self._searches.outcomes[row] != CANNOT_ALLOCATE:
            return ()
        node = self._table.infos[row].node
        return Obstacles(self.unallocated, self._searches.problem, node, self._index)


def _usable(key: str, pod_uid: str, index: Devices) -> ResourceClaim:
    claim = index.claim(key)
    if claim is None:
        raise Rejected(f'could not find ResourceClaim "{key}"')
    users = index.users.get(claim.uid, {})
    if len(claim.reserved_for) + len(users) >= MAX_CONSUMERS:
        consumers = {pod_uid, *users, *(consumer.uid for consumer in claim.reserved_for)}
        if len(consumers) > MAX_CONSUMERS:
            raise Rejected("resourceclaim in use")
    return claim


def _check_requests(claim: ResourceClaim, index: Devices) -> None:
    least = 0
    for alternatives in claim.spec.requests:
        if not alternatives:
            raise _fault(f"claim {claim.key}: a request has neither exactly nor firstAvailable")
        least += min(request.count or 0 for request in alternatives)
        for request in alternatives:
            if index.device_class(request.device_class) is None:
                problem = f"device class {request.device_class} does not exist"
                raise Rejected(f"request {request.name}: {problem}")
    if least > MAX_DEVICES:
        problem = f"number of requested devices {least} exceeds the claim limit of {MAX_DEVICES}"
        raise _fault(f"claim {claim.key}: {problem}")


def reach_of(claim: ResourceClaim, args: DynamicResourcesArgs, index: Devices) -> Mask:
    """The rows on which an allocated claim can be used."""
    cluster, allocation = index.cluster, index.allocation_of(claim)
    if allocation is None or has_failed_to_bind(claim, args.binding_seconds, cluster.now):
        return np.zeros(len(cluster.table.infos), np.bool_)
    return match_any(cluster.table, allocation.node_selector)


class DevicesFit(ClusterFilter[Claimant]):
    woken_by = ()
    args: DynamicResourcesArgs

    def prepare(self, pod: Pod, cluster: Cluster) -> Claimant | None:
        return Claimant.of(pod, cluster)

    def start(self, input: Claimant, cluster: Cluster) -> FilterState:
        return Allocations(input, self.args, cluster)

    def reasons(self, input: Claimant, code: int) -> Sequence[str]:
        return (_REASONS[code],)

    def resolvable(self, input: Claimant, code: int) -> bool:
        return False

    def reacts_to(self, pod: Pod) -> bool:
        return False

    def may_be_helped_by(self, input: Claimant, cluster: Cluster, record: Record) -> bool:
        if isinstance(record, ResourceClaim):
            if record.key in input.claims:
                return True
            uses = record.allocation.uses if record.allocation else ()
        elif isinstance(record, OpenClaimIntent):
            uses = record.uses
        else:
            return isinstance(record, ResourceSlice | DeviceClass | DeviceTaintRule | ServerVersion)
        return bool(uses) and uses != cluster.index(Devices).uses_of(record.uid)

    def explain_pod(self, pod: Pod, cluster: Cluster) -> Iterable[str]:
        index = cluster.index(Devices)
        for entry in pod.resource_claims:
            claim = index.claim(f"{pod.namespace}/{entry.claim_name}")
            if claim and (allocation := index.allocation_of(claim)) and allocation.devices:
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
        if not pod.resource_claims:
            return PostFilterResult(node="")
        rejected = attempt.rejected_by("DynamicResources")
        for entry in pod.resource_claims:
            claim = index.claim(f"{pod.namespace}/{entry.claim_name}")
            if (
                claim
                and claim.allocation
                and claim.uid not in index.users
                and all(consumer.uid == pod.uid for consumer in claim.reserved_for)
                and not reach_of(claim, self.args, index).take(rejected).all()
            ):
                cleared = {"status": {"allocation": None, "reservedFor": None, "devices": None}}
                write = ClaimWrite(claim=claim, patch=cleared, releases=(pod.uid,))
                note = "deallocation of ResourceClaim completed"
                return PostFilterResult(node="", note=note, claim_writes=(write,))
        return PostFilterResult(node="", note="still not schedulable")

    def victims_below(self, pod: Pod, cluster: Cluster) -> None:
        return None
