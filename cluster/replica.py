"""One `berth run` process: it always watches, stands by, and leads when elected."""

import asyncio
import contextlib
import gc
import logging
import time
from collections.abc import Coroutine, Iterable
from typing import Any

import msgspec
import redis

from cluster import preflight
from cluster.coordination.commit_log import CannotLead, Unconfirmed
from cluster.coordination.election import Change
from cluster.coordination.elector import Elector
from cluster.coordination.view import ReplicaEntry, View
from cluster.health import Health
from cluster.kube.client import ApiError
from cluster.leader import gauges
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.term import Term
from cluster.observe.pod_trace import trace_id
from workers import __version__, registry
from workers.engine import Explanation
from workers.model import Pod
from workers.outage import describe

_log = logging.getLogger("berth")
_TICK_EVERY = 0.1
_STANDBY_APPLIES_EVERY = 0.02
_STANDBY_REHEARSES_EVERY = 0.5
_LOOK_FOR_KUBE_SCHEDULER_EVERY = 2.0


class Refused(Exception):
    """This replica must not start."""


class Replica:
    def __init__(self, services: Services, health: Health, listen: str, ui: str) -> None:
        self._services = services
        self._settings = settings = services.settings
        self._health = health
        self._addresses = {"listen": listen, "ui": ui}
        self._view = View(services.redis, services.keys)
        self._scope = Scope()
        self._term: Term | None = None
        self._role: asyncio.Task[None] | None = None
        self._elected: Change | None = None
        self._bars: dict[str, str] = {}
        self._news = asyncio.Event()
        self._watch_restarted_at = 0.0
        self._stale: dict[str, float] = {}
        self._loop = loop = asyncio.get_running_loop()

        def on_change(change: Change) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._change_role, change)

        self._elector = Elector(
            *(settings.redis, services.keys, settings.id, settings.lock_ttl),
            *(services.redis_outage, health.unfit, on_change),
        )

    async def run(self, stop: asyncio.Event) -> None:
        services = self._services
        work = [services.cache.run(), services.events.run(), self._play_roles()]
        work += [self._tick(), self._probe_api(), self._announce(), self._prepare()]
        if "default-scheduler" in self._settings.config.profiles and not self._settings.force:
            self._bar("kube-scheduler", "it has not yet checked that kube-scheduler is stopped")
            work.append(self._yield_to_kube_scheduler())
        for job in work:
            self._scope.create_task(job)
        self._elector.start()
        try:
            await self._scope.run(self._serve_until(stop))
        finally:
            self._elector.stop()
        with contextlib.suppress(redis.RedisError, TimeoutError):
            async with asyncio.timeout(0.5):
                await services.redis.hdel(services.keys.replicas, self._settings.id)

    async def _serve_until(self, stop: asyncio.Event) -> None:
        await stop.wait()
        self._elector.stop()  # first, so that a standby leads while we tidy up
        await asyncio.to_thread(self._elector.join, 1)
        await self._services.events.drain(1)

    def refresh_gauges(self) -> None:
        """For the probes' thread. If the loop is stuck, the last values are served."""

        async def refresh() -> None:
            gauges.refresh(self._services, self._term, self._stale)

        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(refresh(), self._loop).result(timeout=2)

    # What the status page reads.

    async def status(self) -> dict[str, Any]:
        try:
            status, leader = await self._view.status(), await self._view.leader()
            status |= {"binds": leader.binds if leader else 0, "redis_error": ""}
        except redis.RedisError as error:
            status = {"leader": None, "epoch": self._services.epoch, "replicas": [], "workers": []}
            status |= {"queues": dict.fromkeys(("active", "backoff", "unschedulable"), 0)}
            status |= {"binds": 0, "redis_error": describe(error)}
        return status | {"jaeger_url": self._settings.jaeger_url}

    def pending(self) -> Iterable[Pod]:
        cache = self._services.cache
        return [*(pod for pod, _ in cache.pending.values()), *cache.gated.values()]

    def explain(self, pod: Pod) -> Explanation:
        return self._services.cache.engine.explain(pod)

    def trace_id(self, uid: str) -> str:
        return trace_id(uid)

    # Roles.

    def _change_role(self, change: Change) -> None:
        if change.token:
            _log.info("Won the election: %s.", change.reason)
        else:
            _log.info("No longer leading: %s.", change.reason)
        self._elected = change
        self._news.set()
        if self._role:
            self._role.cancel()

    async def _play_roles(self) -> None:
        """One role at a time, since only one task may apply the watch's events."""
        while True:
            change, self._elected = self._elected, None
            role: Coroutine[None, None, None]
            role = self._lead(change.token, change) if change and change.token else self._stand_by()
            self._role = self._scope.create_task(role)
            await asyncio.wait([self._role])

    async def _stand_by(self) -> None:
        cache, rehearsed_at = self._services.cache, 0.0
        while True:
            await cache.apply()
            if cache.synced and time.monotonic() - rehearsed_at > _STANDBY_REHEARSES_EVERY:
                cache.rehearse()
                rehearsed_at = time.monotonic()
            if cache.synced and not self._health.synced:
                # The first list is most of the heap, and every full collection would walk it.
                gc.collect()
                gc.freeze()
                self._health.synced = True
                self._news.set()
                counts = (len(cache.engine.records(kind)) for kind in ("Node", "Pod"))
                _log.info("Standing by, with %d nodes and %d pods.", *counts)
            await asyncio.sleep(_STANDBY_APPLIES_EVERY)
            await cache.wait(1)

    async def _lead(self, token: str, won: Change) -> None:
        self._term = term = Term(self._services, token, won)
        self._services.metrics.terms.inc()
        try:
            await term.run()
        except CannotLead as reason:
            self._elector.resign(token, str(reason))
        except Exception:
            _log.exception("The term failed.")
            self._elector.resign(token, "an internal error")
        finally:
            self._term = None

    # Watching over itself.

    async def _prepare(self) -> None:
        await self._services.publisher.warm_up()
        while not self._health.synced:  # noqa: ASYNC110
            await asyncio.sleep(_TICK_EVERY)
        await preflight.check_version(self._services.client)

    async def _tick(self) -> None:
        health = self._health
        while True:
            now = time.monotonic()
            if self._elected is None:  # a role that will not end is as bad as a stalled loop
                health.ticked_at = now
            health.api_heard_at = self._services.client.heard_at
            health.writing_since = self._term.writing_since if self._term else None
            self._stale = self._stale_watches(now)
            health.watch_stale_for = max(self._stale.values())
            await asyncio.sleep(_TICK_EVERY)

    def _stale_watches(self, now: float) -> dict[str, float]:
        reflectors = self._services.cache.reflectors
        stale = {kind: now - (r.failing_since or now) for kind, r in reflectors.items()}
        # A pod watch that is silent about a write which succeeded has stalled.
        unseen = self._term.outcomes.binder.unseen if self._term else {}
        silence = now - max(next(iter(unseen.values()), now), reflectors["Pod"].heard_at)
        if silence > self._settings.lock_ttl:
            stale["Pod"] = max(stale["Pod"], silence)
            if now - self._watch_restarted_at > 2 * self._settings.lock_ttl:
                self._watch_restarted_at = now
                reflectors["Pod"].reconnect()
        return stale

    async def _probe_api(self) -> None:
        """Reading the Lease shows that the API server answers, and that a leader still leads."""
        services, health, read_at = self._services, self._health, time.monotonic()
        while True:
            term = self._term if self._term and self._term.claimed else None
            try:
                stored = await (term.log.verify() if term else services.lease.read())
            except Unconfirmed as error:
                services.api_outage.failed(error)
            except CannotLead as error:
                if term:
                    self._elector.resign(term.token, str(error))
                else:
                    self._bar("lease", str(error))
            else:
                self._bar("lease", "")
                services.epoch = max(services.epoch, stored.log.epoch if stored else 0)
                if time.monotonic() - read_at > 2 * health.lock_ttl:
                    for reflector in services.cache.reflectors.values():
                        reflector.reconnect()  # whatever cut us off may have left them half-open
                read_at = time.monotonic()
                if health.synced and not health.watch_stale_for and not health.writing_since:
                    services.api_outage.recovered()
            await asyncio.sleep(health.lock_ttl / 6)

    async def _yield_to_kube_scheduler(self) -> None:
        first = True
        while True:
            try:
                runs = await preflight.kube_scheduler_runs(self._services.client)
            except ApiError as error:
                self._services.api_outage.failed(error)
            else:
                if runs and first:
                    raise Refused(preflight.KUBE_SCHEDULER_RUNS)
                first = False
                self._bar("kube-scheduler", "kube-scheduler is renewing its Lease" if runs else "")
            await asyncio.sleep(_LOOK_FOR_KUBE_SCHEDULER_EVERY)

    def _bar(self, cause: str, reason: str) -> None:
        if reason and self._bars.get(cause) != reason:
            _log.warning("Will not lead while %s.", reason)
        self._bars[cause] = reason
        self._health.barred = next(filter(None, self._bars.values()), "")

    async def _announce(self) -> None:
        services, checked = self._services, False
        announce = services.redis.register_script(registry.ANNOUNCE)
        while True:
            self._news.clear()
            entry = msgspec.json.encode(self._entry())
            try:
                await announce(
                    [services.keys.replicas], [self._settings.id, entry, registry.LAPSE_MS]
                )
                others = [r for r in await self._view.replicas() if r.id != self._settings.id]
                if not checked:
                    await preflight.check_eviction(services.redis)
                checked = True
                services.redis_outage.recovered()
            except redis.RedisError as error:
                others, checked = [], False
                services.redis_outage.failed(error)
            self._health.note_fit(other.id for other in others if not other.reason)
            services.epoch = max([services.epoch, *(other.epoch for other in others)])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(registry.ANNOUNCE_EVERY / 2):
                    await self._news.wait()

    def _entry(self) -> ReplicaEntry:
        settings = self._settings
        return ReplicaEntry(
            id=settings.id,
            version=__version__,
            ready=self._health.synced,
            reason=self._health.doubt() or "",
            epoch=self._services.epoch,
            listen=self._addresses["listen"],
            ui=self._addresses["ui"],
            binds=self._services.binds,
            jaeger_url=settings.jaeger_url,
            configuration=settings.config_text,
            workers=self._term.fanout.reports() if self._term else {},
        )
