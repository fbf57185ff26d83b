"""Checks on the servers that a replica is pointed at."""

import asyncio
import contextlib
import logging
import time
from datetime import datetime

import redis.asyncio

from cluster.kube.client import ApiClient, ApiError, Object
from cluster.kube.lease import leases_path
from cluster.kube.version import UnknownVersion, read_version
from cluster.leader.services import Services
from cluster.observe.health import Health
from workers.model import ServerVersion
from workers.model.version import DEFAULT_MINOR
from workers.redis import server as redis_server

KUBE_SCHEDULER_RUNS = (
    "kube-scheduler is renewing its Lease, and two schedulers named default-scheduler would "
    "overcommit nodes; stop it first, or pass --force"
)

_log = logging.getLogger("berth")
_LOOK_FOR_KUBE_SCHEDULER_EVERY = 2.0
_ASK_FOR_VERSION_EVERY = 5.0
_ASK_AGAIN_AFTER = 1.0


class Refused(Exception):
    """This replica must not start."""


async def follow_version(services: Services) -> None:
    """Tell the cache the server's version, and again whenever the control plane is upgraded."""
    known: ServerVersion | None = None
    while True:
        version, problem, pause = known, "", _ASK_FOR_VERSION_EVERY
        try:
            version = await read_version(services.client)
        except UnknownVersion as error:
            version, problem = known or ServerVersion.of(DEFAULT_MINOR), str(error)
        except ApiError as error:
            services.api_outage.failed(error)
            pause = max(_ASK_AGAIN_AFTER, error.retry_after)
        if version and version != known:
            known = version
            services.cache.watched(version.kind, version.key, version, version.resource_version)
            if warning := problem or version.warning():
                _log.warning("%s.", warning)
            else:
                _log.info("Scheduling by the rules of Kubernetes 1.%d.", version.minor)
        await asyncio.sleep(pause)


async def check_redis(client: redis.asyncio.Redis) -> list[str]:
    """Returns warnings, or raises UnsupportedRedis."""
    hello = await client.execute_command("HELLO")  # type: ignore[no-untyped-call]
    warnings = [warning] if (warning := redis_server.check(hello)) else []
    with contextlib.suppress(redis.ResponseError):  # an ACL may forbid INFO
        policy = (await client.info("memory")).get("maxmemory_policy", "noeviction")
        if policy != "noeviction":
            warnings.append(
                f"Redis's maxmemory-policy is {policy}, which can evict the lock; set noeviction"
            )
    return warnings


def is_held(lease: Object, now: float) -> bool:
    spec = lease.get("spec", {})
    if not (spec.get("holderIdentity") and spec.get("renewTime")):
        return False
    renewed = datetime.fromisoformat(spec["renewTime"]).timestamp()
    return bool(now - renewed < spec.get("leaseDurationSeconds", 15))


async def kube_scheduler_runs(client: ApiClient) -> bool:
    path = f"{leases_path('kube-system')}/kube-scheduler"
    try:
        return is_held(await client.request("GET", path, throttled=False), time.time())
    except ApiError as error:
        if error.status == 404:
            return False
        raise


async def yield_to_kube_scheduler(services: Services, health: Health) -> None:
    """Refuse to start beside kube-scheduler, and stop leading whenever it comes back."""
    health.bar("kube-scheduler", "it has not yet checked that kube-scheduler is stopped")
    first = True
    while True:
        try:
            runs = await kube_scheduler_runs(services.client)
        except ApiError as error:
            services.api_outage.failed(error)
            await asyncio.sleep(error.retry_after)
        else:
            if runs and first:
                raise Refused(KUBE_SCHEDULER_RUNS)
            first = False
            if runs:
                health.bar("kube-scheduler", "kube-scheduler is renewing its Lease")
            else:
                health.lift("kube-scheduler")
        await asyncio.sleep(_LOOK_FOR_KUBE_SCHEDULER_EVERY)
