"""`berth shadow`: would Berth have decided as this cluster's scheduler does?"""

import asyncio
import signal
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from cluster.cli import shared
from cluster.cli.options import ConfigFile, Json, Kubeconfig, fail, option
from cluster.kube.client import ApiClient, ApiError
from cluster.kube.credentials import Credentials, CredentialsError
from cluster.shadow import report as reports
from cluster.shadow.findings import Findings
from cluster.shadow.page import page
from cluster.shadow.watching import watch
from workers.config.errors import printable
from workers.engine import SchedulerConfig


def command(
    kubeconfig: Kubeconfig = None,
    config: ConfigFile = None,
    seconds: Annotated[
        float | None, option("--seconds", "How long to watch. Default: until Ctrl-C.", min=0.1)
    ] = None,
    report: Annotated[Path, option("--report", "Where to write the HTML report.")] = Path(
        "shadow-report.html"
    ),
    as_json: Json = False,
) -> None:
    """Watch another scheduler, and judge each of its binds. Writes nothing to the cluster."""
    settings = shared.configuration(config, "default-scheduler").config
    if report.is_dir() or not report.parent.is_dir():
        fail(f"--report must name a file in a folder that exists, not {report}")
    try:
        findings = asyncio.run(_watch(Credentials(kubeconfig), settings, seconds))
    except CredentialsError as error:
        fail(printable(str(error)))
    except ApiError as error:
        fail(printable(f"cannot read the cluster: {error}"), code=1)
    findings.configuration = config.name if config else ""
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(findings)))
    else:
        typer.echo("\n".join(reports.summary(findings)))
    try:
        report.write_text(page(findings), encoding="utf-8")
    except OSError as error:
        fail(f"cannot write the report: {error}", code=1)
    typer.echo(f"The report is in {report}.", err=True)


async def _watch(
    credentials: Credentials, config: SchedulerConfig, seconds: float | None
) -> Findings:
    stop, console, told = asyncio.Event(), Console(stderr=True), False
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    def show(findings: Findings) -> None:
        nonlocal told
        if not told:
            console.print("Watching. Ctrl-C ends it with a report.")
        told = True
        status.update(f"{findings.observed:,} binds, {len(findings.differed):,} differed")

    with console.status("Listing the cluster") as status:
        async with ApiClient(credentials) as client:
            return await watch(client, config, seconds, stop, show)
