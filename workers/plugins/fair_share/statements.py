"""The accounts as plain data, for `berth queues`, the status page and the metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator

from workers.model.gangs import ElasticQuota
from workers.model.queues import Queue
from workers.plugins import Figures, Statement
from workers.plugins.fair_share.accounts import Account
from workers.plugins.fair_share.demand import waiting_within
from workers.plugins.fair_share.pool import Pool
from workers.plugins.fair_share.queue import QueueAccount
from workers.plugins.fair_share.tree import Tree

_ALWAYS = ("cpu", "memory")


class _Sums:
    def __init__(self, account: Account) -> None:
        self.used, self.held = Counter(account.placed), Counter(account.nominated)
        ceiling = account.ceiling
        self.demand = Counter(account.staying) + Counter(waiting_within(lambda _: ceiling, account))
        self.waiting_pods = len(account.waiters)
        self.asking: Counter[str] = Counter()
        for shapes in account.waiting_shapes.values():
            for charge, pods in shapes.items():
                self.asking.update({name: pods for name, amount in charge.in_all if amount})

    def add(self, child: "_Sums") -> None:
        self.used += child.used
        self.held += child.held
        self.demand += child.demand
        self.waiting_pods += child.waiting_pods
        self.asking += child.asking

    def figures(self, resource: str, **terms: int | None) -> Figures:
        used, held, demand = self.used[resource], self.held[resource], self.demand[resource]
        asking = self.asking[resource]
        return Figures(used=used, held=held, demand=demand, waiting_pods=asking, **terms)


def of_queues(tree: Tree) -> list[Statement]:
    """Each follows its parent. Those that are not attached come last."""
    if not tree.accounts:
        return []
    queues = [*tree.root.branch(), *(each for each in tree.accounts.values() if not each.parent)]
    sums = {queue: _Sums(queue) for queue in queues}
    for queue in reversed(queues):
        if queue.parent:
            sums[queue.parent].add(sums[queue])
    # Any pod can ask for a resource that nobody has, and must not make series with it.
    shared = [name for name in tree.governed if tree.supply[name] or tree.root.deserved[name]]
    return [_of_queue(queue, sums[queue], shared) for queue in queues]


def _of_queue(queue: QueueAccount, sums: _Sums, shared: Iterable[str]) -> Statement:
    is_root, state = queue is queue.tree.root, queue.spec.state
    return Statement(
        kind=Queue.kind,
        name=queue.name,
        parent=queue.parent.name if queue.parent else "",
        weight=None if is_root else queue.spec.weight,
        waiting_pods=sums.waiting_pods,
        problem=queue.problem or ("" if state == "Open" else f"{queue.title} is {state}"),
        resources={
            name: sums.figures(
                name,
                guarantee=queue.guarantee.get(name),
                deserved=queue.deserved.get(name),
                share=queue.share.get(name),
                limit=queue.capability.get(name),
            )
            for name in dict.fromkeys((*_ALWAYS, *sorted(shared), *queue.capability))
        },
    )


def of_quotas(pool: Pool) -> Iterator[Statement]:
    for name, account in sorted(pool.accounts.items()):
        sums, least, most = _Sums(account), account.quota.min, account.quota.max
        yield Statement(
            kind=ElasticQuota.kind,
            name=name,
            waiting_pods=sums.waiting_pods,
            problem=account.problem and f"{account.title}: {account.problem}",
            resources={
                r: sums.figures(r, deserved=least.get(r), share=least.get(r), limit=most.get(r))
                for r in dict.fromkeys((*_ALWAYS, *least, *most))
            },
        )
