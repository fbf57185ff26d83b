"""Sends Celery tasks from a thread, since kombu blocks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import redis
from kombu.exceptions import KombuError

from workers.process import tasks
from workers.redis.address import RedisAddress
from workers.runtime.outage import describe

_TIMEOUT = 2.0


class PublishError(Exception):
    pass


class Publisher:
    def __init__(self, address: RedisAddress) -> None:
        self._app = tasks.create_app(address, _TIMEOUT)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="publisher")
        self._producer: Any = None
        self._waiting: list[tuple[str, tasks.Task]] = []
        self._sending: asyncio.Task[str] | None = None

    async def warm_up(self) -> None:
        """Celery loads lazily; a standby does that now rather than during its takeover."""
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
        """Returns what went wrong. Those who asked may be gone, so it is not raised here."""
        try:
            if self._producer is None:
                connection = self._app.connection_for_write()
                connection.ensure_connection(max_retries=0)
                self._producer = self._app.amqp.Producer(connection, auto_declare=False)
                _ = self._app.amqp.router, self._app.AsyncResult, self._app.backend
            with self._producer.batch():
                for queue, task in waiting:
                    self._app.send_task(
                        tasks.EVALUATE,
                        (msgspec.msgpack.encode(task),),
                        queue=tasks.queue(queue),
                        producer=self._producer,
                        declare=(),
                        ignore_result=True,
                        argsrepr="(...)",  # or Celery builds a repr of the whole request
                        kwargsrepr="{}",
                    )
        except (KombuError, redis.RedisError, OSError) as error:
            producer, self._producer = self._producer, None
            if producer:
                producer.connection.collect()
            return describe(error)
        return ""
