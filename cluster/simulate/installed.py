"""The configuration of the Berth that runs in a live cluster."""

import asyncio

import redis

from cluster.coordination.commit_log import CannotLead, Unconfirmed
from cluster.coordination.view import RedisView
from cluster.kube.client import ApiClient
from cluster.kube.lease import LeaseStore
from workers import config as configuration
from workers.engine import SchedulerConfig, default_config
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import describe

_TIMEOUT = 3.0


class UnknownConfiguration(Exception):
    """Berth may be installed, and its configuration cannot be had."""


async def read(
    client: ApiClient, address: RedisAddress | None, name: str, lease_namespace: str
) -> SchedulerConfig | None:
    """None if no Berth of this name has ever led here."""
    why_not_redis = "no --redis was given"
    if address is not None:
        try:
            return await _announced(address, name)
        except UnknownConfiguration as error:  # a leader goes on without Redis
            why_not_redis = str(error)
    try:
        stored = await LeaseStore(client, lease_namespace, name, "", timeout=_TIMEOUT).read()
    except (Unconfirmed, CannotLead) as error:
        raise UnknownConfiguration(f"{why_not_redis}, and {error}") from error
    if stored is None and address is None:
        return None
    if stored and stored.notice and (text := stored.notice.config_text) is not None:
        return _loaded(text, name, "the Lease")
    raise UnknownConfiguration(f"{why_not_redis}, and the Lease does not hold it")


async def _announced(address: RedisAddress, name: str) -> SchedulerConfig:
    try:
        async with asyncio.timeout(2 * _TIMEOUT), address.async_client(_TIMEOUT) as client:
            view = RedisView(client, Keys(name))
            replica = await view.leader() or next(iter(await view.replicas()), None)
    except (redis.RedisError, TimeoutError) as error:
        raise UnknownConfiguration(f"cannot use Redis at {address}: {describe(error)}") from error
    if replica is None:
        raise UnknownConfiguration(f"Redis at {address} knows no replica of {name}")
    return _loaded(replica.configuration, name, replica.id)


def _loaded(text: str, name: str, source: str) -> SchedulerConfig:
    if not text:
        return default_config(name)
    try:
        return configuration.loads(text, name, source=source).config
    except configuration.ConfigError as error:
        raise UnknownConfiguration(str(error)) from error
