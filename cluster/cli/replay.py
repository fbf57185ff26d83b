"""`berth replay`: a production trace through the real API server."""

from pathlib import Path
from typing import Annotated

import typer
import yaml

from cluster.cli.options import option
from cluster.lab.audit.report import write_html
from cluster.lab.chaos.replay import replay
from cluster.lab.sandbox import Sandbox, openb, terminal


def command(
    nodes_file: Annotated[Path, typer.Argument(metavar="NODES.csv", help="The node list.")],
    pods_file: Annotated[Path, typer.Argument(metavar="PODS.csv", help="The pod list.")],
    kill_leader: Annotated[bool, option("--kill-leader", "SIGKILL the leader half-way.")] = False,
    report: Annotated[
        Path | None, option("--report", "Write replay.json and replay.html to this directory.")
    ] = None,
    manifests: Annotated[
        bool, option("--manifests", "Only print the nodes and pods as YAML.")
    ] = False,
) -> None:
    """Schedule Alibaba's cluster-trace-gpu-v2023 in the sandbox, and audit the result."""
    with terminal.command_errors():
        nodes, pods = openb.read_nodes(nodes_file), openb.read_pods(pods_file)
        if manifests:
            typer.echo(yaml.safe_dump_all(nodes + pods), nl=False)
            return
        terminal.prepare_report(report)
        terminal.say(f"Starting a sandbox for {len(nodes):,} nodes and {len(pods):,} pods...")
        with Sandbox() as sandbox, terminal.progress_bar("Pods decided") as advance:
            outcome = replay(sandbox, nodes, pods, kill_leader, advance)
        typer.echo(f"From the first pod created to the last decided: {outcome.seconds:.1f} s.")
        typer.echo(f"{outcome.shards}\n{outcome.audit.summary()}")
        if report:
            outcome.audit.write_json(report / "replay.json")
            write_html(outcome.audit, report / "replay.html")
    raise typer.Exit(0 if outcome.audit.ok else 1)
