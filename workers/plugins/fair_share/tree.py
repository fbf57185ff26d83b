"""The tree of Queues: its shape, and the shares that follow from supply and demand."""

import math
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator

from workers.model.queues import NAMESPACES, ROOT, Queue, QueueSpec
from workers.plugins import Cluster, Parked, Pod, Write
from workers.plugins.fair_share import queue_status
from workers.plugins.fair_share.accounts import Account, Book
from workers.plugins.fair_share.amounts import Amounts, Charge, Tally, most_of
from workers.plugins.fair_share.demand import demand_of
from workers.plugins.fair_share.devices import charge_of
from workers.plugins.fair_share.queue import QueueAccount, Sums
from workers.plugins.fair_share.shares import Claimant, divide
from workers.plugins.fair_share.supply import Supply

MAX_DEPTH = 16
_SHARED_AT_ONCE = 64
"""Up to this many queues, shares follow every change. More take too long, and wait a second."""
_VICTIMS_LINGER = 30.0
"""A victim's replacement may be slow to come. Its queue's share must not fall meanwhile."""
_Shares = dict[QueueAccount, dict[str, int]]


class Tree(Book):
    accounts: dict[str, QueueAccount]

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.accounts = {}
        self.root = QueueAccount(ROOT, self)
        self.charged: dict[str, QueueAccount] = {}
        """By UID, the queue of each pod that is bound or holds room."""
        self.nominating: set[QueueAccount] = set()
        """The queues for whose units room is held."""
        self.governed: frozenset[str] = frozenset()
        self.bounded: frozenset[str] = frozenset()
        """The resources in some capability or guarantee."""
        self.guaranteed: list[QueueAccount] = []
        """The queues whose spec has a guarantee."""
        self.supply = Amounts()
        self.lenders: dict[QueueAccount, None] = {}
        """The queues whose own pods are over their share."""
        self.shape = 0
        """Moves when a Queue's spec has."""
        self.branches_over = 0
        """Moves when a parent has gone over its share."""
        self.came_of_age = 0
        """Moves when a borrower has become reclaimable. Its stand-ins may be on any node."""
        self.exchanges_due: dict[str, float] = {}
        """By the UID of a reclaimer's first pod, when it will have waited enough for stand-ins."""
        self.sources = Supply(cluster)
        self.is_outdated = False
        self._attached: list[QueueAccount] = []
        """Parents before their children."""
        self._named: frozenset[str] = frozenset()
        self._demands: dict[QueueAccount, Amounts] = {}
        self._recounts: set[QueueAccount] = set()
        self._victims: deque[tuple[float, QueueAccount, Charge]] = deque()
        self._shared_at, self._divided = -math.inf, False
        self._is_awaited = False
        self._announced: dict[float, dict[QueueAccount, tuple[Hashable, float, set[str]]]] = {}
        """By the least run time, in which profiles may differ."""

    # Its shape

    def rebuild(self) -> set[QueueAccount]:
        """Follow the Queue objects. Returns the queues whose pods may now count elsewhere."""
        records: dict[str, Queue] = self.cluster.objects[Queue.kind]
        before = {queue: _standing(queue) for queue in self.accounts.values()}
        self.accounts = {
            name: self.accounts.get(name) or QueueAccount(name, self)
            for name in sorted(records.keys() - {ROOT})
        }
        # Volcano fills in the root's amounts by itself, so only who may use it is read.
        self.root.spec = QueueSpec(
            namespaces=records[ROOT].spec.namespaces if ROOT in records else None
        )
        for queue in dict.fromkeys((self.root, *before, *self.accounts.values())):
            queue.children, queue.parent, queue.path, queue.problem = [], None, (queue,), ""
        for name, queue in self.accounts.items():
            queue.spec = records[name].spec
            if parent := self._find(queue.spec.parent):
                parent.children.append(queue)
        self._attach()
        self._add_up()
        self.sources.forget()
        self.shape, self.is_outdated, self._shared_at = self.shape + 1, False, -math.inf
        self.lent_version += 1  # a queue that has lost its share protects nothing
        after = {queue: _standing(queue) for queue in self.accounts.values()}
        return {queue for queue in before | after if before.get(queue) != after.get(queue)}

    def _find(self, name: str) -> QueueAccount | None:
        return self.root if name == ROOT else self.accounts.get(name)

    def _attach(self) -> None:
        self._attached = [self.root]
        for parent in self._attached:
            for queue in parent.children:
                if len(parent.path) <= MAX_DEPTH:
                    # A faulty one's pods still count against its ancestors' limits.
                    own = queue.spec.problem and f"{queue.title}: {queue.spec.problem}"
                    queue.problem = parent.problem or own
                    queue.parent, queue.path = parent, (queue, *parent.path)
                    self._attached.append(queue)
        for queue in self.accounts.values():
            if queue.parent is None:
                queue.problem = self._why_detached(queue)
            specs = [node.spec for node in queue.path]
            lists = [spec.namespaces for spec in specs if spec.namespaces is not None]
            queue.namespaces = frozenset.intersection(*lists) if lists else None
            is_open = all(spec.state == "Open" for spec in specs)
            queue.takes_pods = is_open and not (queue.problem or queue.children)

    def _why_detached(self, queue: QueueAccount) -> str:
        seen: set[QueueAccount] = set()
        while queue not in seen and len(seen) <= MAX_DEPTH:
            seen.add(queue)
            if (parent := self._find(queue.spec.parent)) is None:
                return f"{queue.title}: spec.parent: there is no Queue {queue.spec.parent}"
            if parent in seen:
                return f"{parent.title}: spec.parent: it is its own ancestor"
            queue = queue if parent.parent else parent
        return f"{queue.title}: spec.parent: the tree is more than {MAX_DEPTH} levels deep"

    def _add_up(self) -> None:
        specs = [queue.spec for queue in self._attached]
        self._named = frozenset(name for s in specs for name, _ in (*s.deserved, *s.guarantee))
        self.bounded = frozenset(name for s in specs for name, _ in (*s.capability, *s.guarantee))
        self.guaranteed = [queue for queue in self._attached if queue.spec.guarantee]
        detached = (queue for queue in self.accounts.values() if not queue.parent)
        for queue in (*detached, *reversed(self._attached)):
            children = [child for child in queue.children if child.parent is queue]
            queue.capability, queue.share, queue.own_share = dict(queue.spec.capability), {}, {}
            queue.over = queue.borrows = frozenset()
            guaranteed = _sum(child.guarantee for child in children)
            queue.guarantee = most_of(Amounts(queue.spec.guarantee), guaranteed)
            deserved = _sum(child.deserved for child in children) | dict(queue.spec.deserved)
            queue.deserved = most_of(Amounts(deserved), queue.guarantee)
            own, coming = (queue.placed, queue.nominated), (queue.nominated, queue.replacing)
            queue.in_use = _sum((*own, *(child.in_use for child in children)))
            queue.committed = _sum((*own, *(most_of(c.committed, c.guarantee) for c in children)))
            queue.firm = Sums(Amounts(queue.in_use), Amounts(queue.committed))
            queue.claimed = _sum((*coming, queue.staying, *(c.claimed for c in children)))
            queue.forget_borrowers()
        for queue in self._attached:
            self._pass_limits_down(queue)
            queue.discount(queue.nominated.items())
        self.lenders.clear()
        self._demands.clear()
        self._announced.clear()
        self._recounts = set(self._attached)

    def _pass_limits_down(self, queue: QueueAccount) -> None:
        children = [child for child in queue.children if child.parent is queue]
        kept = _sum(child.guarantee for child in children if queue.limit)
        for child in children:
            left = {r: max(0, n - kept[r]) + child.guarantee[r] for r, n in queue.limit.items()}
            own = {r: min(most, left.get(r, most)) for r, most in child.capability.items()}
            child.limit = left | own

    # Who may use it

    def may_use(self, name: str, namespace: str) -> QueueAccount | None:
        queue = self.accounts.get(name)
        return (
            queue if queue and (queue.namespaces is None or namespace in queue.namespaces) else None
        )

    def nearest_open(self, name: str, namespace: str) -> QueueAccount | None:
        """The queue, or its first ancestor that lets the namespace in, or else the root."""
        if (queue := self.accounts.get(name)) is None:
            return None
        return next((each for each in queue.path if self.may_use(each.name, namespace)), self.root)

    def has(self, account: Account) -> bool:
        return account is self.root or super().has(account)

    def refusal(self, name: str, namespace: str) -> str:
        """Why a new pod of that namespace cannot go into the queue."""
        if (queue := self.may_use(name, namespace)) and queue.takes_pods:
            return ""
        if (queue := self._find(name)) is None:
            return f"there is no Queue {name}"
        if queue.problem:
            return queue.problem
        for node in queue.path:
            if node.spec.namespaces is not None and namespace not in node.spec.namespaces:
                return f"{node.title} does not list the namespace {namespace} in {NAMESPACES}"
            if node.spec.state != "Open":
                return f"{node.title} is {node.spec.state}"
        return f"{queue.title} has child queues, and only those take pods" if queue.children else ""

    # Shares

    def size(self, resource: str) -> int:
        """What the queues' pods would hold if the cluster were full."""
        supposed = sum(node.allocatable.get(resource, 0) for node in self.cluster.supposed)
        return self.supply[resource] + self.sources.stranded[resource] + supposed

    def growth(self, resource: str, outsiders: Iterable[Pod]) -> int:
        """What `size` will gain from those of these pods of no queue that are evicted already."""
        cluster, placements = self.cluster, self.cluster.pods.by_uid
        uids = (pod.uid for pod in outsiders if pod.uid in cluster.evicted)
        evicted = (placements[uid] for uid in uids if uid in placements)
        freeing = filter(self.sources.returns_to_it, evicted)
        return Tally.of(charge_of(each.pod, cluster) for each in freeing)[resource]

    def remember_victim(self, queue: QueueAccount, charge: Charge) -> None:
        self._victims.append((self.cluster.now + _VICTIMS_LINGER, queue, charge))

    def settle(self, changed: Collection[Account]) -> None:
        now = self.cluster.now
        touched = {each for each in changed if isinstance(each, QueueAccount) and each.is_attached}
        self._recounts |= touched
        self.nominating = {queue for queue in self.nominating if queue.nominated}
        while self._victims and self._victims[0][0] <= now:
            self._recounts.add(self._victims.popleft()[1])
        if self._victims:
            self.cluster.alarm(self._victims[0][0])
        if not self.accounts:
            self.governed = frozenset()
            return
        if self._recounts or self.sources.have_changed:
            if len(self.accounts) <= _SHARED_AT_ONCE or not 0 <= now - self._shared_at < 1:
                touched.update(self._share_out())
            else:
                self.cluster.alarm(self._shared_at + 1)
        for queue in {node for each in touched for node in each.path}:
            self._compare(queue)
        self.version += bool(touched)

    def _share_out(self) -> Iterator[QueueAccount]:
        """Yields the queues whose share has changed."""
        victims: dict[QueueAccount, list[Charge]] = {}
        for _, queue, charge in self._victims:
            victims.setdefault(queue, []).append(charge)
        demands = {queue: demand_of(queue, victims.get(queue, ())) for queue in self._recounts}
        if any(self._demands.get(queue) != demand for queue, demand in demands.items()):
            self._demands.update(demands)
            self._divided = False
        governed = self._named or frozenset(
            name
            for demand in self._demands.values()
            for name in demand
            if name in ("cpu", "memory") or "/" in name
        )
        supply = self.sources.left_for(self.root, self.charged, governed | self.bounded)
        if supply is None:
            self.cluster.alarm(self.cluster.now)
            return
        self._recounts, self._shared_at = set(), self.cluster.now
        if self._divided and supply == self.supply:
            return
        self.supply, self.governed, self._divided = supply, governed, True
        shares: _Shares = {queue: {} for queue in self._attached}
        own_shares: _Shares = {queue: {} for queue in self._attached if queue.children}
        for resource in governed:
            self._divide(resource, shares, own_shares)
        yield self.root
        for queue, share in shares.items():
            own = own_shares.get(queue, share)
            if share != queue.share or own != queue.own_share:
                queue.share, queue.own_share = share, own
                yield queue

    def _divide(self, resource: str, shares: _Shares, own_shares: _Shares) -> None:
        below: dict[QueueAccount | None, int] = {}
        for queue in reversed(self._attached):
            asked = self._demands[queue].get(resource, 0) + below.get(queue, 0)
            demand = max(asked, queue.guarantee.get(resource, 0))
            queue.demand[resource] = demand = min(demand, queue.capability.get(resource, demand))
            below[queue.parent] = below.get(queue.parent, 0) + demand
        shares[self.root][resource] = self.supply[resource]
        for queue in own_shares:
            children = [child for child in queue.children if child.parent is queue]
            # Pods that ran in it before it had children are one more, that deserves nothing.
            amount, own = shares[queue][resource], self._demands[queue][resource]
            parts = [child.demand[resource] for child in children]
            if sum(parts) + own > amount:
                claimants = [_claimant(child, resource) for child in children]
                parts = divide(amount, [*claimants, Claimant("", own)])[:-1]
            for child, part in zip(children, parts, strict=True):
                shares[child][resource] = part
            own_shares[queue][resource] = amount - sum(parts)

    def _compare(self, queue: QueueAccount) -> None:
        over = frozenset(name for name, share in queue.share.items() if queue.claimed[name] > share)
        borrows = over
        if queue.children:
            self.branches_over += bool(queue.parent and over - queue.over)
            borrows = frozenset(
                r for r, share in queue.own_share.items() if queue.staying[r] > share
            )
        queue.forget_borrowers()
        queue.version += bool(borrows or queue.borrows)
        self.lent_version += bool(borrows)
        if borrows and not queue.problem:
            self.lenders[queue] = None
        else:
            self.lenders.pop(queue, None)
        queue.over, queue.borrows = over, borrows

    def watch_borrowers(self, min_run: float, parked: Parked) -> None:
        cluster, announced = self.cluster, self._announced.setdefault(min_run, {})
        for uid in [uid for uid, due in self.exchanges_due.items() if due <= cluster.now]:
            del self.exchanges_due[uid]
            self.version += 1
            parked.wake(uid)
        cluster.alarm(min(self.exchanges_due.values(), default=math.inf))
        for queue in announced.keys() - self.lenders.keys():
            del announced[queue]
        awaited = bool(self.lenders) and any(map(_awaits_its_share, self._attached))
        was_awaited, self._is_awaited = self._is_awaited, awaited
        if not (awaited and was_awaited):
            # A queue whose pod has just ended takes that room again in this very cycle.
            cluster.alarm(cluster.now if awaited else math.inf)
            announced.clear()
            return
        for queue in self.lenders:
            version, next_at, known = announced.get(queue, (None, 0.0, set()))
            if version != queue.version or next_at <= cluster.now:
                ready = set(queue.reclaimable(min_run))
                later = (since for uid, since in queue.borrowers.items() if uid not in ready)
                next_at = min(later, default=math.inf) + min_run
                announced[queue] = (queue.version, next_at, ready)
                if new := ready - known:
                    self.version, self.came_of_age = self.version + 1, self.came_of_age + 1
                    for node in dict.fromkeys(cluster.pods.by_uid[uid].node for uid in new):
                        parked.reopen(node)
            cluster.alarm(next_at)

    def writes(self, names: Iterable[str]) -> Iterator[Write]:
        return queue_status.writes([self.accounts[name] for name in names], self.cluster)


def _standing(queue: QueueAccount) -> Hashable:
    access = tuple((node, node.spec.namespaces, node.spec.state) for node in queue.path)
    return access, queue.problem, bool(queue.children)


def _claimant(queue: QueueAccount, resource: str) -> Claimant:
    if queue.problem:  # nothing of it is reclaimed, so what it uses is not there to be shared
        return Claimant(queue.name, used := queue.demand[resource], used, used)
    amounts = (queue.demand[resource], queue.guarantee[resource], queue.deserved[resource])
    return Claimant(queue.name, *amounts, queue.spec.weight, queue.spec.priority)


def _awaits_its_share(queue: QueueAccount) -> bool:
    """A unit that holds room counts as using it, and may yet reclaim the rest."""
    return bool(queue.waiters) and any(
        queue.waiting[name] and queue.staying[name] < share for name, share in queue.share.items()
    )


def _sum(parts: Iterable[Amounts]) -> Amounts:
    total = Amounts()
    for part in parts:
        total.add(part.items())
    return total
