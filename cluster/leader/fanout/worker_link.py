"""The leader's dealings with one worker: its tasks, their replies, and whether it is late."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import redis.asyncio
from opentelemetry import context, trace

from cluster.coordination.view import WorkerReport
from cluster.leader.fanout.publisher import Publisher, PublishError
from cluster.leader.scope import Scope
from cluster.observe.metrics import Metrics
from cluster.observe.tracing import traceparent
from workers import __version__
from workers.engine import Engine, WorkerResults
from workers.process import tasks
from workers.redis.keys import Keys
from workers.redis.members import WorkerEntry
from workers.sharding import ShardSender, WireError
from workers.sharding.dealing import LeaderShare
from workers.sharding.work import TaskSizer, WorkItem

_log = logging.getLogger("berth")
_tracer = trace.get_tracer("berth", __version__)
_LOOK_EVERY = 0.25
_IDLE_SYNC_EVERY = 1.0
_GIVE_UP_AFTER = 3.0
_WARN_FOR = 3600.0
_LOG_ERRORS_EVERY = 60.0
_TASKS_AT_ONCE = 2  # the worker finds its next task waiting
_TROUBLES = {
    "": "",
    "late": "it is not answering in time",
    "malformed": "its last reply was malformed",
    "error": "its last task failed",
}


class Channel:
    """Carries one term's tasks to the workers, and their replies back."""

    def __init__(
        self,
        client: redis.asyncio.Redis,
        publisher: Publisher,
        keys: Keys,
        token: str,
        metrics: Metrics,
        timeout: float,
        scope: Scope,
    ) -> None:
        self.metrics, self.timeout, self.scope = metrics, timeout, scope
        self._redis, self._publisher, self._keys, self._token = client, publisher, keys, token
        self._waiting: dict[int, asyncio.Future[tasks.Reply]] = {}
        self._numbers = itertools.count()

    async def call(self, worker: WorkerEntry, request: bytes, parent: str) -> tasks.Reply:
        number = next(self._numbers)
        task = tasks.Task(tasks.TASK_FORMAT, self._token, number, parent, request)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            await self._publisher.send(self._keys.tasks(worker.incarnation), task)
            return await self._waiting[number]
        finally:
            del self._waiting[number]

    async def read_replies(self) -> None:
        key = self._keys.replies(self._token)
        while True:
            try:
                popped: Any = await self._redis.blpop([key], timeout=1)
                reply = msgspec.msgpack.decode(popped[1], type=tasks.Reply) if popped else None
            except redis.RedisError:
                await asyncio.sleep(_LOOK_EVERY)
            except (msgspec.DecodeError, UnicodeDecodeError):
                self.metrics.malformed.inc()
            else:
                if reply and (waiter := self._waiting.get(reply.number)) and not waiter.done():
                    waiter.set_result(reply)

    def count_fallback(self, cause: str, shards: int) -> None:
        if shards:
            self.metrics.fallbacks.labels(cause).inc(shards)
            self.metrics.shards.labels("leader").inc(shards)
            if (span := trace.get_current_span()).is_recording():
                span.set_attribute(f"berth.fallback.{cause}", shards)


@dataclass(eq=False)
class _Task:
    items: list[WorkItem]
    skipped: frozenset[int]
    allowance: float


def _is_costly(items: list[WorkItem]) -> bool:
    """The leader takes no share of built-in rules, or its cost would grow with the cluster."""
    return any(item.kind for item in items)


class WorkerLink:
    def __init__(
        self,
        entry: WorkerEntry,
        mismatch: str,
        channel: Channel,
        engine: Engine,
        share: LeaderShare,
    ) -> None:
        self.entry, self.mismatch = entry, mismatch
        self.shards: frozenset[int] = frozenset()
        self.skipped: frozenset[int] = frozenset()
        """Those of its shards that are the leader's share for now."""
        self.sizer = TaskSizer()
        self._name = entry.incarnation
        self._channel, self._metrics = channel, channel.metrics
        self._state, self._sender, self._share = engine.state, ShardSender(engine), share
        self._unsent: deque[WorkItem] = deque()
        self._sent: list[_Task] = []
        self._parent = context.Context()  # of the cycle that asked last
        # A fallback cause. While it is set the worker is only probed, so it delays one cycle.
        self._trouble = ""
        self._closed = False
        self._heard = asyncio.Event()
        self._heard_at = self._asked_at = 0.0
        self._rejected, self._rejected_at = 0, 0.0
        self._plugin_error, self._plugin_error_at, self._logged_at = "", 0.0, -_LOG_ERRORS_EVERY
        self._keeper: asyncio.Task[None] | None = None

    def hold(self, shards: frozenset[int]) -> None:
        self.shards, self.skipped = shards, frozenset()
        if self._keeper is None:
            self._keeper = self._channel.scope.create_task(self._keep_synced())

    def close(self) -> None:
        self._closed = True
        if self._keeper:
            self._keeper.cancel()
        self._give_up("late")

    def report(self) -> WorkerReport:
        return WorkerReport(
            usable=not (self.mismatch or self._trouble),
            reason=self.mismatch or _TROUBLES[self._trouble],
            shards=len(self.shards),
            synced=len(self.shards & self._sender.synced),
        )

    def warnings(self) -> list[str]:
        found, since = [], time.monotonic() - _WARN_FOR
        if self._rejected and self._rejected_at > since:
            found.append(
                f"Worker {self.entry.id} helped with batches in which the leader rejected "
                f"{self._rejected} of the winning nodes; a plugin may answer differently there"
            )
        if self._plugin_error and self._plugin_error_at > since:
            found.append(
                f"A plugin failed on worker {self.entry.id}, so the leader ran it instead: "
                f"{self._plugin_error}"
            )
        return found

    def note_rejected(self, nodes: list[str]) -> None:
        if nodes:
            if not self._rejected:
                _log.warning("Rejected a winning node after worker %s's answer.", self.entry.id)
            self._rejected += len(nodes)
            self._rejected_at = time.monotonic()

    # Asking

    def add(self, items: list[WorkItem]) -> None:
        if self._trouble or not self.shards & self._sender.synced:
            cause = self._trouble or "unsynced"
            self._channel.count_fallback(cause, len(items) * len(self.shards))
            return
        for item in items:
            item.unanswered.add(self._name)
        self._unsent += items

    def put_first(self, needed: Iterable[WorkItem]) -> None:
        """A new batch needs these, in this order. Guesses that nobody has begun on are dropped."""
        unsent = dict.fromkeys(self._unsent)
        first = {item: None for item in needed if item in unsent}
        self._unsent = deque(first)
        for item in unsent:
            if item in first:
                continue
            if item.begun:
                self._unsent.append(item)
            else:
                item.unanswered.discard(self._name)
        self._parent = context.get_current()

    def dispatch(self, *, awaited: bool = False) -> None:
        while self._unsent and len(self._sent) < _TASKS_AT_ONCE:
            self._send(self.sizer.take(self._unsent, urgent=awaited and not self._sent))

    async def wait_for(self, item: WorkItem, since: float) -> None:
        """A worker is late once it has been silent for its task's expected time and the timeout."""
        while self._name in item.unanswered:
            patience = self._channel.timeout + (self._sent[0].allowance if self._sent else 0)
            left = max(since, self._heard_at) + patience - time.monotonic()
            self._heard.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(0, left)):
                    await self._heard.wait()
            if not self._heard.is_set():
                self._distrust("late", f"no reply within {patience:.2g} s")

    def _send(self, items: list[WorkItem]) -> asyncio.Task[None]:
        task = _Task(
            items, self.skipped if _is_costly(items) else frozenset(), self.sizer.allowance(items)
        )
        self._sent.append(task)
        self._asked_at = time.monotonic()
        for item in items:
            item.begun = True
        return self._channel.scope.create_task(self._exchange(task))

    async def _exchange(self, task: _Task) -> None:
        span = self._span(task) if task.items else trace.INVALID_SPAN
        parent = traceparent(span.get_span_context()) if task.items else ""
        request = self._sender.request(task.items, self.shards, task.skipped)
        patience = _GIVE_UP_AFTER + self._channel.timeout + sum(t.allowance for t in self._sent)
        try:
            async with asyncio.timeout(patience):
                reply = await self._channel.call(self.entry, request, parent)
            if reply.error:
                self._distrust("error", reply.error)
            else:
                self._accept(task, self._sender.accept(reply.answer), reply.seconds)
        except TimeoutError:
            self._distrust("late", "no reply")
        except PublishError as error:
            self._distrust("error", str(error))
        except WireError as error:
            self._metrics.malformed.inc()
            self._distrust("malformed", str(error))
        finally:
            span.end()
            self._sent.remove(task)
        self.dispatch()

    def _span(self, task: _Task) -> trace.Span:
        attributes: dict[str, str | int] = {
            "messaging.system": "celery",
            "messaging.operation.type": "send",
            "berth.worker": self.entry.id,
            "berth.shards": ",".join(map(str, sorted(self.shards - task.skipped))),
            "berth.classes": len(task.items),
        }
        return _tracer.start_span("shards", self._parent, trace.SpanKind.PRODUCER, attributes)

    def _accept(self, task: _Task, answer: WorkerResults, seconds: float) -> None:
        """A reply that comes after its cycle has gone on is kept for later pods."""
        if self._trouble and not self._closed:
            _log.info("Worker %s answers again.", self.entry.id)
        self._trouble = ""
        self._state.evaluator.learn(answer)
        if task.items and answer.shards and 0 < seconds < float("inf"):
            self.sizer.measured(task.items, seconds)
            if _is_costly(task.items):
                self._share.worked(seconds, len(task.items), len(answer.shards))
        if answer.errors:
            self._note_plugin_error(answer.errors[0])
        awaited = self._settle(task.items)
        failed = min(awaited, len(answer.errors))
        unsynced = self.shards - task.skipped - answer.shards
        self._metrics.shards.labels("worker").inc((awaited - failed) * len(answer.shards))
        self._metrics.shards.labels("leader").inc(awaited * len(task.skipped))
        self._channel.count_fallback("error", failed * len(answer.shards))
        self._channel.count_fallback("unsynced", awaited * len(unsynced))

    def _note_plugin_error(self, message: str) -> None:
        now = time.monotonic()
        self._plugin_error, self._plugin_error_at = " ".join(message.split())[:200], now
        if now - self._logged_at > _LOG_ERRORS_EVERY:
            self._logged_at = now
            _log.warning("On worker %s, so evaluated here: %s", self.entry.id, self._plugin_error)

    def _settle(self, items: Iterable[WorkItem]) -> int:
        """Wait for these no longer. Returns how many were still awaited."""
        awaited = [item for item in items if self._name in item.unanswered]
        for item in awaited:
            item.unanswered.discard(self._name)
        self._heard_at = time.monotonic()
        self._heard.set()
        return len(awaited)

    def _give_up(self, cause: str) -> None:
        sent = [item for task in self._sent for item in task.items]
        awaited = self._settle([*sent, *self._unsent])
        self._unsent.clear()
        self._channel.count_fallback(cause, awaited * len(self.shards))

    def _distrust(self, cause: str, detail: str) -> None:
        if not (self._trouble or self._closed):
            _log.warning(
                "Evaluating worker %s's shards here: %.200s.", self.entry.id, detail.rstrip(".")
            )
        self._trouble = cause
        self._give_up(cause)

    async def _keep_synced(self) -> None:
        while True:
            idle = time.monotonic() - self._asked_at > _IDLE_SYNC_EVERY
            if not self._sent and (self._trouble or idle or not self._synced):
                await self._send([])
                if not (self._trouble or self._synced):
                    continue
            await asyncio.sleep(_LOOK_EVERY)

    @property
    def _synced(self) -> bool:
        return self.shards <= self._sender.synced
