"""`berth run`: one replica."""

import logging
import secrets
from enum import StrEnum
from typing import Annotated

from msgspec.structs import replace

from cluster.cli import shared
from cluster.cli.options import (
    ConfigFile,
    JaegerQueryUrl,
    Kubeconfig,
    LeaseNamespace,
    RedisUrl,
    SchedulerName,
    fail,
    option,
)
from cluster.extenders.client import ExtenderError, tls_context
from cluster.kube.credentials import Credentials, CredentialsError
from cluster.leader.settings import Settings, SettingsError
from cluster.observe import logs
from cluster.observe.logs import LogFormat, LogLevel
from cluster.replica import launch
from cluster.replica.preflight import Refused


class TieBreak(StrEnum):
    RANDOM = "random"
    ROUND_ROBIN = "round-robin"


def command(
    redis: RedisUrl,
    kubeconfig: Kubeconfig = None,
    id: shared.Id = "",
    scheduler_name: SchedulerName = "berth",
    config: ConfigFile = None,
    listen: Annotated[
        str,
        option("--listen", "HOST:PORT of /healthz, /readyz, /metrics. Default: 127.0.0.1:10261."),
    ] = "",
    ui_listen: Annotated[
        str, option("--ui-listen", "HOST:PORT of the status page. Default: 127.0.0.1:10262.")
    ] = "",
    lease_namespace: LeaseNamespace = Settings.lease_namespace,
    lock_ttl: Annotated[
        float, option("--lock-ttl", "Seconds until a silent leader is replaced.")
    ] = Settings.lock_ttl,
    batch_size: Annotated[
        int, option("--batch-size", "The most pods in one cycle.")
    ] = Settings.batch_size,
    max_intents: Annotated[
        int, option("--max-intents", "The most binds committed and not yet seen settled.")
    ] = Settings.max_intents,
    worker_timeout: Annotated[
        float, option("--worker-timeout", "Seconds until the leader does a worker's shards itself.")
    ] = Settings.worker_timeout,
    stall_after: Annotated[
        float, option("--stall-after", "Seconds that pods wait undecided before it is reported.")
    ] = Settings.stall_after,
    pod_timeout: Annotated[
        float, option("--pod-timeout", "Seconds that one pod's decision may take.")
    ] = Settings.pod_timeout,
    tie_break: Annotated[
        TieBreak, option("--tie-break", "How to choose among the best nodes.")
    ] = TieBreak.RANDOM,
    seed: Annotated[int | None, option("--seed", "Makes random ties reproducible.")] = None,
    kube_api_qps: Annotated[
        float | None, option("--kube-api-qps", "Writes per second. Default: no limit.", min=0)
    ] = None,
    kube_api_burst: Annotated[
        int | None, option("--kube-api-burst", "Writes at once under that limit.", min=1)
    ] = None,
    no_early_retry: Annotated[
        bool, option("--no-early-retry", "Wait out every backoff, even when idle.")
    ] = False,
    force: Annotated[
        bool, option("--force", "Act as default-scheduler even while kube-scheduler runs.")
    ] = False,
    jaeger_url: Annotated[str, option("--jaeger-url", "The address of Jaeger's UI.")] = "",
    jaeger_query_url: JaegerQueryUrl = "",
    log_format: shared.LogFormatOption = LogFormat.TEXT,
    log_level: shared.LogLevelOption = LogLevel.INFO,
) -> None:
    """Run one replica. It schedules while it leads, and stands by otherwise."""
    logs.configure(log_format, log_level)
    shared.keys(scheduler_name)
    for flag, url in (("--jaeger-url", jaeger_url), ("--jaeger-query-url", jaeger_query_url)):
        if url and not url.startswith(("http://", "https://")):
            fail(f"{flag} must start with http:// or https://")
    loaded = shared.configuration(config, scheduler_name)
    flags = {
        "tie_break": tie_break.value,
        "seed": secrets.randbits(63) if seed is None else seed,
        "qps": kube_api_qps,
        "burst": kube_api_burst,
    }
    try:
        settings = Settings(
            id=shared.identity(id),
            scheduler_name=scheduler_name,
            redis=shared.redis_address(redis),
            config=replace(loaded.config, **{k: v for k, v in flags.items() if v is not None}),
            config_text=loaded.text,
            lease_namespace=shared.namespace(lease_namespace),
            lock_ttl=lock_ttl,
            batch_size=batch_size,
            max_intents=max_intents,
            worker_timeout=worker_timeout,
            pod_timeout=pod_timeout,
            stall_after=stall_after,
            early_retry=not no_early_retry,
            force=force,
            jaeger_url=jaeger_url.rstrip("/"),
            jaeger_query_url=jaeger_query_url,
        )
        credentials = Credentials(kubeconfig or loaded.kubeconfig)
        for extender in loaded.config.extenders:
            tls_context(extender)  # so that a bad certificate is reported now, not by the leader
        probes = shared.listener("--listen", listen, 10261)
        page = shared.listener("--ui-listen", ui_listen, 10262)
        for warning in loaded.warnings:
            logging.getLogger("berth").warning("%s", warning)
        launch.run(settings, credentials, probes, page)
    except (SettingsError, CredentialsError, ExtenderError, Refused) as error:
        fail(str(error))
