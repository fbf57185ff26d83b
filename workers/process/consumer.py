"""Celery's consumer, made to reconnect at once, run one task only, and survive rubbish."""

import time
from collections.abc import Callable
from typing import Any

from celery.worker.consumer import Consumer
from celery.worker.state import maybe_shutdown

from workers.process import tasks
from workers.process.app import CONTENT_TYPE

_RECONNECT_EVERY = 0.25  # Celery's own pauses grow to 30 s
# What kombu raises on a queue entry that is not one of its envelopes.
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)


def consumer_class(
    on_outage: Callable[[Exception], None], on_malformed: Callable[[object], None]
) -> type:
    class PromptConsumer(Consumer):  # type: ignore[misc]
        _retry_at = 0.0

        def start(self) -> None:
            self.channel_errors: tuple[type[Exception], ...] = (*self.channel_errors, *_UNREADABLE)
            super().start()

        def ensure_connected(self, connection: Any) -> Any:
            return connection.ensure_connection(
                lambda error, _interval: on_outage(error),
                interval_start=_RECONNECT_EVERY,
                interval_step=0,
                interval_max=_RECONNECT_EVERY,
                callback=maybe_shutdown,
            )

        def on_connection_error_before_connected(self, error: Exception) -> None:
            self._report_and_pause(error)

        def on_connection_error_after_connected(self, error: Exception) -> None:
            super().on_connection_error_after_connected(error)
            self._report_and_pause(error)

        def _report_and_pause(self, error: Exception) -> None:
            """A demoted master accepts each connection and then refuses to serve it.

            Celery would start again at once, and log a traceback at the sixth time in a second.
            """
            if isinstance(error, _UNREADABLE):
                on_malformed("not a Celery message")
            else:
                on_outage(error)
            time.sleep(max(0.0, self._retry_at - time.monotonic()))
            self._retry_at = time.monotonic() + _RECONNECT_EVERY

        def create_task_handler(self) -> Callable[[Any], None]:
            handle = super().create_task_handler()

            def screen(message: Any) -> None:
                kind = (message.headers.get("task"), message.content_type, message.content_encoding)
                if kind == (tasks.EVALUATE, CONTENT_TYPE, "binary"):
                    handle(message)
                else:
                    message.ack()
                    on_malformed(f"not a {tasks.EVALUATE} task")

            return screen

    return PromptConsumer
