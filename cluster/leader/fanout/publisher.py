"""Sends Celery tasks from a thread, since kombu blocks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from workers.process import tasks
from workers.redis.address import RedisAddress

if TYPE_CHECKING:
    from cluster.leader.fanout.producer import Producer


class PublishError(Exception):
    pass


class Publisher:
    def __init__(self, address: RedisAddress) -> None:
        self._address = address
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="publisher")
        self._waiting: list[tuple[str, tasks.Task]] = []
        self._sending: asyncio.Task[str] | None = None

    async def warm_up(self) -> None:
        """Load Celery and connect now, rather than for the first task."""
        await asyncio.wrap_future(self._thread.submit(self._send, []))

    async def send(self, queue: str, task: tasks.Task) -> None:
        """The tasks of one turn of the event loop share a round trip to Redis."""
        if self._sending is None:
            self._sending = asyncio.create_task(self._send_waiting())
        self._waiting.append((queue, task))
        if problem := await asyncio.shield(self._sending):
            raise PublishError(problem)

    async def _send_waiting(self) -> str:
        waiting, self._waiting, self._sending = self._waiting, [], None
        return await asyncio.wrap_future(self._thread.submit(self._send, waiting))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _send(self, waiting: list[tuple[str, tasks.Task]]) -> str:
        return self._producer.send(waiting)

    @cached_property
    def _producer(self) -> "Producer":
        """Celery is slow to load, and a replica's first bind does not need it."""
        from cluster.leader.fanout.producer import Producer

        return Producer(self._address)
