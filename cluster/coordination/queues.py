"""The store of the queues in Redis, which only the lock's holder can change.

Release 0.2 uses the same keys. It ignores lanes and stages, and gives a ticket to each member of a
gang that lacks one, so either release can take over from the other.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any, TypeVar

import msgspec
import redis.asyncio
from msgspec.structs import astuple

from cluster.queue.history import History
from cluster.queue.store import PROMOTED_AT_MOST, SHELVES, Reply, Request
from workers.engine import RankedNode
from workers.redis.keys import Keys

DECISIONS_KEPT = 20_000
DECISION_LIFE_SECONDS = 3600

_SCRIPT = files(__package__).joinpath("queues.lua").read_text()
_KEYS = ("lock", *SHELVES, "pods", "sequence", "decisions", "decision_times")
_KEY_NUMBERS = {name: number for number, name in enumerate(_KEYS, start=1)}
# A script blocks Redis, and with it the lock's renewal, so a long list of moves goes in parts.
_ARGUMENTS_IN_A_COMMAND = 2000
_ARGUMENTS_IN_A_SCRIPT = 10_000

H = TypeVar("H", bound=History)
Command = list[str | int]
"""A verb, the number of a key, and arguments."""


class LockLost(Exception):
    """Redis does not have this term's lock."""


class StoredPod(History, frozen=True, omit_defaults=True, gc=False):
    """A value of the hash `pods`. See `Standing`."""

    stage: str = ""
    lane: int = 0
    head: str = ""  # empty if it is the pod itself


class RecordedDecision(msgspec.Struct, frozen=True):
    node: str
    at: float
    epoch: int
    attempts: int
    feasible: int
    ranking: tuple[RankedNode, ...]
    waiting_for: str = ""  # what holds its bind back, if anything does
    waiting_since: float = 0.0  # wall-clock time, kept across attempts and leaders
    weights: Mapping[str, int] = {}  # of all that score, even if they had nothing to say
    unscored: str = ""  # why there is no ranking: "nominated", "gang", "held" or "lost"


def read_pod(raw: bytes) -> StoredPod:
    return _read(raw, StoredPod)


def _read(raw: bytes, kind: type[H]) -> H:
    try:
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return kind(enqueued=time.time(), since=time.time())


def _text(value: msgspec.Struct) -> str:
    return msgspec.json.encode(value).decode()


def _strings(raw: list[bytes]) -> list[str]:
    return [each.decode(errors="replace") for each in raw]


class RedisStore:
    """`MemoryStore`'s twin. Its methods raise redis.RedisError, or LockLost."""

    def __init__(
        self, client: redis.asyncio.Redis, keys: Keys, token: str, patience: float | None = None
    ) -> None:
        """`patience` bounds each script, however many Sentinels must be asked first."""
        self._patience = patience
        self._decisions: dict[str, RecordedDecision | None] = {}
        self._redis: Any = client  # its types allow for decoded replies, which are off
        self._keys = keys
        self._key_names = [getattr(keys, name) for name in _KEYS]
        self._token = token
        self._script = client.register_script(_SCRIPT)
        self._sequence: int | None = None

    @property
    def unsent(self) -> bool:
        return bool(self._decisions)

    def record(self, uid: str, decision: RecordedDecision | None) -> None:
        """With the next exchange, keep a decision for `berth explain`, or with None forget it."""
        self._decisions[uid] = decision
        if len(self._decisions) > 2 * DECISIONS_KEPT:  # Redis has been away for long
            self._decisions = dict(list(self._decisions.items())[-DECISIONS_KEPT:])

    async def reset(self) -> dict[str, History]:
        """Drop every ticket, and return the histories, by pod UID."""
        self._sequence = None
        await self._run([["UNLINK", _KEY_NUMBERS[shelf]] for shelf in SHELVES], Request(0))
        return {
            uid.decode(errors="replace"): _read(raw, History)
            async for uid, raw in self._redis.hscan_iter(self._keys.pods, count=5000)
        }

    async def exchange(self, request: Request) -> Reply:
        commands: list[Command] = []
        size, forgetful = 0, False
        for command in self._commands(request):
            if size + len(command) > _ARGUMENTS_IN_A_SCRIPT:
                forgetful |= (await self._run(commands, Request(request.now))).forgetful
                commands, size = [], 0
            commands.append(command)
            size += len(command)
        reply = await self._run(commands, request)
        return reply._replace(forgetful=True) if forgetful else reply

    def _commands(self, request: Request) -> Iterator[Command]:
        arguments: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for shelf, ticket in request.remove:
            arguments["SREM" if shelf == "inflight" else "ZREM", shelf].append(ticket)
        for shelf, ticket, score in request.add:
            if shelf == "inflight":
                arguments["SADD", shelf].append(ticket)
            else:
                arguments["ZADD", shelf] += (str(score), ticket)
        for uid, standing in request.pods.items():
            if standing:
                head = "" if standing.head == uid else standing.head
                fields: Any = (*astuple(standing.history), standing.stage, standing.lane, head)
                arguments["HSET", "pods"] += (uid, _text(StoredPod(*fields)))
            else:
                arguments["HDEL", "pods"].append(uid)
        decisions, self._decisions, now = self._decisions, {}, str(int(request.now * 1000))
        for uid, decision in decisions.items():
            if decision:
                arguments["HSET", "decisions"] += (uid, _text(decision))
                arguments["ZADD", "decision_times"] += (now, uid)
            else:
                arguments["HDEL", "decisions"].append(uid)
                arguments["ZREM", "decision_times"].append(uid)
        for (verb, key), values in arguments.items():
            for start in range(0, len(values), _ARGUMENTS_IN_A_COMMAND):
                yield [verb, _KEY_NUMBERS[key], *values[start : start + _ARGUMENTS_IN_A_COMMAND]]

    async def _run(self, commands: list[Command], request: Request) -> Reply:
        ask = {
            "now": math.ceil(request.now * 1000),
            "count": request.count,
            "idle": request.idle,
            "early_retry": request.early_retry,
            "lanes": [str(lane) for lane in request.lanes],
            "depth": request.depth,
            "promoted_at_most": PROMOTED_AT_MOST,
            "decisions_kept": DECISIONS_KEPT,
            "decision_life": DECISION_LIFE_SECONDS * 1000,
        }
        arguments: Any = [self._token, msgspec.json.encode(commands), msgspec.json.encode(ask)]
        try:
            async with asyncio.timeout(self._patience):
                reply = await self._script(keys=self._key_names, args=arguments)
        except TimeoutError:
            raise redis.TimeoutError(f"no answer within {self._patience:g} s") from None
        if not reply:
            raise LockLost("the lock is gone from Redis, or another replica has it")
        sequence, promoted, fronts, sizes, next_due = reply
        # A gap means that Redis failed over and forgot writes which it had acknowledged.
        forgetful = self._sequence is not None and sequence != self._sequence + 1
        self._sequence = sequence
        fronts = [_strings(front) for front in fronts]
        return Reply(_strings(promoted), fronts, sizes, float(next_due) / 1000, forgetful)
