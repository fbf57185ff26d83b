"""Whose turn it is to keep room.

One unit has it at a time, until one of higher priority takes it over. A unit that was promised a
start then keeps a turn of its own, unless the other needs one of its nodes.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from workers.plugins import Cluster, KeptRoom, Parked, Plan, Pod
from workers.plugins.coscheduling.gang import CoschedulingArgs

_ANSWER_WITHIN = 150.0  # longer than the longest backoff
_ORDER_IS_GOOD_FOR = 10.0
_AFTER_THE_PROMISE = 60.0  # for the last pods to stop, and the watch to show it


class Turn(NamedTuple):
    pods: Sequence[Pod]
    ends: float
    members: Mapping[str, str] = {}
    """The nodes that are held, by UID. With none, the unit has only been called."""
    first_in_the_way: frozenset[str] = frozenset()
    in_the_way: frozenset[str] = frozenset()
    starts_by: float = 0
    has_promised: bool = False
    extended: bool = False


class _Waiter(NamedTuple):
    pods: Sequence[Pod]
    due: float


class _Rest(NamedTuple):
    until: float
    length: float


class Turns:
    def __init__(self, args: CoschedulingArgs) -> None:
        self.of: dict[str, Turn] = {}
        """By unit. One from an earlier leader goes by a pod's UID until its unit is tried."""
        self._args = args
        self._line: dict[str, _Waiter] = {}
        self._next_due = math.inf
        """No unit in the line is due sooner."""
        self._order: deque[str] = deque()
        self._ordered_at = -math.inf
        self._rests: LRUCache[str, _Rest] = LRUCache(1024)
        self._deposed: list[str] = []
        self._tidy_at = 64
        self._promised_to = math.inf
        """The turns' highest priority, while all of them have made a promise."""
        self._next_above = math.inf
        """When the next unit in the line that outranks that is due."""

    def due(self, unit: str, pods: Sequence[Pod], since: float) -> float:
        since = max(since, *(pod.created for pod in pods))
        rest = self._rests.get(unit, _Rest(0, 0))
        return max(since + self._args.keep_room_after_seconds, rest.until)

    def ask(self, unit: str, pods: Sequence[Pod], since: float, cluster: Cluster) -> bool:
        """Whether the unit may keep room now. If not, it is in line, and will be called."""
        self._end_if_over(cluster, asking=unit)
        due = self.due(unit, pods, since)
        if own := self.of.get(unit):
            if own.members or due <= cluster.now:
                return True
            del self.of[unit]
        others = (each.due for name, each in self._line.items() if name != unit)
        if due <= cluster.now and (
            all(pods[0].priority > turn.pods[0].priority for turn in self.of.values())
            if self.of
            else self._next_due > cluster.now or all(each > cluster.now for each in others)
        ):
            return True
        self._line[unit], self._next_due = _Waiter(pods, due), min(self._next_due, due)
        if pods[0].priority > self._promised_to and due > cluster.now:
            self._next_above = min(self._next_above, due)
        return False

    def holding(self, pods: Sequence[Pod]) -> str:
        """The unit whose turn holds room for one of the pods, if any."""
        found = (unit for unit, turn in self.of.items() for pod in pods if pod.uid in turn.members)
        return next(found, "")

    def resume(self, pods: Sequence[Pod], room: KeptRoom) -> None:
        self.of[pods[0].uid] = Turn(
            pods, room.until, room.nodes, starts_by=room.starts_by, has_promised=room.starts_by > 0
        )

    def recognize(self, unit: str, pods: Sequence[Pod]) -> None:
        """Give a resumed turn its unit's name."""
        if name := self.holding(pods):
            self.of[unit] = self.of.pop(name)

    def lasts_until(self, unit: str, starts_by: float) -> bool:
        """Whether that can be promised. The first promise prolongs a turn, and no later one."""
        turn = self.of.get(unit)
        return not (turn and turn.has_promised) or starts_by + _AFTER_THE_PROMISE <= turn.ends

    def take(
        self, unit: str, pods: Sequence[Pod], plan: Plan, starts_by: float, now: float
    ) -> None:
        self._depose_for(unit, pods[0].priority, set(plan.nodes.values()))
        turn, in_the_way = self.of.get(unit), frozenset(pod.uid for pod in plan.victims)
        if not (turn and turn.members):
            ends = now + self._args.keep_room_for_seconds
            turn = Turn(pods, ends, first_in_the_way=in_the_way)
        if starts_by and not turn.has_promised:
            ends = max(turn.ends, starts_by + _AFTER_THE_PROMISE)
            turn = turn._replace(ends=ends, has_promised=True)
        self.of[unit] = turn._replace(
            members=dict(plan.nodes), in_the_way=in_the_way, starts_by=starts_by
        )
        self._line.pop(unit, None)
        self._order.clear()

    def _depose_for(self, unit: str, priority: int, nodes: set[str]) -> None:
        for other, turn in list(self.of.items()):
            is_spared = turn.starts_by and nodes.isdisjoint(turn.members.values())
            if other != unit and turn.pods[0].priority < priority and not is_spared:
                self._deposed.append(self.of.pop(other).pods[0].uid)

    def decline(self, unit: str) -> None:
        """Keeping room would not get it started."""
        self._line.pop(unit, None)
        self.of.pop(unit, None)

    def catch_up(self, parked: Parked, cluster: Cluster) -> None:
        self._end_if_over(cluster)
        while self._deposed:  # to let go of its room, and get in line
            parked.wake(self._deposed.pop())
        if len(self._line) > self._tidy_at:
            self._line = {n: each for n, each in self._line.items() if cluster.waits(each.pods[0])}
            self._tidy_at = 64 + 2 * len(self._line)
        if not self.of and self._next_due <= cluster.now:
            self._call_next(parked, cluster)
        self._call_above_promises(parked, cluster)
        cluster.alarm(min((turn.ends for turn in self.of.values()), default=self._next_due))

    def _call_above_promises(self, parked: Parked, cluster: Cluster) -> None:
        """A promised turn can last for hours, and a higher priority need not wait for its end."""
        held = (t.pods[0].priority if t.has_promised else math.inf for t in self.of.values())
        top, now = max(held, default=math.inf), cluster.now
        if top != self._promised_to or self._next_above <= now:
            self._promised_to, self._next_above = top, math.inf
            for pods, due in self._line.values() if top < math.inf else ():
                if pods[0].priority <= top:
                    continue
                if due <= now:
                    parked.wake(pods[0].uid)
                else:
                    self._next_above = min(self._next_above, due)
        cluster.alarm(self._next_above)

    def _call_next(self, parked: Parked, cluster: Cluster) -> None:
        """Many in a row may decline, so the line is not sorted anew for each."""
        now = cluster.now
        if not self._order or now > self._ordered_at + _ORDER_IS_GOOD_FOR:
            self._line = {n: each for n, each in self._line.items() if cluster.waits(each.pods[0])}
            due = {each.pods[0].uid: name for name, each in self._line.items() if each.due <= now}
            ordered = parked.in_queue_order(self._line[name].pods for name in due.values())
            self._order, self._ordered_at = deque(due[pods[0].uid] for pods in ordered), now
        while self._order:
            name = self._order.popleft()
            if (waiter := self._line.pop(name, None)) and cluster.waits(waiter.pods[0]):
                self.of[name] = Turn(waiter.pods, now + _ANSWER_WITHIN)
                parked.wake(waiter.pods[0].uid)
                break
        if not self._order:
            self._next_due = min((each.due for each in self._line.values()), default=math.inf)

    def _end_if_over(self, cluster: Cluster, asking: str = "") -> None:
        """While a unit is `asking`, neither its own room nor any that it may pass shows as held."""
        for unit, turn in list(self.of.items()):
            holds = asking or all(uid in cluster.nominees for uid in turn.members)
            if unit != asking and not (holds and cluster.waits(turn.pods[0])):
                del self.of[unit]
            elif cluster.now >= turn.ends:
                self._time_up(unit, turn, cluster)

    def _time_up(self, unit: str, turn: Turn, cluster: Cluster) -> None:
        placements = cluster.pods.by_uid
        still_there = [placements[uid] for uid in turn.in_the_way if uid in placements]
        if still_there and all(each.leaving for each in still_there) and not turn.extended:
            # Only once, since a pod may never stop.
            ends = cluster.now + self._args.keep_room_after_seconds
            self.of[unit] = turn._replace(ends=ends, extended=True)
            return
        del self.of[unit]
        if turn.members:
            length = self._args.keep_room_after_seconds
            if turn.first_in_the_way and all(uid in placements for uid in turn.first_in_the_way):
                length = 2 * self._rests.get(unit, _Rest(0, length)).length
            self._rests[unit] = _Rest(cluster.now + length, length)
            self._deposed.append(turn.pods[0].uid)
