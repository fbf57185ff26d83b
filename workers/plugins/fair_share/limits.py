"""Admits a unit that may use its account, and that stays within the account's limit."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

from workers.model import Namespace
from workers.model.gangs import ElasticQuota
from workers.model.queues import Queue
from workers.plugins import (
    SCHEDULER_ERROR,
    SYSTEM_PRIORITY,
    Cluster,
    Debit,
    Demand,
    Entitlement,
    Limit,
    Pod,
    Rejected,
    Statement,
    Victims,
)
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.fair_share import statements
from workers.plugins.fair_share.accounts import QUOTA_EXCEEDED, Account
from workers.plugins.fair_share.demand import could_start
from workers.plugins.fair_share.devices import charge_of
from workers.plugins.fair_share.ledger import Ledger
from workers.plugins.fair_share.part import Part


class WithinLimit(Part, Limit):
    def scope_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        refusal = not pod.node_name and self._refusal(pod, cluster)
        return refusal or self.account_of(pod, cluster)

    def _refusal(self, pod: Pod, cluster: Cluster) -> str:
        kind = Queue.kind if self.serves_queues else ElasticQuota.kind
        if cluster.is_awaited(kind) and pod.priority < SYSTEM_PRIORITY:
            concerned = not self.serves_queues or cluster.index(Ledger).queue_named_by(pod)
            return f"the API server has yet to list the {kind}s" if concerned else ""
        return cluster.index(Ledger).refusal(pod) if self.serves_queues else ""

    def wake_token(self, cluster: Cluster) -> Hashable:
        kinds = (Namespace.kind, Queue.kind, ElasticQuota.kind)
        return self.book(cluster).token(), cluster.version_of(kinds)

    def wake_token_of(self, pod: Pod, cluster: Cluster) -> Hashable:
        account = self.account_of(pod, cluster)
        return self.scope_of(pod, cluster), account and account.terms

    def admit(self, demand: Demand, victims: Victims, cluster: Cluster) -> None:
        scopes = {self.scope_of(pod, cluster) for pod in demand.pods}
        if refusals := sorted(scope for scope in scopes if isinstance(scope, str)):
            raise Rejected(refusals[0]).because(QUOTA_EXCEEDED)
        if len(scopes) > 1:
            raise Rejected("its pods must all name the same queue").because(SCHEDULER_ERROR)
        if isinstance(account := scopes.pop(), Account) and (victims or not account.is_unlimited):
            request = self.request(account, demand)
            account.admit(request, victims, self.losses(victims, cluster))

    def entitlement(self, demand: Demand, cluster: Cluster) -> Entitlement:
        if account := self.account_of(demand.pods[0], cluster):
            wanted = self.request(account, demand).wanted
            if account.guarantees(wanted):
                return Entitlement.GUARANTEE
            if account.is_entitled(wanted):
                return Entitlement.SHARE
        return Entitlement.NONE

    def explain_pod(self, pod: Pod, cluster: Cluster) -> Iterator[str]:
        account = self.account_of(pod, cluster)
        if account and not self._refusal(pod, cluster):
            gang = cluster.index(Gangs).of(pod)
            unit = gang.waiting()[: gang.need] if gang and gang.need > 0 else [pod]
            yield from account.explain(unit, self.min_run)

    def statements(self, cluster: Cluster) -> Iterable[Statement]:
        ledger = cluster.index(Ledger)
        if self.serves_queues:
            return statements.of_queues(ledger.tree)
        return statements.of_quotas(ledger.pool)

    def rules_out(self, pods: Sequence[Pod], cluster: Cluster) -> bool:
        if self._refusal(pods[0], cluster):
            return True
        account = self.account_of(pods[0], cluster)
        if account is None or not (ceiling := account.ceiling):
            return False
        gang = cluster.index(Gangs).of(pods[0])
        shapes = Counter(charge_of(pod, cluster) for pod in pods)
        return not could_start(shapes, max(gang.need if gang else 1, 1), ceiling)

    def debit(self, pods: Sequence[Pod], cluster: Cluster) -> Debit | None:
        account = self.account_of(pods[0], cluster)
        if account is None:
            return None
        kind = Queue.kind if self.serves_queues else ElasticQuota.kind
        return Debit(kind, account.name, account.wanted(pods))
