"""The leader's loop: apply, pop, fan out, place, commit, bind."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping

from opentelemetry import trace
from opentelemetry.context import Context

from cluster.leader.cache import for_seconds
from cluster.leader.cycle.changes import Changes
from cluster.leader.cycle.intake import WINDOW_PATIENCE
from cluster.leader.cycle.parts import Parts
from cluster.leader.fanout.fan_out import FanOut
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.queue.history import History
from cluster.queue.stages import DECIDING, GATED, RESERVED, UNSCHEDULABLE
from cluster.queue.units import Entry
from workers import __version__
from workers.engine import Asking, Decision, Placed, Unschedulable
from workers.model import Pod
from workers.runtime.outage import describe
from workers.state.overrun import Overrun

_log = logging.getLogger("berth")
_tracer = trace.get_tracer("berth", __version__)

# The rest of a slow batch goes back, so that decisions stay fresh and no pod waits long.
_PLAN_FOR_AT_MOST = 0.1
_PLACE_FOR_AT_MOST = 0.25
_YIELD_EVERY = 0.005
_TIDY_LOG_AFTER = 0.2


class Cycle:
    def __init__(
        self,
        services: Services,
        parts: Parts,
        commit: Callable[[], Awaitable[None]],
        fanout: FanOut,
        scope: Scope,
    ) -> None:
        self.changes = Changes(services, parts)
        self.decided_at = time.monotonic()
        self._services = services
        self._cache = services.cache
        self._metrics = services.metrics
        self._parts = parts
        self._log, self._binder, self._intake = parts.log, parts.binder, parts.intake
        self._queue, self._attempts = parts.queue, parts.reporter.attempts
        self._commit = commit
        self._fanout = fanout
        self._scope = scope
        services.cache.engine.state.stopwatch = services.metrics.extension_points

    async def run(self) -> None:
        while True:
            if not await self.once():
                await self._rest()

    async def first(self, histories: Mapping[str, History]) -> trace.SpanContext | None:
        """As `once`. It leaves the watch alone, or a new pod could pass those not yet filed."""
        self.changes.between_cycles()
        return await self._schedule(time.time(), self._intake.first_batch(histories))

    async def file_the_rest(self, histories: Mapping[str, History]) -> None:
        """After `first`. The real store is then filled, as the first batch's own was."""
        await asyncio.sleep(0)  # the first binds get the connections that are already open
        await self.changes.file_the_rest()
        self._intake.batches.restore(histories)

    async def once(self) -> trace.SpanContext | None:
        """One cycle. Returns its span's context, or None if there was nothing to do."""
        self._cache.engine.set_time(time.time())
        await self._cache.apply()
        self.changes.between_cycles()
        return await self._schedule(time.time(), await self._intake.next_batch())

    async def _schedule(self, started: float, batch: list[Entry]) -> trace.SpanContext | None:
        intake, placed = self._intake, self._finish_waits()
        if not batch and not placed:
            await self._commit_due()
            return None
        attempts = [
            attempt for entry in batch for uid in entry.pods if (attempt := self._attempts.get(uid))
        ]
        intake.batch_limit = min(2 * intake.batch_limit, self._services.settings.batch_size)
        with self._cycle_span(placed + attempts, started) as span:
            with self._stage("pop", started):
                self._metrics.batch_size.observe(len(attempts))
            if batch:
                placed += await self._decide(batch)
                intake.batches.end()
            if placed:
                await self._commit_and_bind(placed)
            else:
                await self._commit_due()
        intake.scheduled_at = time.monotonic()
        await asyncio.sleep(0)  # a batch of slow pods may have had no other reason to yield
        return span.get_span_context()

    async def _rest(self) -> None:
        intake = self._intake
        timeout = min(intake.exchange_in(), WINDOW_PATIENCE)
        if intake.room():
            timeout = min(timeout, self._parts.waits.check_in())
        if self._log.outdated and time.monotonic() - intake.scheduled_at > _TIDY_LOG_AFTER:
            await self._commit()
        else:
            await self._cache.wait(0 if self._cache.engine.has_more_to_wake else timeout)

    def _finish_waits(self) -> list[Attempt]:
        placed = []
        for wait in self._parts.waits.finished(self._may_bind) if self._intake.room() else ():
            if wait.error:
                self._queue.fail(wait.attempt.pod.uid, wait.error)
            elif self._open(wait.attempt, wait.placed):
                placed.append(wait.attempt)
        return placed

    def _open(self, attempt: Attempt, placed: Placed) -> bool:
        """False if the pod has failed instead."""
        if problem := self._cache.engine.miscount(attempt.pod.uid):
            _log.error("Refusing to bind %s: %s.", attempt.pod.key, problem)
            self._metrics.miscounts.inc()
            self._queue.fail(attempt.pod.uid, f"internal error: {problem}")
            return False
        attempt.took_held_room = placed.was_held
        self._parts.groups.opening(attempt.pod, placed.group)
        self._binder.open(attempt.pod, placed.node)
        self._queue.ready(attempt.pod.uid)
        return True

    def _may_bind(self, placed: Placed) -> bool:
        pod = placed.pod
        return self._parts.groups.has_room_for(pod, placed.group) and self._binder.has_room_for(pod)

    async def _decide(self, entries: list[Entry]) -> list[Attempt]:
        """Returns the attempts that now have an intent.

        A bug that one pod sets off must not end the term, or it would end every term.
        """
        engine, started = self._cache.engine, time.monotonic()
        try:
            with self._stage("fan_out") as span:
                pods = [entry.head for entry in entries]
                batch = engine.plan(pods, for_seconds(_PLAN_FOR_AT_MOST))
                planned_in = time.monotonic() - started
                span.set_attribute("berth.classes", len(batch.classes))
                if batch.groups:
                    confirmed = self._parts.groups.confirm(batch)
                    await asyncio.gather(self._fanout.ask(batch), confirmed)
                else:
                    await self._fanout.ask(batch)
        except (Exception, Overrun) as error:
            if len(entries) == 1:
                self._fail_unexpectedly([entries[0].head], error)
            else:
                _log.exception("Planning a batch failed. Smaller ones will show for which pod.")
                self._intake.batch_limit = 1
            return []
        with self._stage("place"):
            transactions = engine.transactions(batch, ask_extenders=True, from_queue=True)
            return await self._place(pods, transactions, planned_in)

    async def _place(
        self, pods: list[Pod], transactions: Iterator[list[Decision]], planned_in: float
    ) -> list[Attempt]:
        """Each transaction is made as it is asked for, and is then acted on whole."""
        placed: list[Attempt] = []
        yielded = now = time.monotonic()
        deadline = now + _PLACE_FOR_AT_MOST - planned_in
        longest, slowest = planned_in, pods[0].namespace
        turn, decided, spent = 0, 0, planned_in
        while decisions := self._next(transactions, pods):
            sound = self._act_on(decisions, placed)
            decided += 1
            before, now = now, time.monotonic()
            self.decided_at = now
            spent += now - before
            if now - before > longest:
                longest, slowest = now - before, decisions[0].pod.namespace
            # After a bug, the rest of the batch would count on the room that its pod had.
            if not sound or self._log.full or now > deadline:
                break
            turn += len(decisions)
            if self._fanout.awaits(turn):
                await self._fanout.answered(turn)
                yielded = now = time.monotonic()
            elif now - yielded > _YIELD_EVERY:
                await asyncio.sleep(0)  # the last batch's binds are in flight
                yielded = now = time.monotonic()
        # Time that went to other tasks, such as binds that open connections, is no pod's fault.
        used_up = now > deadline and spent > _PLACE_FOR_AT_MOST / 2
        ran_out = used_up or planned_in > _PLAN_FOR_AT_MOST
        self._queue.lanes.note_batch(decided, slowest, time.time(), ran_out=ran_out)
        return placed

    def _next(self, transactions: Iterator[list[Decision]], pods: list[Pod]) -> list[Decision]:
        try:
            return next(transactions, [])
        except (Exception, Overrun) as error:  # units are decided in order, so it met the first
            undecided = [pod for pod in pods if self._queue.stage_of(pod.uid) is DECIDING]
            self._fail_unexpectedly(undecided[:1] or pods[-1:], error)
            return []

    def _act_on(self, decisions: list[Decision], placed: list[Attempt]) -> bool:
        """False if that met a bug."""
        parts, queue = self._parts, self._queue
        try:
            queue.decided(decisions)
            parts.reporter.decided(decisions)
            together, refused = parts.waits.holds_back(decisions), []
            for decision in decisions:
                entry = queue.units.by_uid[uid := decision.pod.uid]
                if (entry.stage is GATED) != (uid in self._cache.gated):
                    self._cache.track(entry.pods[uid])  # the engine saw its gate move first
                if isinstance(decision, Placed):
                    if self._open_or_wait(self._attempts[uid], decision, wait=together):
                        placed.append(self._attempts[uid])
                elif isinstance(decision, Unschedulable) and entry.stage is UNSCHEDULABLE:
                    parts.claims.ask_for(decision.claim_writes)
                    refused.append((self._attempts[uid], decision))
                elif isinstance(decision, Asking) and entry.stage is DECIDING:
                    about = self._attempts[decision.question.pod.uid]
                    parts.questions.ask(decision.question, entry, about.trace)
            if refused:
                parts.preemptions.begin(refused)
        except Exception as error:
            self._fail_unexpectedly([decision.pod for decision in decisions], error)
            return False
        return True

    def _open_or_wait(self, attempt: Attempt, placed: Placed, *, wait: bool) -> bool:
        """True if the pod now has an intent."""
        # The batch has room in the window for one bind a unit.
        outside_the_batch_limit = placed.group or self._binder.has_extenders
        if wait or (outside_the_batch_limit and not self._may_bind(placed)):
            self._parts.waits.begin(attempt, placed)
            return False
        return self._open(attempt, placed)

    def _fail_unexpectedly(self, pods: list[Pod], error: BaseException) -> None:
        _log.error("Scheduling %s failed.", pods[0].key, exc_info=error)
        for pod in pods:
            if self._queue.stage_of(pod.uid) in (
                DECIDING,
                RESERVED,
                UNSCHEDULABLE,
            ):
                try:
                    self._queue.fail(pod.uid, f"internal error: {describe(error)}")
                except Exception:  # a move has its effects before anything is reported
                    _log.exception("Reporting that failed too.")

    async def _commit_due(self, *, anyway: bool = False) -> None:
        """Writes to claims, and evictions, wait for the Lease as binds do."""
        waiting = self._parts.claims, self._parts.preemptions, self._parts.mover
        due = [each.open_due() for each in waiting]
        if self._parts.turns.update() or anyway or any(due):
            await self._commit()
            for each in waiting:
                each.send_committed()

    async def _commit_and_bind(self, placed: list[Attempt]) -> None:
        with self._stage("commit") as span:
            span.set_attribute("berth.open_intents", len(self._log.open))
            await self._commit_due(anyway=True)
        now, binds = time.time(), []
        for attempt in placed:
            attempt.trace.span("commit", attempt.decided, now)
            binds.append(self._binder.bind(attempt))
        self._scope.create_task(self._time_binds(binds, now))

    async def _time_binds(self, binds: list[asyncio.Future[None]], started: float) -> None:
        with self._stage("bind", started) as span:
            span.set_attribute("berth.pods", len(binds))
            await asyncio.wait(binds)

    @contextlib.contextmanager
    def _cycle_span(self, attempts: list[Attempt], started: float) -> Iterator[trace.Span]:
        traces = [attempt.trace for attempt in attempts if attempt.trace.sampled][:128]
        with _tracer.start_as_current_span(
            "cycle",
            Context(),
            start_time=int(started * 1e9),
            links=[trace.Link(pod.root) for pod in traces],
            attributes={
                "berth.epoch": self._log.epoch,
                "berth.pods": len(attempts),
                "berth.pod.trace_ids": ",".join(pod.id for pod in traces),
            },
        ) as span:
            for attempt in attempts:
                attempt.cycle = span.get_span_context()
            yield span

    @contextlib.contextmanager
    def _stage(self, name: str, started: float | None = None) -> Iterator[trace.Span]:
        started = started or time.time()
        span_name = name.replace("_", "-")
        with _tracer.start_as_current_span(span_name, start_time=int(started * 1e9)) as span:
            yield span
        self._metrics.stage_seconds.labels(name).observe(time.time() - started)
