"""`berth explain`: why is this pod pending, or why that node?"""

import asyncio
from typing import Annotated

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
from cluster.explain import report, terminal
from cluster.explain.answer import Answer, Overview
from cluster.explain.inquiry import Inquiry, NotFound
from cluster.explain.target import readings
from cluster.kube.client import ApiClient, ApiError
from cluster.kube.credentials import Credentials, CredentialsError
from workers.config.errors import printable, quote
from workers.config.selectors import is_subdomain
from workers.model import ModelError


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[[NAMESPACE/]POD | KIND/NAME]",
            help="A pod, or a workload such as deploy/web. Default: all pending pods.",
            show_default=False,
        ),
    ] = None,
    kubeconfig: Kubeconfig = None,
    url: Annotated[
        str, option("--redis", "Without it, only the API server is asked.", metavar="URL")
    ] = "",
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            envvar="BERTH_NAMESPACE",
            help='Default: "default" for a pod or workload, and otherwise all namespaces.',
        ),
    ] = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="List pending pods in all namespaces.")
    ] = False,
    scheduler_name: SchedulerName = "berth",
    lease_namespace: LeaseNamespace = "kube-system",
    config: ConfigFile = None,
    jaeger_url: Annotated[
        str, option("--jaeger-url", "For the link to the trace. Default: the leader's.")
    ] = "",
    as_json: Json = False,
) -> None:
    """Say why pods are pending, or why a pod got its node."""
    if words and all_namespaces:
        fail("--all-namespaces lists all pending pods, so it takes no name")
    namespace = None if all_namespaces else namespace or None
    if namespace and not is_subdomain(namespace):
        fail(printable(f"--namespace must be a namespace's name, not {quote(namespace)}"))
    if words and len(words) > 1:  # kubectl also takes "deploy web"
        words = [namespace or "default", *words]
    try:
        targets = readings("/".join(words), namespace or "default") if words else []
    except ValueError as error:
        fail(printable(str(error)))
    shared.keys(scheduler_name)
    redis = shared.redis_address(url) if url else None
    lease_namespace = shared.namespace(lease_namespace)
    settings = shared.configuration(config, scheduler_name).config if config else None

    async def ask() -> Answer | Overview:
        async with ApiClient(Credentials(kubeconfig)) as client:
            inquiry = Inquiry(client, redis, scheduler_name, lease_namespace, settings, jaeger_url)
            return await (inquiry.about(targets) if targets else inquiry.about_all(namespace))

    try:
        answer = asyncio.run(ask())
    except (CredentialsError, NotFound) as error:
        fail(printable(str(error)))
    except (ApiError, ModelError) as error:
        fail(printable(f"cannot read the cluster: {error}"), code=1)
    if as_json:
        terminal.show_json(answer)
    elif isinstance(answer, Overview):
        terminal.show(report.overview(answer))
    else:
        terminal.show(report.answer(answer))
