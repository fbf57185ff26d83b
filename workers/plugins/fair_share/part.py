"""What the plugin's parts share: which book they keep, and how they see a unit."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from workers.plugins import Args, Cluster, Demand, Pod, Victims
from workers.plugins.fair_share.accounts import Account, Book, Request
from workers.plugins.fair_share.ledger import Ledger
from workers.plugins.toolkit import Extension


class FairShareArgs(Args, frozen=True):
    min_run_seconds: Annotated[float, Meta(ge=0)] = 600


class Part(Extension):
    def __init__(self, args: Args) -> None:
        """With FairShare's arguments it serves the Queues, and otherwise the ElasticQuotas."""
        super().__init__(args)
        self.serves_queues = isinstance(args, FairShareArgs)
        self.min_run: float = getattr(args, "min_run_seconds", 0)

    def book(self, cluster: Cluster) -> Book:
        ledger = cluster.index(Ledger)
        return ledger.tree if self.serves_queues else ledger.pool

    def account_of(self, pod: Pod, cluster: Cluster) -> Account | None:
        if not (book := self.book(cluster)).accounts:
            return None
        ledger = cluster.index(Ledger)
        account = ledger.charged.get(pod.uid) or ledger.account_of(pod)
        return account if account and book.has(account) else None

    def request(self, account: Account, demand: Demand) -> Request:
        """With what its group asks for beyond its pods' requests."""
        wanted = account.wanted(demand.pods)
        wanted.update((r, amount) for r, amount in demand.total.items() if amount > wanted[r])
        return Request(demand, wanted, self.min_run)

    def losses(self, victims: Victims, cluster: Cluster) -> dict[Account, list[Sequence[Pod]]]:
        """A gang that has split itself between accounts since its bind is protected by none."""
        losses: dict[Account, list[Sequence[Pod]]] = {}
        for pods in victims:
            staying = (pod for pod in pods if not cluster.pods.by_uid[pod.uid].leaving)
            theirs = [(pod, each) for pod in staying if (each := self.account_of(pod, cluster))]
            if len({account for _, account in theirs}) == 1:
                lost = pods if len(theirs) == len(pods) else [pod for pod, _ in theirs]
                losses.setdefault(theirs[0][1], []).append(lost)
        return losses
