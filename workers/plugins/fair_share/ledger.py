"""Charges each pod to its account. Until a quota or a Queue exists, it does nothing."""

from collections.abc import Collection, Hashable, Iterator
from typing import Self

from workers.model import Namespace
from workers.model.claims import ResourceClaim
from workers.model.devices import DeviceClass
from workers.model.extended import served_by_classes
from workers.model.gangs import ElasticQuota, PodGroup, PriorityClass
from workers.model.queues import Queue
from workers.plugins import Change, Cluster, Index, Node, Placement, Pod, Record
from workers.plugins.fair_share.accounts import Account, Peers, Running, Waiter
from workers.plugins.fair_share.amounts import Amounts, Charge
from workers.plugins.fair_share.devices import charge_of, claim_keys
from workers.plugins.fair_share.pool import Pool
from workers.plugins.fair_share.queue import QueueAccount
from workers.plugins.fair_share.tree import Tree
from workers.plugins.toolkit import SetsByKey

_DEFAULT = "default"

_STOPS_SOON = 120  # seconds of grace


class Ledger(Index):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.pool, self.tree = Pool(cluster), Tree(cluster)
        self.charged: dict[str, Account] = {}
        """By UID, the account of each pod that is bound or holds room."""
        self.binding: set[str] = set()
        """Those of them whose binds have not landed yet."""
        self._nominees: dict[str, tuple[Account, Charge]] = {}
        self._replacing: dict[str, str] = {}
        """Those of the nominees that stand for a pod which is still there, each with its UID."""
        self._made_room: set[str] = set()
        """Those of the nominees whose room was made by evicting pods that will soon stop."""
        self._settled: dict[str, Account] = {}
        """By UID, the account that has the pod among its `running` or its `waiters`."""
        self._nominated: dict[Account, tuple[Amounts, Amounts]] = {}
        """Their `nominated` and `made`, as they last settled."""
        self._is_open = False
        self._pending: dict[str, Pod] = {}
        self._dependents: SetsByKey[Hashable, str] = SetsByKey()
        """The UIDs of the pods whose charge an object bears on, by its kind and key."""
        self._misplaced: dict[str, tuple[str, str]] = {}
        """By UID, for those that name a queue which they cannot use: that, and their namespace."""
        self._stale: set[str] = set()
        """Those to charge anew."""
        self._touched: set[str] = set()
        self._changed: set[Account] = set()

    def carry_over(self, old: Self, reserved: Collection[str]) -> None:
        for book, before in ((self.pool, old.pool), (self.tree, old.tree)):
            book.version = book.lent_version = max(before.version, before.lent_version) + 1

    # Questions

    def governs(self, resource: str) -> bool:
        """Whether some quota or Queue shares it out."""
        return resource in self.tree.governed or resource in self.pool.least

    def account_of(self, pod: Pod) -> Account | None:
        """A bound pod can edit its annotations, so naming a forbidden queue is no way out.

        Nor is a namespace's own annotation a way into a queue that does not list it.
        """
        if quota := self.pool.accounts.get(pod.namespace):
            return quota
        if not (self.tree.accounts and (name := self.queue_named_by(pod))):
            return None
        named = self.tree.may_use(name, pod.namespace)
        if named and named.parent and not named.children:
            return named
        return self.tree.nearest_open(self._queue_of(pod.namespace), pod.namespace) or named

    def queue_named_by(self, pod: Pod) -> str:
        group = pod.membership and self.cluster.get(pod.membership.kind, pod.membership.key)
        by_group = group.spec.queue if isinstance(group, PodGroup) else ""
        if by_group not in ("", _DEFAULT):
            return by_group
        by_default = by_group if by_group in self.tree.accounts else ""
        return pod.tenancy.queue or self._queue_of(pod.namespace) or by_default

    def _queue_of(self, namespace: str) -> str:
        return _queue_of(self.cluster.get(Namespace.kind, namespace))

    def refusal(self, pod: Pod) -> str:
        """Why a pending pod cannot go into the queue that it names."""
        if not self.tree.accounts or pod.namespace in self.pool.accounts:
            return ""
        name = self.queue_named_by(pod)
        return name and self.tree.refusal(name, pod.namespace)

    # Following the cluster

    def object_changed(self, old: Record | None, new: Record | None) -> None:
        changed = new or old
        if isinstance(changed, ElasticQuota):
            self._open()
            had = self.pool.accounts.get(changed.namespace)
            has = self.pool.quota_changed(changed, gone=new is None)
            self._changed.update(filter(None, (had, has)))
            if has is not had:
                self._recharge_namespace(changed.namespace)
        elif isinstance(changed, Queue):
            self._open()
            self.tree.is_outdated |= _spec_differs(old, new)
        elif not self._is_open or changed is None:
            return
        elif isinstance(changed, Namespace):
            if _queue_of(old) != _queue_of(new):
                self._recharge_namespace(changed.name)
        elif isinstance(changed, DeviceClass):
            self._stale.update(self._settled)
        elif isinstance(new, Node):
            self.pool.node_changed(old if isinstance(old, Node) else None, new)
        elif isinstance(changed, PriorityClass):  # a gang's priority bears on its queue's demand
            self._changed.update(self.tree.accounts.values())
        else:
            uids = self._dependents.get((changed.kind, changed.key), ())
            self._stale.update(uids)
            if isinstance(changed, PodGroup) and _spec_differs(old, new):  # and so does its minimum
                self._changed.update(filter(None, map(self._settled.get, uids)))

    def _open(self) -> None:
        if not self._is_open:
            self._is_open = True
            for pod in self.cluster.objects[Pod.kind].values():
                self._follow(pod)

    def _recharge_namespace(self, namespace: str) -> None:
        self._stale.update(each.pod.uid for each in self.cluster.pods.in_namespace(namespace))
        self._stale.update(self._dependents.get((Namespace.kind, namespace), ()))

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if not self._is_open:
            return
        if old:
            self._pending.pop(old.uid, None)
            self._touched.add(old.uid)
            for key in _dependencies(old):
                self._dependents.remove(key, old.uid)
            if new is None:
                self._remember_if_evicted(old)
        if new:
            self._touched.add(new.uid)
            self._follow(new)
            if old and _basis(old, self.cluster) != _basis(new, self.cluster):
                self._stale.add(new.uid)

    def _follow(self, pod: Pod) -> None:
        for key in _dependencies(pod):
            self._dependents.add(key, pod.uid)
        if not pod.node_name:
            self._pending[pod.uid] = pod

    def _remember_if_evicted(self, pod: Pod) -> None:
        queue = self.tree.charged.get(pod.uid)
        if queue and (pod.preempted or pod.uid in self.cluster.evicted):
            self.tree.remember_victim(queue, queue.charges[pod.uid])

    def gate_changed(self, uid: str) -> None:
        if self._is_open:
            self._touched.add(uid)

    def pod_moved(self, placement: Placement, change: Change) -> None:
        if not self._is_open:
            return
        pod = placement.pod
        self._touched.add(pod.uid)
        if change is Change.REMOVE:
            self.tree.sources.pod_moved(placement, self.tree.charged.pop(pod.uid, None))
            if account := self.charged.pop(pod.uid, None):
                account.place(placement, account.charges[pod.uid], change)
            return
        if account := self.account_of(pod):
            self.charged[pod.uid] = account
            if isinstance(account, QueueAccount):
                self.tree.charged[pod.uid] = account
            account.place(placement, charge_of(pod, self.cluster), change)
        self.tree.sources.pod_moved(placement, self.tree.charged.get(pod.uid))

    def nomination_changed(self, pod: Pod, change: Change) -> None:
        if change is Change.ADD and self._is_open and (account := self.account_of(pod)):
            self._nominees[pod.uid] = (account, charge_of(pod, self.cluster))
            if (old := self.cluster.moves.replaces.get(pod.uid, "")) in self._settled:
                self._replacing[pod.uid] = old
            if self._is_made_soon(pod.uid):
                self._made_room.add(pod.uid)
        if pod.uid in self._nominees:
            account, charge = self._nominees[pod.uid]
            self._nominated.setdefault(account, (Amounts(account.nominated), Amounts(account.made)))
            (account.replace if pod.uid in self._replacing else account.nominate)(charge, change)
            if pod.uid in self._made_room:
                account.made.count(charge, change)
            if change is Change.REMOVE:
                self._made_room.discard(pod.uid)
                self._replacing.pop(pod.uid, None)
                del self._nominees[pod.uid]

    def _is_made_soon(self, uid: str) -> bool:
        """Or another team's grace period would decide for how long a quota cannot borrow."""
        cluster, hold = self.cluster, self.cluster.holds[uid]
        if not hold.is_made:
            return False
        here = cluster.residents([cluster.nominated_to.get(uid, "")])
        leaving = (each.pod for each in here if each.leaving or each.pod.uid in hold.victims)
        return all(pod.grace <= _STOPS_SOON for pod in leaving)

    def settle(self) -> None:
        if not self._is_open:
            return
        if self.tree.is_outdated:
            self._reshape()
        placements, nominees = self.cluster.pods.by_uid, self.cluster.nominees
        for uid in self._stale:
            for change in (Change.REMOVE, Change.ADD):
                if uid in placements:
                    self.pod_moved(placements[uid], change)
                if uid in nominees:
                    self.nomination_changed(nominees[uid], change)
        touched, self._touched, self._stale = self._touched | self._stale, set(), set()
        for uid in touched:
            self._review(uid)
        for uid in [uid for uid, old in self._replacing.items() if old not in self._settled]:
            for change in (Change.REMOVE, Change.ADD):
                self.nomination_changed(nominees[uid], change)
        while self._nominated:
            account, before = self._nominated.popitem()
            account.held = Amounts(account.nominated)
            if before != (account.nominated, account.made):
                account.version += 1
                self._changed.add(account)
        changed, self._changed = self._changed, set()
        self.pool.settle(changed)
        self.tree.settle(changed)

    def _reshape(self) -> None:
        was_empty = not self.tree.accounts
        if changed := self.tree.rebuild():
            names = {queue.name for queue in changed}
            for uid, (named, namespace) in self._misplaced.items():
                if named in names or self._queue_of(namespace) in names:
                    self._stale.add(uid)
            self._stale.update(
                uid for uid, (owner, _) in self._nominees.items() if owner in changed
            )
        for queue in changed:
            self._stale.update(queue.charges, queue.waiters)
        if was_empty or any(queue.name == _DEFAULT for queue in changed):
            self._find_tenants()

    def _find_tenants(self) -> None:
        """Of a large cluster's pods, few may name a queue, and fewer one that exists."""
        accounts = self.tree.accounts
        for pod in self.cluster.objects[Pod.kind].values() if accounts else ():
            if name := self.queue_named_by(pod):
                if name in accounts or self._queue_of(pod.namespace) in accounts:
                    self._stale.add(pod.uid)
                else:
                    self._misplaced[pod.uid] = name, pod.namespace

    def _review(self, uid: str) -> None:
        """Bring what has lasted of one pod up to date."""
        placement = self.cluster.pods.by_uid.get(uid)
        pod = placement.pod if placement else self._pending.get(uid)
        if placement or not pod:
            self.tree.exchanges_due.pop(uid, None)
        refused = bool(pod and self.refusal(pod))
        if pod and refused:
            self._misplaced[uid] = self.queue_named_by(pod), pod.namespace
        else:
            self._misplaced.pop(uid, None)
        running = waiting = None
        if account := self.charged.get(uid):
            assert placement
            running = self._running(placement, account.charges[uid])
        elif pod and not placement and not refused and self._waits(pod):
            account = self.account_of(pod)
            waiting = Waiter(charge_of(pod, self.cluster), _peers_of(pod)) if account else None
        (self.binding.add if running and uid in self._pending else self.binding.discard)(uid)
        before = self._settled.pop(uid, None)
        if account:
            self._settled[uid] = account
        if before and before is not account:
            self._note(before, uid, None, None)
        if account:
            self._note(account, uid, running, waiting)

    def _waits(self, pod: Pod) -> bool:
        ours = pod.scheduler_name in self.cluster.scheduler_names
        return ours and not (pod.terminating or pod.gated or pod.uid in self.cluster.held_back)

    def _running(self, placement: Placement, charge: Charge) -> Running:
        pod = placement.pod
        seniority = self.cluster.moves.seniority.get(pod.uid, pod.bound_at)
        standing = (placement.priority, placement.leaving, pod.bound_at, seniority)
        gang = _gang_of(pod)
        preemptable = pod.tenancy.preemptable
        return Running(charge, *standing, preemptable, pod.created, pod.key, gang, pod.priority)

    def _note(
        self, account: Account, uid: str, running: Running | None, waiting: Waiter | None
    ) -> None:
        if account.running.get(uid) != running:
            account.set_running(uid, running)
            account.version += 1
            self._changed.add(account)
        if account.waiters.get(uid) != waiting:
            account.set_waiting(uid, waiting)
            self._changed.add(account)


def _spec_differs(old: Record | None, new: Record | None) -> bool:
    return getattr(old, "spec", None) != getattr(new, "spec", None)


def _gang_of(pod: Pod) -> tuple[str, str] | None:
    return (pod.membership.kind, pod.membership.key) if pod.membership else None


def _peers_of(pod: Pod) -> Peers:
    return _gang_of(pod) or pod.priority


def _queue_of(namespace: Record | None) -> str:
    return namespace.tenancy.queue if isinstance(namespace, Namespace) else ""


def _basis(pod: Pod, cluster: Cluster) -> Hashable:
    """What its account and its charge follow, of the fields that can change."""
    return pod.tenancy, pod.resource_claims, bool(served_by_classes(pod, cluster)) and pod.node_name


def _dependencies(pod: Pod) -> Iterator[Hashable]:
    """The cluster knows the bound pods of a namespace."""
    if not pod.node_name:
        yield Namespace.kind, pod.namespace
    if pod.membership:
        yield pod.membership.kind, pod.membership.key
    for key in claim_keys(pod) if pod.resource_claims else ():
        yield ResourceClaim.kind, key
