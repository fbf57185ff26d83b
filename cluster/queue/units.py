"""Every pending unit, with its stage. Nothing else knows where a pending pod is."""

import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cluster.queue import stages
from cluster.queue.history import History
from cluster.queue.stages import ACTIVE, UNSCHEDULABLE, Effects, Reason, Stage
from workers.engine import Decision, Unit
from workers.model import Pod


@dataclass(slots=True, eq=False)
class Entry:
    """A unit in the queue. One that is gated or holds room is always a single pod."""

    unit: Unit
    pods: dict[str, Pod]  # by UID
    history: History
    stage: Stage | None = None
    side_lane: str = ""  # the one in which it waits whenever it is Active, if any
    awaits: Callable[[], bool] | None = None  # while Paused: true until the answer has come
    rejected_by: frozenset[str] = frozenset()  # plugins, while Unschedulable
    wake_at: float = 0.0  # at the latest, while Unschedulable
    woken_at: float | None = None  # since its last attempt

    @property
    def head(self) -> Pod:
        """It stands for the whole unit."""
        return next(iter(self.pods.values()))


class Move(NamedTuple):
    entry: Entry
    old: Stage | None
    new: Stage | None
    reason: Reason
    effects: Effects
    decisions: Sequence[Decision] = ()
    """For its pods, if the move ends an attempt."""


class Units:
    def __init__(self) -> None:
        self.by_uid: dict[str, Entry] = {}
        self.by_key: dict[str, Entry] = {}
        self.staged: dict[Stage, dict[Entry, None]] = {stage: {} for stage in Stage}
        """In the order in which they came to the stage."""
        self.pods_in: dict[Stage, int] = dict.fromkeys(Stage, 0)
        self.side_lanes: Counter[str] = Counter()
        """How many units are Active in each, and under "" how many in none."""
        self.changed: dict[Entry, None] = {}
        self.departed: list[str] = []
        """These two, the second by pod UID, are what the store has yet to be told."""
        self._alarms: list[tuple[float, str]] = []  # sorted: when to wake which key

    def admit(self, pod: Pod, unit: Unit, since: float) -> Entry:
        """A unit of this one pod, which has no stage until its first move."""
        entry = Entry(unit._replace(key=pod.uid), {pod.uid: pod}, History(since, since))
        self.by_uid[pod.uid] = self.by_key[pod.uid] = entry
        return entry

    def move(
        self,
        entry: Entry,
        stage: Stage | None,
        reason: Reason,
        decisions: Sequence[Decision] = (),
        side_lane: str | None = None,
    ) -> Move:
        """The only way to another stage. Raises `IllegalMove` unless the table allows it."""
        old = entry.stage
        effects = stages.check(old, stage, reason)
        self._unlist(entry)
        entry.stage = stage
        if side_lane is not None:
            entry.side_lane = side_lane
        self._list(entry)
        if stage is None:
            del self.by_key[entry.unit.key]
            for uid in entry.pods:
                del self.by_uid[uid]
                self.departed.append(uid)
        return Move(entry, old, stage, reason, effects, decisions)

    def regroup(self, uid: str, unit: Unit) -> Entry:
        """Put the pod in that unit. A new one starts where the pod is, and with its history."""
        source, target = self.by_uid[uid], self.by_key.get(unit.key)
        if target is not source:
            target = target or self._twin_of(source, unit)
            self._unlist(source)
            self._unlist(target)
            target.pods[uid] = source.pods.pop(uid)
            self.by_uid[uid] = target
            if not source.pods:
                del self.by_key[source.unit.key]
                source.stage = None
            self._list(source)
            self._list(target)
        target.unit = unit
        self.changed[target] = None
        return target

    def note(self, entry: Entry, history: History) -> None:
        entry.history = history
        self.changed[entry] = None

    def overdue(self, now: float) -> Entry | None:
        """A parked unit whose time is up."""
        alarms = self._alarms
        return self.by_key[alarms[0][1]] if alarms and alarms[0][0] <= now else None

    @property
    def next_alarm(self) -> float:
        return self._alarms[0][0] if self._alarms else float("inf")

    def _twin_of(self, entry: Entry, unit: Unit) -> Entry:
        twin = self.by_key[unit.key] = replace(entry, unit=unit, pods={})
        self._list(twin)
        return twin

    def _list(self, entry: Entry) -> None:
        self.changed[entry] = None
        if stage := entry.stage:
            self.staged[stage][entry] = None
            self.pods_in[stage] += len(entry.pods)
            if stage is ACTIVE:
                self.side_lanes[entry.side_lane] += 1
            elif stage is UNSCHEDULABLE:
                bisect.insort(self._alarms, (entry.wake_at, entry.unit.key))

    def _unlist(self, entry: Entry) -> None:
        if stage := entry.stage:
            del self.staged[stage][entry]
            self.pods_in[stage] -= len(entry.pods)
            if stage is ACTIVE:
                self.side_lanes[entry.side_lane] -= 1
                if not self.side_lanes[entry.side_lane]:
                    del self.side_lanes[entry.side_lane]
            elif stage is UNSCHEDULABLE:
                del self._alarms[bisect.bisect_left(self._alarms, (entry.wake_at, entry.unit.key))]
