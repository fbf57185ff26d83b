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
        for name in queue.tree.bounded.intersection(waiting)
        if (room := _left_of_capability(queue, name)) < waiting[name]
    }
    if limits:
        waiting = Tally.of(_within(limits, queue))
    names = {*queue.staying, *waiting, *lost}
    return Amounts({name: queue.staying[name] + max(waiting[name], lost[name]) for name in names})


def _left_of_capability(queue: QueueAccount, resource: str) -> float:
    """Whatever its siblings use, since that may be borrowed from it."""
    most = (node.capability.get(resource, float("inf")) for node in queue.path)
    return min(most) - queue.staying[resource]


def _within(limits: dict[str, float], queue: QueueAccount) -> Iterator[Charge]:
    """The waiting pods of those units that could start within the limits."""
    if min(limits.values()) <= 0 and len(limits) == len(queue.share) == 1:
        return
    units: dict[Hashable, list[Charge]] = {}
    heads: dict[Hashable, Pod] = {}
    for uid, charge in queue.waiters.items():
        pod = queue.tree.pending[uid]
        key: Hashable = (pod.membership.kind, pod.membership.key) if pod.membership else uid
        units.setdefault(key, []).append(charge)
        heads[key] = pod
    for key, charges in units.items():
        least = Tally.of(charges[: _need(heads[key], queue.cluster)])
        if all(least[name] <= max(room, 0) for name, room in limits.items()):
            yield from charges


def _need(pod: Pod, cluster: Cluster) -> int:
    gang = cluster.index(Gangs).of(pod)
    return max(gang.need, 1) if gang else 1
