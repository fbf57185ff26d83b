"""`berth simulate`: would these pods fit, and where?"""

import asyncio
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from cluster.cli.options import ConfigFile, Json, Kubeconfig, SchedulerName, fail, option
from cluster.explain import terminal
from cluster.simulate import scenario, sources, summary
from cluster.simulate.objects import Inventory
from cluster.simulate.simulation import Simulation
from workers import config as configuration
from workers.config.errors import InputError, printable, quote
from workers.engine import SchedulerConfig, default_config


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
    namespace: Annotated[str, option("--namespace", "For objects that name none.")] = "default",
    add_nodes: Annotated[
        list[str] | None,
        option("--add-nodes", "Add COUNT empty copies of a node.", metavar="NODE=COUNT"),
    ] = None,
    remove_nodes: Annotated[
        list[str] | None,
        option("--remove-nodes", "Remove nodes and place their pods again.", metavar="NAME|GLOB"),
    ] = None,
    config: ConfigFile = None,
    scheduler_name: SchedulerName = "berth",
    tie_break: Annotated[TieBreak, option("--tie-break", "Among equals.")] = TieBreak.RANDOM,
    seed: Annotated[int, option("--seed", "For random ties.", min=0, max=2**63 - 1)] = 0,
    explain: Annotated[bool, option("--explain", "Say what would help pending pods.")] = False,
    check: Annotated[bool, option("--check", "Exit with 1 if a pod stays pending.")] = False,
    json: Json = False,
) -> None:
    """Say whether pods would fit, and where. Needs no servers and changes nothing."""
    # The variable alone must not send a simulation of some files to a cluster.
    source = context.get_parameter_source("kubeconfig")
    live = live or (source is not None and source.name == "COMMANDLINE")
    if not files and not live:
        fail("name a file or a folder, - for standard input, or --live")

    inventory = Inventory()
    try:
        copies = _copies(add_nodes or [])
        settings = replace(_load(config, scheduler_name), seed=seed, tie_break=tie_break.value)
        if live:
            _read_cluster(kubeconfig, inventory)
        sources.read(files or [], inventory, namespace)
        scenario.prepare(inventory, copies, remove_nodes or [])
        simulation = Simulation(inventory, settings, scheduler_name)
    except InputError as error:
        fail(str(error))
    simulation.run()

    for note in inventory.notes:
        terminal.remark(note)
    if json:
        terminal.show_json(
            summary.as_json(simulation, explain=explain) | {"notes": [*inventory.notes]}
        )
    else:
        terminal.show(summary.as_sections(simulation, explain=explain))
    if check and not all(outcome.node for outcome in simulation.outcomes.values()):
        raise typer.Exit(1)


def _copies(arguments: list[str]) -> dict[str, int]:
    copies: dict[str, int] = {}
    for argument in arguments:
        name, _, count = argument.partition("=")
        if not (count.isdecimal() and len(count) < 20):
            raise InputError(f"--add-nodes takes NODE=COUNT, not {quote(argument)}")
        copies[name] = copies.get(name, 0) + int(count)
    return copies


def _load(path: Path | None, scheduler_name: str) -> SchedulerConfig:
    if path is None:
        return default_config(scheduler_name)
    loaded = configuration.load(path, scheduler_name)
    for warning in loaded.warnings:
        terminal.remark(warning)
    return loaded.config


def _read_cluster(kubeconfig: Path | None, inventory: Inventory) -> None:
    # The API client is slow to import, and most simulations have no use for it.
    from cluster.kube.client import ApiClient, ApiError
    from cluster.kube.credentials import Credentials, CredentialsError
    from cluster.simulate import live

    async def read() -> None:
        async with ApiClient(Credentials(kubeconfig)) as client:
            await live.read(client, inventory)

    try:
        asyncio.run(read())
    except CredentialsError as error:
        fail(printable(str(error)))
    except ApiError as error:
        fail(printable(f"cannot read the cluster: {error}"), code=1)
