"""The leader's loop: apply, pop, fan out, place, commit, bind."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.context import Context

from cluster.coordination.commit_log import CommitLog
from cluster.coordination.queues import History, Queues
from cluster.leader.cache import for_seconds, intent_for
from cluster.leader.cycle.intake import WINDOW_PATIENCE, Intake
from cluster.leader.cycle.outcomes import Outcomes
from cluster.leader.fanout.fan_out import FanOut
from cluster.leader.reporting.attempt import Attempt
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.observe.pod_trace import PodTrace
from workers import __version__
from workers.engine import Asking, Decision, Failed, Placed, Question, Unschedulable
from workers.framework.extenders import binder_for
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
        log: CommitLog,
        commit: Callable[[], Awaitable[None]],
        queues: Queues,
        fanout: FanOut,
        outcomes: Outcomes,
        scope: Scope,
    ) -> None:
        self.intake = Intake(services, log, queues, outcomes)
        self.decided_at = time.monotonic()
        self._services = services
        self._cache = services.cache
        self._metrics = services.metrics
        self._extenders = services.settings.config.extenders
        self._log = log
        self._commit = commit
        self._queues = queues
        self._fanout = fanout
        self._outcomes = outcomes
        self._window = outcomes.window
        self._scope = scope
        services.cache.engine.state.stopwatch = services.metrics.extension_points

    async def run(self) -> None:
        while True:
            if not await self.once():
                await self._rest()

    async def once(self) -> trace.SpanContext | None:
        """One cycle. Returns its span's context, or None if there was nothing to do."""
        intake = self.intake
        self._cache.engine.set_time(time.time())
        await self._cache.apply()
        self._outcomes.wake()
        started = time.time()
        popped = await intake.next_pods()
        placed = self._finish_waits()
        if not popped and not placed:
            await self._commit_claims()
            return None
        attempts = [
            attempt for uid, history in popped if (attempt := self._begin(uid, history, started))
        ]
        intake.batch_limit = min(2 * intake.batch_limit, self._services.settings.batch_size)
        with self._cycle_span(placed + attempts, started) as span:
            with self._stage("pop", started):
                self._metrics.batch_size.observe(len(attempts))
            if attempts:
                placed += await self._decide(attempts)
            if placed:
                await self._commit_and_bind(placed)
            else:
                await self._commit_claims()
        intake.scheduled_at = time.monotonic()
        await asyncio.sleep(0)  # a batch of slow pods may have had no other reason to yield
        return span.get_span_context()

    async def _rest(self) -> None:
        intake = self.intake
        timeout = min(intake.exchange_in(), WINDOW_PATIENCE)
        if intake.room():
            timeout = 0 if self._outcomes.slow_lane.pods or self._outcomes.go_first else timeout
            timeout = 0 if self._outcomes.questions.any_due else timeout
            timeout = min(timeout, self._outcomes.waits.check_in())
        if self._log.outdated and time.monotonic() - intake.scheduled_at > _TIDY_LOG_AFTER:
            await self._commit()
        else:
            await self._cache.wait(0 if self._cache.engine.has_more_to_wake else timeout)

    def _begin(self, uid: str, history: History, now: float) -> Attempt | None:
        if uid not in self._cache.pending or uid in self._outcomes:
            self._queues.suspect = True
            return None
        pod, _ = self._cache.pending[uid]
        history = replace(history, attempts=history.attempts + 1, overran=False)
        attempt = Attempt(pod, history, PodTrace(self._services.tracing, pod), now)
        attempt.trace_wait(self._outcomes.popped(uid))
        return attempt

    def _finish_waits(self) -> list[Attempt]:
        placed = []
        for wait in self._outcomes.waits.finished(self._may_bind) if self.intake.room() else ():
            if wait.error:
                self._outcomes.failed(wait.attempt, wait.error)
            else:
                self._open(wait.attempt, wait.placed)
                placed.append(wait.attempt)
        return placed

    def _open(self, attempt: Attempt, placed: Placed) -> None:
        self._outcomes.groups.opening(attempt.pod, placed.group)
        intent = intent_for(attempt.pod, placed.node)
        if self._is_delegated(attempt.pod):
            self._window.open_delegated(intent)
        else:
            self._window.open(intent)

    def _is_delegated(self, pod: Pod) -> bool:
        return bool(self._extenders and binder_for(pod, self._extenders))

    def _may_bind(self, pod: Pod) -> bool:
        if self._is_delegated(pod):
            return not self._log.full and self._window.free_for_delegated > 0
        return not self._log.full and self._window.free_for(pod.namespace) > 0

    async def _decide(self, attempts: list[Attempt]) -> list[Attempt]:
        """Returns the attempts that now have an intent.

        A bug that one pod sets off must not end the term, or it would end every term.
        """
        engine, started = self._cache.engine, time.monotonic()
        try:
            with self._stage("fan_out") as span:
                pods = [attempt.pod for attempt in attempts]
                batch = engine.plan(pods, for_seconds(_PLAN_FOR_AT_MOST))
                planned_in = time.monotonic() - started
                span.set_attribute("berth.classes", len(batch.classes))
                if batch.groups:
                    confirmed = self._outcomes.groups.confirm(batch)
                    await asyncio.gather(self._fanout.ask(batch), confirmed)
                else:
                    await self._fanout.ask(batch)
        except (Exception, Overrun) as error:
            if len(attempts) == 1:
                self._fail_unexpectedly(attempts[0], error)
            else:
                _log.exception("Planning a batch failed. Smaller ones will show for which pod.")
                self.intake.batch_limit = 1
                self.intake.put_back(attempts)
            return []
        with self._stage("place"):
            transactions = engine.transactions(batch, ask_extenders=True)
            return await self._place(attempts, transactions, planned_in)

    async def _place(
        self, attempts: list[Attempt], transactions: Iterator[list[Decision]], planned_in: float
    ) -> list[Attempt]:
        """Each transaction is made as it is asked for, and is then acted on whole."""
        undecided = {attempt.pod.uid: attempt for attempt in attempts}
        placed: list[Attempt] = []
        yielded = now = time.monotonic()
        deadline = now + _PLACE_FOR_AT_MOST - planned_in
        longest, slowest = planned_in, attempts[0].pod.namespace
        turn = 0
        while not self._fanout.awaits(turn) and (decisions := self._next(transactions, undecided)):
            sound = self._act_on_all(decisions, undecided, placed)
            before, now = now, time.monotonic()
            self.decided_at = now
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
        ran_out = now > deadline or planned_in > _PLAN_FOR_AT_MOST
        decided = len(attempts) - len(undecided)
        if self._fanout.awaits(turn):
            self._stand_aside(undecided)
        else:
            self._outcomes.slow_lane.note_batch(decided, slowest, ran_out=ran_out)
        self.intake.put_back(undecided.values())
        return placed

    def _stand_aside(self, undecided: dict[str, Attempt]) -> None:
        overdue = {uid: items for uid, items in self._fanout.overdue().items() if uid in undecided}
        self._outcomes.unmatched.update(overdue)
        if keys := [undecided.pop(uid).pod.key for uid in overdue]:
            _log.info(
                "Others go before %s (%d such pods) until the workers have matched its devices.",
                keys[0],
                len(keys),
            )

    def _next(
        self, transactions: Iterator[list[Decision]], undecided: dict[str, Attempt]
    ) -> list[Decision]:
        try:
            return next(transactions, [])
        except (Exception, Overrun) as error:  # pods are decided in order, so it met the first
            self._fail_unexpectedly(undecided.pop(next(iter(undecided))), error)
            return []

    def _act_on_all(
        self, decisions: list[Decision], undecided: dict[str, Attempt], placed: list[Attempt]
    ) -> bool:
        """False if that met a bug."""
        if isinstance(decisions[0], Asking):
            self._ask(decisions[0].question, decisions, undecided)
            return True
        sound, refused = True, []
        together = self._outcomes.waits.holds_back(decisions)
        for decision in decisions:
            attempt = undecided.pop(decision.pod.uid, None) or self._draw_in(decision.pod)
            try:
                if self._act_on(attempt, decision, wait=together):
                    placed.append(attempt)
                elif isinstance(decision, Unschedulable):
                    refused.append((attempt, decision))
            except Exception as error:
                self._fail_unexpectedly(attempt, error)
                sound = False
        self._outcomes.decided(decisions, refused)
        return sound

    def _ask(
        self, question: Question, decisions: list[Decision], undecided: dict[str, Attempt]
    ) -> None:
        pods = [decision.pod for decision in decisions]
        attempts = [undecided.pop(p.uid) if p.uid in undecided else self._draw_in(p) for p in pods]
        self._outcomes.questions.ask(question, attempts)

    def _draw_in(self, pod: Pod) -> Attempt:
        """For a member of a group that was decided with the others, wherever it was waiting."""
        if pod.uid not in self._cache.pending:
            self._cache.track(pod)  # its gate has only just opened
        _, since = self._cache.pending.get(pod.uid, (pod, pod.created))
        history = self._outcomes.undefer(pod.uid) or History(enqueued=since, since=since)
        self._queues.add(pod, since, held=True)
        self._outcomes.forget_parking(pod.uid)
        history = replace(history, attempts=history.attempts + 1)
        return Attempt(pod, history, PodTrace(self._services.tracing, pod), time.time())

    def _fail_unexpectedly(self, attempt: Attempt, error: BaseException) -> None:
        _log.error("Scheduling %s failed.", attempt.pod.key, exc_info=error)
        try:
            self._outcomes.failed(attempt, f"internal error: {describe(error)}")
        except Exception:  # the room is released and the pod queued before anything is reported
            _log.exception("Reporting that failed too.")

    def _act_on(self, attempt: Attempt, decision: Decision, *, wait: bool) -> bool:
        """True if the pod now has an intent."""
        self._metrics.algorithm_seconds.observe(time.time() - attempt.started)
        if isinstance(decision, Placed):
            record = self._outcomes.placed(attempt, decision)
            outside_the_batch_limit = decision.group or self._is_delegated(attempt.pod)
            if wait or (outside_the_batch_limit and not self._may_bind(attempt.pod)):
                self._outcomes.waits.begin(attempt, decision, record)
                return False
            self._open(attempt, decision)
            return True
        if isinstance(decision, Unschedulable):
            self._outcomes.unschedulable(attempt, decision)
        elif isinstance(decision, Failed) and decision.overran:
            self._outcomes.set_aside(attempt, decision.message)
        elif isinstance(decision, Failed):
            self._outcomes.failed(attempt, decision.message)
        else:
            self._queues.drop(attempt.pod.uid)
            self._cache.track(attempt.pod)  # which files it as gated
        return False

    async def _commit_claims(self) -> None:
        if self._outcomes.claims.open_due():
            await self._commit()
            self._outcomes.claims.send_committed()

    async def _commit_and_bind(self, placed: list[Attempt]) -> None:
        self._outcomes.claims.open_due()
        with self._stage("commit") as span:
            span.set_attribute("berth.open_intents", len(self._log.open))
            await self._commit()
        self._outcomes.claims.send_committed()
        now, epoch, binds = time.time(), self._log.epoch, []
        for attempt in placed:
            attempt.trace.span("commit", attempt.decided, now)
            intent = self._log.open[attempt.pod.uid]
            delegated = intent.uid in self._log.delegated
            binds.append(self._outcomes.binder.bind(intent, attempt, epoch, delegated=delegated))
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
