"""One worker process: a solo Celery consumer that keeps its shards between tasks."""

import contextlib
import gc
import logging
import secrets
import threading
import time
import warnings

import msgspec
import redis
from celery.exceptions import SecurityWarning
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client import CollectorRegistry, Counter

from workers import __version__
from workers.engine import installed_plugins
from workers.process import tasks
from workers.process.app import create_app, queue
from workers.process.consumer import consumer_class
from workers.redis import members
from workers.redis import server as redis_server
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import Outage, describe
from workers.runtime.time_limit import time_limit
from workers.sharding import Handled, ShardReplica, WireError

_log = logging.getLogger("berth")
_tracer = trace.get_tracer("berth", __version__)
_REDIS_TIMEOUT = 3.0  # longer than the consumer's one-second BRPOP
_WEDGED_AFTER = 60.0  # in native code, which the task's time limit cannot interrupt

# KEYS: the list of replies. ARGV: a reply, the list's life in seconds.
_REPLY = """
redis.call('RPUSH', KEYS[1], ARGV[1])
redis.call('EXPIRE', KEYS[1], ARGV[2])
"""


class Worker:
    def __init__(
        self,
        address: RedisAddress,
        keys: Keys,
        worker_id: str,
        configuration: str,
        metrics: CollectorRegistry,
        task_timeout: float,
    ) -> None:
        self._address = address
        self._keys = keys
        self._redis = address.client(_REDIS_TIMEOUT)
        self._reply = self._redis.register_script(_REPLY)
        self._outage = Outage(f"Redis at {address}")
        self._shards = ShardReplica(time.perf_counter)
        self._entry = members.WorkerEntry(
            id=worker_id,
            version=__version__,
            incarnation=secrets.token_hex(8),
            task_format=tasks.TASK_FORMAT,
            plugins=dict(installed_plugins()),
            configuration=configuration,
        )
        self._time_limit = time_limit(task_timeout)
        self._busy_since: float | None = None
        self._stopping = threading.Event()
        self._tasks = Counter("berth_worker_tasks", "Tasks answered.", registry=metrics)
        self._malformed = Counter(
            "berth_malformed_messages", "Messages dropped as malformed.", registry=metrics
        )

    def wedged(self) -> str | None:
        now = time.monotonic()
        busy_for = now - (self._busy_since or now)
        return f"one task has run for {busy_for:.0f} s" if busy_for > _WEDGED_AFTER else None

    def run(self) -> None:
        """Serve until SIGTERM or SIGINT. Raises UnsupportedRedis."""
        with contextlib.suppress(redis.RedisError):  # the heartbeat reports an outage
            redis_server.check(self._redis.execute_command("HELLO"))  # type: ignore[no-untyped-call]
        app = create_app(self._address, _REDIS_TIMEOUT)
        app.conf.task_queues = [queue(self._keys.tasks(self._entry.incarnation))]
        app.task(name=tasks.EVALUATE, shared=False, typing=False, lazy=False)(self._evaluate)
        # About running as root with pickle, which this app does not accept.
        warnings.filterwarnings("ignore", category=SecurityWarning)
        celery_worker = app.Worker(
            hostname=self._entry.id,
            pool_cls="solo",
            concurrency=1,
            consumer_cls=consumer_class(self._outage.failed, self._drop),
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
            redirect_stdouts=False,
            quiet=True,
        )
        # Imports are most of the heap, and a full collection of them would hold up a cycle.
        gc.collect()
        gc.freeze()
        heartbeat = threading.Thread(target=self._announce, name="heartbeat", daemon=True)
        heartbeat.start()
        _log.info("Worker %s serves %s.", self._entry.id, self._address)
        try:
            celery_worker.start()
        finally:
            self._stopping.set()
            heartbeat.join(1)

    def _evaluate(self, message: bytes) -> None:
        try:
            task = msgspec.msgpack.decode(message, type=tasks.Task)
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
            self._drop(error)
            return
        self._busy_since = time.monotonic()
        try:
            reply = self._answer(task)
        finally:
            self._busy_since = None
        key = self._keys.replies(task.token)
        try:
            self._reply([key], [msgspec.msgpack.encode(reply), tasks.REPLY_LIFE_SECONDS])
        except redis.RedisError as error:
            self._outage.failed(error)
        self._tasks.inc()

    def _answer(self, task: tasks.Task) -> tasks.Reply:
        try:
            if task.format != tasks.TASK_FORMAT:
                raise WireError(f"task format {task.format}, not {tasks.TASK_FORMAT}")
            started = time.time_ns()
            with self._time_limit:
                handled = self._shards.handle(task.request)
        except WireError as error:
            self._drop(error)
            return tasks.Reply(task.number, error=describe(error))
        except BaseException as error:  # a plugin's sys.exit(), or the time limit
            _log.exception("A task failed; starting over with empty shards.")
            self._shards = ShardReplica(time.perf_counter)
            return tasks.Reply(task.number, error=describe(error))
        seconds = max(0, time.time_ns() - started) / 1e9
        if task.traceparent:
            self._trace(task.traceparent, started, handled)
        return tasks.Reply(task.number, handled.reply, seconds=seconds)

    def _trace(self, traceparent: str, started: int, handled: Handled) -> None:
        """Plugins interleave, so their totals are drawn one after another, ending now."""
        ended = time.time_ns()
        span = _tracer.start_span(
            "evaluate",
            TraceContextTextMapPropagator().extract({"traceparent": traceparent}),
            kind=trace.SpanKind.CONSUMER,
            start_time=started,
            attributes={
                "messaging.system": "celery",
                "messaging.operation.type": "process",
                "berth.worker": self._entry.id,
                "berth.nodes": handled.nodes,
                "berth.classes": handled.classes,
            },
        )
        stages = {
            "filter": handled.seconds_by_plugin(filters=True),
            "score": handled.seconds_by_plugin(filters=False),
        }
        spent = {stage: int(sum(plugins.values()) * 1e9) for stage, plugins in stages.items()}
        at = max(started, ended - sum(spent.values()))
        for stage, plugins in stages.items():
            times = {f"berth.plugin.{name}.ms": round(s * 1e3, 3) for name, s in plugins.items()}
            child = _tracer.start_span(
                stage, trace.set_span_in_context(span), attributes=times, start_time=at
            )
            at += spent[stage]
            child.end(at)
        span.end(ended)

    def _drop(self, cause: object) -> None:
        self._malformed.inc()
        _log.warning("Dropped a malformed task: %.200s", describe(cause))

    def _announce(self) -> None:
        announce = self._redis.register_script(members.ANNOUNCE)
        args = (self._entry.id, msgspec.json.encode(self._entry), members.LAPSE_MS)
        while not self._stopping.is_set():
            try:
                announce([self._keys.workers], args)
                self._outage.recovered()
            except redis.RedisError as error:
                self._outage.failed(error)
            self._stopping.wait(members.ANNOUNCE_EVERY)
        with contextlib.suppress(redis.RedisError):
            self._redis.hdel(self._keys.workers, self._entry.id)
