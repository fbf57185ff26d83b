"""The Celery app, which carries one kind of task as opaque bytes."""

from typing import Any

from celery import Celery
from kombu import Queue, serialization

from workers.redis.address import RedisAddress

CONTENT_TYPE = "application/x-berth"


def _encode_body(body: tuple[tuple[bytes], Any, Any]) -> bytes:
    (task,), _kwargs, _canvas = body
    return task


def _decode_body(task: object) -> tuple[tuple[object], dict[str, Any], dict[str, Any]]:
    # A message is one opaque argument, so it cannot name callbacks or chains for Celery to run.
    return (task,), {}, {}


serialization.register("berth", _encode_body, _decode_body, CONTENT_TYPE, "binary")


def queue(name: str) -> Queue:
    """A bare Redis list. Declaring it would leave a binding key behind for every process."""
    return Queue(name, routing_key=name, no_declare=True)


def create_app(address: RedisAddress, timeout: float) -> Celery:
    settings = address.broker_settings(timeout)
    settings["broker_transport_options"] |= {
        "ack_emulation": False,  # the leader redoes lost work itself
        "priority_steps": [0],
        "health_check_interval": 1,  # finds a half-open connection in seconds
    }
    app = Celery("berth", set_as_current=False, fixups=[])
    app.conf.update(
        settings,
        task_serializer="berth",
        accept_content=["berth"],
        task_ignore_result=True,
        task_publish_retry=False,
        broker_connection_timeout=timeout,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,  # READONLY from a demoted master is not fatal
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_prefetch_multiplier=0,
        worker_cancel_long_running_tasks_on_connection_loss=True,  # unset, Celery warns
        worker_disable_rate_limits=True,
    )
    return app
