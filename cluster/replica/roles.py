"""The replica itself: it starts the parts, and plays the role that the election gives it."""

import asyncio
import contextlib
import gc
import logging
import time
from collections.abc import Iterable
from itertools import islice
from typing import Any

import redis

from cluster.coordination.commit_log import CannotLead
from cluster.coordination.election import Change
from cluster.coordination.lease_election import DURATION
from cluster.coordination.notice import Notice, packed
from cluster.coordination.view import (
    QUEUES,
    RecentEviction,
    RedisView,
    ReplicaEntry,
    in_brief,
    led_by,
)
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.leader.term import Term
from cluster.observe.health import TICK_EVERY, Health
from cluster.observe.metrics import STALL_CAUSES
from cluster.replica import device_access, garbage, gauges, preflight
from cluster.replica.api_monitor import ApiMonitor
from cluster.replica.leadership import Leadership
from cluster.replica.presence import Presence
from cluster.replica.queue_metrics import QueueMetrics
from cluster.replica.scheduled_events import ScheduledEvents
from cluster.replica.stall import StallDetector
from workers import __version__
from workers.engine import Engine, HeldRoom
from workers.model import Pod, ServerVersion
from workers.model.claims import ResourceClaim
from workers.runtime.outage import describe

_log = logging.getLogger("berth")
_STANDBY_APPLIES_EVERY = 0.02
_STANDBY_REHEARSES_EVERY = 0.5
_PAGE_WAITS_FOR_REDIS = 1.0
_EVICTIONS_TOLD, _HOLDS_TOLD, _NODES_TOLD = 10, 16, 1_000


class Replica:
    def __init__(self, services: Services, health: Health, listen: str, ui: str) -> None:
        self._services = services
        self._settings = settings = services.settings
        self._health = health
        self._listen = listen
        self._ui = ui
        self._view = RedisView(services.redis, services.keys)
        self._scope = Scope()
        self._workers_seen = asyncio.Event()
        self._term: Term | None = None
        self._role: asyncio.Task[None] | None = None
        self._elected: Change | None = None
        self._loop = asyncio.get_running_loop()
        self._leadership = Leadership(services, health, self._scope, self._change_role)
        self._elector = self._leadership.elector
        self._api = ApiMonitor(services, health, lambda: self._term, self._leadership.resign)
        self._presence = Presence(services, health, self._entry, self._lock_or_queues_failing)
        self._stalls = StallDetector(
            services, health, self._presence, self._leadership, self._api, lambda: self._term
        )
        self._scheduled = ScheduledEvents(settings.id, services.events.scheduled)
        self._queue_metrics = QueueMetrics(services)
        services.cache.on_bound = self._scheduled.bound

    async def run(self, stop: asyncio.Event) -> None:
        """Raises preflight.Refused if this replica must not start."""
        services = self._services
        jobs = [
            services.cache.run(),
            services.events.run(),
            self._play_roles(),
            self._tick(),
            self._api.run(),
            self._presence.run(self._heard_from_others),
            self._stalls.run(),
            preflight.follow_version(services),
            self._prepare_for_workers(),
        ]
        if "default-scheduler" in self._settings.config.profiles and not self._settings.force:
            jobs.append(preflight.yield_to_kube_scheduler(services, self._health))
        if ResourceClaim.kind in services.cache.reflectors:
            jobs.append(device_access.check(services.client))
        for job in jobs:
            self._scope.create_task(job)
        self._elector.start()
        try:
            await self._scope.run(self._serve_until(stop))
        finally:
            self._elector.stop()
            await self._presence.withdraw()

    async def _serve_until(self, stop: asyncio.Event) -> None:
        await stop.wait()
        await self._leadership.stop()  # first, so that a standby leads while we tidy up
        self._scheduled.write_all()
        await self._services.events.drain(1)

    def refresh_gauges(self) -> None:
        """For the probes' thread. If the loop is stuck, all but the stall keep their values."""

        async def refresh() -> None:
            gauges.refresh(self._services, self._term, self._api.stale_watches)
            self._queue_metrics.refresh(leading=bool(self._term and self._term.claimed))

        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(refresh(), self._loop).result(timeout=2)
        stall = self._stalls.stall()
        for cause in STALL_CAUSES:
            seconds = stall.seconds if stall and stall.kind == cause else 0
            self._services.metrics.stall.labels(cause).set(seconds)

    # What the status page reads.

    async def status(self) -> dict[str, Any]:
        try:
            async with asyncio.timeout(_PAGE_WAITS_FOR_REDIS):
                status, leader = await self._view.status(), await self._view.leader()
            status |= {"binds": leader.binds if leader else 0, "redis_error": ""}
        except (redis.RedisError, TimeoutError) as error:
            status = {
                "leader": None,
                "epoch": self._services.epoch,
                "replicas": [],
                "workers": [],
                "queues": dict.fromkeys(QUEUES, 0),
                "stages": {},
                "warnings": self._warnings(),
                "binds": 0,
                "redis_error": self._services.redis_outage.cause or describe(error),
                "without_redis": "",
            }
        if not status["leader"] and (leader := self._leadership.leader):
            status = led_by(leader, status) | {"binds": leader.binds}
        if not self._presence.listed:  # so Redis has no word of what this replica sees
            stall = self._stalls.stall()
            status["stall"] = stall.as_json() if stall else None
        return {"stall": None} | status | {"jaeger_url": self._settings.jaeger_url}

    def pending(self) -> Iterable[Pod]:
        cache = self._services.cache
        return [*(pod for pod, _ in cache.pending.values()), *cache.gated.values()]

    @property
    def engine(self) -> Engine:
        return self._services.cache.engine

    @property
    def has_listed(self) -> bool:
        return self._services.cache.synced

    def leaders_holds(self) -> list[HeldRoom] | None:
        if self._term:
            return list(self.engine.census.unannounced())
        leader = self._presence.leader or self._leadership.leader
        return leader.held if leader else None

    def evictions(self) -> list[RecentEviction]:
        """A new leader repeats its predecessor's last."""
        told = (each for other in self._presence.others for each in other.evictions)
        distinct = {each.uid: each for each in (*told, *self._own_evictions())}
        return sorted(distinct.values(), key=lambda each: -each.at)[:_EVICTIONS_TOLD]

    def _own_evictions(self) -> list[RecentEviction]:
        latest = islice(reversed(self._services.recent_evictions), _EVICTIONS_TOLD)
        return [RecentEviction(e.at, e.uid, e.key, e.node, e.cause, e.why()) for e in latest]

    # Roles.

    def _change_role(self, change: Change) -> None:
        if change.token:
            _log.info("Won the election: %s.", change.reason)
        else:
            _log.info("No longer leading: %s.", change.reason)
        self._elected = change
        self._presence.announce_now()
        if self._role:
            self._role.cancel()

    async def _play_roles(self) -> None:
        """One role at a time, since only one task may apply the watch's events."""
        while True:
            change, self._elected = self._elected, None
            if change and change.token:
                self._role = self._scope.create_task(self._lead(change.token, change))
            else:
                self._role = self._scope.create_task(self._stand_by())
            await asyncio.wait([self._role])

    async def _stand_by(self) -> None:
        cache, rehearsed_at = self._services.cache, 0.0
        while True:
            cache.engine.set_time(time.time())
            await cache.apply()
            if cache.synced and time.monotonic() - rehearsed_at > _STANDBY_REHEARSES_EVERY:
                cache.rehearse()
                rehearsed_at = time.monotonic()
            if (
                not self._health.synced
                and cache.synced
                and cache.engine.records(ServerVersion.kind)
            ):
                self._become_ready()
            await asyncio.sleep(_STANDBY_APPLIES_EVERY)
            await cache.wait(timeout=1)

    async def _prepare_for_workers(self) -> None:
        """So that a takeover does not have to."""
        await self._workers_seen.wait()
        await self._services.publisher.warm_up()

    def _become_ready(self) -> None:
        # The first list is most of the heap, and every full collection would walk it.
        gc.collect()
        gc.freeze()
        self._scope.create_task(garbage.keep_collecting())
        self._health.synced = True
        self._presence.announce_now()
        records = self._services.cache.engine.records
        nodes, pods = len(records("Node")), len(records("Pod"))
        _log.info("Standing by, with %d nodes and %d pods.", nodes, pods)

    async def _lead(self, token: str, won: Change) -> None:
        self._term = term = Term(self._services, token, won)
        self._stalls.term_began(term)
        self._update_notice()
        meter = self._scope.create_task(self._queue_metrics.meter(won.vacant_for))
        try:
            await term.run()
        except CannotLead as reason:
            self._leadership.resign(token, str(reason))
        except Exception:
            _log.exception("The term failed.")
            self._leadership.resign(token, "an internal error")
        finally:
            meter.cancel()
            self._term = None

    # Watching over itself.

    async def _tick(self) -> None:
        health = self._health
        while True:
            now = time.monotonic()
            self._api.observe(now)
            if self._elected is None:  # a role that will not end is as bad as a stalled loop
                health.tick(now)
            self._leadership.step(self._stalls.wait.seconds if self._stalls.wait else 0)
            if self._term:
                self._update_notice()
            await asyncio.sleep(TICK_EVERY)

    def _update_notice(self) -> None:
        entry = self._entry()
        self._services.lease.notice = Notice(
            duration=DURATION * self._settings.lock_ttl,
            without_redis=entry.without_redis,
            default_profile=not entry.configuration,
            configuration=packed(entry.configuration),
            replica=in_brief(entry),
        )

    def _lock_or_queues_failing(self) -> bool:
        return bool(self._elector.failure or (self._term and self._term.parts.stores.without_redis))

    def _heard_from_others(self) -> None:
        self._compare_with_others()
        if self._health.synced and any(other.workers for other in self._presence.others):
            self._workers_seen.set()
        leader = self._leadership.leader
        if not self._presence.listed and leader and leader.id != self._settings.id:
            self._scheduled.leave_to(leader)
        else:
            self._scheduled.update(self._presence.others, self._presence.lock_holder)

    def _compare_with_others(self) -> None:
        """A standby counts as a better leader only if it does better at what troubles this one."""
        services, others, leader = self._services, self._presence.others, self._presence.leader
        services.epoch = max([services.epoch, *(other.epoch for other in others)])
        fit = [other for other in others if not other.reason]
        if self._api.pod_watch_silent:
            fit = [other for other in fit if other.watermark > services.cache.watermark]
        if self._health.waited(self._health.writing_since) > self._settings.lock_ttl:
            fit = [other for other in fit if other.lease_writable]
        self._health.note_fit(other.id for other in fit)
        self._api.tries_writes = bool(leader and leader.reason)

    def _warnings(self) -> list[str]:
        found = [*self._presence.warnings, self._elector.warning]
        if self._term:
            found += self._term.fanout.warnings()
            if unfenced := self._term.fencer.count_unfenced():
                found.append(f"Pods that the leader cannot fence: {unfenced}; its log names them")
        return [warning for warning in found if warning]

    def _entry(self) -> ReplicaEntry:
        settings, cache = self._settings, self._services.cache
        held = islice(cache.engine.census.unannounced(), _HOLDS_TOLD)
        return ReplicaEntry(
            id=settings.id,
            version=__version__,
            ready=self._health.synced,
            reason=self._health.doubt() or "",
            epoch=self._services.epoch,
            listen=self._listen,
            ui=self._ui,
            binds=self._services.binds,
            jaeger_url=settings.jaeger_url,
            configuration=settings.config_text,
            workers=self._term.fanout.reports() if self._term else {},
            settings=settings.shared,
            watermark=cache.watermark,
            lease_writable=self._api.lease_writable,
            wait=self._stalls.wait,
            stalled=self._stalls.stall() is not None,
            warnings=self._warnings(),
            events=self._scheduled.progress(cache.listed_at, cache.position),
            stages={str(k): n for k, n in self._term.pods_in.items()} if self._term else {},
            without_redis=self._term.parts.stores.without_redis[:300] if self._term else "",
            held=[room.cut_to(_NODES_TOLD) for room in held] if self._term else None,
            evictions=self._own_evictions(),
        )
