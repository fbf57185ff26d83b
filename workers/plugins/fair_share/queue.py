"""A Queue's account: its limit, its share, and who may take room from whom."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple, Protocol

from workers.model import format_quantity
from workers.model.queues import QueueSpec
from workers.model.requests import Resources
from workers.plugins import (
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
from workers.plugins.fair_share.accounts import (
    QUOTA_EXCEEDED,
    Account,
    Lent,
    Losses,
    Request,
    Running,
)
from workers.plugins.fair_share.amounts import Amounts, Charge, Tally, describe, describe_use
from workers.plugins.fair_share.protection import Walk
from workers.plugins.fair_share.stand_ins import StandIns

_NAMED = 5
_FOR_SURPLUS = 6
"""Beyond what its queue deserves, a unit waits this many least run times for stand-ins."""


class Tree(Protocol):
    """What a queue knows of the others. `tree.py` documents and keeps it."""

    cluster: Cluster
    root: "QueueAccount"
    charged: dict[str, "QueueAccount"]
    nominating: set["QueueAccount"]
    lenders: dict["QueueAccount", None]
    bounded: frozenset[str]
    guaranteed: list["QueueAccount"]
    supply: Amounts
    shape: int
    version: int
    branches_over: int
    came_of_age: int
    exchanges_due: dict[str, float]

    def size(self, resource: str) -> int: ...

    def growth(self, resource: str, outsiders: Iterable[Pod]) -> int: ...


class Headroom(NamedTuple):
    amount: float
    set_by: "QueueAccount | None"


class Sums(NamedTuple):
    in_use: Amounts
    committed: Amounts


class QueueAccount(Account):
    parent: "QueueAccount | None"
    path: tuple["QueueAccount", ...]

    def __init__(self, name: str, tree: Tree) -> None:
        super().__init__(name, tree.cluster)
        self.tree, self.title = tree, f"Queue {name}"
        self.spec = QueueSpec()
        self.children: list[QueueAccount] = []
        self.namespaces: frozenset[str] | None = None
        """Those that it and all its ancestors let in. None is all."""
        self.takes_pods = False
        """It is a leaf, and all its path is open and sound."""
        self.guarantee, self.deserved = Amounts(), Amounts()
        self.capability: dict[str, int] = {}
        self.limit: dict[str, int] = {}
        """The least capability on its path, less what is guaranteed to others under that."""
        self.committed = Amounts()
        """What counts against its capability: its pods, and its descendants' idle guarantees."""
        self.in_use = Amounts()
        """The pods' part of that."""
        self.firm = Sums(Amounts(), Amounts())
        """Those two, without room that is held under a guarantee. Kept only if there is one."""
        self.claimed = Amounts()
        """`in_use`, without the pods that are leaving."""
        self.demand = Amounts()
        self.share: dict[str, int] = {}
        self.own_share: dict[str, int] = {}
        """What its children leave of that, for pods that it had before it had them."""
        self.over: frozenset[str] = frozenset()
        """The resources of which it has claimed more than its share."""
        self.borrows: frozenset[str] = frozenset()
        """The same for its own pods and `own_share`."""
        self._walk: Walk | None = None
        self._stand_ins: tuple[Hashable, StandIns] | None = None
        self._taken: set[str] = set()
        """Those of `running` that the plan in hand has evicted so far."""

    @property
    def is_attached(self) -> bool:
        return self.path[-1] is self.tree.root

    def branch(self) -> Iterator["QueueAccount"]:
        """Itself and its descendants, each after its parent."""
        yield self
        for child in self.children:
            if child.parent is self:
                yield from child.branch()

    # Counting

    def place(self, placement: Placement, charge: Charge, change: Change) -> None:
        super().place(placement, charge, change)
        if change is Change.ADD and not placement.leaving:
            self._taken.discard(placement.pod.uid)
        elif (its := self.running.get(placement.pod.uid)) and not its.leaving:
            self._taken.add(placement.pod.uid)

    def set_running(self, uid: str, running: Running | None) -> None:
        self._taken.discard(uid)
        for its, change in ((self.running.get(uid), Change.REMOVE), (running, Change.ADD)):
            if its and self._walk:
                self._walk.count(uid, its, change)
        super().set_running(uid, running)

    def nominate(self, charge: Charge, change: Change) -> Resources:
        moved = super().nominate(charge, change)
        self.discount(moved, change)
        if self.is_attached:
            self.tree.nominating.add(self)
        return moved

    def use(self, resources: Resources, change: Change) -> None:
        self._count(resources, change, firm=False)
        if self.tree.guaranteed:
            self._count(resources, change, firm=True)

    def discount(self, held: Iterable[tuple[str, int]], times: int = 1) -> None:
        """Take room that it holds out of the firm sums."""
        soft = tuple(each for each in held if self._is_guaranteed(each[0]))
        self._count(soft, -times, firm=True)

    def _is_guaranteed(self, resource: str) -> bool:
        return any(node.guarantee[resource] for node in self.path[:-1])

    def _count(self, resources: Resources, times: int, *, firm: bool) -> None:
        for node in self.path:
            (node.firm if firm else node).in_use.add(resources, times)
        for resource, amount in resources:
            if resource in self.tree.bounded:
                for node, more in self._commitments(resource, times * amount, {}, firm=firm):
                    (node.firm if firm else node).committed[resource] += more

    def claim(self, resources: Resources, change: Change) -> None:
        for node in self.path:
            node.claimed.add(resources, change)

    def _commitments(
        self, resource: str, amount: int, shifted: Mapping["QueueAccount", int], *, firm: bool
    ) -> Iterator[tuple["QueueAccount", int]]:
        """How a change of its use moves each ancestor's. Within a guarantee it moves none."""
        for node in self.path:
            before = (node.firm if firm else node).committed[resource] + shifted.get(node, 0)
            least = node.guarantee[resource]
            yield node, amount
            if not (amount := max(before + amount, least) - max(before, least)):
                return

    # Its limit

    def headroom(
        self, resource: str, freed: Mapping["QueueAccount", int] = {}, *, growth: float = 0
    ) -> Headroom:
        """How much more it may use, once those queues have lost so much and the supply grown.

        Held room makes a guarantee look used, but may not be free yet, and may never be taken.
        So the limit must also hold without what other queues hold.
        """
        room, root = self._headroom(resource, freed, growth, firm=False), self.tree.root
        if not self.tree.guaranteed or root.firm.in_use[resource] == root.in_use[resource]:
            return room
        if self._is_guaranteed(resource):
            freed = {**freed, self: freed.get(self, 0) - self.nominated[resource]}
        without = self._headroom(resource, freed, growth, firm=True)
        return without if without.amount < room.amount else room

    def _headroom(
        self, resource: str, freed: Mapping["QueueAccount", int], growth: float, *, firm: bool
    ) -> Headroom:
        shifted: dict[QueueAccount, int] = {}
        for queue, amount in freed.items():
            for node, more in list(queue._commitments(resource, -amount, shifted, firm=firm)):
                shifted[node] = shifted.get(node, 0) + more
        least, idle = Headroom(math.inf, None), 0
        guaranteed = -math.inf  # what a guarantee leaves it, whatever is committed above
        for node in self.path:
            sums = node.firm if firm else node
            used, committed = sums.in_use[resource], sums.committed[resource] + shifted.get(node, 0)
            most = node.capability.get(resource, math.inf)
            # The cluster's size is a limit only while it keeps somebody's guarantee free.
            if node is self.tree.root and committed - idle > used - sum(freed.values()):
                most = self.tree.size(resource) + growth
            left = max(idle + most - committed, guaranteed)
            if resource in node.capability:  # guarantees may add up to more, but use may not
                gone = sum(amount for queue, amount in freed.items() if node in queue.path)
                left = min(left, node.capability[resource] - used + gone)
            if left < least.amount:
                least = Headroom(left, node)
            if kept := node.guarantee[resource]:
                guaranteed = max(guaranteed, idle + kept - committed)
                idle += max(0, kept - committed)
        return least

    @property
    def ceiling(self) -> Mapping[str, int]:
        least: dict[str, int] = {}
        for node in self.path:
            least |= {r: min(most, least.get(r, most)) for r, most in node.capability.items()}
        return least

    def guarantees(self, wanted: Amounts) -> bool:
        return any(
            all(node.committed[name] + wanted[name] <= node.guarantee[name] for name in named)
            for node in self.path[:-1]
            if (named := node.guarantee.keys() & wanted.keys())
        )

    @property
    def terms(self) -> Hashable:
        return self.tree.shape

    @property
    def is_unlimited(self) -> bool:
        return not self.tree.bounded and self.parent is not None

    def admit(self, request: Request, victims: Victims, losses: Losses) -> None:
        placed = (self.tree.charged.get(pod.uid) for pods in victims for pod in pods)
        freed = {queue: queue.freed_by(victims) for queue in dict.fromkeys(placed) if queue}
        outsiders = [pod for pods in victims for pod in pods if pod.uid not in self.tree.charged]
        for node in self.path:
            for resource, most in node.capability.items():
                if request.wanted[resource] > most:
                    excess = request.wanted[resource] + node.in_use[resource] - most
                    raise self._over(request, resource, excess, node)
        # A capability is named first, since neither new nodes nor kept room would help with that.
        for could_grow in (True, False):
            for resource in sorted(self.tree.bounded.intersection(request.wanted)):
                lost = {queue: its[resource] for queue, its in freed.items()}
                growth = math.inf if could_grow else self.tree.growth(resource, outsiders)
                room = self.headroom(resource, lost, growth=growth)
                if room.set_by and (excess := request.wanted[resource] - int(room.amount)) > 0:
                    raise self._over(request, resource, excess, room.set_by)
        own = losses.get(self, ())
        displaces = request.demand.priority < SYSTEM_PRIORITY and self.protects_any(own)
        if displaces and not self.may_displace_protected(request):
            raise Rejected(f"{self.title} protects its victims").because(QUOTA_EXCEEDED)

    def _over(self, request: Request, resource: str, excess: int, at: "QueueAccount") -> Rejected:
        priority, amount = request.demand.priority, request.wanted[resource]

        def relief(below: int) -> Iterator[tuple[Placement, int]]:
            yield from self.own_relief(resource, min(below, priority))
            if self.is_entitled(request.wanted):
                yield from self._reclaimable_under(at, resource, request.min_run)

        until = [
            Shortfall(_Headroom(self, resource, None), amount),
            Shortfall(_Headroom(self, resource, priority), amount),
            Shortfall(_WithReclaim(self, resource, request.min_run), amount),
        ]
        if at is self.tree.root:  # more nodes would help, so autoscalers must see it
            message = f"the {resource} that {self.title} lacks is guaranteed to other queues"
            others = (each for each in self.tree.guaranteed if each not in self.path)
            if names := _some(each.name for each in others if each.guarantee[resource]):
                message += f" ({names})"
            return OverLimit(message, until, excess, relief)
        most = f"{format_quantity(resource, at.capability[resource])} {resource}"
        message = f"{at.title} has too little left of its capability of {most}"
        if amount > at.capability[resource]:
            message = f"{at.title} can never fit it in its capability of {most}"
        return OverLimit(message, until, excess, relief).because(QUOTA_EXCEEDED)

    def _reclaimable_under(
        self, ancestor: "QueueAccount", resource: str, min_run: float
    ) -> Iterator[tuple[Placement, int]]:
        placements = self.cluster.pods.by_uid
        for lender in self.tree.lenders:
            if ancestor in lender.path and lender.lends_to(self, (resource,)):
                for uid in lender.reclaimable(min_run):
                    amount = lender.running[uid].charge.get(resource)
                    if amount and uid in placements and lender.can_stop(uid):
                        yield placements[uid], amount

    # Its share

    @property
    def entitlement(self) -> Mapping[str, int]:
        return self.share

    def unclaimed(self, resource: str) -> int:
        return self.share.get(resource, 0) - self.claimed[resource]

    @property
    def is_full(self) -> bool:
        return all(self.claimed[name] >= share for name, share in self.share.items())

    def is_entitled(self, wanted: Mapping[str, int]) -> bool:
        governed = [name for name in wanted if name in self.share]
        return bool(governed) and all(wanted[name] <= self.unclaimed(name) for name in governed)

    @property
    def walk(self) -> Walk:
        """A queue that has never borrowed pays nothing for it."""
        self._walk = self._walk or Walk(self.running, self.cluster)
        return self._walk

    @cached_property
    def borrowers(self) -> dict[str, float]:
        """The tree forgets them when its pods or its share have changed."""
        return self.walk.borrowers(self.own_share) if self.borrows and not self.problem else {}

    def forget_borrowers(self) -> None:
        vars(self).pop("borrowers", None)
        self._stand_ins = None

    def reclaimable(self, min_run: float) -> Iterator[str]:
        now = self.cluster.now
        return (uid for uid, since in self.borrowers.items() if since + min_run <= now)

    def stand_ins(self, min_run: float) -> StandIns:
        as_of = (min_run, self.cluster.now)
        if self._stand_ins is None or self._stand_ins[0] != as_of:
            found = StandIns(
                self.walk, self.own_share, self.borrowers, [*self.reclaimable(min_run)]
            )
            self._stand_ins = as_of, found
        return self._stand_ins[1]

    def lends_to(self, claimant: "QueueAccount", wanted: Iterable[str]) -> bool:
        """Its branch, just below their common ancestor, must be over its share."""
        branch = [node for node in self.path if node not in claimant.path]
        if self is claimant or not all(node.spec.reclaimable for node in (self, *branch)):
            return False
        return not (branch[-1].over if branch else self.borrows).isdisjoint(wanted)

    def lent_by_others(self, request: Request) -> Lent | None:
        cluster, charged, wanted = self.cluster, self.tree.charged, request.wanted

        def is_lent(placement: Placement, *, or_stands_in: bool = False) -> bool:
            lender = charged.get(placement.pod.uid)
            if lender and placement.pod.terminating:
                return True  # to wait for it is better than to evict another
            if lender is None or not lender.borrows or not lender.lends_to(self, wanted):
                return False
            since = lender.borrowers.get(uid := placement.pod.uid, math.inf)
            if or_stands_in and uid in lender.stand_ins(request.min_run):
                since = lender.running[uid].since
            return since + request.min_run <= cluster.now

        lenders = (each for each in self.tree.lenders if each.lends_to(self, wanted))
        if not any(any(lender.reclaimable(request.min_run)) for lender in lenders):
            return None
        key, pods = (self, self.tree.shape, self.tree.branches_over), request.demand.pods
        if (due := self._exchanges_from(pods, wanted, request.min_run)) > cluster.now:
            self.tree.exchanges_due[pods[0].uid] = due
        elif self._lacks_only_a_place(wanted, request.min_run):
            or_stand_ins = partial(is_lent, or_stands_in=True)
            return Lent(or_stand_ins, (key, self.tree.came_of_age), first=is_lent)
        return Lent(is_lent, key)

    def _lacks_only_a_place(self, wanted: Amounts, min_run: float) -> bool:
        """Whether free room and reclaimable borrowers add up. Stand-ins free no more in all."""
        tree = self.tree
        lenders = [each.stand_ins(min_run) for each in tree.lenders if each.lends_to(self, wanted)]
        return all(
            wanted[name]
            <= tree.size(name)
            - tree.root.claimed[name]
            + sum(each.nominated[name] for each in tree.nominating)
            + sum(each.borrowed[name] for each in lenders)
            for name in self.share.keys() & wanted.keys()
        )

    def _exchanges_from(self, pods: Collection[Pod], wanted: Amounts, min_run: float) -> float:
        """When a unit may take protected pods. Until then an end or a move may serve it.

        A share beyond what is deserved shifts with others' demand, so that waits longer.
        """
        governed = self.share.keys() & wanted.keys()
        is_deserved = any(
            all(node.claimed[name] + wanted[name] <= node.deserved[name] for name in governed)
            for node in self.path[:-1]
        )
        return max(pod.created for pod in pods) + min_run * (1 if is_deserved else _FOR_SURPLUS)

    def reclaim_token(self) -> Hashable:
        if self.is_full:
            return None
        return tuple(max(0, self.unclaimed(name)) for name in self.share), self.tree.version

    def may_lose(
        self, victims: Victims, short: Collection[str], claimant: Account, min_run: float
    ) -> bool:
        contested = self.share.keys() & short
        if contested and self.borrows.isdisjoint(contested):
            return False
        gone = frozenset(pod.uid for pods in victims for pod in pods).union(self._taken)
        if all(uid in self.borrowers for uid in gone):
            return True
        return self.stand_ins(min_run).allow(gone)

    def protects_any(self, victims: Victims) -> bool:
        uids = (pod.uid for pods in victims for pod in pods if pod.uid not in self.borrowers)
        return not self.share.keys().isdisjoint(Tally.of(self.charges[uid] for uid in uids))

    def stands_in(self, victim: Pod) -> bool:
        return self.protects_any([(victim,)])

    def may_displace_protected(self, request: Request) -> bool:
        """If it will be protected itself: it must fit what those before it in the walk leave."""
        priority, governed = request.demand.priority, request.wanted.keys() & self.share.keys()
        behind = self.staying.freed_by(
            its.charge
            for uid, its in self.running.items()
            if uid in self.charges and not its.leaving
            if uid in self.borrowers or (its.priority < priority and its.preemptable)
        )
        own = Tally.of(self.charges[p.uid] for p in request.demand.pods if p.uid in self.charges)
        return bool(governed) and all(
            request.wanted[name] <= self.unclaimed(name) + behind[name] + own[name]
            for name in governed
        )

    def size_of(self, uid: str) -> int:
        charge, supply = self.charges[uid], self.tree.supply
        return max((charge.get(r) * 10**9 // (supply[r] or 1) for r in self.share), default=0)

    # Its turn

    def lane(self, pods: Collection[Pod]) -> str:
        return self.name

    def turn(self, taken: Amounts, head: QueuedUnit) -> tuple[float, float, str]:
        fullness = 0.0
        for name, share in self.share.items():
            used = self.claimed.get(name, 0) + taken.get(name, 0)
            if used and (part := used / share if share else math.inf) > fullness:
                fullness = part
        return fullness, head.unit.created, head.unit.name

    def could_take(self, wanted: Amounts, taken: Amounts) -> bool:
        most = self.tree.supply if self is self.tree.root else self.capability
        return not most or all(
            self.in_use[name] + taken[name] + amount <= most[name]
            for name, amount in wanted.items()
            if name in most
        )

    def explain(self, pods: Collection[Pod], min_run: float) -> Iterator[str]:
        wanted = self.wanted(pods)
        if not (governed := [name for name in wanted if name in self.share]):
            yield "It asks for nothing that queues share out, so nothing is reclaimed for it."
            return
        for node in self.path[:-1]:
            used, held = Amounts(), Amounts()
            for each in node.branch():
                used.add(each.placed.items())
                held.add(each.held.items())
            use, share = describe_use(used, held, governed), describe(node.share, governed)
            yield f"{node.title} {use}, and its share is {share}."
        if self.is_entitled(wanted):
            yield from self._explain_lenders(pods, wanted, min_run)
        else:
            yield f"Nothing is reclaimed for it, since it would take {self.title} over its share."

    def _explain_lenders(
        self, pods: Collection[Pod], wanted: Amounts, min_run: float
    ) -> Iterator[str]:
        lenders = [each for each in self.tree.lenders if each.lends_to(self, wanted)]
        # A borrower that is not bound yet has no age.
        times = (t for each in lenders for t in each.borrowers.values() if t < math.inf)
        waits = [wait for since in times if (wait := since + min_run - self.cluster.now) > 0]
        if ready := sorted(each.name for each in lenders if any(each.reclaimable(min_run))):
            yield f"It is within that share, and may reclaim from {_some(ready)}."
            left = self._exchanges_from(pods, wanted, min_run) - self.cluster.now
            if left > 0 and any(any(each.stand_ins(min_run)) for each in lenders):
                yield f"In {left:.0f} s, protected pods may also go in the place of borrowers."
            if waits:
                yield f"Others are too young. The next can be reclaimed in {min(waits):.0f} s."
        elif waits:
            yield (
                "It is within that share, but the borrowers are too young."
                f" The first can be reclaimed in {min(waits):.0f} s."
            )
        else:
            yield "It is within that share, but no queue runs a borrower that it may reclaim."


def _some(names: Iterable[str]) -> str:
    first = list(islice(names, _NAMED + 1))
    return ", ".join(first[:_NAMED]) + " and others" * (len(first) > _NAMED)


class _Headroom(NamedTuple):
    """What a queue may still use, were its pods of a priority `below` gone."""

    queue: QueueAccount
    resource: str
    below: int | None

    def read(self, cluster: Cluster) -> int:
        queue, resource = self.queue, self.resource
        lower = 0 if self.below is None else queue.below(self.below, resource)
        return int(min(queue.headroom(resource, {queue: lower}).amount, 2**62))


@dataclass(frozen=True)  # as a tuple it could equal a `_Headroom`
class _WithReclaim:
    """The same within its share, were all that it may reclaim gone."""

    queue: QueueAccount
    resource: str
    min_run: float

    def read(self, cluster: Cluster) -> int:
        queue, resource = self.queue, self.resource
        unclaimed = queue.unclaimed(resource)
        # A unit that holds room may need no more of the share than it has claimed.
        if unclaimed < 0 or not (unclaimed or queue.nominated):
            return -1
        freed: dict[QueueAccount, int] = {}
        for placement, amount in queue._reclaimable_under(queue.path[-1], resource, self.min_run):
            lender = queue.tree.charged[placement.pod.uid]
            freed[lender] = freed.get(lender, 0) + amount
        return int(min(queue.headroom(resource, freed).amount, unclaimed))
