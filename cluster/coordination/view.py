"""An installation as seen from Redis, for `berth status`, `berth explain` and the status page."""

import time
from typing import Any, Literal

import msgspec
import redis.asyncio

from cluster.coordination.election import replica_of
from cluster.coordination.queues import History, RecordedDecision, read_history, ticket_for, uid_of
from workers import registry
from workers.keys import Keys
from workers.model import Pod


class WorkerReport(msgspec.Struct, frozen=True):
    """The leader's verdict on one worker."""

    usable: bool = False
    reason: str = ""
    shards: int = 0
    synced: int = 0  # how many of its shards it has


class ReplicaEntry(registry.Member, frozen=True, kw_only=True):
    ready: bool = False
    reason: str = ""  # why it would not lead just now
    epoch: int = 0
    listen: str = ""
    ui: str = ""
    binds: int = 0
    jaeger_url: str = ""
    configuration: str = ""  # the text of its --config
    workers: dict[str, WorkerReport] = msgspec.field(default_factory=dict)


class QueuePosition(msgspec.Struct, frozen=True):
    queue: Literal["active", "backoff", "unschedulable", "inflight"]
    history: History
    ahead: int | None = None  # pods before it, in activeQ
    backoff_left: float = 0.0


class View:
    """Every method raises redis.RedisError when Redis does not answer."""

    def __init__(self, client: redis.asyncio.Redis, keys: Keys) -> None:
        self._redis = client
        self._keys = keys
        self._list = client.register_script(registry.LIST)

    async def token(self) -> str | None:
        token = await self._redis.get(self._keys.lock)
        return token.decode(errors="replace") if isinstance(token, bytes) else None

    async def replicas(self) -> list[ReplicaEntry]:
        return registry.decode(await self._list([self._keys.replicas]), ReplicaEntry)

    async def workers(self) -> list[registry.WorkerEntry]:
        return registry.decode(await self._list([self._keys.workers]), registry.WorkerEntry)

    async def leader(self) -> ReplicaEntry | None:
        token = await self.token()
        leader = replica_of(token) if token else None
        return next((entry for entry in await self.replicas() if entry.id == leader), None)

    async def status(self) -> dict[str, Any]:
        """What `berth status --json` prints."""
        token, replicas = await self.token(), await self.replicas()
        leader = replica_of(token) if token else None
        entry = next((replica for replica in replicas if replica.id == leader), None)
        reports = entry.workers if entry else {}
        unseen = WorkerReport(reason="the leader has not met it yet" if leader else "no leader")
        queues = ("active", "backoff", "unschedulable")
        return {
            "leader": leader,
            "epoch": max((replica.epoch for replica in replicas), default=0),
            "replicas": [
                {
                    "id": replica.id,
                    "role": "leader" if replica.id == leader else "standby",
                    "ready": replica.ready,
                    "reason": replica.reason,
                    "version": replica.version,
                    "listen": replica.listen,
                    "ui": replica.ui,
                }
                for replica in replicas
            ],
            "workers": [
                {"id": worker.id, "version": worker.version}
                | msgspec.structs.asdict(reports.get(worker.id, unseen))
                for worker in await self.workers()
            ],
            "queues": {name: await self._redis.zcard(getattr(self._keys, name)) for name in queues},
        }

    async def position(self, pod: Pod) -> QueuePosition | None:
        """Where a pending pod waits, or None if no leader has queued it."""
        keys = self._keys
        raw = await self._redis.hget(keys.pods, pod.uid)
        if not isinstance(raw, bytes):
            return None
        history = read_history(raw)
        for queue in ("unschedulable", "backoff", "active"):
            key = getattr(keys, queue)
            pattern = f"{ticket_for(pod).rsplit(':', 2)[0]}:*"
            async for ticket, due_ms in self._redis.zscan_iter(key, pattern, count=10_000):
                if uid_of(ticket.decode(errors="replace")) != pod.uid:
                    continue
                if queue == "active":
                    ahead = await self._redis.zrank(key, ticket)
                    return QueuePosition(queue, history, ahead if isinstance(ahead, int) else None)
                return QueuePosition(queue, history, None, max(0.0, due_ms / 1000 - time.time()))
        return QueuePosition("inflight", history)

    async def decision(self, uid: str) -> RecordedDecision | None:
        """The ranking recorded when the pod was placed, while it is still kept."""
        raw = await self._redis.hget(self._keys.decisions, uid)
        try:
            return msgspec.json.decode(raw, type=RecordedDecision) if raw else None
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
