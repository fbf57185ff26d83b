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
from cluster.coordination.commit_log import CannotLead, Stored, Unconfirmed
from cluster.coordination.view import QUEUES, RedisView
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
    """Show the leader, replicas, workers, queues and any stall. Exits 1 without Redis."""
    address, keys = shared.redis_address(url), shared.keys(scheduler_name)
    try:
        status = asyncio.run(_from_redis(address, keys))
    except redis.exceptions.RedisError as error:
        problem = f"cannot use Redis at {address}, so nothing is being scheduled: {describe(error)}"
        stored = asyncio.run(_lease(kubeconfig, shared.namespace(lease_namespace), scheduler_name))
        _print_without_redis(problem, stored, as_json)
        fail(problem, 1)
    if as_json:
        typer.echo(json.dumps(status, indent=2))
    else:
        _print(status)


async def _from_redis(address: RedisAddress, keys: Keys) -> dict[str, Any]:
    async with address.async_client(2) as client:
        return await RedisView(client, keys).status()


async def _lease(kubeconfig: Path | None, namespace: str, name: str) -> Stored | None:
    # Imported here because they take longer to load than a healthy status takes to print.
    from cluster.kube.client import ApiClient
    from cluster.kube.credentials import Credentials, CredentialsError
    from cluster.kube.lease import LeaseStore

    try:
        async with ApiClient(Credentials(kubeconfig)) as client:
            return await LeaseStore(client, namespace, name, "", timeout=3).read()
    except (CredentialsError, Unconfirmed, CannotLead) as error:
        typer.echo(f"berth: cannot ask the API server instead: {error}", err=True)
        return None


def _print_without_redis(problem: str, stored: Stored | None, as_json: bool) -> None:
    if as_json:
        status: dict[str, Any] = {
            "leader": None,
            "epoch": stored and stored.log.epoch,
            "last_leader": stored and stored.holder,
            "replicas": [],
            "workers": [],
            "queues": dict.fromkeys(QUEUES),
            "stages": {},
            "stall": {"cause": problem, "seconds": None},
            "warnings": [],
            "redis_error": problem,
        }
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
