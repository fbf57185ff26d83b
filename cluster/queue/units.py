"""Every pending unit, with its stage. Nothing else knows where a pending pod is."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from msgspec import Struct

from cluster.queue.history import History
from cluster.queue.stages import ACTIVE, MOVES, UNSCHEDULABLE, Effects, IllegalMove, Reason, Stage
from workers.engine import Decision, Unit
from workers.model import Pod
from workers.state.containers import add_count


@dataclass(slots=True, eq=False)
class Entry:
    """A unit in the queue. One that is gated or holds room is always a single pod."""

    unit: Unit
    pods: dict[str, Pod]  # by UID
    head: Pod  # one of them, which stands for all
    history: History
    stage: Stage | None = None
    side_lane: str = ""  # the one in which it waits whenever it is Active, if any
    awaits: Callable[[], bool] | None = None  # while Paused: true until the answer has come
    rejected_by: frozenset[str] = frozenset()  # plugins, while Unschedulable
    wake_at: float = 0.0  # at the latest, while Unschedulable
    woken_at: float | None = None  # since its last attempt
    paused_at: float = 0.0  # when its plan last needed more time

    def update(self, pod: Pod) -> None:
        self.pods[pod.uid] = pod
        if pod.uid == self.head.uid:
            self.head = pod


class Move(Struct, frozen=True, gc=False):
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
        self.side_lanes: dict[str, int] = {}
        """How many units are Active in each, and under "" how many in none."""
        self.changed: dict[Entry, None] = {}
        self.departed: list[str] = []
        """These two, the second by pod UID, are what the store has yet to be told."""
        self._alarms: list[tuple[float, str]] = []  # sorted: when to wake which key

    def admit(self, pod: Pod, unit: Unit, since: float) -> Entry:
        """A unit of this one pod, which has no stage until its first move."""
        alone = unit if unit.key == pod.uid else unit._replace(key=pod.uid)
        entry = Entry(alone, {pod.uid: pod}, pod, History(since, since))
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
        if (effects := MOVES.get((old, stage, reason))) is None:
            raise IllegalMove(f"no unit goes from {old} to {stage} for the reason {reason}")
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
            target = target or self._twin_of(source, unit, source.pods[uid])
            self._unlist(source)
            self._unlist(target)
            target.pods[uid] = source.pods.pop(uid)
            self.by_uid[uid] = target
            if not source.pods:
                del self.by_key[source.unit.key]
                source.stage = None
            elif source.head.uid == uid:
                source.head = next(iter(source.pods.values()))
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

    def _twin_of(self, entry: Entry, unit: Unit, head: Pod) -> Entry:
        twin = self.by_key[unit.key] = replace(entry, unit=unit, pods={}, head=head)
        self._list(twin)
        return twin

    def _list(self, entry: Entry) -> None:
        self.changed[entry] = None
        if stage := entry.stage:
            self.staged[stage][entry] = None
            self.pods_in[stage] += len(entry.pods)
            if stage is ACTIVE:
                add_count(self.side_lanes, entry.side_lane, 1)
            elif stage is UNSCHEDULABLE:
                bisect.insort(self._alarms, (entry.wake_at, entry.unit.key))

    def _unlist(self, entry: Entry) -> None:
        if stage := entry.stage:
            del self.staged[stage][entry]
            self.pods_in[stage] -= len(entry.pods)
            if stage is ACTIVE:
                add_count(self.side_lanes, entry.side_lane, -1)
            elif stage is UNSCHEDULABLE:
                del self._alarms[bisect.bisect_left(self._alarms, (entry.wake_at, entry.unit.key))]
