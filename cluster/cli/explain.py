"""`berth explain`: why is this pod pending, or why that node, or why was it evicted?"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Annotated

import typer

from cluster.cli import shared
from cluster.cli.options import (
    ConfigFile,
    JaegerQueryUrl,
    Json,
    Kubeconfig,
    LeaseNamespace,
    SchedulerName,
    ServiceName,
    fail,
    option,
)
from cluster.cli.traces import read_moment
from cluster.explain import past, report, terminal
from cluster.explain.answer import Answer, Overview
from cluster.explain.inquiry import Inquiry, NotFound
from cluster.explain.past import Archive, Past
from cluster.explain.section import Section
from cluster.explain.target import POD, Target, readings
from cluster.kube.client import ApiClient, ApiError
from cluster.kube.credentials import Credentials, CredentialsError
from cluster.traces.jaeger import SERVICE, JaegerError
from cluster.traces.times import when
from workers.config.errors import printable, quote
from workers.config.selectors import is_subdomain
from workers.model import ModelError

_PATIENCE = 30.0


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
        str, option("--jaeger-url", "For pods' stories. Default: the leader's.", metavar="URL")
    ] = "",
    query_url: JaegerQueryUrl = "",
    since: Annotated[
        str, option("--since", "How far back to search Jaeger, such as 90m or 30d. Default: 7d.")
    ] = "",
    service_name: ServiceName = SERVICE,
    as_json: Json = False,
) -> None:
    """Say why pods are pending, why a pod got its node, or why it was evicted."""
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
    start = read_moment("--since", since) if since else time.time() - past.LOOK_BACK

    def archive(url: str) -> Archive | None:
        try:
            return Archive(url, query_url, service_name, _PATIENCE) if url or query_url else None
        except JaegerError as error:
            fail(str(error))

    jaeger = archive(jaeger_url)

    async def ask() -> Answer | Overview:
        nonlocal jaeger
        async with ApiClient(Credentials(kubeconfig)) as client:
            inquiry = Inquiry(client, redis, scheduler_name, lease_namespace, settings, jaeger_url)
            try:
                return await (inquiry.about(targets) if targets else inquiry.about_all(namespace))
            finally:
                jaeger = archive(await inquiry.jaeger_url())

    def look_up(targets: list[Target], uid: str = "") -> Past | None:
        return jaeger.look_up(targets, start, uid) if jaeger and targets else None

    _answer(ask, look_up, targets, as_json=as_json)


def _answer(
    ask: Callable[[], Coroutine[None, None, Answer | Overview]],
    look_up: Callable[..., Past | None],
    targets: list[Target],
    *,
    as_json: bool,
) -> None:
    try:
        answer = asyncio.run(ask())
    except NotFound as error:
        _tell_of_the_gone(str(error), look_up(targets), as_json=as_json, named=bool(targets))
        return
    except (CredentialsError, ApiError, ModelError) as error:
        if not as_json and (found := look_up(targets)) and found.stories:
            terminal.show(past.sections(found))
        if isinstance(error, CredentialsError):
            fail(printable(str(error)))
        fail(printable(f"cannot read the cluster: {error}"), code=1)
    if isinstance(answer, Overview):
        named = f"{answer.namespace}/{answer.workload}"
        answer.past = look_up(readings(named, "") if answer.workload else [])
    elif answer.is_ours:
        answer.past = found = look_up([Target(answer.namespace, POD, answer.name)], answer.uid)
        if found:
            answer.trace_url = found.current.trace_url if found.current else found.unchecked_url
    if as_json:
        terminal.show_json(answer)
    elif isinstance(answer, Overview):
        terminal.show(report.overview(answer))
    else:
        terminal.show(report.answer(answer))


def _tell_of_the_gone(absence: str, found: Past | None, *, as_json: bool, named: bool) -> None:
    if found is None:
        hint = "; with --jaeger-url, Berth tells of pods that are gone" if named else ""
        fail(printable(absence + hint))
    if found.error:
        fail(printable(f"{absence}, and Jaeger could not be asked: {found.error}"))
    if not found.stories:
        fail(printable(f"{absence}, and Jaeger has no trace of it since {when(found.since)}"))
    if as_json:
        names = {"namespace": found.namespace, "name": found.name}
        terminal.show_json({**names, "state": "gone", "past": found})
    else:
        gone = f"{found.namespace}/{found.workload or found.name} no longer exists."
        terminal.show([Section(lines=[gone]), *past.sections(found)])
