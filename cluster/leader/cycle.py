"""The leader's loop: apply, pop, fan out, place, commit, bind."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import cast

import redis
from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.context import Context

from cluster.coordination.commit_log import CommitLog
from cluster.coordination.queues import History, Queues
from cluster.leader.attempt import Attempt
from cluster.leader.cache import intent_for
from cluster.leader.fanout import FanOut
from cluster.leader.outcomes import Outcomes
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.observe.pod_trace import PodTrace
from workers import __version__
from workers.engine import Decision, Placed, Unschedulable
from workers.framework.args import VolumeBindingArgs
from workers.outage import describe

_log = logging.getLogger("berth")
_tracer = trace.get_tracer("berth", __version__)

_PLACE_FOR_AT_MOST = 0.25  # the rest of a slow batch goes back, so that decisions stay fresh
_YIELD_EVERY = 0.005
_WINDOW_PATIENCE = 0.25
_SEND_MOVES_WITHIN = 0.1
_IDLE_EXCHANGE_EVERY = 1.0  # notices queues that were emptied behind our back
_TIDY_LOG_AFTER = 0.2
_WATCH_FAILING_AT_MOST = 5.0
_FIRST_BATCH = 4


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
        self._services = services
        self._cache = services.cache
        self._metrics = services.metrics
        self._log = log
        self._commit = commit
        self._queues = queues
        self._fanout = fanout
        self._outcomes = outcomes
        self._window = outcomes.window
        self._scope = scope
        self._exchanged_at = self._scheduled_at = 0.0
        self.decided_at = time.monotonic()
        # A term starts cold, with no synced worker and few connections. Its batches double from
        # a small one, so that the first bind does not wait for a full batch to be placed.
        self._batch_limit = min(_FIRST_BATCH, services.settings.batch_size)

    @property
    def waiting_on(self) -> str:
        if self._queues.failing_since:
            return "Redis, which holds the queues"
        if kind := self._failing_watch():
            return f"the watch of {kind} objects, which is failing"
        if self._log.full or self._window.free <= 0:
            return f"a full window of {len(self._log.open)} open binds"
        if self._window.deferred and (slow := self._window.slow_namespaces):
            return f"slow binds in namespace {slow[0]}"
        return ""

    async def run(self) -> None:
        while True:
            if not await self.once():
                await self._rest()

    async def once(self) -> trace.SpanContext | None:
        """One cycle. Returns its span's context, or None if there was nothing to do."""
        await self._cache.apply()
        self._outcomes.wake()
        started = time.time()
        popped = await self._next_pods()
        placed = self._finish_volume_waits()
        if not popped and not placed:
            return None
        attempts = [
            attempt for uid, history in popped if (attempt := self._begin(uid, history, started))
        ]
        self._batch_limit = min(2 * self._batch_limit, self._services.settings.batch_size)
        with self._cycle_span(placed + attempts, started) as span:
            with self._stage("pop", started):
                self._metrics.batch_size.observe(len(attempts))
            if attempts:
                placed += await self._decide(attempts)
            if placed:
                await self._commit_and_bind(placed)
        self._scheduled_at = time.monotonic()
        return span.get_span_context()

    async def reconcile(self) -> None:
        try:
            await self._queues.reconcile(self._cache.pending, held=self._outcomes)
        except redis.RedisError as error:
            await self._without_redis(error)

    def _room(self) -> int:
        """How many pods the next batch may have."""
        settings, now = self._services.settings, time.monotonic()
        if self._failing_watch():
            return 0
        free = self._window.free
        # Topping the window up as each bind lands would shrink batches to nothing.
        crowded = free * 2 < settings.max_intents and now - self._scheduled_at < _WINDOW_PATIENCE
        return 0 if crowded or self._log.full else max(0, min(free, self._batch_limit))

    def _failing_watch(self) -> str:
        now = time.monotonic()
        for kind, reflector in self._cache.reflectors.items():
            if now - (reflector.failing_since or now) > _WATCH_FAILING_AT_MOST:
                return kind
        return ""

    def _exchange_in(self) -> float:
        patience = _SEND_MOVES_WITHIN if self._queues.unsent else _IDLE_EXCHANGE_EVERY
        due = self._exchanged_at + patience - time.monotonic()
        return min(due, self._queues.ready_in()) if self._room() else due

    async def _next_pods(self) -> list[tuple[str, History]]:
        """The queue's next pods, and deferred ones whose turn has come. Neither starves."""
        resumed: list[tuple[str, History]] = []
        if self._window.deferred and not self._queues.suspect:
            room = self._room()
            resumed = self._window.resume(room if self._queues.ready_in() else (room + 1) // 2)
        popped = await self._pop(leaving_room_for=len(resumed))
        return [entry for entry in popped if not self._defer(*entry)] + resumed

    def _defer(self, uid: str, history: History) -> bool:
        pending = self._cache.pending.get(uid)
        return pending is not None and self._window.defer(pending[0], history)

    async def _pop(self, leaving_room_for: int) -> list[tuple[str, History]]:
        if self._queues.suspect:
            await self.reconcile()
        if self._queues.suspect or self._exchange_in() > 0:
            return []
        self._exchanged_at = time.monotonic()
        try:
            return await self._queues.pop(max(0, self._room() - leaving_room_for))
        except redis.RedisError as error:
            await self._without_redis(error)
            return []

    async def _without_redis(self, error: redis.RedisError) -> None:
        self._services.redis_outage.failed(error)
        await asyncio.sleep(0.1)

    async def _rest(self) -> None:
        timeout = min(self._exchange_in(), _WINDOW_PATIENCE)
        if self._room():
            timeout = min(timeout, self._outcomes.volumes.check_in())
        if self._log.outdated and time.monotonic() - self._scheduled_at > _TIDY_LOG_AFTER:
            await self._commit()
        else:
            await self._cache.wait(timeout)

    def _begin(self, uid: str, history: History, now: float) -> Attempt | None:
        if uid not in self._cache.pending or uid in self._outcomes:
            self._queues.suspect = True
            return None
        pod, _ = self._cache.pending[uid]
        history = replace(history, attempts=history.attempts + 1)
        attempt = Attempt(pod, history, PodTrace(self._services.tracing, pod), now)
        attempt.trace_wait(self._outcomes.popped(uid))
        return attempt

    def _finish_volume_waits(self) -> list[Attempt]:
        def may_bind_in(namespace: str) -> bool:
            return self._window.free_for(namespace) > 0

        placed = []
        for wait in self._outcomes.volumes.finished(may_bind_in) if self._room() else ():
            if wait.error:
                self._outcomes.failed(wait.attempt, wait.error)
                continue
            self._window.open(intent_for(wait.attempt.pod, wait.placed.node))
            placed.append(wait.attempt)
            if self._log.full:
                break
        return placed

    async def _decide(self, attempts: list[Attempt]) -> list[Attempt]:
        """Returns the attempts that now have an intent.

        A bug that one pod sets off must not end the term, or it would end every term.
        """
        engine = self._cache.engine
        try:
            with self._stage("fan_out") as span:
                batch = engine.plan([attempt.pod for attempt in attempts])
                span.set_attribute("berth.classes", len(batch.classes))
                answers = await self._fanout.evaluate(batch)
        except Exception as error:
            if len(attempts) == 1:
                self._fail_unexpectedly(attempts[0], error)
            else:
                _log.exception("Planning a batch failed. Smaller ones will show for which pod.")
                self._batch_limit = 1
                self._put_back(attempts)
            return []
        with self._stage("place"):
            return await self._place(attempts, engine.place(batch, answers))

    async def _place(self, attempts: list[Attempt], decisions: Iterator[Decision]) -> list[Attempt]:
        """`decisions` come in the order of `attempts`, each made as it is asked for."""
        placed, undecided = [], deque(attempts)
        started = yielded = time.monotonic()
        while undecided:
            attempt = undecided.popleft()
            try:
                if self._act_on(attempt, next(decisions)):
                    placed.append(attempt)
            except Exception as error:
                self._fail_unexpectedly(attempt, error)
                break  # the rest of the batch would count on the room that this pod had
            finally:
                self.decided_at = now = time.monotonic()
            if self._log.full or now - started > _PLACE_FOR_AT_MOST:
                break
            if now - yielded > _YIELD_EVERY:
                await asyncio.sleep(0)  # the last batch's binds are in flight
                yielded = time.monotonic()
        self._put_back(undecided)
        return placed

    def _put_back(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            self._queues.add(attempt.pod, attempt.history.enqueued)

    def _fail_unexpectedly(self, attempt: Attempt, error: Exception) -> None:
        _log.error("Scheduling %s failed.", attempt.pod.key, exc_info=error)
        try:
            self._outcomes.failed(attempt, f"internal error: {describe(error)}")
        except Exception:  # the room is released and the pod queued before anything is reported
            _log.exception("Reporting that failed too.")

    def _act_on(self, attempt: Attempt, decision: Decision) -> bool:
        self._metrics.algorithm_seconds.observe(time.time() - attempt.started)
        if isinstance(decision, Placed):
            self._outcomes.placed(attempt, decision)
            if not decision.waits_for_volumes:
                self._window.open(intent_for(attempt.pod, decision.node))
                return True
            profile = self._services.settings.config.profiles[attempt.pod.scheduler_name]
            args = cast("VolumeBindingArgs", profile.args_of("VolumeBinding"))
            self._outcomes.volumes.begin(attempt, decision, args.bind_timeout_seconds)
        elif isinstance(decision, Unschedulable):
            self._outcomes.unschedulable(attempt, decision)
        else:
            self._outcomes.failed(attempt, decision.message)
        return False

    async def _commit_and_bind(self, placed: list[Attempt]) -> None:
        with self._stage("commit") as span:
            span.set_attribute("berth.open_intents", len(self._log.open))
            await self._commit()
        now, epoch, binds = time.time(), self._log.epoch, []
        for attempt in placed:
            attempt.trace.span("commit", attempt.decided, now)
            binds.append(
                self._outcomes.binder.bind(self._log.open[attempt.pod.uid], attempt, epoch)
            )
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
