"""Builds a replica from its settings and runs it until SIGTERM or SIGINT."""

import asyncio
import gc
import logging
import signal
import socket
import sys

import uvloop
from aiohttp import web

from cluster import page
from cluster.kube.client import ApiClient, RateLimit
from cluster.kube.credentials import Credentials
from cluster.kube.lease import LeaseStore
from cluster.kube.writes import Writer
from cluster.leader.cache import Cache
from cluster.leader.events import EventRecorder
from cluster.leader.fanout.publisher import Publisher
from cluster.leader.services import Services
from cluster.leader.settings import Settings
from cluster.observe import probes
from cluster.observe.health import Health
from cluster.observe.metrics import Metrics
from cluster.observe.tracing import Tracing
from cluster.replica import Replica
from workers import __version__
from workers.redis.keys import Keys
from workers.runtime.outage import Outage
from workers.runtime.time_limit import TimeLimit

_log = logging.getLogger("berth")
_REDIS_TIMEOUT = 2.0  # longer than the wait for workers' replies


def run(
    settings: Settings, credentials: Credentials, listener: socket.socket, ui: socket.socket
) -> None:
    # The elector and the publisher need the interpreter briefly, at every system call.
    sys.setswitchinterval(0.001)
    # Nearly everything that a cycle allocates is freed by reference counting.
    gc.set_threshold(20_000)
    metrics = Metrics()
    tracing = Tracing("berth-scheduler", settings.id, metrics.dropped_spans, delay_ms=250)
    try:
        uvloop.run(_serve(settings, credentials, metrics, tracing, listener, ui))
    finally:
        tracing.shutdown()


async def _serve(
    settings: Settings,
    credentials: Credentials,
    metrics: Metrics,
    tracing: Tracing,
    listener: socket.socket,
    ui: socket.socket,
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    health = Health(settings.lock_ttl)
    probes_address, page_address = probes.address_of(listener), probes.address_of(ui)
    _log.info(
        "Berth %s replica %s: probes and metrics on http://%s, status page on http://%s.",
        __version__,
        settings.id,
        probes_address,
        page_address,
    )
    async with _api_client(settings, credentials, metrics) as client:
        services = _services(settings, client, metrics, tracing)
        replica = Replica(services, health, probes_address, page_address)
        probes.serve(
            listener, metrics.registry, health.wedged, health.unready, replica.refresh_gauges
        )
        waits = page.Waits(services.cache.engine.get, services.redis, services.keys)
        urls = settings.jaeger_url, settings.jaeger_query_url
        stories = page.Stories(*urls, services.tracing.service, services.cache.pod)
        application = page.application(replica, waits, stories)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, ui).start()
        try:
            await replica.run(stop)
        finally:
            services.publisher.close()
            await runner.cleanup()
            await services.redis.aclose()


def _api_client(settings: Settings, credentials: Credentials, metrics: Metrics) -> ApiClient:
    config, host = settings.config, credentials.host.partition("://")[2]

    def observe(method: str, status: int) -> None:
        metrics.requests.labels(str(status or "<error>"), method, host).inc()

    limit = RateLimit(config.qps, config.burst or int(config.qps * 2)) if config.qps > 0 else None
    return ApiClient(credentials, limit, observe)


def _services(
    settings: Settings, client: ApiClient, metrics: Metrics, tracing: Tracing
) -> Services:
    api_outage = Outage(f"the API server at {client.host}")
    lease = (settings.lease_namespace, settings.scheduler_name, settings.id)
    writer = Writer(client)
    return Services(
        settings=settings,
        client=client,
        writer=writer,
        api_outage=api_outage,
        lease=LeaseStore(client, *lease, timeout=max(5.0, settings.lock_ttl), writer=writer),
        cache=Cache(client, settings.config, api_outage, TimeLimit(settings.pod_timeout)),
        events=EventRecorder(writer, settings.id, metrics.dropped_events.inc),
        redis=settings.redis.async_client(_REDIS_TIMEOUT),
        redis_outage=Outage(f"Redis at {settings.redis}"),
        keys=Keys(settings.scheduler_name),
        publisher=Publisher(settings.redis),
        metrics=metrics,
        tracing=tracing,
    )
