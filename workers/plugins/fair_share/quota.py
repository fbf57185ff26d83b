"""An ElasticQuota's account: a leaf that deserves its min, in a pool of all the mins.

Evictions end because each one either lessens what some quota borrows, or puts a higher priority
in the place of a lower one without turning a guaranteed unit into a reclaimer.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from workers.model import format_quantity
from workers.model.gangs import ElasticQuota
from workers.model.requests import Resources
from workers.plugins import (
    SCHEDULER_ERROR,
    SYSTEM_PRIORITY,
    Change,
    Cluster,
    OverLimit,
    Placement,
    Pod,
    QueuedUnit,
    Rejected,
    Shortfall,
    Victims,
)
from workers.plugins.fair_share.accounts import QUOTA_EXCEEDED, Account, Lent, Losses, Request
from workers.plugins.fair_share.amounts import NOTHING, Amounts, Tally, describe_use
from workers.plugins.toolkit import WholeGroup

_GUARANTEED = -1.0  # sorts before every borrower's fullness
_BORROWERS_NAMED = 5


class Pool(Hashable, Protocol):
    """What a quota knows of the others. `pool.py` documents and keeps it."""

    cluster: Cluster
    accounts: dict[str, "QuotaAccount"]
    least: dict[str, int]
    used: Amounts
    borrowers: set[str]
    lent_version: int

    def lendable(self, resource: str) -> int: ...
    def withholds(self, resource: str) -> bool: ...
    def is_contended(self, resource: str, but_by: "QuotaAccount") -> bool: ...


class _Excess(NamedTuple):
    resource: str
    amount: int
    over_max: bool
    """Otherwise it is over what can be borrowed."""


class QuotaAccount(Account):
    """Its name is its namespace's."""

    def __init__(self, quota: ElasticQuota, pool: Pool) -> None:
        super().__init__(quota.namespace, pool.cluster)
        self.pool = pool
        self.lent_as_of = -1
        """Its version when the pool last noted that it borrows."""
        self.follow(quota)

    def follow(self, quota: ElasticQuota) -> None:
        self.quota, self.title, self.problem = quota, f"ElasticQuota {quota.key}", quota.problem

    def use(self, resources: Resources, change: Change) -> None:
        self.pool.used.add((each for each in resources if each[0] in self.quota.min), change)

    @property
    def entitlement(self) -> Mapping[str, int]:
        return self.quota.min

    @property
    def terms(self) -> Hashable:
        quota = self.quota
        return quota.name, tuple(quota.min.items()), tuple(quota.max.items()), quota.problem

    def _governed(self, wanted: Mapping[str, int]) -> list[str]:
        """The wanted resources that its own min names. Others' mins are nothing to it."""
        return [name for name in wanted if name in self.quota.min]

    def _borrowed(self, wanted: Mapping[str, int], freed: Amounts = NOTHING) -> dict[str, int]:
        """By how much the request would take it above its min, in each resource."""
        above = (
            (name, self.used(name) - freed[name] + wanted[name] - self.quota.min[name])
            for name in self._governed(wanted)
        )
        return {name: amount for name, amount in above if amount > 0}

    def is_entitled(self, wanted: Mapping[str, int], freed: Amounts = NOTHING) -> bool:
        return bool(self._governed(wanted)) and not self._borrowed(wanted, freed)

    @property
    def ceiling(self) -> Mapping[str, int]:
        return self.quota.max

    def guarantees(self, wanted: Amounts) -> bool:
        return self.is_entitled(wanted)

    # Its limit

    def admit(self, request: Request, victims: Victims, losses: Losses) -> None:
        if self.problem:
            raise Rejected(f"{self.title}: {self.problem}").because(SCHEDULER_ERROR)
        freed = self.freed_by(victims)
        if excess := self._excess(request.wanted, freed):
            raise self._over(request, excess)
        above = self._borrowed(request.wanted, freed)
        if not above or request.demand.priority >= SYSTEM_PRIORITY:
            return
        promised = next(filter(self.covers_nominees, above), None)
        if promised and not any(map(self._was_admitted, request.demand.pods)):
            raise self._after_nominees(request, promised, above[promised])
        displaces = freed and self.protects_any(losses.get(self, ()))
        if displaces and not self._may_borrow_in_place(request.wanted):
            raise self._over(request, _Excess(*above.popitem(), over_max=False))

    def covers_nominees(self, resource: str) -> bool:
        """Whether units have made room that its min covers. If so, it may not borrow.

        A nominee is judged again after all that has started meanwhile. It would then be the one
        that borrows, perhaps with nothing left to lend, and its victims would have gone in vain.
        """
        made = self.made[resource]
        return 0 < made <= self.quota.min.get(resource, 0) - self.staying[resource]

    def _was_admitted(self, pod: Pod) -> bool:
        """It holds room, and is only being judged again."""
        return pod.uid in self.cluster.holds or pod.uid in self.running

    def _after_nominees(self, request: Request, resource: str, excess: int) -> Rejected:
        """The wait ends when their victims have gone, so it is worth no eviction."""
        problem = f"borrows no {resource} until the nominated pods that its min covers have started"
        until = [
            *(Shortfall(_Nominees(self, resource, covered), 0) for covered in (True, False)),
            Shortfall(_Headroom(self, resource, False), request.wanted[resource]),
        ]
        over = OverLimit(f"{self.title} {problem}", until, excess, lambda below: ())
        return over.because(QUOTA_EXCEEDED)

    def _excess(self, wanted: Amounts, freed: Amounts = NOTHING) -> _Excess | None:
        most = self.quota.max
        for name, amount in wanted.items():
            if name in most and (over := self.used(name) - freed[name] + amount - most[name]) > 0:
                return _Excess(name, over, over_max=True)
        for name in self._governed(wanted) if (above := self._borrowed(wanted, freed)) else ():
            if (over := wanted[name] - freed[name] - self.pool.lendable(name)) > 0:
                # To be within its own min would do too.
                return _Excess(name, min(over, above.get(name, over)), over_max=False)
        return None

    def _over(self, request: Request, excess: _Excess) -> Rejected:
        """The messages leave out what is in use, or every pod's end would rewrite them all."""
        resource, priority, wanted = excess.resource, request.demand.priority, request.wanted
        if excess.over_max:
            most = format_quantity(resource, self.quota.max[resource])
            problem = f"has too little left of its max of {most} {resource}"
            if wanted[resource] > self.quota.max[resource]:
                problem = f"can never fit it in its max of {most} {resource}"
            until = [
                Shortfall(_Headroom(self, resource, True, below), wanted[resource])
                for below in (None, priority)
            ]
        else:
            problem = f"has too little left of its min, and there is no {resource} to borrow"
            until = [
                Shortfall(_Lendable(self.pool, resource), wanted[resource]),
                Shortfall(_LendableInPlace(self, resource, priority), wanted[resource]),
                *(
                    Shortfall(_Headroom(self, name, False, below), wanted[name])
                    for name in self._borrowed(wanted)
                    for below in (None, priority)
                ),
            ]
        # A wait of seconds is worth no eviction.
        waits = not excess.over_max and self.pool.withholds(resource)
        if waits and self.below(priority, resource):
            until.append(Shortfall(_LendsAll(self.pool, resource), 0))
        over = OverLimit(
            f"{self.title} {problem}",
            until,
            excess.amount,
            lambda below: iter(()) if waits else self.own_relief(resource, min(below, priority)),
        )
        return over.because(QUOTA_EXCEEDED)

    # Evictions

    def lent_by_others(self, request: Request) -> Lent | None:
        def borrows(namespace: str) -> bool:
            other = self.pool.accounts.get(namespace)
            if other is None or other is self or other.problem:  # then its min is unknown
                return False
            least = other.quota.min
            named = (name for name in request.wanted if name in least or name in self.quota.min)
            return any(other.placed[name] > least.get(name, 0) for name in named)

        def is_lent(placement: Placement) -> bool:
            return borrows(placement.pod.namespace)

        return Lent(is_lent) if any(map(borrows, self.pool.borrowers)) else None

    def reclaim_token(self) -> Hashable:
        return self.version, self.pool.lent_version

    def _comebacks(self, victims: Victims) -> Iterator[tuple[Amounts, set[str]]]:
        """Were they all to go: what each would ask for again, and which of that it would borrow."""
        lost = self.staying.freed_by(self.charges[pod.uid] for pods in victims for pod in pods)
        for pods in victims:
            first = pods.minimum if isinstance(pods, WholeGroup) else pods
            held = Tally.of(self.charges[pod.uid] for pod in first)
            after = {r: self.staying[r] - lost[r] + held[r] for r in self._governed(held)}
            yield held, {name for name, amount in after.items() if amount > self.quota.min[name]}

    def may_lose(
        self, victims: Victims, short: Collection[str], claimant: Account, min_run: float
    ) -> bool:
        for held, above in self._comebacks(victims):
            borrowed = above if self._governed(held) else held.keys() & claimant.entitlement.keys()
            if borrowed.isdisjoint(short):
                return False
        return True

    def protects_any(self, victims: Victims) -> bool:
        return any(self._governed(held) and not above for held, above in self._comebacks(victims))

    def may_displace_protected(self, request: Request) -> bool:
        lower = Amounts({r: self.below(request.demand.priority, r) for r in self.quota.min})
        return self._may_borrow_in_place(request.wanted) or self.is_entitled(request.wanted, lower)

    def _may_borrow_in_place(self, wanted: Amounts) -> bool:
        """Whether a unit may take a guaranteed one's place, though it will borrow.

        Two teams could then evict each other for ever. But over its limit no new node can help
        it, so it may, as long as no other team is there to reclaim what it borrows.
        """
        contended = (self.pool.is_contended(name, but_by=self) for name in self._borrowed(wanted))
        return self._excess(wanted) is not None and not any(contended)

    def preemption_token(self) -> Hashable:
        return self.version, tuple(self.pool.is_contended(r, but_by=self) for r in self.quota.min)

    # Its turn

    def lane(self, pods: Collection[Pod]) -> str:
        """One of two, so that its own large borrower hides no guaranteed unit."""
        if self.pool.least.keys().isdisjoint(asked := self.wanted(pods)):
            return ""  # it neither is guaranteed nor borrows
        return f"{self.name}/{'within' if self._goes_first(asked, pods) else 'above'}"

    def _goes_first(self, asked: Amounts, pods: Collection[Pod], taken: Amounts = NOTHING) -> bool:
        """As `is_entitled`, for a unit in the queue, whose own hold is not lifted."""
        more, named, mins = self.uncounted(asked, pods), self._governed(asked), self.quota.min
        return bool(named) and all(self.used(r) + taken[r] + more[r] <= mins[r] for r in named)

    def turn(self, taken: Amounts, head: QueuedUnit) -> tuple[float, Any]:
        """A guaranteed unit goes first, or a borrower would take new room only to be evicted."""
        asked, mins = self.wanted(head.pods), self.quota.min
        if self._goes_first(asked, head.pods, taken):
            return _GUARANTEED, head.place
        named = ((self.used(r) + taken[r], mins[r]) for r in self._governed(asked))
        fullness = (used / least if least else math.inf for used, least in named)
        return max(fullness, default=math.inf), head.place

    def could_take(self, wanted: Amounts, taken: Amounts) -> bool:
        maxes = self.quota.max.items()
        return all(self.used(name) + taken[name] + wanted[name] <= most for name, most in maxes)

    def explain(self, pods: Collection[Pod], min_run: float) -> Iterator[str]:
        quota, wanted = self.quota, self.wanted(pods)
        for resource in (name for name in wanted if name in quota.max or name in quota.min):
            shown = partial(format_quantity, resource)
            least, most = (
                shown(bound[resource]) if resource in bound else "none"
                for bound in (quota.min, quota.max)
            )
            use = describe_use(self.placed, self.held, [resource])
            yield f"{self.title} {use} (min {least}, max {most})."
            borrowed = Counter(
                {
                    namespace: other.staying[resource] - other.quota.min[resource]
                    for namespace, other in self.pool.accounts.items()
                    if resource in other.quota.min
                }
            )
            if most_first := (+borrowed).most_common(_BORROWERS_NAMED):
                named = (f"{namespace} {shown(amount)}" for namespace, amount in most_first)
                yield f"Borrowing {resource}: {', '.join(named)}."


class _Headroom(NamedTuple):
    """What is left of a quota's max or min, were its pods of a priority `below` gone."""

    account: QuotaAccount
    resource: str
    of_max: bool
    below: int | None = None

    def read(self, cluster: Cluster) -> int:
        account, resource = self.account, self.resource
        bound = (account.quota.max if self.of_max else account.quota.min).get(resource, 0)
        lower = 0 if self.below is None else account.below(self.below, resource)
        return bound - account.used(resource) + lower


@dataclass(frozen=True)
class _Nominees:
    """Negative while a quota has any, or with `covered` while its min covers them.

    A unit waits for either, since it does not count the holds that give way to it.
    """

    account: QuotaAccount
    resource: str
    covered: bool

    def read(self, cluster: Cluster) -> int:
        account, resource = self.account, self.resource
        return -bool(account.covers_nominees(resource) if self.covered else account.made[resource])


class _Lendable(NamedTuple):
    pool: Pool
    resource: str

    def read(self, cluster: Cluster) -> int:
        return self.pool.lendable(self.resource)


@dataclass(frozen=True)  # as a tuple it would equal a `_Lendable`
class _LendsAll:
    pool: Pool
    resource: str

    def read(self, cluster: Cluster) -> int:
        return -1 if self.pool.withholds(self.resource) else 0


class _LendableInPlace(NamedTuple):
    """For a unit that would evict its own quota's pods. Without any, it waits with all others."""

    account: QuotaAccount
    resource: str
    below: int

    def read(self, cluster: Cluster) -> int:
        lower = self.account.below(self.below, self.resource)
        return lower + self.account.pool.lendable(self.resource) if lower else -1
