"""`berth up`: a local cluster with Berth in it."""

import re
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli import shared
from cluster.cli.options import ConfigFile, fail, option
from cluster.lab.sandbox import Sandbox, devices, objects, roles, terminal
from cluster.simulate import nodes as written_nodes
from cluster.simulate import sources
from cluster.simulate.objects import Inventory
from workers.config.errors import InputError, printable

_MAX_NODES = 5000


def command(
    nodes: Annotated[
        str,
        option("--nodes", "How many nodes to simulate, or a file of them.", metavar="COUNT|FILE"),
    ] = "20",
    gpus: Annotated[
        int,
        option(
            "--devices", "GPUs on each node, for ResourceClaims.", min=0, max=devices.MAX_PER_SLICE
        ),
    ] = 0,
    replicas: Annotated[int, option("--replicas", "Scheduler replicas.", min=0, max=9)] = 3,
    workers: Annotated[int, option("--workers", "Celery workers.", min=0, max=16)] = 2,
    config: ConfigFile = None,
    sentinel: Annotated[bool, option("--sentinel", "Run three Redis under Sentinel.")] = False,
    jaeger: Annotated[bool, option("--jaeger/--no-jaeger", "Collect traces.")] = True,
    directory: Annotated[
        Path | None,
        option("--directory", "Keep the cluster's data and logs here.", file_okay=False),
    ] = None,
) -> None:
    """Run a local cluster with Berth until Ctrl-C. Only the kubelets are simulated."""
    # Refuse a bad file before any server starts.
    loaded = shared.configuration(config, Sandbox.scheduler_name)
    try:
        fleet = _fleet(nodes)
    except InputError as error:
        fail(str(error))
    args = [f"--config={config.absolute()}"] if config else []
    with terminal.command_errors():
        terminal.say("Starting etcd, the API server, the controller manager and Redis...")
        with Sandbox(
            controller_manager=True,
            kubelets=True,
            jaeger=jaeger,
            sentinel=sentinel,
            device_gates=gpus > 0,
            directory=directory,
        ) as sandbox:
            roles.allow_reading(sandbox.api, shared.plugin_collections(loaded))
            sandbox.api.create_missing(fleet + devices.equip(fleet, gpus))
            terminal.say(f"Starting {replicas} replicas and {workers} workers...")
            members = [sandbox.start_replica(f"replica-{i}", *args) for i in range(replicas)]
            members += [sandbox.start_worker(f"worker-{i}", *args) for i in range(workers)]
            for member in members:
                member.wait_ready()
            leads = f"{sandbox.wait_leader().id} leads" if replicas else "no scheduler runs"
            typer.echo(f"The sandbox is up, with {len(fleet)} simulated nodes; {leads}.")
            typer.echo(terminal.describe(sandbox))
            typer.echo("Berth schedules pods that have `schedulerName: berth`.")
            if gpus:
                typer.echo(f"Claims ask for the nodes' GPUs by the DeviceClass {devices.DRIVER}.")
            terminal.stay_up(sandbox)


def _fleet(argument: str) -> list[objects.Object]:
    """A file is read as `berth simulate` reads it, and only its nodes are taken."""
    if re.fullmatch(r"[-+]?[0-9]{1,20}", argument):
        _check_count(int(argument))
        return objects.fleet(int(argument))
    inventory = Inventory()
    sources.read([argument], inventory)
    if not inventory["Node"]:
        raise InputError(f"--nodes: {argument} holds no Node")
    _check_count(len(inventory["Node"]))
    inventory.version = written_nodes.kubelets_version(inventory)
    written_nodes.register(inventory)
    for note in inventory.notes:
        terminal.say(printable(note))
    return [written_nodes.healthy(node) for node in inventory.all("Node")]


def _check_count(nodes: int) -> None:
    if not 0 <= nodes <= _MAX_NODES:
        raise InputError(f"--nodes: the sandbox takes 0 to {_MAX_NODES:,} nodes, not {nodes:,}")
