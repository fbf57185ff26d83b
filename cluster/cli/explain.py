"""`berth explain`: why is this pod pending, or why that node?"""

import asyncio
from typing import Annotated

import typer

from cluster.cli import shared
from cluster.cli.options import ConfigFile, Json, Kubeconfig, SchedulerName, fail, option
from cluster.explain import report, terminal
from cluster.explain.answer import Answer
from cluster.explain.inquiry import Inquiry
from cluster.kube.client import ApiClient, ApiError
from cluster.kube.credentials import Credentials, CredentialsError
from workers.config.errors import printable, quote
from workers.config.selectors import is_subdomain

_NOT_FOUND = 404


def command(
    pod: Annotated[str, typer.Argument(metavar="[NAMESPACE/]POD", help="The pod to explain.")],
    kubeconfig: Kubeconfig = None,
    url: Annotated[
        str, option("--redis", "Without it, only the API server is asked.", metavar="URL")
    ] = "",
    namespace: Annotated[str, option("--namespace", "If POD names none.")] = "default",
    scheduler_name: SchedulerName = "berth",
    lease_namespace: Annotated[
        str, option("--lease-namespace", "Where the Lease is, read when Redis is down.")
    ] = "kube-system",
    config: ConfigFile = None,
    jaeger_url: Annotated[
        str, option("--jaeger-url", "For the link to the trace. Default: the leader's.")
    ] = "",
    as_json: Json = False,
) -> None:
    """Say why a pod is pending, or why it got its node."""
    if "/" in pod:
        namespace, _, pod = pod.partition("/")
    if not (is_subdomain(namespace) and is_subdomain(pod)):
        fail(printable(f"{quote(f'{namespace}/{pod}')} is not a pod's [NAMESPACE/]NAME"))
    shared.keys(scheduler_name)
    redis = shared.redis_address(url) if url else None
    lease_namespace = shared.namespace(lease_namespace)
    settings = shared.configuration(config, scheduler_name).config if config else None

    async def ask() -> Answer:
        async with ApiClient(Credentials(kubeconfig)) as client:
            inquiry = Inquiry(client, redis, scheduler_name, lease_namespace, settings, jaeger_url)
            return await inquiry.about(namespace, pod)

    try:
        answer = asyncio.run(ask())
    except CredentialsError as error:
        fail(printable(str(error)))
    except ApiError as error:
        if error.status == _NOT_FOUND:
            fail(f"there is no pod {pod} in the namespace {namespace}")
        fail(printable(f"cannot read the cluster: {error}"), code=1)
    if as_json:
        terminal.show_json(answer)
    else:
        terminal.show(report.answer(answer))
