"""Puts a summary into lines and tables, for the terminal and the HTML file alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from cluster.traces.stages import UNTRACED
from cluster.traces.summary import StageTimes, Summary, Takeover, Times
from cluster.traces.times import when
from cluster.traces.waits import Wait

_TAKEOVERS_SHOWN = 10


class Link(str):
    """A line that is an address."""


class Part(NamedTuple):
    title: str
    lines: Sequence[str] = ()
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    words: int = 1
    """How many of the first columns hold words. The others hold figures."""


def parts(summary: Summary, most: int) -> Iterator[Part]:
    """A list is cut after `most` entries."""
    yield Part("", list(_scope(summary)))
    if summary.stages:
        lines = []
        if any(stage.name == UNTRACED and stage.share >= 0.01 for stage in summary.stages):
            lines.append("Untraced time has no span: a leader was killed, or spans were dropped.")
        table = _stage_table("PODS", summary.stages, "whole wait", summary.wait)
        yield Part("Stages of the bound pods' wait", lines, *table)
    yield from _waits("namespace", summary.waits_by_namespace, most)
    yield from _waits("queue", summary.waits_by_queue, most)
    yield from _evictions(summary, most)
    if summary.cycle_stages:
        table = _stage_table("CYCLES", summary.cycle_stages, "whole cycle", summary.cycles)
        yield Part("Stages of a cycle", (), *table)
    if summary.workers:
        yield _workers(summary)
    yield Part("Takeovers", list(_takeover_lines(summary.takeovers)))
    if summary.slowest:
        yield Part("Slowest pods", list(_slowest(summary)))


def _scope(summary: Summary) -> Iterator[str]:
    yield f"{_count(summary.wait.count, 'pod')} bound, {when(summary.start)} to {when(summary.end)}"
    if summary.deleted:
        yield f"Left out of the stages: {_count(summary.deleted, 'pod')} deleted while pending."
    for what in summary.cut_short:
        yield f"Only the latest {what} were read. Raise --last, or narrow --since and --until."


def _waits(whose: str, waits: Sequence[Wait], most: int) -> Iterator[Part]:
    headings = [whose.upper(), "WAITED FOR", "PODS", "PENDING", "LONGEST", "IN ALL"]
    rows = [
        [w.name, w.cause, f"{w.pods:,}", f"{w.pending:,}", _duration(w.longest), _duration(w.total)]
        for w in waits[:most]
    ]
    if rows:
        yield Part(f"Waits by {whose} and cause", _rest(waits, most), headings, rows, words=2)


def _evictions(summary: Summary, most: int) -> Iterator[Part]:
    if not summary.evictions:
        yield Part("Evictions", ["No eviction in this time."])
        return
    rows = [
        [
            _in_queue(loss.loser, loss.loser_queue),
            _in_queue(loss.winner, loss.winner_queue),
            loss.cause,
            ", ".join(f"{amount} {resource}" for resource, amount in loss.held.items()),
            f"{loss.pods:,}",
            _duration(loss.ran_seconds) if loss.ran_seconds else "",
        ]
        for loss in summary.losses[:most]
    ]
    lines = [
        f"{_count(len(summary.evictions), 'pod')} evicted.",
        "Room and run time are sums over a row's pods.",
        *_rest(summary.losses, most),
    ]
    yield Part(
        "Evictions", lines, ["WHO", "LOST TO", "CAUSE", "ROOM", "PODS", "TOTAL RUN TIME"], rows, 4
    )
    latest = []
    for each in summary.evictions[: most // 2]:
        latest.append(f"{when(each.at)}, {each.key} from {each.node}. {each.why()}")
        latest.append(Link(summary.eviction_urls[each.uid]))
    yield Part("Latest evictions", latest)


def _in_queue(who: str, queue: str) -> str:
    return f"{who} ({queue})" if queue else who


def _rest(entries: Sequence[object], most: int) -> list[str]:
    cut = f"These are the {most} largest of {len(entries):,} rows; --json has all."
    return [cut] if len(entries) > most else []


def _stage_table(
    counted: str, stages: Iterable[StageTimes], whole: str, times: Times
) -> tuple[list[str], list[list[str]]]:
    rows = [[stage.name, *_cells(stage), f"{stage.share:.1%}"] for stage in stages]
    return ["STAGE", counted, "P50", "P99", "SHARE"], [*rows, [whole, *_cells(times), ""]]


def _workers(summary: Summary) -> Part:
    rows = []
    for worker in summary.workers:
        evaluate = _duration(worker.evaluate.p50) if worker.evaluate.count else "untraced"
        rows.append([worker.name, *_cells(worker.round_trip), evaluate, f"{worker.slowest_in:,}"])
    headings = ["WORKER", "ROUND TRIPS", "P50", "P99", "EVALUATE P50", "SLOWEST IN"]
    return Part("Workers", (), headings, rows)


def _takeover_lines(takeovers: Sequence[Takeover]) -> Iterator[str]:
    if not takeovers:
        yield "No takeover in this time."
        return
    total = _duration(sum(each.seconds for each in takeovers))
    cut = f"; the {_TAKEOVERS_SHOWN} longest follow" if len(takeovers) > _TAKEOVERS_SHOWN else ""
    yield f"{_count(len(takeovers), 'takeover')}, {total} in all{cut}"
    longest = sorted(takeovers, key=lambda each: each.seconds, reverse=True)[:_TAKEOVERS_SHOWN]
    for each in sorted(longest, key=lambda each: each.at):
        term = "cut short" if each.epoch is None else f"epoch {each.epoch}"
        yield f"{when(each.at)}, {each.leader}, {term}: {each.reason}"
        yield f"  took {_duration(each.seconds)} ({_longest(each.steps)})"
        yield f"  delayed {_count(each.pods_delayed, 'pod')}: {each.share:.1%} of all waiting"
        yield Link(each.url)


def _slowest(summary: Summary) -> Iterator[str]:
    for pod in summary.slowest:
        attempts = _count(pod.attempts, "attempt")
        yield f"{pod.pod}: {_duration(pod.seconds)}, {attempts} ({_longest(pod.stages)})"
        yield Link(pod.url)


def _cells(times: Times) -> list[str]:
    return [f"{times.count:,}", _duration(times.p50), _duration(times.p99)]


def _longest(parts: Mapping[str, float]) -> str:
    names = sorted(parts, key=lambda name: parts[name], reverse=True)[:2]
    return ", ".join(f"{name} {_duration(parts[name])}" for name in names)


def _duration(seconds: float) -> str:
    if seconds >= 600:
        return f"{seconds / 3600:,.1f} h" if seconds >= 7200 else f"{seconds / 60:.0f} min"
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
