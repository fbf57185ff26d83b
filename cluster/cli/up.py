"""`berth up`: a local cluster with Berth in it."""

from pathlib import Path
from typing import Annotated

import typer

from cluster.cli import shared
from cluster.cli.options import ConfigFile, option
from cluster.lab.sandbox import Sandbox, devices, objects, roles, terminal


def command(
    nodes: Annotated[int, option("--nodes", "Simulated nodes.", min=0, max=5000)] = 20,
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
            fleet = objects.fleet(nodes)
            sandbox.api.create_missing(fleet + devices.equip(fleet, gpus))
            terminal.say(f"Starting {replicas} replicas and {workers} workers...")
            members = [sandbox.start_replica(f"replica-{i}", *args) for i in range(replicas)]
            members += [sandbox.start_worker(f"worker-{i}", *args) for i in range(workers)]
            for member in members:
                member.wait_ready()
            leads = f"{sandbox.wait_leader().id} leads" if replicas else "no scheduler runs"
            typer.echo(f"The sandbox is up, with {nodes} simulated nodes; {leads}.")
            typer.echo(terminal.describe(sandbox))
            typer.echo("Berth schedules pods that have `schedulerName: berth`.")
            if gpus:
                typer.echo(f"Claims ask for the nodes' GPUs by the DeviceClass {devices.DRIVER}.")
            terminal.stay_up(sandbox)
