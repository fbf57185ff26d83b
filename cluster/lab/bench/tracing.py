"""What tracing every pod costs: two copies of a cluster take turns, and one of them is traced."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from cluster.lab.bench import meters, workloads
from cluster.lab.bench.images import Images
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Settings
from cluster.lab.bench.timed_run import run_in_turns
from cluster.lab.bench.workloads import Workload
from cluster.lab.sandbox.collector import Collector

_OFF = {"OTEL_TRACES_EXPORTER": "none"}


def measure(settings: Settings, images: Images) -> Iterator[Row]:
    for number in settings.run_numbers(default=3):
        for name in settings.workloads or ("identical",):
            workload = workloads.build(name, settings)
            untraced: Row = {"workload": name, "case": "untraced", "run": number}
            traced: Row = untraced | {"case": "traced"}
            # Neither always goes first.
            pair = (untraced, traced) if number % 2 else (traced, untraced)
            with meters.void_on_failure(*pair):
                _run_pair(pair, workload, images, settings)
            if not (untraced["void"] or traced["void"]):
                traced |= costs(untraced, traced)
            yield from pair


def costs(untraced: Row, traced: Row) -> Row:
    """The share of each rate that was lost, within one pair."""
    rates = {
        "cost_percent": "pods_per_second",
        "with_events_cost_percent": "with_events_per_second",
    }
    return {
        cost: 100 * (1 - traced[rate] / untraced[rate])
        for cost, rate in rates.items()
        if traced[rate] and untraced[rate]
    }


def _run_pair(pair: Sequence[Row], workload: Workload, images: Images, settings: Settings) -> None:
    with ExitStack() as stack:
        collectors = [stack.enter_context(Collector()) for _ in pair]
        sides = []
        for row, collector in zip(pair, collectors, strict=True):
            tracing = collector.variables if row["case"] == "traced" else _OFF
            own = replace(settings, berth_env={**settings.berth_env, **tracing})
            sides.append((row, workload, own))
        run_in_turns(sides, images)
        for row, collector in zip(pair, collectors, strict=True):
            row["pods_traced"] = sum(span.name == "schedule" for span in collector.spans())
            if row["case"] == "traced" and row["pods_traced"] < row["binds"]:
                row["void"] = row["void"] or "spans were dropped"
