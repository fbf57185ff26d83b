"""Hands the filtering and scoring that the leader has no answer to to the workers, by node shard.

Workers only ever save the leader work. Any shard without an answer in time is evaluated on the
leader by the same function, and counted by cause.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

import redis.asyncio

from cluster.coordination.view import RedisView, WorkerReport
from cluster.leader.cache import for_seconds
from cluster.leader.fanout.publisher import Publisher
from cluster.leader.fanout.worker_link import Channel, WorkerLink
from cluster.leader.scope import Scope
from cluster.observe.metrics import Metrics
from cluster.queue.store import uid_of
from workers import __version__
from workers.engine import SHARDS, Batch, Engine, SchedulerConfig, shard_of
from workers.engine.classes import PodClass
from workers.process import tasks
from workers.redis.keys import Keys
from workers.redis.members import WorkerEntry
from workers.sharding.dealing import LeaderShare, deal
from workers.sharding.work import WorkItem, WorkItems
from workers.state.overrun import Overrun

_log = logging.getLogger("berth")
_LOOK_EVERY = 0.25
_LOOK_AHEAD_ABOVE = 0.02
"""Seconds that a batch waited for workers. With less, planning pods twice costs what it saves."""
_LOOK_AHEAD_FOR = 1.0  # since it ends the waits that call for it
_LOOK_AHEAD_BELOW = 0.5
"""Of a worker's time. A longer batch is cut short, and its other pods keep the workers busy."""
_PLAN_AHEAD_FOR_AT_MOST = 0.02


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
        self._keys = keys
        self._engine = engine
        self._config = config
        self._metrics = metrics
        self._scope = Scope()
        self._share = LeaderShare(time.monotonic())
        self._channel = Channel(client, publisher, keys, token, metrics, timeout, self._scope)
        self._links: dict[str, WorkerLink] = {}  # by incarnation
        self._dealt: list[WorkerLink] = []  # those that have shards, the fullest first
        self._items = WorkItems(engine)
        self._batch = Batch()
        self._needs: dict[PodClass, list[WorkItem]] = {}
        self._guessed: list[WorkItem] = []  # by the last look ahead
        self._looking_ahead: asyncio.Task[None] | None = None
        self._batch_waited = self._behind_until = 0.0
        self._looked = False  # a term's first cycle does not wait to learn who the workers are
        self.waited = 0.0
        """Seconds that cycles have spent waiting for workers."""

    async def run(self, holds_lock: Callable[[], bool] = lambda: True) -> None:
        """Follow the workers and keep them synced. `ask` needs this running.

        A term without the lock has no workers.
        """
        self._scope.create_task(self._channel.read_replies())
        await self._scope.run(self._follow_workers(holds_lock))

    def reports(self) -> dict[str, WorkerReport]:
        return {link.entry.id: link.report() for link in self._links.values()}

    def warnings(self) -> list[str]:
        return [warning for link in self._links.values() for warning in link.warnings()]

    async def ask(self, batch: Batch) -> None:
        """Send the batch's new work, and wait for its first pod's."""
        self._note_rejected_winners()
        self._batch, self._needs, self._batch_waited = batch, {}, 0.0
        if not self._dealt:
            self._channel.count_fallback("no_worker" if self._looked else "unsynced", SHARDS)
            return
        self._share.adjust(time.monotonic(), len(self._dealt))
        self._needs, new = self._items.raised_by(batch)
        needed = [item for items in self._needs.values() for item in items]
        for place, link in enumerate(self._dealt):
            link.skipped = self._share.taken_from(link.shards, place, len(self._dealt))
            link.add(new)
            link.put_first(needed)
        for link in self._dealt:
            link.dispatch(awaited=True)
        # The next batch is likely to cost what this one does, whenever its work was asked for.
        work = {item for item in (*needed, *self._guessed) if item.kind}
        self._guessed = []
        behind = time.monotonic() < self._behind_until
        pays = behind and 0 < self._dealt[0].sizer.expected(work) < _LOOK_AHEAD_BELOW
        if pays and (self._looking_ahead is None or self._looking_ahead.done()):
            self._looking_ahead = self._scope.create_task(self._look_ahead(len(batch.pods)))
        if self.awaits(turn=0):
            await self.answered(turn=0)

    def awaits(self, turn: int) -> bool:
        """Whether a worker owes an answer for the batch's pod or group at that position."""
        return bool(self._needs) and any(each.unanswered for each in self._needed_at(turn))

    def _needed_at(self, turn: int) -> list[WorkItem]:
        classes = self._batch.class_of[turn : turn + self._size_at(turn)]
        return list(dict.fromkeys(item for cls in classes for item in self._needs.get(cls, ())))

    def _size_at(self, turn: int) -> int:
        planned = self._batch.groups.get(turn)
        return len(planned.group.members) if planned else 1

    async def answered(self, turn: int) -> None:
        """Until the workers have answered for that pod or group, or are late."""
        began = time.monotonic()
        for item in self._needed_at(turn):
            for link in self._dealt:
                await link.wait_for(item, began)
        waited = time.monotonic() - began
        self._share.waited(waited)
        self.waited += waited
        self._batch_waited += waited
        if self._batch_waited > _LOOK_AHEAD_ABOVE:
            self._behind_until = time.monotonic() + _LOOK_AHEAD_FOR

    async def _look_ahead(self, count: int) -> None:
        """Ask about the pods behind the batch, which Redis still shows. A wrong guess is safe."""
        try:
            tickets: Any = await self._redis.zrange(self._keys.active, count, 2 * count - 1)
        except redis.RedisError:  # the cycle reports the outage
            return
        uids = (uid_of(ticket.decode(errors="replace")) for ticket in tickets)
        pending = self._engine.state.pods.pending
        pods = [pending[uid] for uid in uids if uid in pending]
        try:
            batch = self._engine.plan(pods, for_seconds(_PLAN_AHEAD_FOR_AT_MOST))
            new = self._items.guessed_from(batch)
        except (Exception, Overrun):
            _log.exception("Planning ahead failed. The pod's own attempt will report it.")
            return
        self._guessed = new
        for link in self._dealt:
            link.add(new)
            link.dispatch()

    def _note_rejected_winners(self) -> None:
        """Called at any time while the last batch is placed, and after."""
        nodes, self._batch.rejected_winners = self._batch.rejected_winners, []
        if not nodes:
            return
        self._metrics.rejected_winners.inc(len(nodes))
        self._engine.state.evaluator.forget_replies()
        for link in self._dealt:
            link.note_rejected([node for node in nodes if shard_of(node) in link.shards])

    async def _follow_workers(self, holds_lock: Callable[[], bool]) -> None:
        view = RedisView(self._redis, self._keys)
        while True:
            with contextlib.suppress(redis.RedisError):  # the cycle reports the outage
                await self._update_links(await view.workers() if holds_lock() else [])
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
            link.close()
        for incarnation in live.keys() - self._links.keys():
            entry = live[incarnation]
            differs = mismatch(entry, self._config)
            link = WorkerLink(entry, differs, self._channel, self._engine, self._share)
            self._links[incarnation] = link
            if differs:
                _log.warning("Not using worker %s: %s.", entry.id, differs)
            else:
                _log.info("Worker %s joined.", entry.id)
        usable = {name: link for name, link in self._links.items() if not link.mismatch}
        hands = deal({name: link.shards for name, link in usable.items()})
        for name, shards in hands.items():
            usable[name].hold(shards)
        self._dealt = [usable[name] for name, shards in hands.items() if shards]
        if departed:
            await self._redis.unlink(
                *(self._keys.tasks(link.entry.incarnation) for link in departed)
            )
