"""Runs the engine and its queue in virtual time, which leaps to whatever happens next.

Binds land, victims leave and controllers replace them at once. No decision takes any time.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from cluster.queue.batches import Batches
from cluster.queue.driver import Driver
from cluster.queue.history import Backoff
from cluster.queue.store import MemoryStore
from cluster.simulate.history.jobs import Job
from cluster.simulate.history.templates import Templates, Workload
from workers.engine import Decision, Engine, Failed, Placed, Unschedulable
from workers.framework.evictions import MOVE
from workers.model import Pod

RESTART_SECONDS = 60.0
_BATCH_SIZE = 128
_EARLIEST_START = 1e9  # to the engine, a time of 0 means none
_STUCK_AFTER = 3 * 3600.0
"""With no job running, the scheduler's own timers get this long to start one that waits."""


class Run(NamedTuple):
    """Its times count from the first job's submission."""

    start: float
    end: float
    evicted_by: str = ""
    """The cause, unless it ran to its end."""


@dataclass(eq=False, slots=True)
class Outcome:
    job: Job
    submit: float
    runs: list[Run] = field(default_factory=list)
    message: str = ""
    """Why it last had to wait."""

    @property
    def finished(self) -> bool:
        return bool(self.runs) and not self.runs[-1].evicted_by

    @property
    def wait(self) -> float | None:
        """None if it never finished."""
        if not self.finished:
            return None
        return max(0.0, round(self.runs[-1].end - self.submit - self.job.duration, 3))

    @property
    def evictions(self) -> int:
        """Without the moves, after which it goes on at once."""
        return len(self.runs) - self.finished - self.moves

    @property
    def moves(self) -> int:
        return sum(run.evicted_by == MOVE for run in self.runs)


@dataclass(eq=False, slots=True)
class _Live:
    """A job that has been submitted and has not finished."""

    outcome: Outcome
    workload: Workload
    pods: list[Pod] = field(default_factory=list)
    unbound: int = 0
    started: float = 0.0
    saved: float = 0.0
    """The seconds of work in its last checkpoint."""

    @property
    def restart(self) -> float:
        return RESTART_SECONDS if self.outcome.runs else 0.0


class Player:
    def __init__(self, engine: Engine, templates: Templates, checkpoint: float | None) -> None:
        """The engine has the cluster as it is before the history. Its bound pods never end."""
        self.errors: Counter[str] = Counter()
        """The messages of the attempts that failed."""
        self._engine, self._templates, self._checkpoint = engine, templates, checkpoint
        pods = [pod for pod in engine.records(Pod.kind).values() if isinstance(pod, Pod)]
        times = (time for pod in pods for time in (pod.created, pod.bound_at))
        self._origin = self._now = max([_EARLIEST_START, *times])
        # The periodic retry is a net under missed wake-ups, and would be most of all attempts.
        self._queue = Driver(engine, Backoff(), lambda: self._now, parked_at_most=math.inf)
        self._batches, self._store = Batches(self._queue), MemoryStore()
        self._job_of: dict[str, _Live] = {}
        """By the UID of each of its pods."""
        self._ends: list[tuple[float, int, int, _Live]] = []
        """A heap of when each run would end, with its job's line and its number."""
        self._running = self._finished = 0
        self._last_change = self._now

    def play(self, jobs: Sequence[Job], progress: Callable[[int, float], None]) -> list[Outcome]:
        """`progress` hears how many jobs have finished, and how many seconds have been played."""
        first = min(job.submit for job in jobs)
        outcomes = [Outcome(job, job.submit - first) for job in jobs]
        to_come = sorted(outcomes, key=lambda each: (each.submit, each.job.line), reverse=True)
        while self._now < math.inf:
            self._engine.set_time(self._now)
            while self._next_end() <= self._now:
                self._finish(heapq.heappop(self._ends)[-1])
            while to_come and self._origin + to_come[-1].submit <= self._now:
                self._submit(to_come.pop())
            if not self._cycle():
                progress(self._finished, self._now - self._origin)
                arrival = self._origin + to_come[-1].submit if to_come else math.inf
                self._now = min(arrival, self._next_end(), self._next_timer())
        return outcomes

    def _next_end(self) -> float:
        ends = self._ends
        while ends and ends[0][2] != len(ends[0][3].outcome.runs):  # that run was evicted
            heapq.heappop(ends)
        return ends[0][0] if ends else math.inf

    def _next_timer(self) -> float:
        if not self._queue.units.by_uid:
            return math.inf
        due = min(self._queue.next_alarm, self._now + self._batches.ready_in(_BATCH_SIZE))
        if not self._running and due > self._last_change + _STUCK_AFTER:
            return math.inf
        return max(due, self._now + 0.001)

    # The scheduler

    def _cycle(self) -> bool:
        """Whether another must follow before time goes on."""
        engine, queue, batches = self._engine, self._queue, self._batches
        if not queue.units.by_uid:
            return False
        for pod in engine.regated():
            self._file(pod)
        queue.wake()
        decisions: list[Decision] = []
        if not batches.ready_in(_BATCH_SIZE):
            heads = [entry.head for entry in batches.take_from(self._store, _BATCH_SIZE)]
            for together in (
                engine.transactions(engine.plan(heads), from_queue=True) if heads else ()
            ):
                queue.decided(together)
                decisions += together
            batches.end()
        for decision in decisions:
            self._carry_out(decision)
        moves = engine.moves.due()
        for move in moves:
            self._evict(move.pod, move.grounds.cause)
        return bool(decisions or moves or engine.has_more_to_wake)

    def _carry_out(self, decision: Decision) -> None:
        if isinstance(decision, Placed):
            self._bind(decision.pod, decision.node)
        elif isinstance(decision, Unschedulable):
            self._note(decision.pod, decision.message)
            for victim in decision.victims:
                self._evict(victim, decision.grounds[victim.uid].cause)
        elif isinstance(decision, Failed):
            self._note(decision.pod, decision.message)
            self.errors[decision.message] += 1

    def _file(self, pod: Pod) -> None:
        self._queue.file(pod)
        if gate := self._engine.gate_of(pod.uid):
            self._note(pod, gate.reason)

    def _note(self, pod: Pod, message: str) -> None:
        if live := self._job_of.get(pod.uid):
            live.outcome.message = message

    # The rest of the cluster

    def _submit(self, outcome: Outcome) -> None:
        if workload := self._templates.workload_of(outcome.job):
            self._engine.apply(workload.controller)
            self._create_pods(_Live(outcome, workload))
        else:
            outcome.message = "the nodes could not hold it even with no other job"

    def _create_pods(self, live: _Live) -> None:
        live.pods = live.workload.pods(len(live.outcome.runs), self._now)
        live.unbound, self._last_change = len(live.pods), self._now
        self._job_of.update({pod.uid: live for pod in live.pods})
        self._create(live.pods)

    def _create(self, pods: Sequence[Pod]) -> None:
        for pod in pods:
            self._engine.apply(pod)
        for pod in pods:
            self._file(pod)

    def _bind(self, pod: Pod, node: str) -> None:
        bound = replace(pod, node_name=node, started=self._now, ready=True)
        self._queue.ready(pod.uid)
        self._engine.apply(bound)
        self._queue.remove(bound, as_intended=True)
        if live := self._job_of.get(pod.uid):
            live.unbound -= 1
            if not live.unbound:
                live.started, self._running = self._now, self._running + 1
                job, runs = live.outcome.job, live.outcome.runs
                end = self._now + live.restart + job.duration - live.saved
                heapq.heappush(self._ends, (end, job.line, len(runs), live))

    def _finish(self, live: _Live) -> None:
        self._stop(live, evicted_by="")
        self._engine.delete(live.workload.controller.kind, live.workload.controller.key)
        self._finished += 1

    def _evict(self, victim: Pod, cause: str) -> None:
        """A job that loses one pod restarts whole."""
        if live := self._job_of.get(victim.uid):
            if self._checkpoint and not live.unbound:
                work = max(0.0, self._now - live.started - live.restart)
                live.saved += work - work % self._checkpoint
            self._stop(live, evicted_by=cause)
            self._create_pods(live)
        elif (there := self._engine.get(Pod.kind, victim.key)) and there.uid == victim.uid:
            self._engine.delete(Pod.kind, victim.key)
            if victim.controller and victim.controller.kind != "Node" and not victim.terminating:
                again = replace(victim, uid=victim.uid + "+", node_name="", created=self._now)
                self._create([replace(again, held=victim.spec.requests, scheduled_condition=None)])

    def _stop(self, live: _Live, *, evicted_by: str) -> None:
        start = self._now if live.unbound else live.started
        live.outcome.runs.append(Run(start - self._origin, self._now - self._origin, evicted_by))
        self._running, self._last_change = self._running - (not live.unbound), self._now
        for pod in live.pods:
            del self._job_of[pod.uid]
            self._engine.delete(Pod.kind, pod.key)
            self._queue.remove(pod)
