"""An account is what pods are charged to. A book is all the accounts of one kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from workers.model.requests import Resources
from workers.plugins import (
    Change,
    Cluster,
    Demand,
    Parked,
    Placement,
    Pod,
    QueuedUnit,
    Victims,
    Write,
)
from workers.plugins.fair_share.amounts import Amounts, Charge, Tally
from workers.plugins.fair_share.devices import charge_of
from workers.plugins.toolkit import add_count

QUOTA_EXCEEDED = "QuotaExceeded"


class Running(NamedTuple):
    """A pod that is bound or holds room."""

    charge: Charge
    priority: int
    leaving: bool
    since: float
    """Infinite until it is bound."""
    seniority: float
    """As `since`, but a moved pod's replacement inherits it."""
    preemptable: bool
    created: float
    key: str
    gang: tuple[str, str] | None
    own_priority: int
    """Its pod's, where `priority` is its gang's."""


Peers = tuple[str, str] | int
"""The pods of a gang, by its kind and key, or the lone pods of a priority."""


class Waiter(NamedTuple):
    charge: Charge
    peers: Peers


class Request(NamedTuple):
    """A unit, as the ledger counts it."""

    demand: Demand
    wanted: Amounts
    min_run: float
    """How long a borrower must have run before it may be reclaimed."""


class Lent(NamedTuple):
    """The pods that a unit may reclaim. The fields are `Permit`'s."""

    only: Callable[[Placement], bool]
    key: Hashable = None
    first: Callable[[Placement], bool] | None = None


Losses = Mapping["Account", Victims]
"""Victims by account, without those that are leaving anyway."""


class Account(ABC):
    """Its tallies follow every trial. `running`, `waiting` and `version` follow what has lasted."""

    title: str
    problem = ""
    parent: "Account | None" = None

    def __init__(self, name: str, cluster: Cluster) -> None:
        self.name, self.cluster = name, cluster
        self.path: Sequence[Account] = (self,)
        """From itself up to the root. One with a bad `spec.parent` has only itself."""
        self.placed = Tally()
        self.staying = Tally()
        """As `placed`, without the pods that are terminating or about to be evicted."""
        self.nominated = Tally()
        self.held = Amounts()
        """`nominated` as it has lasted, with the room of a unit that is being judged."""
        self.replacing = Tally()
        """Room held for the replacements of pods that are being moved, and are still `placed`."""
        self.made = Tally()
        """The part of `nominated` and `replacing` whose evicted or moved pods will soon stop."""
        self.by_priority: dict[int, Tally] = {}
        """`placed`, split."""
        self.leaving: dict[str, int] = {}
        """By UID, the priorities of the pods that are `placed` and not `staying`."""
        self.charges: dict[str, Charge] = {}
        """By UID, what `placed` is made of."""
        self.running: dict[str, Running] = {}
        self.waiting = Tally()
        """The pending pods that hold no room and that nothing holds back."""
        self.waiters: dict[str, Waiter] = {}
        self.waiting_shapes: dict[Peers, dict[Charge, int]] = {}
        """How many of them ask for the same. A backlog has many pods and few shapes."""
        self.version = 0
        """Moves when its terms, `running` or `nominated` have changed."""
        self.shown: Hashable = None
        """Berth's own figures, if its status has agreed with them since Berth last wrote."""

    # Counting

    def place(self, placement: Placement, charge: Charge, change: Change) -> None:
        if change is Change.ADD:
            self.charges[placement.pod.uid] = charge
        else:
            del self.charges[placement.pod.uid]
            self.leaving.pop(placement.pod.uid, None)
        self.use(self.placed.count(charge, change), change)
        if not placement.leaving:
            self.claim(self.staying.count(charge, change), change)
        elif change is Change.ADD:
            self.leaving[placement.pod.uid] = placement.priority
        alike = self.by_priority.get(placement.priority) or Tally()
        alike.count(charge, change)
        alike.add([("pods", 1)], change)
        if alike:
            self.by_priority[placement.priority] = alike
        else:
            del self.by_priority[placement.priority]

    def set_running(self, uid: str, running: Running | None) -> None:
        if running:
            self.running[uid] = running
        else:
            del self.running[uid]

    def set_waiting(self, uid: str, waiter: Waiter | None) -> None:
        for each, change in ((self.waiters.pop(uid, None), Change.REMOVE), (waiter, Change.ADD)):
            if each:
                self.waiting.count(each.charge, change)
                shapes = self.waiting_shapes.setdefault(each.peers, {})
                add_count(shapes, each.charge, change)
                if not shapes:
                    del self.waiting_shapes[each.peers]
        if waiter:
            self.waiters[uid] = waiter

    def nominate(self, charge: Charge, change: Change) -> Resources:
        """Returns what it has added or taken away."""
        moved = self.nominated.count(charge, change)
        self.use(moved, change)
        self.claim(moved, change)
        return moved

    def replace(self, charge: Charge, change: Change) -> None:
        """Counted against its limit too, a pod could keep its own replacement out."""
        self.claim(self.replacing.count(charge, change), change)

    @abstractmethod
    def use(self, resources: Resources, change: Change) -> None:
        """What counts against its limit has changed."""

    def claim(self, resources: Resources, change: Change) -> None:  # noqa: B027
        """What it will use, once its victims have gone, has changed."""

    def wanted(self, pods: Iterable[Pod]) -> Amounts:
        return self.placed.added_by([charge_of(pod, self.cluster) for pod in pods])

    def uncounted(self, wanted: Amounts, pods: Iterable[Pod]) -> Amounts:
        """Of what these pods want, the part that `used` lacks. It has the room that they hold."""
        if not (nominees := self.cluster.nominees):
            return wanted
        more = Amounts(wanted)
        more.add(self.wanted(pod for pod in pods if pod.uid in nominees).items(), Change.REMOVE)
        return more

    def used(self, resource: str) -> int:
        return self.placed[resource] + self.nominated[resource]

    def below(self, priority: int, resource: str) -> int:
        """What its pods of a lower priority hold."""
        return sum(held[resource] for each, held in self.by_priority.items() if each < priority)

    def staying_below(self, priority: int, resource: str) -> int:
        if not (lower := self.below(priority, resource)):
            return 0
        leaving = (self.charges[uid] for uid, its in self.leaving.items() if its < priority)
        return max(0, lower - Tally.of(leaving)[resource])

    def freed_by(self, victims: Iterable[Sequence[Pod]]) -> Amounts:
        """A pod that is stuck counts long after it is deleted."""
        uids = (pod.uid for pods in victims for pod in pods if pod.uid in self.charges)
        return self.placed.freed_by(self.charges[uid] for uid in uids if self.can_stop(uid))

    def can_stop(self, uid: str) -> bool:
        return not self.cluster.is_stuck(self.cluster.pods.by_uid[uid])

    def own_relief(self, resource: str, below: int) -> Iterable[tuple[Placement, int]]:
        """Its pods of a priority below that, each with how much of the resource it holds."""
        placements = self.cluster.pods.by_uid
        for uid, charge in self.charges.items() if self.below(below, resource) else ():
            amount = charge.get(resource)
            if amount and placements[uid].priority < below and self.can_stop(uid):
                yield placements[uid], amount

    # Its rules

    @property
    @abstractmethod
    def entitlement(self) -> Mapping[str, int]:
        """Of each resource that is shared out: a Queue's share, or a quota's min."""

    @property
    @abstractmethod
    def ceiling(self) -> Mapping[str, int]:
        """A unit that asks for more than this can never start."""

    @property
    @abstractmethod
    def terms(self) -> Hashable:
        """Changes when a refusal's message could."""

    @property
    def is_full(self) -> bool:
        """If so, no unit is entitled, whatever it asks for."""
        return False

    @property
    def is_unlimited(self) -> bool:
        """If so, it admits any unit that evicts nobody."""
        return False

    @abstractmethod
    def is_entitled(self, wanted: Mapping[str, int]) -> bool:
        """Whether a unit that asks for that may reclaim."""

    @abstractmethod
    def guarantees(self, wanted: Amounts) -> bool: ...

    @abstractmethod
    def admit(self, request: Request, victims: Victims, losses: Losses) -> None:
        """Raises `Rejected`, for its limit or for a protected victim of its own."""

    @abstractmethod
    def lent_by_others(self, request: Request) -> Lent | None:
        """Whom an entitled unit may evict. None if there is nobody."""

    @abstractmethod
    def reclaim_token(self) -> Hashable:
        """Changes when `is_entitled` or `lent_by_others` could."""

    @abstractmethod
    def may_lose(
        self, victims: Victims, short: Collection[str], claimant: "Account", min_run: float
    ) -> bool:
        """It must borrow what is short. So nobody loses a GPU for borrowing plentiful cpu."""

    @abstractmethod
    def protects_any(self, victims: Victims) -> bool:
        """Whether one's replacement could reclaim in its turn."""

    def stands_in(self, victim: Pod) -> bool:
        """Whether a reclaim takes it in the place of borrowers."""
        return False

    @abstractmethod
    def may_displace_protected(self, request: Request) -> bool:
        """Whether its own unit may. This guides the search, and `admit` has the last word."""

    def preemption_token(self) -> Hashable:
        """Changes when `protects_any` or `may_displace_protected` could."""
        return self.version

    @abstractmethod
    def lane(self, pods: Collection[Pod]) -> str: ...

    @abstractmethod
    def turn(self, taken: Amounts, head: QueuedUnit) -> Any:
        """Its key among its siblings, least first. `taken` is what this batch has given it."""

    @abstractmethod
    def could_take(self, wanted: Amounts, taken: Amounts) -> bool:
        """False if a unit is sure to be refused, and so uses up no turn."""

    def size_of(self, uid: str) -> int:
        """Where smaller victims go before larger ones."""
        return 0

    @abstractmethod
    def explain(self, pods: Collection[Pod], min_run: float) -> Iterable[str]: ...


class Book(ABC):
    accounts: Mapping[str, Account]

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.version = 0
        """Moves with each lasting change to any account."""
        self.lent_version = 0
        """The same, for those that borrow."""

    def has(self, account: Account) -> bool:
        return self.accounts.get(account.name) is account

    def token(self) -> Hashable:
        return self.version

    @abstractmethod
    def settle(self, changed: Collection[Account]) -> None: ...

    def watch_borrowers(self, min_run: float, parked: Parked) -> None:  # noqa: B027
        """Between batches. Tell the engine of pods that have become reclaimable."""

    @abstractmethod
    def writes(self, names: Iterable[str]) -> Iterator[Write]:
        """To the status of these accounts, each only when it is asked for."""
