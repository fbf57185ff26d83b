"""Sends Celery tasks from a thread, since kombu blocks."""

import asyncio
import contextlib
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

    async def warm_up(self) -> None:
        """Celery loads lazily; a standby does that now rather than during its takeover."""
        with contextlib.suppress(PublishError):
            await asyncio.wrap_future(self._thread.submit(self._send, "", None))

    async def send(self, queue: str, task: tasks.Task) -> None:
        await asyncio.wrap_future(self._thread.submit(self._send, queue, task))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _send(self, queue: str, task: tasks.Task | None) -> None:
        try:
            if self._producer is None:
                connection = self._app.connection_for_write()
                connection.ensure_connection(max_retries=0)
                self._producer = self._app.amqp.Producer(connection, auto_declare=False)
                _ = self._app.amqp.router, self._app.AsyncResult, self._app.backend
            if task is not None:
                self._app.send_task(
                    tasks.EVALUATE,
                    (msgspec.msgpack.encode(task),),
                    queue=tasks.queue(queue),
                    producer=self._producer,
                    ignore_result=True,
                    argsrepr="(...)",  # or Celery builds a repr of the whole request
                    kwargsrepr="{}",
                )
        except (KombuError, redis.RedisError, OSError) as error:
            producer, self._producer = self._producer, None
            if producer:
                producer.connection.collect()
            raise PublishError(describe(error)) from None
