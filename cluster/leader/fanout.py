"""Hands a batch's filtering and scoring to the Celery workers, by node shard.

Workers only ever save the leader work. Any shard without an answer in time is evaluated on the
leader by the same function, and counted by cause.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import msgspec
import redis.asyncio
from opentelemetry import trace

from cluster.coordination.view import RedisView, WorkerReport
from cluster.leader.publisher import Publisher, PublishError
from cluster.leader.scope import Scope
from cluster.observe.metrics import Metrics
from cluster.observe.tracing import traceparent
from workers import __version__, tasks
from workers.engine import SHARDS, Answer, Batch, Engine, SchedulerConfig
from workers.keys import Keys
from workers.members import WorkerEntry
from workers.sharding import ShardSender, WireError

_log = logging.getLogger("berth")
_tracer = trace.get_tracer("berth", __version__)
_LOOK_EVERY = 0.25
_IDLE_SYNC_EVERY = 1.0
_GIVE_UP_AFTER = 3.0
_REPORT_REJECTIONS_FOR = 3600.0


def assign_shards(workers: Collection[str]) -> dict[str, frozenset[int]]:
    """Rendezvous hashing: when a worker comes or goes, only its own shards move."""

    def owner(shard: int) -> str:
        return max(workers, key=lambda name: blake2b(f"{name}/{shard}".encode()).digest())

    owners = [owner(shard) for shard in range(SHARDS)] if workers else []
    return {name: frozenset(s for s, o in enumerate(owners) if o == name) for name in workers}


def mismatch(worker: WorkerEntry, config: SchedulerConfig) -> str:
    """Why the worker might answer differently from the leader, if it might."""
    if worker.task_format != tasks.TASK_FORMAT:
        return f"its task format is {worker.task_format}, the leader's is {tasks.TASK_FORMAT}"
    if worker.version != __version__:
        return f"its version is {worker.version}, the leader's is {__version__}"
    for name, version in config.external_plugins.items():
        if name not in worker.plugins:
            return f"it lacks the plugin {name}"
        if worker.plugins[name] != version:
            return f"its plugin {name} is {worker.plugins[name]}, the leader's is {version}"
    if worker.configuration not in ("", config.fingerprint):
        return "its configuration differs from the leader's"
    return ""


@dataclass(eq=False)
class _Link:
    entry: WorkerEntry
    sender: ShardSender
    mismatch: str
    shards: frozenset[int] = frozenset()
    # A fallback cause. While it is set the worker is only probed, so it delays one cycle at most.
    trouble: str = ""
    asked_at: float = 0.0
    # Winners that the leader refused, in batches that this worker helped with.
    rejected: int = 0
    rejected_at: float = 0.0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # one request at a time
    keeper: asyncio.Task[None] | None = None

    @property
    def synced(self) -> bool:
        return self.shards <= self.sender.synced


class FanOut:
    def __init__(
        self,
        client: redis.asyncio.Redis,
        publisher: Publisher,
        keys: Keys,
        token: str,
        engine: Engine,
        config: SchedulerConfig,
        metrics: Metrics,
        timeout: float = 0.5,
    ) -> None:
        self._redis = client
        self._publisher = publisher
        self._keys = keys
        self._token = token
        self._engine = engine
        self._config = config
        self._metrics = metrics
        self._timeout = timeout
        self._links: dict[str, _Link] = {}  # by incarnation
        self._waiting: dict[int, asyncio.Future[tasks.Reply]] = {}
        self._numbers = itertools.count()
        self._batch: Batch | None = None
        self._helped: tuple[Batch, list[_Link]] | None = None  # the last batch, and who answered
        self._looked = False  # a term's first cycle does not wait to learn who the workers are
        self._scope = Scope()

    async def run(self) -> None:
        """Follow the workers and keep them synced. `evaluate` needs this running."""
        self._scope.create_task(self._read_replies())
        await self._scope.run(self._follow_workers())

    def reports(self) -> dict[str, WorkerReport]:
        troubles = {
            "": "",
            "late": "it is not answering in time",
            "malformed": "its last reply was malformed",
            "error": "its last task failed",
        }
        return {
            link.entry.id: WorkerReport(
                usable=not (link.mismatch or link.trouble),
                reason=link.mismatch or troubles[link.trouble],
                shards=len(link.shards),
                synced=len(link.shards & link.sender.synced),
            )
            for link in self._links.values()
        }

    def warnings(self) -> list[str]:
        return [
            f"Worker {link.entry.id} helped with batches in which the leader rejected "
            f"{link.rejected} of the winning nodes; a plugin may answer differently there"
            for link in self._links.values()
            if link.rejected and time.monotonic() - link.rejected_at < _REPORT_REJECTIONS_FOR
        ]

    def _note_rejected_winners(self) -> None:
        """Called at any time while the last batch is placed, and after."""
        if self._helped is None:
            return
        batch, links = self._helped
        rejected, batch.rejected_winners = batch.rejected_winners, 0
        if not rejected:
            return
        self._metrics.rejected_winners.inc(rejected)
        for link in links:
            if not link.rejected:
                _log.warning("Rejected a winning node after worker %s's answer.", link.entry.id)
            link.rejected += rejected
            link.rejected_at = time.monotonic()

    async def evaluate(self, batch: Batch) -> list[Answer]:
        self._note_rejected_winners()
        links = [link for link in self._links.values() if link.shards]
        self._batch = batch
        asked = {
            link: self._scope.create_task(self._ask(link, batch))
            for link in links
            if not link.trouble and link.shards & link.sender.synced
        }
        if asked:
            await asyncio.wait(asked.values(), timeout=self._timeout)
        self._batch = None

        answers: dict[_Link, Answer] = {}
        missing = {} if links else {"no_worker" if self._looked else "unsynced": SHARDS}
        for link in links:
            task, covered = asked.get(link), 0
            if task and not task.done():
                self._distrust(link, "late", f"no reply within {self._timeout:g} s")
            elif task and (answer := task.result()) is not None:
                answers[link] = answer
                covered = len(answer.shards)
            cause = link.trouble or "unsynced"
            missing[cause] = missing.get(cause, 0) + max(0, len(link.shards) - covered)
        self._count(missing)
        self._helped = (batch, list(answers))
        return list(answers.values())

    def _count(self, missing: dict[str, int]) -> None:
        for cause, shards in missing.items():
            if shards:
                self._metrics.fallbacks.labels(cause).inc(shards)
                trace.get_current_span().set_attribute(f"berth.fallback.{cause}", shards)
        self._metrics.shards.labels("leader").inc(sum(missing.values()))
        self._metrics.shards.labels("worker").inc(SHARDS - sum(missing.values()))

    async def _ask(self, link: _Link, batch: Batch) -> Answer | None:
        attributes = {
            "messaging.system": "celery",
            "messaging.operation.type": "send",
            "berth.worker": link.entry.id,
            "berth.shards": ",".join(map(str, sorted(link.shards))),
        }
        span = _tracer.start_span("shards", kind=trace.SpanKind.PRODUCER, attributes=attributes)
        try:
            async with link.turn:
                if self._batch is not batch:
                    return None  # the cycle went on without this worker
                return await self._exchange(link, batch, traceparent(span.get_span_context()))
        finally:
            span.end()

    async def _exchange(self, link: _Link, batch: Batch | None, parent: str = "") -> Answer | None:
        number = next(self._numbers)
        request = link.sender.request(batch, link.shards)
        task = tasks.Task(tasks.TASK_FORMAT, self._token, number, parent, request)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        link.asked_at = time.monotonic()
        try:
            async with asyncio.timeout(_GIVE_UP_AFTER + self._timeout):
                await self._publisher.send(self._keys.tasks(link.entry.incarnation), task)
                reply = await self._waiting[number]
            if reply.error:
                self._distrust(link, "error", reply.error)
                return None
            answer = link.sender.accept(reply.answer)
        except TimeoutError:
            self._distrust(link, "late", "no reply")
        except PublishError as error:
            self._distrust(link, "error", str(error))
        except WireError as error:
            self._metrics.malformed.inc()
            self._distrust(link, "malformed", str(error))
        else:
            if link.trouble:
                _log.info("Worker %s answers again.", link.entry.id)
            link.trouble = ""
            return answer
        finally:
            del self._waiting[number]
        return None

    def _distrust(self, link: _Link, cause: str, detail: str) -> None:
        if not link.trouble:
            _log.warning(
                "Evaluating worker %s's shards here: %.200s.", link.entry.id, detail.rstrip(".")
            )
        link.trouble = cause

    async def _keep_synced(self, link: _Link) -> None:
        while True:
            idle = time.monotonic() - link.asked_at > _IDLE_SYNC_EVERY
            if link.trouble or idle or not link.synced:
                async with link.turn:
                    await self._exchange(link, None)
            await asyncio.sleep(_LOOK_EVERY if link.trouble or link.synced else 0)

    async def _read_replies(self) -> None:
        key = self._keys.replies(self._token)
        while True:
            try:
                popped: Any = await self._redis.blpop([key], timeout=1)
                reply = msgspec.msgpack.decode(popped[1], type=tasks.Reply) if popped else None
            except redis.RedisError:
                await asyncio.sleep(_LOOK_EVERY)
            except (msgspec.DecodeError, UnicodeDecodeError):
                self._metrics.malformed.inc()
            else:
                if reply and (waiter := self._waiting.get(reply.number)) and not waiter.done():
                    waiter.set_result(reply)

    async def _follow_workers(self) -> None:
        view = RedisView(self._redis, self._keys)
        while True:
            with contextlib.suppress(redis.RedisError):  # the cycle reports the outage
                await self._update_links(await view.workers())
                self._looked = True
            self._note_rejected_winners()
            await asyncio.sleep(_LOOK_EVERY)

    async def _update_links(self, workers: list[WorkerEntry]) -> None:
        live = {worker.incarnation: worker for worker in workers}
        if live.keys() == self._links.keys():
            return
        departed = [
            self._links.pop(incarnation) for incarnation in self._links.keys() - live.keys()
        ]
        for link in departed:
            _log.info("Worker %s left.", link.entry.id)
            if link.keeper:
                link.keeper.cancel()
        for incarnation in live.keys() - self._links.keys():
            entry = live[incarnation]
            link = _Link(entry, ShardSender(self._engine), mismatch(entry, self._config))
            self._links[incarnation] = link
            if link.mismatch:
                _log.warning("Not using worker %s: %s.", entry.id, link.mismatch)
            else:
                _log.info("Worker %s joined.", entry.id)
                link.keeper = self._scope.create_task(self._keep_synced(link))
        usable = {link.entry.id: link for link in self._links.values() if not link.mismatch}
        for name, shards in assign_shards(usable).items():
            usable[name].shards = shards
        if departed:
            await self._redis.unlink(
                *(self._keys.tasks(link.entry.incarnation) for link in departed)
            )
