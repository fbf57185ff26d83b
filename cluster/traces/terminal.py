"""Prints a summary."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from rich.console import Console
from rich.table import Table

from cluster.traces.stages import UNTRACED
from cluster.traces.summary import StageTimes, Summary, Takeover, Times
from workers.config.errors import printable

_TAKEOVERS_SHOWN = 10


def show(summary: Summary) -> None:
    # Names come from the cluster, so they are never markup. A wrapped link could not be clicked.
    console = Console(markup=False, emoji=False, highlight=False)

    def say(line: str = "") -> None:
        console.print(printable(line), soft_wrap=True)

    say(
        f"{_count(summary.wait.count, 'pod')} bound, {_when(summary.start)} to {_when(summary.end)}"
    )
    if summary.deleted:
        say(f"Left out: {_count(summary.deleted, 'pod')} deleted while pending.")
    if summary.stages:
        say()
        console.print(_stage_table("PODS", summary.stages, "whole wait", summary.wait))
    if any(stage.name == UNTRACED and stage.share >= 0.01 for stage in summary.stages):
        say("Untraced time has no span: a leader was killed, or spans were dropped.")
    if summary.cycle_stages:
        say()
        console.print(_stage_table("CYCLES", summary.cycle_stages, "whole cycle", summary.cycles))
    if summary.workers:
        say()
        console.print(_worker_table(summary))
    say()
    for line in _takeover_lines(summary.takeovers):
        say(line)
    if summary.slowest:
        say()
        say("Slowest pods")
    for pod in summary.slowest:
        attempts = _count(pod.attempts, "attempt")
        say(f"  {pod.pod}: {_duration(pod.seconds)}, {attempts} ({_longest(pod.stages)})")
        say(f"    {pod.url}")


def _stage_table(counted: str, stages: Iterable[StageTimes], whole: str, times: Times) -> Table:
    rows = [[stage.name, *_cells(stage), f"{stage.share:.1%}"] for stage in stages]
    rows.append([whole, *_cells(times), ""])
    return _table(["STAGE", counted, "P50", "P99", "SHARE"], rows)


def _worker_table(summary: Summary) -> Table:
    rows = []
    for worker in summary.workers:
        evaluate = _duration(worker.evaluate.p50) if worker.evaluate.count else "untraced"
        rows.append([worker.name, *_cells(worker.round_trip), evaluate, f"{worker.slowest_in:,}"])
    return _table(["WORKER", "ROUND TRIPS", "P50", "P99", "EVALUATE P50", "SLOWEST IN"], rows)


def _takeover_lines(takeovers: Sequence[Takeover]) -> Iterable[str]:
    if not takeovers:
        yield "No takeover in this time."
        return
    total = _duration(sum(each.seconds for each in takeovers))
    cut = f"; the {_TAKEOVERS_SHOWN} longest follow" if len(takeovers) > _TAKEOVERS_SHOWN else ""
    yield f"{_count(len(takeovers), 'takeover')}, {total} in all{cut}"
    longest = sorted(takeovers, key=lambda each: each.seconds, reverse=True)[:_TAKEOVERS_SHOWN]
    for each in sorted(longest, key=lambda each: each.at):
        term = "cut short" if each.epoch is None else f"epoch {each.epoch}"
        yield f"  {_when(each.at)}, {each.leader}, {term}: {each.reason}"
        yield f"    took {_duration(each.seconds)} ({_longest(each.steps)})"
        yield f"    delayed {_count(each.pods_delayed, 'pod')}: {each.share:.1%} of all waiting"
        yield f"    {each.url}"


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(headers[0], overflow="fold")
    for header in headers[1:]:
        table.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _cells(times: Times) -> list[str]:
    return [f"{times.count:,}", _duration(times.p50), _duration(times.p99)]


def _longest(parts: Mapping[str, float]) -> str:
    names = sorted(parts, key=lambda name: parts[name], reverse=True)[:2]
    return ", ".join(f"{name} {_duration(parts[name])}" for name in names)


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:,.2f} s"


def _when(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
