"""`berth simulate`: would these pods fit, and where?"""

import asyncio
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from cluster.cli import history, shared
from cluster.cli.options import (
    Json,
    Kubeconfig,
    LeaseNamespace,
    SchedulerName,
    fail,
    option,
)
from cluster.explain import terminal
from cluster.simulate import nodes, planning, plugin_kinds, sources, summary
from cluster.simulate.objects import Inventory
from cluster.simulate.scenario import Changes
from cluster.simulate.verdict import DEFAULT_SCHEDULER
from workers import config as configuration
from workers.config.errors import InputError, printable, quote
from workers.engine import SchedulerConfig, default_config
from workers.model import ModelError, ServerVersion

_QUIET_SECONDS = 3  # a search that takes longer reports each step
_REPORT = Path("jobs-report.html")


class TieBreak(StrEnum):
    RANDOM = "random"
    ROUND_ROBIN = "round-robin"


def command(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE...", help="Manifests, dumps or folders; - for standard input."
        ),
    ] = None,
    live: Annotated[bool, option("--live", "Start from the running cluster, read-only.")] = False,
    kubeconfig: Kubeconfig = None,
    url: Annotated[
        str, option("--redis", "With --live, for a leader's long configuration.", metavar="URL")
    ] = "",
    lease_namespace: LeaseNamespace = "kube-system",
    namespace: Annotated[str, option("--namespace", "For objects that name none.")] = "default",
    add_nodes: Annotated[
        list[str] | None,
        option(
            "--add-nodes",
            "Add empty copies of a node; auto finds how many.",
            metavar="NODES=COUNT|auto",
        ),
    ] = None,
    remove_nodes: Annotated[
        list[str] | None,
        option("--remove-nodes", "Delete nodes and place their pods again.", metavar="NODES"),
    ] = None,
    fail_nodes: Annotated[
        list[str] | None,
        option("--fail-nodes", "An outage: the nodes stay, unreachable.", metavar="NODES"),
    ] = None,
    kubernetes_version: Annotated[
        str | None,
        option(
            "--kubernetes-version",
            "Whose scheduling rules apply: by default the cluster's, or else 1.34's.",
            metavar="1.N",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        option("--config", "A KubeSchedulerConfiguration, or the chart's values.", metavar="FILE"),
    ] = None,
    scheduler_name: SchedulerName = "berth",
    tie_break: Annotated[TieBreak, option("--tie-break", "Among equals.")] = TieBreak.RANDOM,
    seed: Annotated[int, option("--seed", "For random ties.", min=0, max=2**63 - 1)] = 0,
    explain: Annotated[bool, option("--explain", "Say what would help pending pods.")] = False,
    check: Annotated[
        bool,
        option("--check", "Exit with 1 if a pod is pending or down, or anything is unchecked."),
    ] = False,
    allow_unchecked: Annotated[
        list[str] | None,
        option("--allow-unchecked", "Accept that this was not checked.", metavar="WHAT"),
    ] = None,
    jobs: Annotated[
        Path | None, option("--jobs", "Play this history of jobs in virtual time.", metavar="CSV")
    ] = None,
    checkpoint: Annotated[
        int | None,
        option("--checkpoint", "How often those save their work.", metavar="SECONDS", min=1),
    ] = None,
    report: Annotated[
        Path | None,
        option("--report", f"Where to write their plots: by default {_REPORT}.", metavar="FILE"),
    ] = None,
    json: Json = False,
) -> None:
    """Say whether pods would fit, and where. Needs no servers and changes nothing.

    NODES is a name, a glob, or a label selector such as topology.kubernetes.io/zone=b.
    """
    # The variable alone must not send a simulation of some files to a cluster.
    source = context.get_parameter_source("kubeconfig")
    live = live or (source is not None and source.name == "COMMANDLINE")
    if not files and not live:
        fail("name a file or a folder, - for standard input, or --live")

    started = time.monotonic()

    def progress(step: str) -> None:
        if time.monotonic() - started > _QUIET_SECONDS:
            terminal.remark(step)

    try:
        copies, auto = _copies(add_nodes or [])
        _check_flags(jobs, for_jobs=checkpoint or report, not_for_jobs=auto or explain or check)
        settings = _load(config, scheduler_name) if config else None
        version = None if kubernetes_version is None else _version(kubernetes_version)
        if live:
            settings, inventory = _read_cluster(
                kubeconfig, settings, url, scheduler_name, lease_namespace
            )
        else:
            settings = settings or default_config(scheduler_name)
            inventory = Inventory(plugin_kinds.of(settings))
        settings = replace(settings, seed=seed, tie_break=tie_break.value)
        sources.read(files or [], inventory, namespace, allow_empty=not check)
        inventory.version = version or nodes.kubelets_version(inventory)
        if warning := inventory.version.warning():
            inventory.note(warning)
        changes = Changes(copies, remove_nodes or (), fail_nodes or ())
        if jobs:
            cluster = (inventory, settings, scheduler_name, changes)
            page = report or _REPORT
            history.check_report(page, [jobs, config, kubeconfig, *sources.paths(files or [])])
            history.play(*cluster, source=jobs, checkpoint=checkpoint, page=page, json=json)
            return
        answer = planning.answer(
            inventory, settings, scheduler_name, changes, auto, allow_unchecked or (), progress
        )
    except InputError as error:
        fail(str(error))

    for note in answer.notes:
        terminal.remark(note)
    if json:
        terminal.show_json(summary.as_json(answer, explain=explain))
    else:
        terminal.show(summary.as_sections(answer, explain=explain))
    if check and not answer.is_all_clear:
        raise typer.Exit(1)


def _check_flags(jobs: Path | None, *, for_jobs: object, not_for_jobs: object) -> None:
    if for_jobs and not jobs:
        raise InputError("--checkpoint and --report need --jobs")
    if not_for_jobs and jobs:
        raise InputError("--jobs does not go with --check, --explain or --add-nodes NODES=auto")


def _copies(arguments: list[str]) -> tuple[dict[str, int], str | None]:
    """How many copies to make of which nodes, and the nodes whose count is to be found."""
    copies: dict[str, int] = {}
    auto = None
    for argument in arguments:
        chosen, _, count = argument.rpartition("=")
        if chosen and count == "auto":
            if auto is not None:
                raise InputError("only one --add-nodes can be auto")
            auto = chosen
        elif chosen and count.isdecimal() and len(count) < 20:
            copies[chosen] = copies.get(chosen, 0) + int(count)
        else:
            raise InputError(f"--add-nodes takes NODE=COUNT or NODE=auto, not {quote(argument)}")
    return copies, auto


def _version(written: str) -> ServerVersion:
    try:
        return ServerVersion.parse(written)
    except ModelError as error:
        raise InputError(f"--kubernetes-version: {error}") from None


def _load(path: Path, scheduler_name: str) -> SchedulerConfig:
    loaded = configuration.load(path, scheduler_name, or_values=True)
    for warning in loaded.warnings:
        terminal.remark(warning)
    return loaded.config


def _read_cluster(
    kubeconfig: Path | None,
    given: SchedulerConfig | None,
    url: str,
    scheduler_name: str,
    lease_namespace: str,
) -> tuple[SchedulerConfig, Inventory]:
    # The API client is slow to import, and most simulations have no use for it.
    from cluster.kube.client import ApiClient, ApiError
    from cluster.kube.credentials import Credentials, CredentialsError
    from cluster.simulate import installed, live

    shared.keys(scheduler_name)
    shared.namespace(lease_namespace)
    redis = shared.redis_address(url) if url else None

    async def read() -> tuple[SchedulerConfig, Inventory]:
        async with ApiClient(Credentials(kubeconfig)) as client:
            config, problem = given, None
            try:
                config = config or await installed.read(
                    client, redis, scheduler_name, lease_namespace
                )
            except installed.UnknownConfiguration as error:
                problem = f"{error}; the default profile is used, and --config names another"
            config = _beside_kube_scheduler(config or default_config(scheduler_name))
            inventory = Inventory(plugin_kinds.of(config))
            if problem:
                inventory.cannot_check("configuration", "the leader's configuration", problem)
            await live.read(client, inventory)
            return config, inventory

    try:
        return asyncio.run(read())
    except CredentialsError as error:
        fail(printable(str(error)))
    except ApiError as error:
        fail(printable(f"cannot read the cluster: {error}"), code=1)


def _beside_kube_scheduler(config: SchedulerConfig) -> SchedulerConfig:
    """Unless Berth has replaced it, kube-scheduler's pods are not bound by Berth's profiles."""
    theirs = default_config(DEFAULT_SCHEDULER).profiles
    return replace(config, profiles={**theirs, **config.profiles})
