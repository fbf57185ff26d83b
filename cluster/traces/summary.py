"""Where the time went. These structures are also the keys of `berth traces --json`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec import Struct

from cluster.observe.evictions import Eviction
from cluster.traces.jaeger import Trace, Traces
from cluster.traces.losses import Loss, eviction_in, losses
from cluster.traces.stages import UNTRACED, Stage, mended, stages
from cluster.traces.waits import Wait, waits

_SLOWEST = 10
_POD_STAGES = (
    "gated",
    "unschedulableQ",
    "backoffQ",
    "activeQ",
    "attempt",
    "bind volumes",
    "pre-bind",
    "commit",
    "bind wait",
    "bind",
    "confirm",
    UNTRACED,
)
_CYCLE_STAGES = ("pop", "fan-out", "place", "commit")  # its `bind` runs beside the next cycle
_NEED_NO_LEADER = ("gated", "unschedulableQ", "backoffQ")


class Times(Struct):
    """In seconds. The percentiles are values that occurred."""

    count: int
    p50: float
    p99: float
    total: float


class StageTimes(Times):
    name: str
    share: float


class Worker(Struct):
    name: str
    round_trip: Times
    evaluate: Times
    slowest_in: int  # of the cycles that asked several workers


class Takeover(Struct):
    at: float
    epoch: int | None  # None if it was cut short
    leader: str
    reason: str
    seconds: float
    steps: dict[str, float]
    pods_delayed: int
    pod_seconds: float
    share: float  # of all the pods' wait
    url: str


class SlowPod(Struct):
    pod: str
    seconds: float
    attempts: int
    stages: dict[str, float]
    url: str


class Summary(Struct):
    start: float
    end: float
    deleted: int  # pods that were never bound, which only the waits by cause count
    wait: Times
    stages: list[StageTimes]
    cycles: Times
    cycle_stages: list[StageTimes]
    workers: list[Worker]
    takeovers: list[Takeover]
    slowest: list[SlowPod]
    waits_by_namespace: list[Wait] = []
    waits_by_queue: list[Wait] = []
    evictions: list[Eviction] = []  # the latest first
    eviction_urls: dict[str, str] = {}  # by the victim's UID
    losses: list[Loss] = []
    cut_short: list[str] = []  # the searches that found as many as they were allowed


def summarise(
    pods: Sequence[Trace],
    cycles: Sequence[Trace],
    takeovers: Sequence[Trace],
    jaeger_url: str,
    searched: tuple[float, float] = (0.0, 0.0),
) -> Summary:
    """Its start and end are the pods', or if there are none those of the time `searched`."""
    pods = [mended(trace) for trace in pods]
    bound = [trace for trace in pods if trace.root.attributes.get("berth.result") == "bound"]
    staged = {trace.id: stages(trace) for trace in bound}
    by_stage = {trace_id: _totals(wait) for trace_id, wait in staged.items()}
    wait = _times([trace.root.seconds for trace in bound])
    cycle_times = _times([trace.root.seconds for trace in cycles])
    cycle_stages = (
        {span.name: span.seconds for span in trace.spans if span.name in _CYCLE_STAGES}
        for trace in cycles
    )
    start = min((trace.root.start for trace in pods), default=searched[0])
    recent = sorted((t for t in takeovers if t.root.end > start), key=lambda t: t.root.start)
    delays = _Delays(staged.values())
    slowest = sorted(bound, key=lambda trace: trace.root.seconds, reverse=True)[:_SLOWEST]
    return Summary(
        start=start,
        end=max((trace.root.end for trace in pods), default=searched[1]),
        deleted=len(pods) - len(bound),
        wait=wait,
        stages=_stage_times(by_stage.values(), _POD_STAGES, wait.total),
        cycles=cycle_times,
        cycle_stages=_stage_times(cycle_stages, _CYCLE_STAGES, cycle_times.total),
        workers=_workers(cycles),
        takeovers=[_takeover(trace, delays, wait.total, jaeger_url) for trace in recent],
        slowest=[_slow_pod(trace, by_stage[trace.id], jaeger_url) for trace in slowest],
    )


def with_waits_and_evictions(
    summary: Summary, waited: Traces, evicted: Traces, now: float, jaeger_url: str
) -> Summary:
    summary.waits_by_namespace, summary.waits_by_queue = waits(waited, now)
    for trace_id, spans in evicted.items():
        if eviction := eviction_in(spans):
            summary.evictions.append(eviction)
            summary.eviction_urls[eviction.uid] = f"{jaeger_url}/trace/{trace_id}"
    summary.evictions.sort(key=lambda eviction: eviction.at, reverse=True)
    summary.losses = losses(summary.evictions)
    return summary


def _times(seconds: Sequence[float]) -> Times:
    if not seconds:
        return Times(count=0, p50=0.0, p99=0.0, total=0.0)
    p50, p99 = np.percentile(seconds, [50, 99], method="inverted_cdf").tolist()
    return Times(len(seconds), p50, p99, math.fsum(seconds))


def _totals(wait: Iterable[Stage]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for stage in wait:
        totals[stage.name] += stage.end - stage.start
    return dict(totals)


def _stage_times(
    traces: Iterable[Mapping[str, float]], order: Sequence[str], whole: float
) -> list[StageTimes]:
    """Each stage over the traces that have it. One that `order` lacks comes last."""
    seconds: dict[str, list[float]] = {name: [] for name in order}
    for totals in traces:
        for name, total in totals.items():
            seconds.setdefault(name, []).append(total)
    times = {name: _times(each) for name, each in seconds.items() if each}
    return [
        StageTimes(each.count, each.p50, each.p99, each.total, name, _share(each.total, whole))
        for name, each in times.items()
    ]


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _workers(cycles: Iterable[Trace]) -> list[Worker]:
    round_trips: dict[str, list[float]] = defaultdict(list)
    evaluations: dict[str, list[float]] = defaultdict(list)
    slowest: Counter[str] = Counter()
    for trace in cycles:
        asked = []
        for span in trace.spans:
            worker = span.attributes.get("berth.worker", "")
            if span.name == "shards":
                round_trips[worker].append(span.seconds)
                asked.append((span.seconds, worker))
            elif span.name == "evaluate":
                evaluations[worker].append(span.seconds)
        if len({worker for _, worker in asked}) > 1:
            _, last_to_answer = max(asked)
            slowest[last_to_answer] += 1
    return [
        Worker(name, _times(round_trips[name]), _times(evaluations[name]), slowest[name])
        for name in sorted(round_trips)
    ]


class _Delays:
    """The stages in which pods depended on there being a leader."""

    def __init__(self, waits: Iterable[list[Stage]]) -> None:
        rows = [
            (pod, stage.start, stage.end)
            for pod, wait in enumerate(waits)
            for stage in wait
            if stage.name not in _NEED_NO_LEADER
        ]
        self._pods, self._starts, self._ends = np.array(rows).reshape(len(rows), 3).T

    def during(self, start: float, end: float) -> tuple[int, float]:
        """How many pods, and for how many seconds in all."""
        overlaps = np.minimum(self._ends, end) - np.maximum(self._starts, start)
        delayed = overlaps > 0
        return np.unique(self._pods[delayed]).size, float(overlaps[delayed].sum())


def _takeover(trace: Trace, delays: _Delays, whole: float, jaeger_url: str) -> Takeover:
    root, steps = trace.root, sorted(trace.spans, key=lambda span: span.start)
    epoch = root.attributes.get("berth.epoch", "")
    reasons = (step.attributes.get("berth.reason", "") for step in steps if step.name == "election")
    pods, pod_seconds = delays.during(root.start, root.end)
    return Takeover(
        at=root.start,
        epoch=int(epoch) if epoch.isdecimal() else None,
        leader=root.attributes.get("service.instance.id", ""),
        reason=next(reasons, ""),
        seconds=root.seconds,
        steps={step.name: step.seconds for step in steps},
        pods_delayed=pods,
        pod_seconds=pod_seconds,
        share=_share(pod_seconds, whole),
        url=f"{jaeger_url}/trace/{trace.id}",
    )


def _slow_pod(trace: Trace, by_stage: dict[str, float], jaeger_url: str) -> SlowPod:
    names = trace.root.attributes
    return SlowPod(
        pod=f"{names.get('k8s.namespace.name')}/{names.get('k8s.pod.name')}",
        seconds=trace.root.seconds,
        attempts=sum(span.name == "attempt" for span in trace.spans),
        stages=by_stage,
        url=f"{jaeger_url}/trace/{trace.id}",
    )
