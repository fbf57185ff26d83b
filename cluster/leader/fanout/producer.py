"""The connection over which Celery tasks go to Redis. Every call blocks."""

from typing import Any

import msgspec
import redis
from kombu.exceptions import KombuError

from workers.process import app, tasks
from workers.redis.address import RedisAddress
from workers.runtime.outage import describe

_TIMEOUT = 2.0


class Producer:
    def __init__(self, address: RedisAddress) -> None:
        self._app = app.create_app(address, _TIMEOUT)
        self._producer: Any = None

    def send(self, waiting: list[tuple[str, tasks.Task]]) -> str:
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
                        queue=app.queue(queue),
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
