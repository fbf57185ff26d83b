"""`berth step-down`: hand leadership to a standby."""

import asyncio
from pathlib import Path

import redis.exceptions
import typer

from cluster.cli import shared
from cluster.cli.options import Kubeconfig, LeaseNamespace, RedisUrl, SchedulerName, fail
from cluster.coordination.election import replica_of
from cluster.coordination.lock import STEP_DOWN
from cluster.coordination.view import RedisView
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import describe

_PATIENCE = 10.0


def command(
    url: RedisUrl,
    scheduler_name: SchedulerName = "berth",
    kubeconfig: Kubeconfig = None,
    lease_namespace: LeaseNamespace = "kube-system",
) -> None:
    """Ask the leader to hand over to a standby, and wait until one leads.

    A leader without Redis is asked through the Lease.
    """
    address, keys = shared.redis_address(url), shared.keys(scheduler_name)
    namespace = shared.namespace(lease_namespace)
    try:
        try:
            done, problem = asyncio.run(_through_redis(address, keys)), "there is no leader"
        except redis.exceptions.RedisError as error:
            done, problem = None, f"cannot use Redis at {address}: {describe(error).rstrip('.')}"
        typer.echo(
            done or asyncio.run(_through_lease(kubeconfig, namespace, scheduler_name, problem))
        )
    except TimeoutError:
        fail(f"no other replica took over within {_PATIENCE:g} s; see berth status", 1)


async def _through_redis(address: RedisAddress, keys: Keys) -> str | None:
    """None if nobody has the lock."""
    async with address.async_client(2) as client, asyncio.timeout(_PATIENCE):
        view = RedisView(client, keys)
        if (token := await view.token()) is None:
            return None
        leader = replica_of(token)
        if not any(replica.ready and replica.id != leader for replica in await view.replicas()):
            fail(f"{leader!r} stays: no standby is ready to take over", 1)
        await client.publish(keys.election, STEP_DOWN + token)
        while (successor := await view.token()) in (None, token):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        return f"{leader!r} handed over to {replica_of(successor or '')!r}."


async def _through_lease(kubeconfig: Path | None, namespace: str, name: str, problem: str) -> str:
    from cluster.cli import by_lease  # slow to load, and seldom needed

    try:
        async with by_lease.opened(kubeconfig, namespace, name) as lease:
            old = await by_lease.renewed(lease, await lease.read())
            # Otherwise a mistyped --redis would unseat the leader of whichever cluster is current.
            if not (old and old.notice and old.notice.without_redis):
                fail(f"{problem}, and the Lease shows no leader that works without Redis", 1)
            async with asyncio.timeout(_PATIENCE):
                await lease.ask_to_step_down(old.log.token)
                while not (new := await lease.read()) or new.log.token == old.log.token:  # noqa: ASYNC110
                    await asyncio.sleep(by_lease.LOOK_EVERY)
    except by_lease.NoLease as error:
        fail(f"{problem}, and the Lease cannot be used: {error}", 1)
    if new.holder == old.holder:
        fail(f"{old.holder!r} leads again: no standby took over", 1)
    return f"{old.holder!r} handed over to {new.holder!r}."
