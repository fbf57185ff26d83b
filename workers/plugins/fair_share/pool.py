"""All the ElasticQuotas. They may borrow only what the others' mins leave unused."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator

from msgspec import structs

from workers.model import format_quantity
from workers.model.gangs import ElasticQuota
from workers.plugins import Change, Cluster, Node, Patch, Write
from workers.plugins.fair_share.accounts import Account, Book
from workers.plugins.fair_share.amounts import Amounts
from workers.plugins.fair_share.quota import QuotaAccount
from workers.plugins.toolkit import SetsByKey

# A pool's nodes arrive one by one. Borrowers that took the first would be evicted with the last.
_NODES_ARRIVE_WITHIN = 10.0


class Pool(Book):
    accounts: dict[str, QuotaAccount]

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.accounts = {}
        self.least: dict[str, int] = {}
        """The sum of the mins, with every resource that one of them names, even at 0."""
        self.used = Amounts()
        """By the quotas whose min names the resource."""
        self.borrowers: set[str] = set()
        """The namespaces that may hold more of such a resource than their own min covers."""
        self._keys: SetsByKey[str, str] = SetsByKey()
        self._named: Counter[str] = Counter()
        self._wanted: dict[Account, Amounts] = {}
        """What each one's pending and leaving pods ask for."""
        self._in_demand = Amounts()
        self._growing_until = float("-inf")
        self._claimed: dict[str, int] = {}

    def token(self) -> Hashable:
        return self.version, self._is_growing

    @property
    def _is_growing(self) -> bool:
        return self.cluster.now < self._growing_until

    def lendable(self, resource: str) -> int:
        """While nodes arrive, that leaves out the min that its owners are waiting for."""
        unused = self.least.get(resource, 0) - self.used[resource]
        if not self._is_growing:
            return unused
        if resource not in self._claimed:
            self._claimed[resource] = sum(
                max(0, min(least - account.used(resource), account.waiting[resource]))
                for account in self.accounts.values()
                if (least := account.quota.min.get(resource))
            )
        return unused - self._claimed[resource]

    def withholds(self, resource: str) -> bool:
        """Whether more can be lent once the nodes have arrived."""
        unused = self.least.get(resource, 0) - self.used[resource]
        return unused > max(0, self.lendable(resource))

    def is_contended(self, resource: str, but_by: QuotaAccount) -> bool:
        """Whether another quota has pods that ask for it, or whose replacements are about to."""
        return self._in_demand[resource] > self._wanted.get(but_by, Amounts())[resource]

    # Following the cluster

    def node_changed(self, old: Node | None, new: Node) -> None:
        if self._in_demand and self.cluster.now and (old is None or _may_offer_more(old, new)):
            self._growing_until = self.cluster.now + _NODES_ARRIVE_WITHIN

    def quota_changed(self, changed: ElasticQuota, *, gone: bool) -> QuotaAccount | None:
        """Of a namespace's quotas the oldest counts. Returns its account, if it has one now."""
        namespace, records = changed.namespace, self.cluster.objects[ElasticQuota.kind]
        (self._keys.remove if gone else self._keys.add)(namespace, changed.key)
        quotas: Iterator[ElasticQuota] = (records[key] for key in self._keys.get(namespace, ()))
        quota = min(quotas, key=lambda each: (each.created, each.name), default=None)
        if account := self.accounts.pop(namespace, None):
            self._add(account, Change.REMOVE)
        if quota is None:
            if account:  # its pods are about to be taken off it
                account.follow(structs.replace(account.quota, min={}))
            self.borrowers.discard(namespace)
            self.version += 1
            return None
        account = self.accounts[namespace] = account or QuotaAccount(quota, self)
        before = account.terms
        account.follow(quota)
        account.version += before != account.terms
        self._add(account, Change.ADD)
        return account

    def _add(self, account: QuotaAccount, change: Change) -> None:
        for resource, least in account.quota.min.items():
            self.least[resource] = self.least.get(resource, 0) + change * least
            self.used.add([(resource, account.used(resource))], change)
            self._named[resource] += change
            if not self._named[resource]:
                del self._named[resource], self.least[resource]

    def settle(self, changed: Collection[Account]) -> None:
        if self._is_growing:
            self.cluster.alarm(self._growing_until)
        for account in (each for each in changed if isinstance(each, QuotaAccount)):
            self.version, self._claimed = self.version + 1, {}
            self._in_demand.add(self._wanted.pop(account, {}).items(), Change.REMOVE)
            if self.accounts.get(account.name) is not account:
                continue
            wanted = self._wanted[account] = Amounts(account.waiting)
            wanted.add(account.placed.items())
            wanted.add(account.staying.items(), Change.REMOVE)
            self._in_demand.add(wanted.items())
            # Another quota may come to name any resource that this one does not.
            if any(amount > account.quota.min.get(r, 0) for r, amount in account.placed.items()):
                self.borrowers.add(account.name)
                self.lent_version += account.lent_as_of != account.version
                account.lent_as_of = account.version
            else:
                self.borrowers.discard(account.name)

    def writes(self, names: Iterable[str]) -> Iterator[Write]:
        """scheduler-plugins' controller may write there too, so only a new figure of Berth's is."""
        for account in map(self.accounts.__getitem__, names):
            quota = account.quota
            figure = {name: account.placed[name] for name in quota.min.keys() | quota.max.keys()}
            if figure.items() <= quota.reported.items():
                account.shown = (quota.uid, frozenset(figure.items()))
            elif account.shown != (quota.uid, frozenset(figure.items())):
                account.shown = None
                used = {name: format_quantity(name, amount) for name, amount in figure.items()}
                yield Patch(quota, {"status": {"used": used}}, "status", same_version=False)


def _may_offer_more(old: Node, new: Node) -> bool:
    untainted = any(taint not in new.taints for taint in old.taints)
    return untainted or old.unschedulable > new.unschedulable or old.allocatable != new.allocatable
