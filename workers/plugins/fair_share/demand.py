"""What a queue would use if the cluster had room."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

from workers.plugins import Change, Cluster
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.fair_share.accounts import Account, Peers
from workers.plugins.fair_share.amounts import Amounts, Charge, Tally, most_of
from workers.plugins.fair_share.queue import QueueAccount


def demand_of(queue: QueueAccount, victims: Iterable[Charge]) -> Amounts:
    """Of its own pods. A victim and its pending replacement count once."""
    lost = Tally.of(victims)
    if queue.placed != queue.staying:
        lost.add(queue.placed.items())
        lost.add(queue.staying.items(), -1)
    waiting: Amounts = queue.waiting
    tight = {
        name: left
        for name, most in queue.limit.items()
        if max(0, left := most - queue.staying[name]) < waiting[name]
    }

    def room_at(priority: int) -> dict[str, int]:
        """A unit may evict its way under the limit, but only with a share that would protect it."""
        return {r: max(0, left + queue.staying_below(priority, r)) for r, left in tight.items()}

    if tight:
        waiting = waiting_within(cache(room_at), queue)
    demand = Amounts(queue.staying)
    demand.add((most_of(waiting, lost) if lost else waiting).items())
    return demand


def waiting_within(room_at: Callable[[int], Mapping[str, int]], queue: Account) -> Amounts:
    """What the waiting units ask for that could start in the room which their priority has."""
    total = Tally()
    for peers, shapes in queue.waiting_shapes.items():
        need, priority = _need_and_priority(peers, queue.cluster)
        limits = room_at(priority)
        # Beyond a gang's minimum, each pod is a unit of its own.
        for unit in [shapes] if need else ({charge: count} for charge, count in shapes.items()):
            if could_start(unit, need or 1, limits):
                for charge, count in unit.items():
                    total.count(charge, Change.ADD)
                    total.add(charge.resources, count - 1)
    return total


def _need_and_priority(peers: Peers, cluster: Cluster) -> tuple[int, int]:
    if isinstance(peers, int):
        return 0, peers
    gang = cluster.index(Gangs).find(peers)
    return (max(gang.need, 0), gang.standing.priority) if gang else (0, 0)


def could_start(shapes: Mapping[Charge, int], need: int, limits: Mapping[str, int]) -> bool:
    return all(_least(shapes, need, name) <= room for name, room in limits.items())


def _least(shapes: Mapping[Charge, int], need: int, resource: str) -> int:
    """Which of a gang's members will start is open."""
    least = Tally()
    for charge in sorted(shapes, key=lambda charge: charge.get(resource)):
        if (count := min(need, shapes[charge])) > 0:
            least.count(charge, Change.ADD)
            least.add(charge.resources, count - 1)
            need -= count
    return least[resource]
