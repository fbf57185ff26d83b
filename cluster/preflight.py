"""Checks on the servers that a replica is pointed at."""

import contextlib
import logging
import re
import time
from datetime import datetime

import redis.asyncio

from cluster.kube.client import ApiClient, ApiError, Object
from cluster.kube.lease import leases_path

SUPPORTED_MINORS = (33, 34)
KUBE_SCHEDULER_RUNS = (
    "kube-scheduler is renewing its Lease, and two schedulers named default-scheduler would "
    "overcommit nodes; stop it first, or pass --force"
)

_log = logging.getLogger("berth")


def version_warning(git_version: str) -> str | None:
    found = re.match(r"v?1\.(\d+)", git_version)
    if found and int(found[1]) in SUPPORTED_MINORS:
        return None
    supported = " and ".join(f"1.{minor}" for minor in SUPPORTED_MINORS)
    return f"Berth is tested on Kubernetes {supported}; this server is {git_version}."


async def check_version(client: ApiClient) -> None:
    with contextlib.suppress(ApiError):
        version = await client.request("GET", "/version", throttled=False)
        if warning := version_warning(str(version.get("gitVersion"))):
            _log.warning(warning)


async def check_eviction(client: redis.asyncio.Redis) -> None:
    with contextlib.suppress(redis.ResponseError):  # an ACL may forbid INFO
        policy = (await client.info("memory")).get("maxmemory_policy", "noeviction")
        if policy != "noeviction":
            _log.warning(
                "Redis's maxmemory-policy is %s, which can evict the lock; set noeviction.",
                policy,
            )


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
