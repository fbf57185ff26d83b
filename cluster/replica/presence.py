"""This replica in Redis: it checks the server, claims it for its cluster, and announces itself."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import msgspec
import redis

from cluster.coordination.election import replica_of
from cluster.coordination.view import RedisView, ReplicaEntry, differences
from cluster.leader.services import Services
from cluster.observe.health import Health
from cluster.replica import preflight
from workers.redis import members
from workers.redis import server as redis_server

_log = logging.getLogger("berth")

# The claim lapses, so a rebuilt cluster gets its Redis back, and a rollback leaves nothing behind.
_CLAIM_LAPSE_MS = 10_000
# KEYS: the claim. ARGV: a cluster's id, the lapse. Returns another cluster's id and deadline.
_CLAIM = """#!lua flags=allow-oom
local owner = redis.call('GET', KEYS[1])
if owner and owner ~= ARGV[1] then return {owner, redis.call('PEXPIRETIME', KEYS[1])} end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
"""


class Presence:
    def __init__(
        self,
        services: Services,
        health: Health,
        entry: Callable[[], ReplicaEntry],
        others_failing: Callable[[], bool],
    ) -> None:
        """`others_failing` says whether the lock or the queues are having trouble with Redis."""
        self.others: list[ReplicaEntry] = []
        self.lock_holder: str | None = None
        self.listed = False  # its latest announcement went through
        self.warnings: list[str] = []
        self._services = services
        self._health = health
        self._entry = entry
        self._others_failing = others_failing
        self._view = RedisView(services.redis, services.keys)
        self._announce = services.redis.register_script(members.ANNOUNCE)
        self._claim = services.redis.register_script(_CLAIM)
        self._news = asyncio.Event()
        self._checked = self._has_claimed = False
        self._rival_deadline: int | None = None
        self._differences: list[str] = []
        self._copied_epoch = 0
        health.redis_veto = "it has not yet claimed Redis for this cluster"

    @property
    def leader(self) -> ReplicaEntry | None:
        """The lock's holder, if that is another replica and it announces itself."""
        return next((other for other in self.others if other.id == self.lock_holder), None)

    def announce_now(self) -> None:
        self._news.set()

    async def run(self, on_update: Callable[[], None]) -> None:
        while True:
            self._news.clear()
            try:
                await self._exchange()
            except redis.RedisError as error:
                self.others, self.lock_holder = [], None
                self.listed = self._checked = False
                self._copied_epoch = 0
                self._services.redis_outage.failed(error)
                await self._drop_idle_connections()
            on_update()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(members.ANNOUNCE_EVERY / 2):
                    await self._news.wait()

    async def withdraw(self) -> None:
        services = self._services
        if self.listed:
            with contextlib.suppress(redis.RedisError, TimeoutError):
                async with asyncio.timeout(0.5):
                    await services.redis.hdel(services.keys.replicas, services.settings.id)

    async def _drop_idle_connections(self) -> None:
        """If they lead to a machine that is gone, each would cost somebody a timeout."""
        with contextlib.suppress(redis.RedisError, OSError):
            await self._services.redis.connection_pool.disconnect(inuse_connections=False)

    async def _exchange(self) -> None:
        services = self._services
        if not self._checked:
            await self._check_server()
        self.listed = await self._claim_for_cluster()
        if not self.listed:
            self.others, self.lock_holder = [], None
            return
        entry = self._entry()
        await self._announce(
            [services.keys.replicas], [entry.id, msgspec.json.encode(entry), members.LAPSE_MS]
        )
        others = [other for other in await self._view.replicas() if other.id != entry.id]
        token = await self._view.token()
        self.others, self.lock_holder = others, replica_of(token) if token else None
        self._log_differences(entry)
        if refusal := await self._view.write_refusal():
            services.redis_outage.failed(refusal)
            return
        if entry.epoch > self._copied_epoch:  # this Redis may have missed the term's claim
            await services.redis.zadd(services.keys.epoch, {"latest": entry.epoch}, gt=True)
            self._copied_epoch = entry.epoch
        if not self._others_failing():
            services.redis_outage.recovered()

    async def _check_server(self) -> None:
        """At the start and after each outage, since another server may answer then."""
        try:
            warnings = await preflight.check_redis(self._services.redis)
        except redis_server.UnsupportedRedis as error:
            if self._has_claimed:
                raise redis.RedisError(error) from error
            address = self._services.settings.redis
            raise preflight.Refused(f"cannot use Redis at {address}: {error}") from error
        for warning in warnings:
            if warning not in self.warnings:
                _log.warning("%s.", warning)
        self.warnings, self._checked = warnings, True

    async def _claim_for_cluster(self) -> bool:
        """False if another cluster has the claim.

        A cluster is known by the UID of kube-system, which a restored etcd keeps.
        """
        services = self._services
        namespace = services.cache.engine.get("Namespace", "kube-system")
        if namespace is None:
            return True  # still listing, and the lock is vetoed until it knows
        rival = await self._claim([services.keys.cluster], [namespace.uid, _CLAIM_LAPSE_MS])
        if rival is None:
            self._has_claimed, self._rival_deadline = True, None
            self._health.redis_veto = ""
            return True
        cluster, deadline = rival
        problem = (
            f"another cluster, whose kube-system has the UID {cluster.decode(errors='replace')}, "
            f"uses Redis at {services.settings.redis} under the same scheduler name"
        )
        renewed = self._rival_deadline not in (None, deadline)
        if renewed and not self._has_claimed:
            raise preflight.Refused(f"{problem}; give each cluster its own Redis or database")
        self._rival_deadline = deadline
        self._health.redis_veto = problem
        services.redis_outage.failed(problem)
        return False

    def _log_differences(self, entry: ReplicaEntry) -> None:
        found = differences(entry, self.others)
        for difference in found:
            if difference not in self._differences:
                _log.warning("%s.", difference)
        self._differences = found
