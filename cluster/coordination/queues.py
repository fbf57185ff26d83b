"""activeQ, backoffQ and unschedulableQ, kept in Redis and moved only by the lock's holder.

Moves collect here and travel with the next pop, so a cycle costs one round trip. The queues are
never the truth: when they may have lost something, they are reconciled with the pending pods.
"""

import itertools
import time
from collections.abc import Callable, Container, Mapping
from importlib.resources import files
from typing import Any, Literal, NamedTuple

import msgspec
import redis.asyncio
from msgspec.structs import replace

from cluster.coordination.commit_log import CannotLead
from workers.engine import RankedNode
from workers.framework.groups import Rank
from workers.model import Pod
from workers.redis.keys import Keys

DECISIONS_KEPT = 20_000
DECISION_LIFE_SECONDS = 3600

_SCRIPT = files(__package__).joinpath("queues.lua").read_text()
_CHUNK = 1000  # a script blocks Redis, and with it the lock's renewal
_PAGE = 10_000


class History(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a pod has been through. It outlives the leader that wrote it."""

    enqueued: float  # this and `since` are wall-clock times, for traces and people only
    since: float
    attempts: int = 0
    rejections: int = 0
    errors: int = 0  # in a row
    backoff: float = 0.0
    parked: bool = False
    overran: bool = False  # its last attempt used up its time
    waiting_since: float = 0.0  # when it first had a node and had to wait for its bind
    timed_from: float = 0.0  # when the wait began that a PreBind plugin's timeout applies to


class RecordedDecision(msgspec.Struct, frozen=True):
    node: str
    at: float
    epoch: int
    attempts: int
    feasible: int
    ranking: tuple[RankedNode, ...]
    waiting_for: str = ""  # what holds its bind back, if anything does
    waiting_since: float = 0.0  # wall-clock time, kept across attempts and leaders


class Depths(NamedTuple):
    active: int = 0
    backoff: int = 0
    unschedulable: int = 0
    inflight: int = 0


class _Move(NamedTuple):
    verb: Literal["add", "hold", "wait", "retry", "fail", "park", "wake", "drop"]
    ticket: str
    delay_ms: int = 0
    history: str = ""


def ticket_for(pod: Pod, group: Rank | None = None) -> str:
    """Sorts by priority, then creation time, then arrival, since creation times are in seconds.

    The members of a group have its priority and creation time, and its name for their arrival.
    """
    priority, created, arrival = pod.priority, pod.created, f"{pod.resource_version:016x}"
    if group:
        priority, created = group.priority, 0 if group.urgent else max(1, group.created)
        arrival = "0" + group.name.encode().hex()
    rank = min(max(2**31 - 1 - priority, 0), 2**32 - 1)
    return f"{rank:08x}:{max(0, int(created)):09x}:{arrival}:{pod.uid}"


def uid_of(ticket: str) -> str:
    return ticket.rpartition(":")[2]


def backoff_seconds(failures: int, initial: float, cap: float) -> float:
    return min(initial * 2.0 ** min(failures - 1, 62), cap)


def read_history(raw: bytes) -> History:
    try:
        return msgspec.json.decode(raw, type=History)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return History(enqueued=time.time(), since=time.time())


def _text(value: msgspec.Struct) -> str:
    return msgspec.json.encode(value).decode()


class Queues:
    def __init__(
        self,
        client: redis.asyncio.Redis,
        keys: Keys,
        token: str,
        *,
        initial_backoff: float = 1.0,
        max_backoff: float = 120.0,
        early_retry: bool = True,
        rank: Callable[[Pod], Rank | None] = lambda pod: None,
    ) -> None:
        self.depths = Depths()
        self.suspect = True  # Redis may differ from what was sent to it
        self.failing_since: float | None = None  # monotonic; until an exchange succeeds again
        self._redis: Any = client  # its types allow for decoded replies, which are off
        self._keys = keys
        self._token = token
        self._backoff = (initial_backoff, max_backoff)
        self._early_retry = early_retry
        self._rank = rank
        self._script = client.register_script(_SCRIPT)
        self._tickets: dict[str, str] = {}
        self._moves: dict[str, _Move] = {}  # the latest for each ticket
        self._decisions: dict[str, str] = {}
        self._sequence: int | None = None
        self._ready_at = 0.0

    def __contains__(self, uid: str) -> bool:
        return uid in self._tickets

    @property
    def unsent(self) -> bool:
        return bool(self._moves or self._decisions)

    def ready_in(self) -> float:
        """Seconds until a pop could find a pod."""
        return max(0.0, self._ready_at - time.monotonic())

    def add(self, pod: Pod, seen_at: float, *, held: bool = False) -> None:
        if (ticket := self._tickets.get(pod.uid)) is None:
            ticket = self._tickets[pod.uid] = ticket_for(pod, self._rank(pod))
        history = _text(History(enqueued=seen_at, since=seen_at))
        self._move(_Move("hold" if held else "add", ticket, 0, history))

    def wait(self, uid: str, history: History) -> None:
        """The pod stays in flight for a while, so a successor must find its history up to date."""
        if ticket := self._tickets.get(uid):
            self._move(_Move("wait", ticket, 0, _text(history)))

    def drop(self, uid: str) -> None:
        if ticket := self._tickets.pop(uid, None):
            self._moves[ticket] = _Move("drop", ticket)

    def park(self, uid: str, history: History, *, urgent: bool = False) -> None:
        """No node fits. The pod waits for `wake`, and then for the rest of its backoff."""
        history = replace(
            history, rejections=history.rejections + 1, errors=0, waiting_since=0.0, timed_from=0.0
        )
        self._requeue("park", uid, history, 0 if urgent else history.rejections)

    def fail(self, uid: str, history: History) -> None:
        """The attempt ended in an error. The pod sits out its whole backoff."""
        history = replace(history, errors=history.errors + 1)
        self._requeue("fail", uid, history, history.errors)

    def retry(self, uid: str, history: History) -> None:
        """The pod changed under its bind, which is nobody's fault. An idle leader retries early."""
        self._requeue("retry", uid, replace(history, errors=0), max(history.attempts, 1))

    def wake(self, uid: str) -> None:
        if (ticket := self._tickets.get(uid)) is None:
            return
        unsent = self._moves.get(ticket)
        if unsent is None:
            self._move(_Move("wake", ticket))
        elif unsent.verb == "park":
            self._move(unsent._replace(verb="retry"))

    def record(self, uid: str, decision: RecordedDecision | None) -> None:
        """Keep a decision for `berth explain`, or with None, forget it."""
        self._decisions[uid] = _text(decision) if decision else ""

    async def pop(self, count: int) -> list[tuple[str, History]]:
        """Send the moves, and take up to `count` pods as in flight."""
        try:
            while max(len(self._moves), len(self._decisions)) > _CHUNK:
                await self._exchange(0)
            popped = await self._exchange(count)
        except redis.RedisError:
            self._failed()
            raise
        self.failing_since = None
        if not self._moves and sum(self.depths) != len(self._tickets):
            self.suspect = True
        return [(uid_of(ticket.decode()), read_history(history)) for ticket, history in popped]

    async def reconcile(
        self, pending: Mapping[str, tuple[Pod, float]], held: Container[str]
    ) -> None:
        """Make the queues hold exactly the pending pods, keeping their order, attempts and backoff.

        `held` are in this leader's hands. Parked pods are woken, since a wake may have been lost.
        """
        keys = self._keys
        try:
            waiting = await self._members(keys.active) + await self._members(keys.backoff)
            parked = await self._members(keys.unschedulable)
            taken = await self._redis.smembers(keys.inflight)
            recorded = await self._redis.hkeys(keys.pods)
        except redis.RedisError:
            self._failed()
            raise
        inflight = [ticket.decode(errors="replace") for ticket in taken]
        self._tickets, self._moves, self._sequence = {}, {}, None
        for ticket in itertools.chain(waiting, parked, inflight):
            uid = uid_of(ticket)
            if uid not in pending or self._tickets.setdefault(uid, ticket) != ticket:
                self._moves[ticket] = _Move("drop", ticket)
        for uid in {field.decode(errors="replace") for field in recorded} - pending.keys():
            self._moves[uid] = _Move("drop", uid)
        for ticket in parked:
            self.wake(uid_of(ticket))
        queued = {*waiting, *parked}
        for uid, (pod, seen_at) in pending.items():
            if uid in held or self._tickets.get(uid) not in queued:
                self.add(pod, seen_at, held=uid in held)
        self.suspect, self._ready_at = False, 0.0

    def _failed(self) -> None:
        self.suspect = True
        self.failing_since = self.failing_since or time.monotonic()

    def _requeue(
        self, verb: Literal["retry", "fail", "park"], uid: str, history: History, failures: int
    ) -> None:
        if ticket := self._tickets.get(uid):
            backoff = backoff_seconds(failures, *self._backoff) if failures else 0.0
            history = replace(history, since=time.time(), backoff=backoff, parked=verb == "park")
            self._move(_Move(verb, ticket, int(backoff * 1000), _text(history)))

    def _move(self, move: _Move) -> None:
        self._moves[move.ticket] = move
        if move.verb not in ("park", "hold", "wait"):
            self._ready_at = 0.0

    async def _exchange(self, count: int) -> list[tuple[bytes, bytes]]:
        moves = [self._moves.pop(key) for key in list(itertools.islice(self._moves, _CHUNK))]
        uids = list(itertools.islice(self._decisions, _CHUNK))
        decisions = [(uid, self._decisions.pop(uid)) for uid in uids]
        keys = self._keys
        self._ready_at = float("inf")  # a move made while we wait brings it forward again
        reply = await self._script(
            keys=[
                keys.lock,
                keys.active,
                keys.backoff,
                keys.early,
                keys.unschedulable,
                keys.inflight,
                keys.pods,
                keys.sequence,
                keys.decisions,
                keys.decision_times,
            ],
            args=[
                self._token,
                msgspec.json.encode(moves),
                count,
                int(self._early_retry),
                msgspec.json.encode(decisions),
                DECISIONS_KEPT,
                DECISION_LIFE_SECONDS * 1000,
            ],
        )
        if not reply:
            raise CannotLead("the lock is gone from Redis, or another replica has it")
        sequence, *depths, early, due_in_ms, popped = reply
        # A gap means that Redis failed over and forgot writes which it had acknowledged.
        if self._sequence is not None and sequence != self._sequence + 1:
            self.suspect = True
        self._sequence, self.depths = sequence, Depths(*depths)
        if self.depths.active or (early and self._early_retry):
            self._ready_at = 0.0
        elif due_in_ms >= 0:
            self._ready_at = min(self._ready_at, time.monotonic() + due_in_ms / 1000)
        return list(popped)

    async def _members(self, key: str) -> list[str]:
        tickets: list[str] = []
        while True:
            page = await self._redis.zrange(key, len(tickets), len(tickets) + _PAGE - 1)
            tickets += (ticket.decode(errors="replace") for ticket in page)
            if len(page) < _PAGE:
                return tickets
