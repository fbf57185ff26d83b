"""One pod's claims against every node, as the cluster is at the pod's turn."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from workers.model import Pod
from workers.model.claims import MAX_CONSUMERS, MAX_DEVICES, ResourceClaim
from workers.plugins import (
    Change,
    Checks,
    Cluster,
    FilterState,
    Ints,
    Mask,
    Obstacle,
    Rejected,
    Rows,
    ScoreState,
    scale_to_max,
)
from workers.plugins.devices.index import Devices
from workers.plugins.dynamic_resources.allocator import (
    AllocationError,
    Choice,
    OutOfSteps,
    too_many_devices,
)
from workers.plugins.dynamic_resources.args import DynamicResourcesArgs
from workers.plugins.dynamic_resources.claims import has_failed_to_bind
from workers.plugins.dynamic_resources.extended import Extended
from workers.plugins.dynamic_resources.needs import Claimant, Needs, needs_of
from workers.plugins.dynamic_resources.obstacles import Obstacles
from workers.plugins.dynamic_resources.reclaiming import Reclaiming
from workers.plugins.dynamic_resources.searches import (
    CANNOT_ALLOCATE,
    FAULTY,
    INVALID_POOLS,
    TIMED_OUT,
    TIMED_OUT_REASON,
    Problem,
    Searches,
)
from workers.plugins.toolkit import Floats, PluginError, match_any

NOT_AVAILABLE = FAULTY + 1
TAKEN = FAULTY + 2
"""In place of CANNOT_ALLOCATE, for a pod that may have devices freed for it."""
INSUFFICIENT = FAULTY + 3
"""Plus the extended resource's position, for a node that advertises it."""
_NO_ALLOCATION = (CANNOT_ALLOCATE, TAKEN, INVALID_POOLS)


class Allocations(FilterState, ScoreState):
    def __init__(self, pod: Claimant, args: DynamicResourcesArgs, cluster: Cluster) -> None:
        self._index = index = cluster.index(Devices)
        self._table, self._extended = cluster.table, pod.extended
        self._moved: Counter[tuple[int, str]] = Counter()
        self._needs = list(needs_of(pod, index))
        record = cluster.get(Pod.kind, pod.key)
        reclaims = isinstance(record, Pod) and cluster.has_a_limit(record)
        self._reclaiming = Reclaiming(index, args.search_steps) if reclaims else None
        checks: list[tuple[int, Mask]] = []
        for needs in self._needs:
            if searches := self._search(needs, args):
                for code in (CANNOT_ALLOCATE, INVALID_POOLS, TIMED_OUT):
                    said = TAKEN if reclaims and code == CANNOT_ALLOCATE else code
                    checks.append((said, (searches.outcomes != code) | ~needs.rows))
        claims = {claim.key: claim for needs in self._needs for claim in needs.claims}
        for claim in (claims | index.extended_claims(pod.uid)).values():
            if index.allocation_of(claim):
                checks.append((NOT_AVAILABLE, self._usable_on(claim, args)))
        self._checks = [(code, passes) for code, passes in checks if not passes.all()]

    def _search(self, needs: Needs, args: DynamicResourcesArgs) -> Searches | None:
        index = self._index
        needs.unallocated = tuple(c for c in needs.claims if not index.allocation_of(c))
        if needs.unallocated:
            for claim in needs.unallocated:
                _check_requests(claim, index)
            problem = Problem.of([c.spec for c in needs.unallocated], args.search_steps, index)
            if self._reclaiming and index.cluster.planning:
                needs.searches = Searches.for_a_plan(problem, index, needs.allocated)
            else:
                needs.searches = Searches.of(problem, index)
            needs.searches.refresh(needs.rows)
        return needs.searches

    def _usable_on(self, claim: ResourceClaim, args: DynamicResourcesArgs) -> Mask:
        """Not where the pod would leave it unused, for it would then hold its devices in vain."""
        usable = reach_of(claim, args, self._index)
        for needs in self._needs:
            if all(needed.key != claim.key for needed in needs.claims):
                usable &= ~needs.rows
        return usable

    def needs_on(self, row: int) -> Needs:
        return next(needs for needs in self._needs if needs.rows[row])

    def outdated_by(self, pod: Pod) -> bool:
        return bool(self._extended or self._index.claims_of(pod.uid))

    def add(self, pod: Pod, row: int, change: Change) -> None:
        for resource in self._extended.resources if self._extended else ():
            self._moved[row, resource] += change * pod.held.get(resource)
        if self._reclaiming:
            self._reclaiming.add(pod, change)

    def reject_row(self, row: int) -> int:
        if not (self._reclaiming and self._reclaiming.has_moved_pods):
            return super().reject_row(row)
        failed = (code for code, passes in self.checks() if code != TAKEN and not passes[row])
        return next(failed, 0) or (0 if self._reclaiming.fits(self.needs_on(row), row) else TAKEN)

    def lacks(self, row: int) -> Iterable[str]:
        if self._reclaiming and self.reject_row(row) == TAKEN:
            return self._reclaiming.names_of(self.needs_on(row).claims)
        return ()

    def held_by(self, pod: Pod) -> int:
        return self._reclaiming.held_by(pod) if self._reclaiming else 0

    def is_clearing(self, row: int) -> bool:
        return bool(self._reclaiming and self._reclaiming.is_clearing(row))

    def checks(self) -> Checks:
        return (
            [*self._advertised_fit(self._extended), *self._checks]
            if self._extended
            else self._checks
        )

    def _advertised_fit(self, extended: Extended) -> Iterator[tuple[int, Mask]]:
        """NodeResourcesFit's check, which it leaves to this plugin for these resources."""
        for i, (resource, total) in enumerate(
            zip(extended.resources, extended.totals, strict=True)
        ):
            whole = self._table.allocatable(resource)
            free = whole - self._table.requested(resource)
            for (row, name), amount in self._moved.items():
                free[row] -= amount if name == resource else 0
            yield INSUFFICIENT + i, (whole == 0) | (free >= total)

    def confirm(self, rows: Rows) -> None:
        for needs in self._needs:
            if needs.searches:
                faulty = (needs.searches.outcomes == FAULTY) & needs.rows
                if len(reached := rows[faulty.take(rows)]):
                    self._solve(reached.item(0))

    def choices(self, row: int) -> list[Choice]:
        """For a row that passes."""
        choices = self._solve(row)
        assert choices is not None
        return choices

    def _solve(self, row: int) -> list[Choice] | None:
        needs = self.needs_on(row)
        if needs.searches is None:
            return []
        problem, node = needs.searches.problem, self._table.infos[row].node
        devices = self._reclaiming.devices_for(needs, row) if self._reclaiming else self._index
        try:
            return problem.solve(self._index.pools().offers_for(node), devices)
        except OutOfSteps:
            raise _fault(f"node {node.name}: {TIMED_OUT_REASON}") from None
        except AllocationError as error:
            said = str(error)
            if error.claim is not None:
                said = f"claim {needs.unallocated[error.claim].key}: {said}"
            raise _fault(said) from None

    def scores(self, rows: Rows) -> Ints | None:
        preferences = np.zeros(len(self._table.infos), np.int64)
        for needs in self._needs:
            if needs.searches:
                preferences += needs.searches.preferences * needs.rows
        return scale_to_max(preferences.take(rows))

    def copies(self, rows: Rows) -> Ints | None:
        """By the number of devices alone, whatever the selectors say."""
        index, infos, pools = self._index, self._table.infos, self._index.pools()
        if self._reclaiming and index.cluster.planning:
            return None  # evictions may free more
        counts = np.full(len(rows), MAX_CONSUMERS, np.int64)
        for position, row in enumerate(rows.tolist()):
            requests = (each for c in self.needs_on(row).unallocated for each in c.spec.requests)
            if wanted := sum(min(request.count or 1 for request in each) for each in requests):
                devices = (d for offer in pools.offers_for(infos[row].node) for d in offer.devices)
                counts[position] = sum(not index.is_taken_whole(d.id) for d in devices) // wanted
        return counts

    def obstacles(self, row: int) -> Iterable[Obstacle]:
        code = self.reject_row(row)
        if code >= INSUFFICIENT and self._extended:
            resource = self._extended.resources[code - INSUFFICIENT]
            return [Obstacle(f"has too little {resource} free", f"free some of its {resource}")]
        if code == TIMED_OUT:
            detail = "has too many combinations of devices to try"
            return [Obstacle(detail, "simplify the claims, or raise filterTimeout")]
        return self._unmet_claims(row) if code in _NO_ALLOCATION else ()

    def distances(self, rows: Rows) -> Floats | None:
        if self.reject_row(rows.item(0)) not in _NO_ALLOCATION:
            return None
        return np.array([self._unmet_claims(row).estimate() for row in rows.tolist()])

    def _unmet_claims(self, row: int) -> Obstacles:
        needs, node = self.needs_on(row), self._table.infos[row].node
        assert needs.searches
        return Obstacles(needs.unallocated, needs.searches.problem, node, self._index)


def _fault(problem: str) -> PluginError:
    return PluginError(f'running Filter plugin "DynamicResources": {problem}')


def _check_requests(claim: ResourceClaim, index: Devices) -> None:
    """A later Kubernetes may add kinds of requests and constraints. They are not guessed at."""
    for position, constraint in enumerate(claim.spec.constraints):
        if not constraint.attribute:
            problem = "empty constraint (unsupported constraint type?)"
            raise _fault(f"claim {claim.key}, constraint #{position}: {problem}")
    least = 0
    for alternatives in claim.spec.requests:
        if not alternatives:
            raise _fault(f"claim {claim.key}: a request has neither exactly nor firstAvailable")
        least += min(request.count or 0 for request in alternatives)
        for request in alternatives:
            if request.unknown_mode:
                problem = f"unsupported count mode {request.unknown_mode}"
                raise _fault(f"claim {claim.key}, request {request.name}: {problem}")
            if index.device_class(request.device_class) is None:
                problem = f"device class {request.device_class} does not exist"
                raise Rejected(f"request {request.name}: {problem}")
    if least > MAX_DEVICES:
        raise _fault(f"claim {claim.key}: {too_many_devices(least)}")


def reach_of(claim: ResourceClaim, args: DynamicResourcesArgs, index: Devices) -> Mask:
    """The rows on which an allocated claim can be used."""
    cluster, allocation = index.cluster, index.allocation_of(claim)
    if allocation is None or has_failed_to_bind(claim, args.binding_seconds, cluster.now):
        return np.zeros(len(cluster.table.infos), np.bool_)
    return match_any(cluster.table, allocation.node_selector)
