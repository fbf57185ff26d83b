"""Measures how the API server treats this replica, and reconnects watches that look dead."""

import asyncio
import time
from collections.abc import Callable

from cluster.coordination.commit_log import CannotLead, Stored, Unconfirmed
from cluster.kube.client import ApiError, Object
from cluster.kube.lease import leases_path
from cluster.leader.services import Services
from cluster.leader.term import Term
from cluster.observe.health import Health

_CONFLICT = 409
_PROBES_PER_TTL = 6
_SLOW_PROBE = 0.25  # of a TTL
_RECONNECT_AT_LEAST_EVERY = 60.0


class ApiMonitor:
    def __init__(
        self,
        services: Services,
        health: Health,
        current_term: Callable[[], Term | None],
        resign: Callable[[str, str], None],
    ) -> None:
        self.stale_watches: dict[str, float] = {}  # seconds, by kind
        self.pod_watch_silent = False  # about a write that succeeded
        self.lease_holder: str | None = None  # None until the Lease has been read
        self.tries_writes = False  # set while the leader is in trouble
        self.lease_writable = False  # as the latest probe has shown
        self._services = services
        self._health = health
        self._current_term = current_term
        self._resign = resign
        self._asked_at: float | None = None
        self._failing_since: float | None = None
        self._reconnect_after = health.lock_ttl
        self._reconnected_at = 0.0

    def observe(self, now: float) -> None:
        """Called at each tick of the loop."""
        health, term = self._health, self._current_term()
        health.api_heard_at = self._services.client.heard_at
        health.writing_since = term.writing_since if term else None
        if self._failing_since or now - (self._asked_at or now) > _SLOW_PROBE * health.lock_ttl:
            health.probe_slow_at = now

        reflectors = self._services.cache.reflectors
        since = {kind: reflector.failing_since or now for kind, reflector in reflectors.items()}
        if silent_since := self._check_pod_watch(term, now):
            since["Pod"] = min(since["Pod"], silent_since)
        self.pod_watch_silent = silent_since is not None
        self.stale_watches = {kind: now - start for kind, start in since.items()}
        health.watch_stale_since = min(since.values()) if any(self.stale_watches.values()) else None

    def _check_pod_watch(self, term: Term | None, now: float) -> float | None:
        """Since when the watch has been silent about a write that succeeded, if that is long."""
        ttl, reflector = self._health.lock_ttl, self._services.cache.reflectors["Pod"]
        unseen = term.parts.binder.unseen if term else {}
        since = max(next(iter(unseen.values()), now), reflector.heard_at)
        if not unseen:
            self._reconnect_after = ttl
        if self._health.waited(since) <= ttl:
            return None
        # The waits double, or a watch that is only slow would never get to deliver.
        if now - max(since, self._reconnected_at) > self._reconnect_after:
            self._reconnect_after = min(2 * self._reconnect_after, _RECONNECT_AT_LEAST_EVERY)
            self._reconnected_at = now
            reflector.reconnect()
        return since

    async def run(self) -> None:
        """Reading the Lease shows that the API server answers, and that a leader still leads."""
        services, health = self._services, self._health
        while True:
            pause = health.lock_ttl / _PROBES_PER_TTL
            term = self._current_term()
            term = term if term and term.claimed else None
            self._asked_at = started = time.monotonic()
            writable = False
            try:
                stored = await (term.log.verify() if term else services.lease.read())
                if self.tries_writes:
                    await self._try_write(stored)
                    writable = True
            except (Unconfirmed, ApiError) as error:
                services.api_outage.failed(error)
                self._failing_since = self._failing_since or started
                pause = max(pause, error.retry_after)
            except CannotLead as error:
                self._failing_since = None
                if term:
                    self._resign(term.token, str(error))
                else:
                    health.bar("lease", str(error))
            else:
                self._succeeded(stored)
            self._asked_at, self.lease_writable = None, writable
            await asyncio.sleep(pause)

    async def _try_write(self, stored: Stored | None) -> None:
        client, settings = self._services.client, self._services.settings
        method, path = "POST", leases_path(settings.lease_namespace)
        lease: Object = {"metadata": {"name": settings.scheduler_name}}
        try:
            if stored:
                method, path = "PUT", f"{path}/{settings.scheduler_name}"
                lease = await client.request("GET", path, throttled=False)
            await self._services.writer.try_lease(method, path, lease)
        except ApiError as error:
            if error.status != _CONFLICT:  # which only shows that the leader has written since
                raise

    def _succeeded(self, stored: Stored | None) -> None:
        services, health = self._services, self._health
        health.lift("lease")
        self.lease_holder = stored.holder if stored else ""
        services.epoch = max(services.epoch, stored.log.epoch if stored else 0)
        cut_off = self._failing_since and time.monotonic() - self._failing_since
        if cut_off and cut_off > 2 * health.lock_ttl:
            for reflector in services.cache.reflectors.values():
                reflector.reconnect()  # whatever cut us off may have left them half-open
        self._failing_since = None
        if health.synced and not health.watch_stale_since and not health.writing_since:
            services.api_outage.recovered()
