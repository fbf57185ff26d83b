"""Who may be evicted where there are queues or quotas."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from workers.plugins import (
    RECLAIM,
    SYSTEM_PRIORITY,
    Cluster,
    Demand,
    EvictionPolicy,
    Guard,
    Parked,
    Permit,
    Pod,
    VictimRule,
    Victims,
)
from workers.plugins.fair_share.accounts import Account, Request
from workers.plugins.fair_share.amounts import describe
from workers.plugins.fair_share.devices import uses_devices
from workers.plugins.fair_share.part import Part


class Reclaim(Part, EvictionPolicy):
    """A unit within its account's entitlement evicts other accounts' borrowers, of any priority."""

    def between_batches(self, parked: Parked, cluster: Cluster) -> None:
        self.book(cluster).watch_borrowers(self.min_run, parked)

    def wake_token(self, cluster: Cluster) -> Hashable:
        return self.book(cluster).version

    def wake_token_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        account = self.account_of(pod, cluster)
        return account and account.reclaim_token()

    def _entitled(self, demand: Demand, cluster: Cluster) -> tuple[Account, Request] | None:
        if (account := self.account_of(demand.pods[0], cluster)) and not account.is_full:
            request = self.request(account, demand)
            if account.is_entitled(request.wanted):
                return account, request
        return None

    def permit(self, demand: Demand, cluster: Cluster) -> Permit | None:
        entitled = self._entitled(demand, cluster)
        if lent := entitled and entitled[0].lent_by_others(entitled[1]):
            return Permit(SYSTEM_PRIORITY, lent.only, cause=RECLAIM, key=lent.key, first=lent.first)
        return None

    def keeps_room_from(self, demand: Demand, victims: Sequence[Pod], cluster: Cluster) -> int:
        own = self.account_of(demand.pods[0], cluster)
        reclaims = own and any(self.account_of(pod, cluster) not in (own, None) for pod in victims)
        if not victims and any(uses_devices(pod, cluster) for pod in demand.pods):
            reclaims = bool(self._entitled(demand, cluster))  # the devices outlast the victims
        return SYSTEM_PRIORITY - 1 if reclaims else demand.priority


class Protection(Part, VictimRule):
    """Between two accounts priority counts for nothing, and what an entitlement covers stays."""

    def wake_token(self, cluster: Cluster) -> Hashable:
        return self.book(cluster).version

    def wake_token_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        book, priority = self.book(cluster), cluster.priority_of(pod)
        own = self.account_of(pod, cluster)
        if not any(each < priority for each in cluster.pods.priorities):
            return own
        if own is None:
            return book.lent_version, len(book.accounts)
        return own, len(book.accounts), own.below(priority, "pods") and own.preemption_token()

    def is_active(self, cluster: Cluster) -> bool:
        return bool(self.book(cluster).accounts)

    def concerns(self, victim: Pod, cluster: Cluster) -> bool:
        return self.account_of(victim, cluster) is not None

    def protects(self, victim: Pod, preemptor: Pod, cluster: Cluster) -> bool:
        if preemptor.priority >= SYSTEM_PRIORITY:
            return False
        theirs, ours = self.account_of(victim, cluster), self.account_of(preemptor, cluster)
        return bool(theirs and ours and theirs is not ours)

    def guard(self, demand: Demand, cluster: Cluster) -> Guard | None:
        if demand.priority >= SYSTEM_PRIORITY:
            return None
        own = self.account_of(demand.pods[0], cluster)
        at_home = bool(
            own
            and own.below(demand.priority, "pods")
            and own.may_displace_protected(self.request(own, demand))
        )

        def allows(victims: Victims, short: Collection[str]) -> bool:
            for account, theirs in self.losses(victims, cluster).items():
                if own and account is not own:
                    if not account.may_lose(theirs, short, own, self.min_run):
                        return False
                elif not at_home and account.protects_any(theirs):
                    return False
            return True

        return allows

    def size_of(self, victim: Pod, cluster: Cluster) -> int:
        account = self.account_of(victim, cluster)
        return account.size_of(victim.uid) if account else 0

    def facts(self, victim: Pod, demand: Demand, cluster: Cluster) -> Mapping[str, str]:
        theirs, ours = self.account_of(victim, cluster), self.account_of(demand.pods[0], cluster)
        accounts = (("victim", theirs), ("preemptor", ours))
        facts = dict(fact for side, each in accounts if each for fact in _facts(side, each))
        reclaims = ours and theirs is not ours and demand.priority < SYSTEM_PRIORITY
        if reclaims and theirs and theirs.stands_in(victim):
            facts["exchange"] = "true"
        return facts


def _facts(side: str, account: Account) -> Iterator[tuple[str, str]]:
    yield f"{side}.queue", account.name
    share, used = account.entitlement, account.staying
    if resources := [name for name in share if share[name] or used[name]]:
        yield f"{side}.used", describe(used, resources)
        yield f"{side}.share", describe(share, resources)
