"""`berth status`: who leads, who helps, and what waits."""

import asyncio
import json
from pathlib import Path
from typing import Any

import redis.exceptions
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cluster.cli import shared
from cluster.cli.options import (
    Json,
    Kubeconfig,
    LeaseNamespace,
    RedisUrl,
    SchedulerName,
    fail,
)
from cluster.coordination.commit_log import Stored
from cluster.coordination.view import QUEUES, RedisView, leader_in, led_by
from workers.config.errors import printable
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import describe


def command(
    url: RedisUrl,
    scheduler_name: SchedulerName = "berth",
    kubeconfig: Kubeconfig = None,
    lease_namespace: LeaseNamespace = "kube-system",
    as_json: Json = False,
) -> None:
    """Show the leader, replicas, workers, queues and any stall.

    Without Redis it asks the Lease, and exits 1 unless a leader is at work.
    """
    address, keys = shared.redis_address(url), shared.keys(scheduler_name)
    try:
        status = asyncio.run(_from_redis(address, keys))
    except redis.exceptions.RedisError as error:
        status = _without_redis(f"cannot use Redis at {address}: {describe(error)}")
    if not status["leader"]:
        namespace = shared.namespace(lease_namespace)
        status, stored = asyncio.run(_with_lease(status, kubeconfig, namespace, scheduler_name))
        if not status["leader"] and "redis_error" in status:
            _print_last_leader(status, stored, as_json)
            fail(f"{status['redis_error'].rstrip('.')}; no leader is seen to work without it", 1)
    if as_json:
        typer.echo(json.dumps(status, indent=2))
    else:
        _print(status)


async def _from_redis(address: RedisAddress, keys: Keys) -> dict[str, Any]:
    async with address.async_client(2) as client:
        return await RedisView(client, keys).status()


def _without_redis(problem: str) -> dict[str, Any]:
    return {
        "leader": None,
        "epoch": None,
        "last_leader": None,
        "replicas": [],
        "workers": [],
        "queues": dict.fromkeys(QUEUES),
        "stages": {},
        "stall": {"cause": problem, "seconds": None},
        "warnings": [],
        "without_redis": "",
        "redis_error": problem,
    }


async def _with_lease(
    status: dict[str, Any], kubeconfig: Path | None, namespace: str, name: str
) -> tuple[dict[str, Any], Stored | None]:
    # Imported here because it takes longer to load than a healthy status takes to print.
    from cluster.cli import by_lease

    problem = status.get("redis_error")
    try:
        async with by_lease.opened(kubeconfig, namespace, name) as lease:
            stored = await lease.read()
            alone = stored and stored.notice and stored.notice.without_redis
            leader = leader_in(await by_lease.renewed(lease, stored)) if problem or alone else None
    except by_lease.NoLease as error:
        typer.echo(f"berth: cannot ask the API server who leads: {error}", err=True)
        return status, None
    if problem and stored:
        status = status | {"epoch": stored.log.epoch, "last_leader": stored.holder}
    if leader:
        status = led_by(leader, status)
        if problem:
            status["warnings"].append(f"Only the leader is listed, since this command {problem}")
    return status, stored


def _print_last_leader(status: dict[str, Any], stored: Stored | None, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(status, indent=2))
    elif stored:
        typer.echo(
            f"By the Lease, {_plain(stored.holder)} led last, in epoch {stored.log.epoch}, "
            f"and left {len(stored.log.intents)} intents open."
        )


def _print(status: dict[str, Any]) -> None:
    console = Console(highlight=False)
    leader = f"{status['leader']} (epoch {status['epoch']})" if status["leader"] else "none"
    console.print(_plain(f"Leader  {leader}"))
    counts = status["queues"] | {stage: n for stage, n in status["stages"].items() if n}
    console.print(_plain("Queues  " + ", ".join(f"{n} {name}" for name, n in counts.items())))
    if stall := status["stall"]:
        duration = "" if stall["seconds"] is None else f"for {stall['seconds']:.0f} s: "
        console.print(_plain(f"Stall   {duration}{stall['cause']}"), soft_wrap=True)
    for warning in status["warnings"]:
        console.print(_plain(f"Warning {warning}"), soft_wrap=True)
    replicas = [
        (r["id"], r["role"], r["version"], f"http://{r['ui']}", r["reason"] or "ready")
        for r in status["replicas"]
    ]
    workers = [
        (
            w["id"],
            w["shards"],
            w["version"],
            w["reason"] or ("synced" if w["synced"] == w["shards"] else "syncing"),
        )
        for w in status["workers"]
    ]
    _table(console, ("REPLICA", "ROLE", "VERSION", "STATUS PAGE", "STATE"), replicas)
    _table(console, ("WORKER", "SHARDS", "VERSION", "STATE"), workers)


def _table(console: Console, headers: tuple[str, ...], rows: list[Any]) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    console.print()
    console.print(table if rows else f"No {headers[0].lower()}s.")


def _plain(value: object) -> Text:
    """Neither Rich's markup nor the terminal's escape codes."""
    return Text(printable(str(value)))
