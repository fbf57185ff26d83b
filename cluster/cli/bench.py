"""`berth bench`: measure Berth, beside the real kube-scheduler where that makes sense."""

import math
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from cluster.cli.options import fail, option
from cluster.lab.audit import AuditError
from cluster.lab.bench import (
    contention,
    decisions,
    features,
    latency,
    memory,
    no_api,
    offload,
    plugins,
    shadow,
    tables,
    throughput,
    tracing,
    workloads,
)
from cluster.lab.bench.images import Images
from cluster.lab.bench.meters import VIOLATION, Row
from cluster.lab.bench.report import Report
from cluster.lab.bench.settings import Contender, Part, Settings
from cluster.lab.sandbox import openb, terminal
from cluster.lab.sandbox.errors import InputError, LabError

_PARTS: dict[Part, Callable[[Settings, Images], Iterator[Row]]] = {
    Part.THROUGHPUT: throughput.measure,
    Part.TRACING: tracing.measure,
    Part.LATENCY: latency.steady,
    Part.OVERTAKE: latency.overtake,
    Part.LONE_POD: latency.lone_pod,
    Part.NO_API: no_api.throughput,
    Part.FAN_OUT: no_api.fan_out,
    Part.OFFLOAD: offload.measure,
    Part.COSTLY_PLUGIN: plugins.costly,
    Part.SLEEPING_PLUGIN: plugins.sleeping,
    Part.SCALE: no_api.scale,
    Part.MEMORY: memory.measure,
    Part.GANGS: features.of_gangs,
    Part.QUEUES: features.of_queues,
    Part.LARGE_GANG: decisions.large_gang,
    Part.WAITING_GANGS: contention.gpu_frees,
    Part.QUOTAS: contention.quotas,
    Part.EVICTING_GANG: contention.evicting_gang,
    Part.PACKING: decisions.packing,
    Part.SHADOW: shadow.measure,
}
_PARTS_HELP = f"Any of {', '.join(Part)}. Default: throughput."


def command(
    parts: Annotated[
        list[Part] | None, typer.Argument(metavar="[PART]...", help=_PARTS_HELP)
    ] = None,
    workload: Annotated[
        list[str] | None,
        option("--workload", f"Repeat for several. Default: all of {', '.join(workloads.NAMES)}."),
    ] = None,
    contender: Annotated[
        list[Contender] | None, option("--contender", "Whose throughput. Default: all.")
    ] = None,
    openb_files: Annotated[
        tuple[Path, Path] | None,
        option("--openb", "The trace's two files.", metavar="NODES.csv PODS.csv"),
    ] = None,
    nodes: Annotated[
        int | None, option("--nodes", "Default: each part's own.", min=1, max=200_000)
    ] = None,
    pods: Annotated[
        int | None, option("--pods", "Default: each part's own.", min=2, max=400_000)
    ] = None,
    runs: Annotated[
        int | None, option("--runs", "Default: 3 for rates and starts, else 1.", min=1, max=100)
    ] = None,
    cap: Annotated[
        float | None, option("--cap", "Stop timing a rate after this many seconds.", min=0.1)
    ] = None,
    rate: Annotated[float, option("--rate", "Pods a second, for latency.", min=1, max=5000)] = 100,
    replicas: Annotated[int, option("--replicas", "Berth's replicas.", min=1, max=9)] = 2,
    workers: Annotated[int, option("--workers", "Berth's workers.", min=0, max=32)] = 2,
    run_flag: Annotated[
        list[str] | None, option("--run-flag", "For `berth run`: --run-flag=--batch-size=64.")
    ] = None,
    run_env: Annotated[
        list[str] | None,
        option(
            "--run-env",
            "A variable for `berth run` and its workers.",
            metavar="NAME=VALUE",
        ),
    ] = None,
    out: Annotated[
        Path, option("--out", "Gets bench.md, bench.json and throughput.svg after every run.")
    ] = Path("bench-results"),
    data: Annotated[
        Path | None, option("--data", "Keep the prepared clusters here, for later invocations.")
    ] = None,
    prepare_only: Annotated[
        bool, option("--prepare-only", "Only fill --data with throughput's clusters.")
    ] = False,
) -> None:
    """Benchmark Berth in sandboxes on this machine, which should be otherwise idle."""
    settings = Settings(
        workloads=tuple(dict.fromkeys(workload or ())),
        contenders=tuple(dict.fromkeys(contender or Contender)),
        nodes=nodes,
        pods=pods,
        runs=runs,
        cap=cap,
        rate=rate,
        replicas=replicas,
        workers=workers,
        berth_flags=tuple(run_flag or ()),
        berth_env=dict(map(_variable, run_env or ())),
        openb=openb_files,
    )
    chosen = list(dict.fromkeys(parts or [Part.THROUGHPUT]))
    report = Report(out, shlex.join(["berth", *sys.argv[1:]]))
    with terminal.command_errors(), tempfile.TemporaryDirectory(prefix="berth-data-") as scratch:
        _check(settings, chosen)
        terminal.prepare_report(data)
        if prepare_only:
            _prepare(settings, data)
            return
        terminal.prepare_report(out)
        try:
            _measure(chosen, settings, Images(data or Path(scratch)), report)
        finally:
            if report.runs:
                typer.echo(report.text())
    if any(run.get("void") == VIOLATION for runs in report.runs.values() for run in runs):
        fail(f"{VIOLATION}; {out / 'bench.json'} has the details", 1)
    if not all(map(tables.medians, report.runs.values())):
        fail("a part has no run that counts", 1)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        fail(f"--run-env takes NAME=VALUE, not {text!r}")
    return name, value


def _check(settings: Settings, parts: list[Part]) -> None:
    for name in settings.workloads:
        if name not in workloads.NAMES:
            raise InputError(f"no workload is named {name!r}; try {', '.join(workloads.NAMES)}")
    if settings.openb:
        openb.read_nodes(settings.openb[0])
        openb.read_pods(settings.openb[1])
    elif "openb" in settings.workloads or Part.PACKING in parts:
        raise InputError("the openb workload needs --openb NODES.csv PODS.csv")
    if not math.isfinite(settings.rate + (settings.cap or 0)):
        raise InputError("--rate and --cap must be finite numbers")
    without_api = any(part in (Part.NO_API, Part.FAN_OUT, Part.SCALE) for part in parts)
    if without_api and settings.workloads and workloads.BASIC.keys().isdisjoint(settings.workloads):
        raise InputError(f"without an API server the workloads are {', '.join(workloads.BASIC)}")
    if Part.LATENCY in parts and settings.replicas < 2:
        raise InputError("latency kills the leader, so it needs --replicas 2 or more")


def _prepare(settings: Settings, data: Path | None) -> None:
    if data is None:
        raise InputError("--prepare-only needs --data DIRECTORY")
    for name in workloads.chosen(settings):
        Images(data).prepare(workloads.build(name, settings))


def _measure(parts: list[Part], settings: Settings, images: Images, report: Report) -> None:
    for part in parts:
        terminal.say(f"Measuring {part}...")
        try:
            for run in _PARTS[part](settings, images):
                terminal.say(tables.describe(run))
                report.add(part, run)
        except (LabError, AuditError, ConnectionError) as error:  # the other parts may still work
            report.add(part, {"case": part, "void": f"it failed: {error}"})
