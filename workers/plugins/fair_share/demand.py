"""What a queue would use if the cluster had room."""

from collections.abc import Iterable, Mapping

from workers.plugins import Change
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.fair_share.accounts import Account
from workers.plugins.fair_share.amounts import Amounts, Charge, Tally, most_of
from workers.plugins.fair_share.queue import QueueAccount


def demand_of(queue: QueueAccount, victims: Iterable[Charge]) -> Amounts:
    """Of its own pods. A victim and its pending replacement count once."""
    lost = Tally.of(victims)
    if queue.placed != queue.staying:
        lost.add(queue.placed.items())
        lost.add(queue.staying.items(), -1)
    waiting: Amounts = queue.waiting
    limits = {
        name: room
        for name, most in queue.limit.items()
        if (room := max(0, most - queue.staying[name])) < waiting[name]
    }
    if limits:
        waiting = waiting_within(limits, queue)
    demand = Amounts(queue.staying)
    demand.add((most_of(waiting, lost) if lost else waiting).items())
    return demand


def waiting_within(limits: Mapping[str, int], queue: Account) -> Amounts:
    """What the waiting units ask for that could start within the limits."""
    total = Tally()
    for key, shapes in queue.waiting_shapes.items():
        gang = queue.cluster.index(Gangs).find(key) if key else None
        need = max(gang.need, 0) if gang else 0
        # Beyond a gang's minimum, each pod is a unit of its own.
        for unit in [shapes] if need else ({charge: count} for charge, count in shapes.items()):
            if could_start(unit, need or 1, limits):
                for charge, count in unit.items():
                    total.count(charge, Change.ADD)
                    total.add(charge.resources, count - 1)
    return total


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
