"""`berth step-down`: hand leadership to a standby."""

import asyncio

import redis.exceptions
import typer

from cluster.cli import shared
from cluster.cli.options import RedisUrl, SchedulerName, fail
from cluster.coordination.election import replica_of
from cluster.coordination.lock import STEP_DOWN
from cluster.coordination.view import RedisView
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import describe

_PATIENCE = 10.0


def command(url: RedisUrl, scheduler_name: SchedulerName = "berth") -> None:
    """Ask the leader to hand over to a standby, and wait until one leads."""
    address, keys = shared.redis_address(url), shared.keys(scheduler_name)
    try:
        typer.echo(asyncio.run(_step_down(address, keys)))
    except redis.exceptions.RedisError as error:
        fail(f"cannot use Redis at {address}: {describe(error)}", 1)
    except TimeoutError:
        fail(f"no other replica took over within {_PATIENCE:g} s; see berth status", 1)


async def _step_down(address: RedisAddress, keys: Keys) -> str:
    async with address.async_client(2) as client, asyncio.timeout(_PATIENCE):
        view = RedisView(client, keys)
        if (token := await view.token()) is None:
            fail("there is no leader", 1)
        leader = replica_of(token)
        if not any(replica.ready and replica.id != leader for replica in await view.replicas()):
            fail(f"{leader!r} stays: no standby is ready to take over", 1)
        await client.publish(keys.election, STEP_DOWN + token)
        while (successor := await view.token()) in (None, token):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        return f"{leader!r} handed over to {replica_of(successor or '')!r}."
