"""What a playback comes to: waits, evictions, lost work and idle GPUs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cluster.simulate.history.playback import Playback
from cluster.simulate.history.player import Outcome
from workers.framework.evictions import MOVE

K = TypeVar("K", int, str)
Floats = NDArray[np.float64]
Span = tuple[float, float, int]
"""A start, an end, and a number of GPUs."""
_SIZES = ((0, "no GPU"), (1, "1 GPU"), (4, "2 to 4 GPUs"), (8, "5 to 8 GPUs"))
_LARGE = "over 8 GPUs"


class Figures(Struct, frozen=True):
    """Of some jobs. The waits are of those that finished, and None if none did."""

    jobs: int
    unfinished: int
    mean_wait_s: float | None
    median_wait_s: float | None
    p99_wait_s: float | None
    evictions: int
    moves: int
    gpu_hours: float
    lost_gpu_hours: float
    """The part of `gpu_hours` that went on restarts and on work that was not kept."""

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> "Figures":
        mean = median = p99 = None
        if len(waits := waits_of(outcomes)):
            quantiles = np.quantile(waits, (0.5, 0.99), method="inverted_cdf")
            mean, median, p99 = (round(float(each), 3) for each in (waits.mean(), *quantiles))
        used = sum((end - start) * gpus for start, end, gpus in running(outcomes))
        useful = sum(each.job.duration * each.job.gpus for each in outcomes if each.finished)
        stops = sum(each.evictions for each in outcomes), sum(each.moves for each in outcomes)
        hours = round(used / 3600, 3), round(max(0, used - useful) / 3600, 3)
        return cls(len(outcomes), len(outcomes) - len(waits), mean, median, p99, *stops, *hours)


class Gpus(Struct, frozen=True):
    total: int
    mean_idle: float
    mean_idle_while_jobs_wait: float | None
    """None if no job that asks for any ever waited."""


class Totals(Struct, frozen=True):
    span_s: float
    """From the first submission until nothing more happens."""
    all: Figures
    by_team: dict[str, Figures]
    by_size: dict[str, Figures]
    evictions_by_cause: dict[str, int]
    gpus: Gpus

    @classmethod
    def of(cls, playback: Playback) -> "Totals":
        outcomes = playback.outcomes
        span = max(each.runs[-1].end if each.runs else each.submit for each in outcomes)
        stops = (run.evicted_by for each in outcomes for run in each.runs)
        causes = Counter(cause for cause in stops if cause not in ("", MOVE))
        return cls(
            round(span, 3),
            Figures.of(outcomes),
            {team: Figures.of(its) for team, its in by_team(outcomes).items()},
            {size: Figures.of(its) for size, its in by_size(outcomes).items()},
            dict(causes.most_common()),
            _idleness(playback, span),
        )


def waits_of(outcomes: Iterable[Outcome]) -> Floats:
    return np.array([wait for each in outcomes if (wait := each.wait) is not None], np.float64)


def by_team(outcomes: Iterable[Outcome]) -> dict[str, list[Outcome]]:
    return _grouped(outcomes, lambda each: each.job.team)


def by_size(outcomes: Iterable[Outcome]) -> dict[str, list[Outcome]]:
    names = [*(name for _, name in _SIZES), _LARGE]
    groups = _grouped(outcomes, lambda each: sum(each.job.gpus > most for most, _ in _SIZES))
    return {names[index]: its for index, its in groups.items()}


def _grouped(outcomes: Iterable[Outcome], key: Callable[[Outcome], K]) -> dict[K, list[Outcome]]:
    groups: defaultdict[K, list[Outcome]] = defaultdict(list)
    for each in outcomes:
        groups[key(each)].append(each)
    return dict(sorted(groups.items()))


def running(outcomes: Iterable[Outcome]) -> Iterator[Span]:
    return ((run.start, run.end, each.job.gpus) for each in outcomes for run in each.runs)


def waiting(outcomes: Iterable[Outcome]) -> Iterator[Span]:
    """The waits that ended in a run."""
    for each in outcomes:
        since = each.submit
        for run in each.runs:
            if run.start > since + 0.001:
                yield since, run.start, each.job.gpus
            since = run.end


class Level(NamedTuple):
    """A number of GPUs over time. Each value holds from its time until the next."""

    times: Floats
    values: Floats

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Level":
        starts, ends, gpus = np.array([(0, 0, 0), *spans], np.float64).T
        times, index = np.unique(np.concatenate([starts, ends]), return_inverse=True)
        return cls(times, np.bincount(index, np.concatenate([gpus, -gpus])).cumsum())

    def gpu_seconds(self, edges: Floats) -> Floats:
        """Between each two neighbouring times."""
        so_far = np.concatenate([[0], (self.values[:-1] * np.diff(self.times)).cumsum()])
        between: Floats = np.diff(np.interp(edges, self.times, so_far))
        return between


def _idleness(playback: Playback, span: float) -> Gpus:
    total, outcomes = playback.gpus, playback.outcomes
    used, wanted = Level.of(running(outcomes)), Level.of(waiting(outcomes))

    def idle(gpu_seconds: float, seconds: float) -> float:
        # A job may have evicted a pod that was there before the history, and used its GPUs.
        return round(max(0.0, total - float(gpu_seconds / seconds)), 3) if seconds else total

    some_wait = wanted.values[:-1] > 0
    meanwhile = used.gpu_seconds(wanted.times)[some_wait].sum()
    return Gpus(
        total,
        idle(used.gpu_seconds(np.array([0, span])).sum(), span),
        idle(meanwhile, np.diff(wanted.times)[some_wait].sum()) if some_wait.any() else None,
    )
