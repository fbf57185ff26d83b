"""Finds the pods that a first batch could hold, for far less than it costs to file a backlog."""

from collections import Counter
from collections.abc import Collection, Mapping

from cluster.queue.history import History
from cluster.queue.store import ticket_for
from workers.engine import Engine, Unit
from workers.engine.queue_order import COMMON_LANE
from workers.model import Pod


def front_of(
    engine: Engine, pods: Collection[Pod], histories: Mapping[str, History], count: int
) -> list[Pod] | None:
    """With only these filed, a batch of `count` is the same as with all of them.

    None if a group is among them, since the decision about a group may draw in any other pod.
    """
    units: dict[str, tuple[Unit, list[Pod]]] = {}
    for pod in pods:
        unit = engine.unit_of(pod)
        units.setdefault(unit.key, (unit, []))[1].append(pod)
    front: list[Pod] = []
    ready: Counter[str] = Counter()  # by lane
    for unit, members in sorted(units.values(), key=lambda each: ticket_for(each[0], each[1][0])):
        head, lane = members[0], engine.state.queue_order.lane_of(unit, members)
        if ready[lane] == count:
            continue
        if unit.key != head.uid or head.membership:
            return None
        front.append(head)
        history = histories.get(head.uid)
        ready[lane] += not (history and history.attempts)  # or it may have to back off
        # Nothing overtakes the common lane. But a plugin chooses among the heads of all its lanes.
        if len(ready) == 1 and ready[COMMON_LANE] == count:
            break
    return front
