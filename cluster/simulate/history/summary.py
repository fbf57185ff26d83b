"""A playback, as JSON and in words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import structs

from cluster.explain.section import Section, counted, duration, some
from cluster.simulate.history.figures import Figures, Totals
from cluster.simulate.history.playback import Playback

_REASONS_SHOWN = 10
_WAITS = ("MEAN WAIT", "MEDIAN", "99TH PERCENTILE")
_COSTS = ("EVICTIONS", "MOVES", "GPU-HOURS", "LOST")


def as_json(playback: Playback, totals: Totals) -> dict[str, Any]:
    jobs = [
        {
            "line": each.job.line,
            "team": each.job.team,
            "gpus": each.job.gpus,
            "wait_s": each.wait,
            "evictions": each.evictions,
            "moves": each.moves,
        }
        | ({} if each.finished else {"message": each.message})
        for each in playback.outcomes
    ]
    return structs.asdict(totals) | {"notes": playback.notes, "jobs": jobs}


def as_sections(playback: Playback, totals: Totals) -> Iterator[Section]:
    yield _table("Waits by team", "TEAM", totals.by_team)
    yield _table("Waits by size", "SIZE", totals.by_size)
    yield from _unfinished(playback)
    yield Section(lines=list(conclusion(playback, totals)))


def conclusion(playback: Playback, totals: Totals) -> Iterator[str]:
    whole, gpus = totals.all, totals.gpus
    yield (
        f"{counted(whole.jobs, 'job')} of {counted(len(totals.by_team), 'team')} "
        f"on {counted(gpus.total, 'GPU')}, over {duration(totals.span_s)}."
    )
    if whole.unfinished:
        yield f"{counted(whole.unfinished, 'job')} never finished. The waits leave such jobs out."
    if whole.mean_wait_s is not None:
        mean, p99 = _minutes(whole.mean_wait_s), _minutes(whole.p99_wait_s)
        yield f"The mean wait is {mean}, and 99% of jobs wait at most {p99}."
    if gpus.total:
        idle = f"{gpus.mean_idle:,.1f} GPUs are idle on average ({gpus.mean_idle / gpus.total:.0%})"
        meanwhile = gpus.mean_idle_while_jobs_wait
        yield idle + ("." if meanwhile is None else f", and {meanwhile:,.1f} while a job waits.")
    if not (whole.evictions or whole.moves):
        yield "No job is evicted or moved."
        return
    causes = ", ".join(f"{cause} {n:,}" for cause, n in totals.evictions_by_cause.items())
    evictions = counted(whole.evictions, "eviction") + (f" ({causes})" if causes else "")
    every = playback.checkpoint
    saving = f"a checkpoint every {every:,} s" if every else "no checkpoints"
    part = whole.lost_gpu_hours / (whole.gpu_hours or 1)
    yield (
        f"{evictions} and {counted(whole.moves, 'move')}. With {saving}, "
        f"{whole.lost_gpu_hours:,.1f} GPU-hours are lost, {part:.1%} of those used."
    )


def _minutes(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds / 60:,.1f} min"


def _table(title: str, heading: str, groups: Mapping[str, Figures]) -> Section:
    rows = [
        (
            name,
            f"{each.jobs:,}",
            *map(_minutes, (each.mean_wait_s, each.median_wait_s, each.p99_wait_s)),
            f"{each.evictions:,}",
            f"{each.moves:,}",
            f"{each.gpu_hours:,.1f}",
            f"{each.lost_gpu_hours:,.1f}",
        )
        for name, each in groups.items()
    ]
    return Section(title, (), (heading, "JOBS", *_WAITS, *_COSTS), rows)


def _unfinished(playback: Playback) -> Iterator[Section]:
    lines_by_reason = defaultdict(list)
    for each in playback.outcomes:
        if not each.finished:
            lines_by_reason[each.message].append(str(each.job.line))
    reasons = sorted(lines_by_reason.items(), key=lambda each: -len(each[1]))
    said = [f"Line{'s' * (len(lines) > 1)} {some(lines)}: {why}" for why, lines in reasons]
    if len(said) > _REASONS_SHOWN:
        said[_REASONS_SHOWN:] = ["There are more, and --json has each job's reason."]
    if said:
        yield Section("Never finished", said)
