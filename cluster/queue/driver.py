"""Runs the queue against an engine: changes to pods and the engine's decisions become moves.

The leader, `berth simulate` and tests in virtual time all use it in the same way:

    driver.file(pod) or driver.remove(pod)          for each change, and for engine.regated()
    driver.wake()
    batch = engine.plan(entry.head for entry in batches.take_from(store, count))
    for decisions in engine.transactions(batch, from_queue=True):
        driver.decided(decisions)                   and `ready` for each pod to be bound
    batches.end()
"""

from collections.abc import Callable, Iterable, Sequence

from cluster.queue.history import Backoff, History
from cluster.queue.lanes import FIRST, SLOW, SideLanes
from cluster.queue.stages import (
    ACTIVE,
    BACKOFF,
    BINDING,
    DECIDING,
    GATED,
    NO_EFFECTS,
    PAUSED,
    RESERVED,
    UNSCHEDULABLE,
    Reason,
    Stage,
)
from cluster.queue.units import Entry, Move, Units
from workers.engine import Decision, Engine, Failed, Placed, Unfinished, Unit, Unschedulable
from workers.model import Pod

PARKED_AT_MOST = 300.0  # in case a change that helped was not recognised


class Driver:
    def __init__(
        self,
        engine: Engine,
        backoff: Backoff,
        clock: Callable[[], float],
        parked_at_most: float = PARKED_AT_MOST,
    ) -> None:
        self._parked_at_most = parked_at_most
        self.engine, self.backoff, self.clock = engine, backoff, clock
        self.units = Units()
        self.lanes = SideLanes()
        self._listeners: dict[Reason, list[Callable[[Move], None]]] = {each: [] for each in Reason}

    def listen(self, listener: Callable[[Move], None], *reasons: Reason) -> None:
        """It hears of each move for one of these reasons, once that has had its effects."""
        for reason in reasons:
            self._listeners[reason].append(listener)

    def stage_of(self, uid: str) -> Stage | None:
        entry = self.units.by_uid.get(uid)
        return entry.stage if entry else None

    def move(
        self,
        entry: Entry,
        stage: Stage | None,
        reason: Reason,
        decisions: Sequence[Decision] = (),
        side_lane: str | None = None,
    ) -> None:
        move = self.units.move(entry, stage, reason, decisions, side_lane)
        engine, effects = self.engine, move.effects
        for uid in entry.pods if effects is not NO_EFFECTS else ():
            if effects.unpark:
                engine.unpark(uid)
            if effects.release_room:
                engine.release(uid)
            if effects.end_hold:
                engine.clear_nomination(uid)
            if effects.forget_replies:
                engine.forget_replies(uid)
        for listener in self._listeners[reason]:
            listener(move)

    # Pods come, change and go

    def file(self, pod: Pod, *, gated: bool | None = None, since: float | None = None) -> None:
        """For a pending pod that the engine has. `gated` saves asking the engine again."""
        if gated is None:
            gated = bool(self.engine.gate(pod))
        if entry := self.units.by_uid.get(pod.uid):
            entry.update(pod)
        if entry and (entry.stage is BINDING or (entry.stage is RESERVED and not gated)):
            return  # its room was given to the pod as it was, and is checked again before a bind
        if gated:
            entry = self._regroup(pod.uid, Unit.alone(pod)) if entry else self._admit(pod)
            if entry.stage is not GATED:
                self.move(entry, GATED, Reason.GATED, side_lane="")
            return
        unit = self.engine.unit_of(pod)
        if entry is None or entry.stage is GATED:
            since = since or self.clock()
            if entry:
                entry.history = History(since, since)
            else:
                entry = self.units.admit(pod, unit, since)
            self.move(entry, ACTIVE, Reason.ADDED)
        if unit != entry.unit:
            self._regroup(pod.uid, unit)

    def remove(self, pod: Pod, *, as_intended: bool = False) -> None:
        """The pod is bound, `as_intended` or not, or is being deleted."""
        if entry := self.units.by_uid.get(pod.uid):
            if entry.stage is GATED:
                self.engine.forget_gate(pod.uid)
            entry.update(pod)
            if entry.unit.key != pod.uid:
                entry = self._regroup(pod.uid, Unit.alone(pod))
            self.move(entry, None, Reason.BOUND if as_intended else Reason.LEFT)

    def inherit(self, pod: Pod, node: str) -> None:
        """An earlier leader's intent holds the node for the pod."""
        self.engine.reserve(pod, node)
        self.move(self._admit(pod), BINDING, Reason.INHERITED)

    @property
    def next_alarm(self) -> float:
        """When `wake` has something to do, even if nothing else happens."""
        return min(self.units.next_alarm, self.engine.next_alarm)

    def hurry(self, uid: str) -> None:
        if self.stage_of(uid) is ACTIVE:
            self.move(self.units.by_uid[uid], ACTIVE, Reason.CHANGED_LANE, side_lane=FIRST)

    def _admit(self, pod: Pod) -> Entry:
        return self.units.admit(pod, Unit.alone(pod), self.clock())

    def _regroup(self, uid: str, unit: Unit) -> Entry:
        source, target = self.units.by_uid[uid], self.units.by_key.get(unit.key)
        if target is not source:  # what was refused is then not the unit that waits
            self.wake_unit(source)
            if target:
                self.wake_unit(target)
        # A member whose bind failed brings its backoff along, or the gang would never have one.
        failed_more = target and source.history.errors > target.history.errors
        if target and failed_more and source.stage is BACKOFF and target.stage in (ACTIVE, BACKOFF):
            self.units.note(target, source.history)
            if target.stage is ACTIVE:
                self.move(target, BACKOFF, Reason.HELD_BACK)
        return self.units.regroup(uid, unit)

    def _refile(self, pods: Iterable[Pod]) -> None:
        for pod in list(pods):
            self.file(pod, gated=self.engine.gate_of(pod.uid) is not None)

    # Between batches

    def wake(self, keep_going: Callable[[], bool] = lambda: True) -> None:
        """Queue the units that recent changes could help, and those whose wait is over."""
        units, now = self.units, self.clock()
        for pod in self.engine.woken(keep_going):
            if woken := units.by_uid.get(pod.uid):
                self.wake_unit(woken)
        while self.engine.moves.hurried:
            self.hurry(self.engine.moves.hurried.pop())
        while overdue := units.overdue(now):
            self.wake_unit(overdue, Reason.TIMED_OUT)
        for entry in list(units.staged[PAUSED]):
            if not (entry.awaits and entry.awaits()):
                # One that held up a whole lane goes first, since the others there wait for it.
                self.move(entry, ACTIVE, Reason.ANSWERED, side_lane=entry.side_lane and FIRST)

    def wake_unit(self, entry: Entry, reason: Reason = Reason.WOKEN) -> None:
        if entry.stage is UNSCHEDULABLE:
            entry.woken_at = now = self.clock()
            rested = entry.history.retry_at <= now or entry.unit.urgent
            self.move(entry, ACTIVE if rested else BACKOFF, reason)

    # Decisions

    def decided(self, decisions: Sequence[Decision]) -> None:
        """One of the engine's transactions. Each placed pod becomes a Reserved unit of its own.

        Units that must ask an extender stay Deciding, for the caller to `pause` or `line_up`.
        """
        entries: dict[Entry, None] = {}
        others = []
        for decision in decisions:
            entry = self._draw_in(decision.pod)
            entries[entry] = None
            if isinstance(decision, Placed):
                if entry.unit.key != decision.pod.uid:
                    entry = self._regroup(decision.pod.uid, Unit.alone(decision.pod))
                entry.history = entry.history.attempted()
                self.move(entry, RESERVED, Reason.PLACED, (decision,), side_lane="")
            else:
                others.append(decision)
        # The engine may have found other units than it was given, as when it placed a gang in part.
        for entry in entries:
            if entry.stage is DECIDING:
                self._refile(entry.pods.values())
        by_entry: dict[Entry, list[Decision]] = {}
        for decision in others:
            if self.stage_of(decision.pod.uid) is not GATED:
                by_entry.setdefault(self._draw_in(decision.pod), []).append(decision)
        for entry, own in by_entry.items():
            self._conclude(entry, own)

    def _draw_in(self, pod: Pod) -> Entry:
        entry = self.units.by_uid[pod.uid]
        if entry.stage is GATED:  # its gate has only just opened
            self.engine.forget_gate(pod.uid)
        if entry.stage is not DECIDING:
            self.move(entry, DECIDING, Reason.DRAWN_IN)
        return entry

    def _conclude(self, entry: Entry, decisions: list[Decision]) -> None:
        refusals = [each for each in decisions if isinstance(each, Unschedulable)]
        if any(isinstance(each, Failed) for each in decisions):
            self._fail(entry, decisions)
        elif any(isinstance(each, Unfinished) for each in decisions):
            entry.paused_at = self.clock()
            self.move(entry, ACTIVE, Reason.PUT_BACK, side_lane=SLOW)
        elif refusals:
            now, history = self.clock(), entry.history.attempted()
            entry.history = self.backoff.rejected(history, now, urgent=entry.unit.urgent)
            entry.rejected_by = frozenset().union(*(each.plugins for each in refusals))
            waits = (each.retry_after for each in refusals if each.retry_after)
            entry.wake_at, entry.woken_at = now + min([self._parked_at_most, *waits]), None
            self.move(entry, UNSCHEDULABLE, Reason.REJECTED, refusals, side_lane="")

    def pause(self, entry: Entry, awaits: Callable[[], bool], lane: str = "") -> None:
        """Until `awaits` is false. `lane` is the side lane that waits for the same answer."""
        entry.awaits = awaits
        self.move(entry, PAUSED, Reason.ASKED, side_lane=lane)

    def line_up(self, entry: Entry, lane: str) -> None:
        self.move(entry, ACTIVE, Reason.PUT_BACK, side_lane=lane)

    # After a decision

    def ready(self, uid: str) -> None:
        """The Reserved pod now has an intent."""
        self.move(self.units.by_uid[uid], BINDING, Reason.READY)

    def outdated(self, uid: str, *, at_once: bool = False) -> None:
        """The pod's intent has ended without a bind, and without an error."""
        entry = self.units.by_uid[uid]
        if not at_once:
            entry.history = self.backoff.outdated(entry.history, self.clock())
        self.move(entry, ACTIVE if at_once else BACKOFF, Reason.OUTDATED)
        self._refile(entry.pods.values())

    def fail(self, uid: str, message: str) -> None:
        """The pod's unit gets a SchedulerError, gives up its room, and sits out its backoff."""
        entry = self.units.by_uid[uid]
        self._fail(entry, [Failed(pod, message) for pod in entry.pods.values()])
        self._refile(entry.pods.values())

    def _fail(self, entry: Entry, decisions: Sequence[Decision]) -> None:
        now, history = self.clock(), entry.history
        overran = any(isinstance(each, Failed) and each.overran for each in decisions)
        if overran:
            self.lanes.mark_slow(entry.unit.namespace, now)
        if entry.stage is DECIDING:
            history = history.attempted(overran=overran)
        entry.history = self.backoff.failed(history, now)
        self.move(entry, BACKOFF, Reason.FAILED, decisions, side_lane=SLOW if overran else "")
