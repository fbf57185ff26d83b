"""`berth traces`: where pods' time went, from Jaeger."""

import time
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from cluster.cli.options import Json, fail, option
from cluster.traces import terminal
from cluster.traces.jaeger import Jaeger, JaegerError, Trace
from cluster.traces.summary import summarise
from workers.config.errors import printable

_OTHER_TRACES = 1000  # cycles, and takeovers
_CLOCK_SKEW = 60


def command(
    jaeger_url: Annotated[
        str, option("--jaeger-url", "The address of Jaeger's UI.", metavar="URL")
    ],
    last: Annotated[
        int, option("--last", "How many of the latest pods to read.", min=1, max=100_000)
    ] = 1000,
    hours: Annotated[
        int, option("--hours", "Read pods that were created within this time.", min=1, max=24 * 366)
    ] = 24,
    service_name: Annotated[
        str, option("--service-name", "The replicas' OTEL_SERVICE_NAME, if they have one.")
    ] = "berth-scheduler",
    as_json: Json = False,
) -> None:
    """Say where pods' time went: by stage, by worker and in failovers. Reads Jaeger."""
    try:
        jaeger = Jaeger(jaeger_url, service_name)
    except JaegerError as error:
        fail(str(error))
    since = time.time() - hours * 3600
    try:
        pods = _read(jaeger, "schedule", "pods", since, last)
        if not pods:
            raise JaegerError(
                f"{jaeger.url} has no trace of a pod from the service {service_name} in the last "
                f"{hours} h; tracing is off until the replicas have OTEL_EXPORTER_OTLP_ENDPOINT"
            )
        first_pod = min(trace.root.start for trace in pods)
        cycles = _read(jaeger, "cycle", "cycles", first_pod, _OTHER_TRACES)
        takeovers = _read(jaeger, "takeover", "takeovers", since, _OTHER_TRACES)
    except JaegerError as error:
        fail(printable(str(error)), code=1)
    summary = summarise(pods, cycles, takeovers, jaeger.url)
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(summary)))
    else:
        terminal.show(summary)


def _read(jaeger: Jaeger, root: str, what: str, since: float, limit: int) -> list[Trace]:
    console, doing = Console(stderr=True, highlight=False), f"Reading up to {limit:,} {what}"
    if not console.is_terminal:
        console.print(f"{doing}.")
    until = max(time.time(), since) + _CLOCK_SKEW
    with console.status(doing) as status:

        def progress(read: int) -> None:
            if read % 100 == 0:
                status.update(f"{doing}: {read:,}")

        return jaeger.search(root, since, until, limit, progress)
