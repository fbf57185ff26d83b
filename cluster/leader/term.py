"""One term of leadership, from the takeover until its task is cancelled."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterator, Mapping

import redis
from opentelemetry import trace

from cluster.coordination.commit_log import CommitLog, Unconfirmed
from cluster.coordination.election import Change
from cluster.coordination.lease_election import RENEW_EVERY
from cluster.leader.binding.fencer import PodFencer
from cluster.leader.cycle.loop import Cycle
from cluster.leader.cycle.parts import Parts
from cluster.leader.fanout.fan_out import FanOut
from cluster.leader.reporting.statuses import Statuses
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.queue.stages import Stage
from workers import __version__

_log = logging.getLogger("berth")
_tracer = trace.get_tracer("berth", __version__)
_WAIT_FOR_REDIS = 0.5


@contextlib.asynccontextmanager
async def _if_redis_answers() -> AsyncIterator[None]:
    """For what a takeover can do without. `Presence` reports the outage."""
    with contextlib.suppress(redis.RedisError, TimeoutError):
        async with asyncio.timeout(_WAIT_FOR_REDIS):
            yield


class Term:
    def __init__(self, services: Services, token: str, won: Change) -> None:
        settings, config = services.settings, services.settings.config
        self.token = token
        self.claimed = False
        self.writing_since: float | None = None
        # Everything that the term starts runs in this scope, and so ends with it.
        self._scope = Scope()
        self.fencer = PodFencer(services, self._scope)
        self.log = CommitLog(
            services.lease,
            services.cache,
            self.fencer,
            token,
            asyncio.sleep,
            services.api_outage.failed,
            services.cache.claims,
        )
        self.fanout = FanOut(
            services.redis,
            services.publisher,
            services.keys,
            token,
            services.cache.engine,
            config,
            services.metrics,
            settings.worker_timeout,
        )
        self.parts = Parts(services, token, self.log, self.fencer, self._scope)
        self._cycle = Cycle(services, self.parts, self._commit, self.fanout, self._scope)
        self._services = services
        self._won = won
        self._caught_up = self._filed = False
        self._turn_to_write = asyncio.Lock()  # or a renewal would make a commit fail and repeat
        self._written_at = 0.0

    @property
    def decided_at(self) -> float:
        """The monotonic time of the last decision about a pod, or else of the term's start."""
        return self._cycle.decided_at

    @property
    def pods_in(self) -> Mapping[Stage, int]:
        """How many pending pods are in each stage. Until the queue is filled, all wait for that."""
        if self._filed:
            return self.parts.queue.units.pods_in
        cache = self._services.cache
        unfiled = {Stage.ACTIVE: len(cache.pending), Stage.GATED: len(cache.gated)}
        return dict.fromkeys(Stage, 0) | unfiled

    @property
    def waiting_on(self) -> str:
        """What keeps the term from deciding right now, in words that follow "waiting on"."""
        if not self.claimed:
            return "its claim of the Lease"
        if self.writing_since:
            return "a write of the Lease"
        if self._caught_up:
            return self.parts.intake.waiting_on
        if unfenced := self.fencer.count_suspects():
            return f"the fencing of {unfenced} pending {'pod' if unfenced == 1 else 'pods'}"
        return "its pod watch, to catch up with the last leader"

    async def run(self) -> None:
        cache = self._services.cache
        try:
            await self._scope.run(self._lead())
        finally:
            cache.on_pod = None
            self.parts.claims.step_down()
            self._services.events.forget_all()
            cache.engine.reset()
            await self.parts.extenders.close()

    async def _lead(self) -> None:
        await self._take_over()
        self.parts.binder.give_up_inherited()
        self._scope.create_task(self.fanout.run(self._services.holds_lock))
        self._scope.create_task(Statuses(self._services, self._scope).run())
        await self._cycle.run()

    async def _take_over(self) -> None:
        services, now = self._services, time.time_ns()
        vacant_since = now - int(self._won.vacant_for * 1e9)
        with _tracer.start_as_current_span("takeover", start_time=vacant_since) as span:
            reason = {"berth.reason": self._won.reason}
            _tracer.start_span("election", start_time=vacant_since, attributes=reason).end(now)
            # The queues go with the lock, so their reset need not wait for the Lease.
            resetting = self._scope.create_task(self.parts.stores.reset())
            with _tracer.start_as_current_span("claim"):
                await self._claim()
            self._scope.create_task(self._keep_renewing())
            if self.log.recovering:
                _log.info("The Lease is new or was lost, so every pending pod is fenced first.")
            with _tracer.start_as_current_span("catch-up"):
                await services.cache.apply()
                inherited = await self.log.catch_up()
            self._caught_up = True
            with _tracer.start_as_current_span("reconcile"):
                histories = await resetting
                self._cycle.changes.take_over(inherited, histories)
            _log.info(
                "Leading epoch %d, with %d inherited intents and %d pending pods.",
                self.log.epoch,
                len(inherited),
                len(services.cache.pending),
            )
            span.set_attributes({"berth.epoch": self.log.epoch, "berth.inherited": len(inherited)})
            span.set_attribute("berth.without_redis", bool(self.parts.stores.without_redis))
            with _tracer.start_as_current_span("first cycle") as first:
                if cycle := await self._cycle.first(histories):
                    first.add_link(cycle)
                    first.set_attribute("berth.cycle.trace_id", f"{cycle.trace_id:032x}")
        await self._cycle.file_the_rest(histories)
        self._filed = True

    async def _claim(self) -> None:
        """Redis has a copy of the epoch, so that it keeps rising if the Lease is lost."""
        services, copy, vacancy = self._services, None, self._won.vacancy
        has_redis = not self.parts.stores.without_redis
        if has_redis:
            async with _if_redis_answers():
                copy = await services.redis.zscore(services.keys.epoch, "latest")
        with self._writing():
            last_epoch = max(services.epoch, int(copy or 0))
            await self.log.claim(last_epoch, vacancy.resource_version if vacancy else None)
        self.claimed, services.epoch = True, self.log.epoch
        services.metrics.terms.inc()
        if has_redis:
            async with _if_redis_answers():
                await services.redis.zadd(services.keys.epoch, {"latest": self.log.epoch}, gt=True)

    async def _commit(self) -> None:
        with self._writing():
            async with self._turn_to_write:
                await self.log.commit()

    async def _keep_renewing(self) -> None:
        """Shows the replicas without Redis that this term lives. A commit does that too."""
        every = RENEW_EVERY * self._services.settings.lock_ttl
        while True:
            await asyncio.sleep(self._written_at + every - time.monotonic())
            try:
                async with self._turn_to_write:
                    if time.monotonic() - self._written_at >= every:
                        await self.log.renew()
                        self._written_at = time.monotonic()
            except Unconfirmed as error:
                self._services.api_outage.failed(error)
                await asyncio.sleep(max(every / 2, error.retry_after))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self.writing_since = time.monotonic()
        yield
        self.writing_since, self._written_at = None, time.monotonic()
