"""What a queue would use if the cluster had room."""

from collections.abc import Hashable, Iterable, Iterator

from workers.plugins import Cluster, Pod
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.fair_share.amounts import Amounts, Charge, Tally
from workers.plugins.fair_share.queue import QueueAccount


def demand_of(queue: QueueAccount, victims: Iterable[Charge]) -> Amounts:
    """Of its own pods. A victim and its pending replacement count once."""
    lost = Tally.of(victims)
    lost.add(queue.placed.items())
    lost.add(queue.staying.items(), -1)
    waiting: Amounts = queue.waiting
    limits = {
        name: room
        for name, most in queue.limit.items()
        if (room := max(0, most - queue.staying[name])) < waiting[name]
    }
    if limits:
        waiting = Tally.of(_within(limits, queue))
    names = {*queue.staying, *waiting, *lost}
    return Amounts({name: queue.staying[name] + max(waiting[name], lost[name]) for name in names})


def _within(limits: dict[str, int], queue: QueueAccount) -> Iterator[Charge]:
    """The waiting pods of those units that could start within the limits."""
    named = queue.tree.named
    if named and all(limits.get(name) == 0 for name in named):
        return
    units: dict[Hashable, list[Charge]] = {}
    heads: dict[Hashable, Pod] = {}
    for uid, charge in queue.waiters.items():
        pod = queue.tree.pending[uid]
        key: Hashable = (pod.membership.kind, pod.membership.key) if pod.membership else uid
        units.setdefault(key, []).append(charge)
        heads[key] = pod
    for key, charges in units.items():
        need = _need(heads[key], queue.cluster)
        for unit in [charges] if need > 0 else ([each] for each in charges):
            if all(_least(unit, need or 1, name) <= room for name, room in limits.items()):
                yield from unit


def _least(charges: list[Charge], need: int, resource: str) -> int:
    """Which of a gang's members will start is open."""
    if len(charges) == 1:
        return charges[0].get(resource)
    return Tally.of(sorted(charges, key=lambda charge: charge.get(resource))[:need])[resource]


def _need(pod: Pod, cluster: Cluster) -> int:
    """0 if each pod is a unit of its own."""
    gang = cluster.index(Gangs).of(pod)
    return max(gang.need, 0) if gang else 0
