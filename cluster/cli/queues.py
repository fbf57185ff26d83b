"""`berth queues`: who has how much of the cluster, and who waits in what order?"""

import asyncio
from typing import Annotated, Any

import msgspec
import typer

from cluster.cli import shared
from cluster.cli.options import (
    ConfigFile,
    Json,
    Kubeconfig,
    LeaseNamespace,
    SchedulerName,
    fail,
    option,
)
from cluster.explain import line, sharing, terminal
from cluster.explain.inquiry import Inquiry
from cluster.explain.sharing import Sharing
from cluster.kube.client import ApiClient, ApiError
from cluster.kube.credentials import Credentials, CredentialsError
from workers.config.errors import printable, quote
from workers.model import ModelError


def command(
    name: Annotated[
        str,
        typer.Argument(
            metavar="[NAME]",
            help="A Queue, or an ElasticQuota's namespace: only that, with all who wait in it.",
            show_default=False,
        ),
    ] = "",
    kubeconfig: Kubeconfig = None,
    url: Annotated[
        str, option("--redis", "Without it, only the API server is asked.", metavar="URL")
    ] = "",
    scheduler_name: SchedulerName = "berth",
    lease_namespace: LeaseNamespace = "kube-system",
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Show each queue's guarantee, share, use and demand, and who waits in what order."""
    shared.keys(scheduler_name)
    redis = shared.redis_address(url) if url else None
    lease_namespace = shared.namespace(lease_namespace)
    settings = shared.configuration(config, scheduler_name).config if config else None

    async def ask() -> Sharing:
        async with ApiClient(Credentials(kubeconfig)) as client:
            return await Inquiry(client, redis, scheduler_name, lease_namespace, settings).sharing()

    try:
        found = asyncio.run(ask())
    except CredentialsError as error:
        fail(printable(str(error)))
    except (ApiError, ModelError) as error:
        fail(printable(f"cannot read the cluster: {error}"), code=1)
    if name and not (found := found.under(name)).queues:
        fail(printable(f"there is no Queue {quote(name)}, nor such a namespace with a quota"))
    if as_json:
        terminal.show_json(_as_json(found))
    else:
        terminal.show(sharing.sections(found, every_unit=bool(name)))


def _as_json(found: Sharing) -> dict[str, Any]:
    fields = msgspec.structs.asdict
    return fields(found) | {
        "waiting": [
            fields(u) | {"starts_by": line.starts_by(u, found.held)} for u in found.waiting
        ],
        "held": [fields(room) | {"starts_by": room.starts_by or None} for room in found.held],
    }
