"""An installation as seen from Redis, for `berth status`, `berth explain` and the status page."""

import time
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
import redis.asyncio

from cluster.coordination.commit_log import Stored
from cluster.coordination.election import replica_of
from cluster.coordination.queues import RecordedDecision, StoredPod, read_pod
from cluster.queue.stages import Stage
from cluster.queue.store import uid_of
from workers.engine import HeldRoom
from workers.model import Pod
from workers.redis import members
from workers.redis import server as redis_server
from workers.redis.keys import Keys
from workers.runtime.outage import describe

QUEUES = ("active", "backoff", "unschedulable")
PROFILES = "scheduling profiles"
"""Among a replica's settings. Release 0.2 would compare "profiles" with its own fingerprint."""
_BRIEF = 300  # characters
_BRIEF_HOLDS = 4_000  # bytes
_PER_REQUEST = 250  # few enough that reading a reply does not hold up a replica's event loop


class WorkerReport(msgspec.Struct, frozen=True):
    """The leader's verdict on one worker."""

    usable: bool = False
    reason: str = ""
    shards: int = 0
    synced: int = 0  # how many of its shards it has


class Stall(msgspec.Struct, frozen=True):
    """Pods wait, and nothing is being decided."""

    kind: str  # the `cause` label of berth_stall_seconds
    cause: str  # in words
    seconds: float

    def as_json(self) -> dict[str, Any]:
        return {"cause": self.cause, "seconds": round(self.seconds, 1)}


class EventProgress(msgspec.Struct, frozen=True):
    """The Scheduled events are done with for the binds between two versions of the pods."""

    after: int
    through: int
    finished: int  # how many this replica has written or given up


class RecentEviction(msgspec.Struct, frozen=True):
    at: float
    uid: str
    pod: str
    node: str
    cause: str
    why: str


class ReplicaEntry(members.Member, frozen=True, kw_only=True):
    ready: bool = False
    reason: str = ""  # why it would not lead just now
    epoch: int = 0
    listen: str = ""
    ui: str = ""
    binds: int = 0
    jaeger_url: str = ""
    configuration: str = ""  # the text of its --config
    workers: dict[str, WorkerReport] = msgspec.field(default_factory=dict)
    settings: dict[str, str] = msgspec.field(default_factory=dict)  # Settings.shared
    watermark: int = 0  # the highest resourceVersion of a pod that it has applied
    lease_writable: bool = True  # shown by a dry run, which it makes while the leader is in trouble
    wait: Stall | None = None
    stalled: bool = False  # the wait has outlasted its --stall-after
    warnings: list[str] = msgspec.field(default_factory=list)
    events: EventProgress = EventProgress(0, 0, 0)
    stages: dict[str, int] = msgspec.field(default_factory=dict)  # the leader's pods in each
    without_redis: str = ""  # why, if it leads without
    held: list[HeldRoom] | None = None  # the leader's holds that no pod's status shows
    evictions: list[RecentEviction] = msgspec.field(default_factory=list)


def in_brief(entry: ReplicaEntry) -> msgspec.Raw:
    """For the Lease, where room is scarce."""
    fields = ("id", "version", "ready", "epoch", "listen", "ui", "binds", "stalled", "stages")
    brief = {name: getattr(entry, name) for name in fields} | {
        "events": entry.events,
        "reason": entry.reason[:_BRIEF],
        "wait": entry.wait and msgspec.structs.replace(entry.wait, cause=entry.wait.cause[:_BRIEF]),
        "warnings": [warning[:_BRIEF] for warning in entry.warnings[:3]],
        "held": entry.held and _held_in_brief(entry.held),
    }
    return msgspec.Raw(msgspec.json.encode(brief))


def _held_in_brief(held: list[HeldRoom]) -> list[HeldRoom] | None:
    """With fewer and fewer of their nodes. None if even their names are too long."""
    shorter = ([room.cut_to(most) for room in held] for most in (64, 32, 8, 0))
    return next((each for each in shorter if len(msgspec.json.encode(each)) <= _BRIEF_HOLDS), None)


def leader_in(stored: Stored | None) -> ReplicaEntry | None:
    """The Lease's holder, as it describes itself there."""
    if not (stored and stored.notice):
        return None
    for entry in members.decode([bytes(stored.notice.replica)], ReplicaEntry):
        return msgspec.structs.replace(entry, without_redis=stored.notice.without_redis)
    return None


def led_by(leader: ReplicaEntry, status: dict[str, Any]) -> dict[str, Any]:
    """A status in which Redis shows no leader, completed with the one that the Lease shows."""
    others = [replica for replica in status["replicas"] if replica["id"] != leader.id]
    warnings = [*_alone(leader), *status["warnings"], *leader.warnings]
    return status | {
        "leader": leader.id,
        "epoch": max(leader.epoch, status["epoch"] or 0),
        "replicas": [_row(leader, "leader"), *others],
        "queues": {name: leader.stages.get(name, 0) for name in QUEUES},
        "stages": leader.stages,
        "stall": _stall(leader, [leader]),
        "warnings": list(dict.fromkeys(warnings)),
        "without_redis": leader.without_redis,
    }


def _alone(leader: ReplicaEntry | None) -> list[str]:
    if leader and leader.without_redis:
        return [f"{leader.id} leads without Redis, which is slower: {leader.without_redis}"]
    return []


def _row(replica: ReplicaEntry, role: str) -> dict[str, Any]:
    fields = ("ready", "reason", "version", "listen", "ui")
    return {"id": replica.id, "role": role} | {name: getattr(replica, name) for name in fields}


def differences(replica: ReplicaEntry, others: Iterable[ReplicaEntry]) -> list[str]:
    """A sentence for each of the others that is configured otherwise."""
    found = []
    for other in others:
        ours, theirs = replica.settings, other.settings
        if replica.version != other.version:  # a fingerprint covers its version's defaults too
            ours = ours | {PROFILES: replica.configuration}
            theirs = theirs | {PROFILES: other.configuration}
        if names := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
            found.append(f"Replicas {replica.id} and {other.id} differ in {', '.join(names)}")
    return found


class QueuePosition(msgspec.Struct, frozen=True):
    queue: Literal["active", "backoff", "unschedulable", "inflight"]
    stage: str
    history: StoredPod
    ahead: int | None = None  # units before it, in its lane of activeQ
    backoff_left: float = 0.0


class RedisView:
    """Every method raises redis.RedisError when Redis does not answer."""

    def __init__(self, client: redis.asyncio.Redis, keys: Keys) -> None:
        self._redis = client
        self._keys = keys
        self._list = client.register_script(members.LIST)
        self._try_write = client.register_script(redis_server.TRY_WRITE)

    async def token(self) -> str | None:
        token = await self._redis.get(self._keys.lock)
        return token.decode(errors="replace") if isinstance(token, bytes) else None

    async def replicas(self) -> list[ReplicaEntry]:
        return members.decode(await self._list([self._keys.replicas]), ReplicaEntry)

    async def workers(self) -> list[members.WorkerEntry]:
        return members.decode(await self._list([self._keys.workers]), members.WorkerEntry)

    async def leader(self) -> ReplicaEntry | None:
        token = await self.token()
        leader = replica_of(token) if token else None
        return next((entry for entry in await self.replicas() if entry.id == leader), None)

    async def write_refusal(self) -> redis.ResponseError | None:
        """What Redis would answer to a write, if it would refuse one."""
        try:
            await self._try_write()
        except redis.ResponseError as refusal:
            return refusal
        return None

    async def status(self) -> dict[str, Any]:
        """What `berth status --json` prints."""
        token, replicas = await self.token(), await self.replicas()
        leader = replica_of(token) if token else None
        entry = next((replica for replica in replicas if replica.id == leader), None)
        reports = entry.workers if entry else {}
        unseen = WorkerReport(reason="the leader has not met it yet" if leader else "no leader")
        stages = entry.stages if entry else {}
        # Without a leader's word, the tickets are counted, of which a gang has only one.
        queues = {
            name: stages[name]
            if name in stages
            else await self._redis.zcard(getattr(self._keys, name))
            for name in QUEUES
        }
        return {
            "leader": leader,
            "epoch": max((replica.epoch for replica in replicas), default=0),
            "replicas": [
                _row(replica, "leader" if replica.id == leader else "standby")
                for replica in replicas
            ],
            "workers": [
                {"id": worker.id, "version": worker.version}
                | msgspec.structs.asdict(reports.get(worker.id, unseen))
                for worker in await self.workers()
            ],
            "queues": queues,
            "stages": stages,
            "stall": _stall(entry, replicas),
            "warnings": await self._warnings(entry, replicas),
            "without_redis": entry.without_redis if entry else "",
        }

    async def _warnings(
        self, leader: ReplicaEntry | None, replicas: list[ReplicaEntry]
    ) -> list[str]:
        refusal = await self.write_refusal()
        found = _alone(leader)
        found += [f"Writes to Redis fail: {describe(refusal)}"] if refusal else []
        found += [warning for replica in replicas for warning in replica.warnings]
        if replicas:
            found += differences(leader or replicas[0], replicas)
        return list(dict.fromkeys(found))

    async def position(self, pod: Pod) -> QueuePosition | None:
        """Where a pending pod waits, or None if no leader has queued it."""
        keys = self._keys
        raw = await self._redis.hget(keys.pods, pod.uid)
        if not isinstance(raw, bytes):
            return None
        stored = read_pod(raw)
        head = stored.head or pod.uid
        for queue in ("unschedulable", "backoff", "active"):
            key = getattr(keys, queue)
            async for ticket, score in self._redis.zscan_iter(key, f"*:{head}", count=10_000):
                if uid_of(ticket.decode(errors="replace")) != head:
                    continue
                if queue != "active":
                    left = max(0.0, score / 1000 - time.time())
                    return QueuePosition(queue, queue, stored, None, left)
                rank = await self._redis.zrank(key, ticket)
                in_other_lanes = await self._redis.zcount(key, "-inf", f"({score:.0f}")
                ahead = max(0, rank - in_other_lanes) if isinstance(rank, int) else None
                return QueuePosition(queue, queue, stored, ahead)
        return QueuePosition("inflight", stored.stage, stored)

    async def holding_room(self) -> dict[str, RecordedDecision]:
        """By UID, the placements of the pods that are Reserved or Binding."""
        tickets = self._redis.sscan_iter(self._keys.inflight, count=_PER_REQUEST)
        uids = [uid_of(ticket.decode(errors="replace")) async for ticket in tickets]
        held: dict[str, RecordedDecision] = {}
        for start in range(0, len(uids), _PER_REQUEST):
            some = uids[start : start + _PER_REQUEST]
            pods: Any = await self._redis.hmget(self._keys.pods, some)
            decisions: Any = await self._redis.hmget(self._keys.decisions, some)
            for uid, pod, raw in zip(some, pods, decisions, strict=True):
                holds = pod and read_pod(pod).stage in (Stage.RESERVED, Stage.BINDING)
                if holds and (decision := _read_decision(raw)):
                    held[uid] = decision
        return held

    async def decision(self, uid: str) -> RecordedDecision | None:
        """The ranking recorded when the pod was placed, while it is still kept."""
        return _read_decision(await self._redis.hget(self._keys.decisions, uid))


def _read_decision(raw: bytes | str | None) -> RecordedDecision | None:
    try:
        return msgspec.json.decode(raw, type=RecordedDecision) if raw else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _stall(leader: ReplicaEntry | None, replicas: list[ReplicaEntry]) -> dict[str, Any] | None:
    if not replicas:
        # Nobody is there to tell whether pods wait, or since when.
        return {"cause": "no replica is running, or none can announce itself", "seconds": None}
    stalls = [r.wait for r in ([leader] if leader else replicas) if r.stalled and r.wait]
    return max(stalls, key=lambda stall: stall.seconds).as_json() if stalls else None
