"""`berth worker`: one Celery worker."""

import logging
from typing import Annotated

from cluster.cli import shared
from cluster.cli.options import ConfigFile, RedisUrl, SchedulerName, fail, option
from cluster.observe import logs, metrics, probes
from cluster.observe.logs import LogFormat, LogLevel
from cluster.observe.tracing import Tracing
from workers.process.worker import Worker
from workers.redis.server import UnsupportedRedis


def command(
    redis: RedisUrl,
    id: shared.Id = "",
    scheduler_name: SchedulerName = "berth",
    config: ConfigFile = None,
    listen: Annotated[
        str, option("--listen", "HOST:PORT of /healthz and /metrics. Default: none.")
    ] = "",
    task_timeout: Annotated[
        float, option("--task-timeout", "Seconds until a task is interrupted.")
    ] = 20,
    log_format: shared.LogFormatOption = LogFormat.TEXT,
    log_level: shared.LogLevelOption = LogLevel.INFO,
) -> None:
    """Run one worker, which filters and scores its shards of the nodes.

    It follows the leader's configuration. With --config, it serves only a leader that has the same.
    """
    logs.configure(log_format, log_level)
    if not 0.1 <= task_timeout <= 50:
        fail("--task-timeout must be 0.1 to 50 seconds")
    address = shared.redis_address(redis)
    keys = shared.keys(scheduler_name)
    name = shared.identity(id)
    fingerprint = shared.configuration(config, scheduler_name).config.fingerprint if config else ""
    registry = metrics.new_registry()
    tracing = Tracing("berth-worker", name, metrics.dropped_spans(registry))
    worker = Worker(address, keys, name, fingerprint, registry, task_timeout)
    if listen:
        listener = shared.listener("--listen", listen)
        probes.serve(listener, registry, worker.wedged, worker.wedged)
        logging.getLogger("berth").info(
            "Probes and metrics on http://%s.", probes.address_of(listener)
        )
    try:
        worker.run()
    except UnsupportedRedis as error:
        fail(f"cannot use Redis at {address}: {error}")
    finally:
        tracing.shutdown()
