"""`berth demo`: schedule a Deployment in the sandbox, and kill the leader half-way."""

import sys
from collections import Counter
from typing import Annotated

import typer

from cluster.cli.options import option
from cluster.lab.chaos.replay import ReplayResult, submit
from cluster.lab.sandbox import Sandbox, objects, terminal

_PODS_PER_NODE = 20
_TRACE = "berth/trace-id"


def command(
    pods: Annotated[int, option("--pods", "Size of the Deployment.", min=2, max=10_000)] = 600,
    stay: Annotated[
        bool | None, option("--stay/--no-stay", "Stay up afterwards. Default: on a terminal.")
    ] = None,
) -> None:
    """Start the sandbox, schedule a Deployment, kill the leader half-way, and audit the result."""
    if stay is None:
        stay = sys.stdin.isatty() and sys.stdout.isatty()
    nodes = objects.fleet(3 * (pods // (3 * _PODS_PER_NODE) + 1))
    terminal.say("Starting etcd, the API server, the controller manager, Redis and Jaeger...")
    with (
        terminal.command_errors(),
        Sandbox(controller_manager=True, kubelets=True, jaeger=True) as sandbox,
    ):
        sandbox.api.create_many(nodes)
        terminal.say("Starting three replicas and two workers...")
        leader = sandbox.start_berth(replicas=3, workers=2)
        typer.echo(f"{leader.id} leads {len(nodes)} simulated nodes in three zones.")
        typer.echo(f"Creating a Deployment of {pods} pods. The leader gets SIGKILL half-way.")
        by_zone = [objects.spread({"app": "web"})]
        web = objects.deployment(
            objects.pod("web", "250m", "512Mi", topologySpreadConstraints=by_zone), pods
        )
        with terminal.progress_bar("Pods bound") as advance:
            outcome = submit(
                sandbox,
                lambda: sandbox.api.create(web),
                pods,
                kill_leader=True,
                on_progress=advance,
            )
        _show_placement(outcome, nodes)
        _show_explanation(sandbox)
        if stay:
            for replica in sandbox.replicas.values():
                if not replica.alive:
                    replica.restart()
            _show_trace(sandbox)
            typer.echo(f"\nThe sandbox is still up:\n{terminal.describe(sandbox)}")
            terminal.stay_up(sandbox)
        elif sandbox.notes:
            typer.echo("\n".join(sandbox.notes))
    raise typer.Exit(0 if outcome.audit.ok else 1)


def _show_placement(outcome: ReplayResult, nodes: list[objects.Object]) -> None:
    audit = outcome.audit
    holders = {term.epoch: term.holder for term in audit.leaders}
    typer.echo()
    for epoch, count in Counter(bind.epoch for bind in audit.binds).items():
        typer.echo(f"{holders.get(epoch or 0)} bound {count} pods in epoch {epoch}.")
    for fault in audit.faults:
        if fault.takeover is not None:
            typer.echo(f"From the kill to the new leader's first bind: {fault.takeover:.2f} s.")
    zone_of = {n["metadata"]["name"]: n["metadata"]["labels"][objects.ZONE] for n in nodes}
    zones = sorted(Counter(zone_of[bind.node] for bind in audit.binds).items())
    typer.echo("Pods by zone: " + ", ".join(f"{zone} {count}" for zone, count in zones) + ".")
    typer.echo(f"{outcome.shards}\n\n{audit.summary()}")


def _show_explanation(sandbox: Sandbox) -> None:
    sandbox.api.create(objects.pod("too-big", cpu=12))
    sandbox.wait_unschedulable("too-big")
    explained = sandbox.berth("explain", "too-big")
    typer.echo("\nOne more pod asks for 12 CPUs.\n$ berth explain too-big")
    typer.echo((explained.stdout or explained.stderr).rstrip())


def _show_trace(sandbox: Sandbox) -> None:
    """Link to a trace of the last leader: a killed one loses the spans that it had not sent."""
    annotations = [pod["metadata"].get("annotations", {}) for pod in sandbox.api.list("Pod")]
    traced = [(int(a["berth/epoch"]), a[_TRACE]) for a in annotations if _TRACE in a]
    if traced and sandbox.jaeger_url:
        typer.echo(f"\nOne pod's trace: {sandbox.jaeger_url}/trace/{max(traced)[1]}")
