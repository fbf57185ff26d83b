"""`berth traces`: who waited for what, and who was evicted for whom, from Jaeger."""

import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from cluster.cli.options import JaegerQueryUrl, Json, ServiceName, fail, option
from cluster.traces import terminal
from cluster.traces.jaeger import SERVICE, Jaeger, JaegerError, Trace, Traces
from cluster.traces.page import page
from cluster.traces.summary import Summary, summarise, with_waits_and_evictions
from cluster.traces.times import moment, when
from workers.config.errors import printable

_OTHER_TRACES = 1000  # cycles, and takeovers


def command(
    jaeger_url: Annotated[
        str, option("--jaeger-url", "The address of Jaeger's UI.", metavar="URL")
    ],
    query_url: JaegerQueryUrl = "",
    last: Annotated[
        int, option("--last", "How many pods, and evictions, to read.", min=1, max=100_000)
    ] = 1000,
    since: Annotated[
        str, option("--since", "Such as 90m, 2d or 2026-03-01T03:00 (UTC). Default: 24h.")
    ] = "",
    until: Annotated[str, option("--until", "In the same form. Default: now.")] = "",
    hours: Annotated[int, option("--hours", "As --since, in hours.", min=1, max=24 * 366)] = 24,
    service_name: ServiceName = SERVICE,
    html: Annotated[Path | None, option("--html", "Also write the report to this file.")] = None,
    as_json: Json = False,
) -> None:
    """Say where pods' time went, and who was evicted for whom. Reads Jaeger."""
    start, end = read_moment("--since", since or f"{hours}h"), None
    if until and (end := read_moment("--until", until)) <= start:
        fail(f"--until must be later than --since, which is {when(start)}")
    if html and (html.is_dir() or not html.parent.is_dir()):
        fail(printable(f"--html must name a file in a folder that exists, not {html}"))
    try:
        links, jaeger = Jaeger(jaeger_url).url, Jaeger(query_url or jaeger_url, service_name)
    except JaegerError as error:
        fail(str(error))
    try:
        summary = _summary(jaeger, links, start, end, last)
        if html:
            html.write_text(page(summary), encoding="utf-8", errors="replace")
    except (JaegerError, OSError) as error:
        fail(printable(str(error)), code=1)
    if as_json:
        typer.echo(msgspec.json.format(msgspec.json.encode(summary)))
    else:
        terminal.show(summary)


def read_moment(flag: str, text: str) -> float:
    try:
        return moment(text, time.time())
    except ValueError as error:
        fail(printable(f"{flag} {error}"))


def _summary(jaeger: Jaeger, links: str, since: float, until: float | None, last: int) -> Summary:
    cut_short = []

    def read(span: str, what: str, limit: int, since: float = since, **tags: str) -> Traces:
        console, doing = Console(stderr=True, highlight=False), f"Reading up to {limit:,} {what}"
        if not console.is_terminal:
            console.print(f"{doing}.")
        with console.status(doing) as status:

            def progress(read: int) -> None:
                if read % 100 == 0:
                    status.update(f"{doing}: {read:,}")

            found = jaeger.search(span, since, limit, until=until, tags=tags, progress=progress)
        if len(found) >= limit and span not in ("cycle", "takeover"):
            cut_short.append(f"{limit:,} {what}")
        return found

    ended = read("schedule", "pods", last)
    refused = read("attempt", "refused pods", last, since, **{"berth.result": "unschedulable"})
    waited = ended | refused | read("held back", "gated pods", last)
    evicted = read("evicted", "evictions", last)
    if not (waited or evicted):
        raise JaegerError(
            f"{jaeger.url} has no trace of a pod from the service {jaeger.service} since "
            f"{when(since)}; tracing is off until the replicas have OTEL_EXPORTER_OTLP_ENDPOINT"
        )
    pods, now = list(Trace.rooted(ended, "schedule")), until or time.time()
    first_pod = min((trace.root.start for trace in pods), default=since)
    cycles = list(Trace.rooted(read("cycle", "cycles", _OTHER_TRACES, first_pod), "cycle"))
    takeovers = list(Trace.rooted(read("takeover", "takeovers", _OTHER_TRACES), "takeover"))
    summary = summarise(pods, cycles, takeovers, links, (since, now))
    summary.cut_short = cut_short
    return with_waits_and_evictions(summary, waited, evicted, now, links)
