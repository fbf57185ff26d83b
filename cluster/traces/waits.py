"""Who waited for what. These structures are also keys of `berth traces --json`."""

import bisect
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from cluster.queue.driver import PARKED_AT_MOST
from cluster.traces.jaeger import Trace, Traces
from cluster.traces.replies import Span
from cluster.traces.stages import UNTRACED, mended, stages
from workers.framework.messages import without_counts

_BEING_SCHEDULED = "Being placed and bound"
_CAUSE_OF_STAGE = {
    "activeQ": "Its turn",
    "extenders": "Extenders",
    "bind volumes": "Its volumes",
    "pre-bind": "A PreBind plugin",
    UNTRACED: "Not traced",
}
_AFTER_A_VERDICT = ("gated", "unschedulableQ", "backoffQ")
_NO_NODE_FITS = re.compile(r"\b0/\d+ nodes are available: .*")
_GANG = re.compile(r"(?:[A-Z]\w* )?(?:PodGroup|gang) [\w.-]+/[\w./-]*\w(: )?")
_VERDICTS = ("held back", "attempt")


class Wait(Struct):
    """The time that the pods of one namespace or queue spent on one cause, in seconds."""

    name: str
    cause: str
    pods: int
    pending: int
    """Of those pods, how many still waited when their trace was read."""
    total: float
    longest: float


class _Pod(NamedTuple):
    tags: Mapping[str, str]
    pending: bool
    seconds: Mapping[str, float]  # by cause


def waits(traces: Traces, now: float) -> tuple[list[Wait], list[Wait]]:
    """By namespace and by queue, the longest first. Pods that were deleted, or wait on, count."""
    pods = [pod for each in traces.items() if (pod := _read(*each, now))]
    return _by("k8s.namespace.name", pods), _by("berth.queue", pods)


def _by(tag: str, pods: Iterable[_Pod]) -> list[Wait]:
    rows: dict[tuple[str, str], list[_Pod]] = defaultdict(list)
    for pod in pods:
        for cause in pod.seconds if tag in pod.tags else ():
            rows[pod.tags[tag], cause].append(pod)
    found = []
    for (name, cause), some in rows.items():
        seconds, pending = [pod.seconds[cause] for pod in some], sum(pod.pending for pod in some)
        found.append(Wait(name, cause, len(some), pending, math.fsum(seconds), max(seconds)))
    return sorted(found, key=lambda wait: -wait.total)


def _read(trace_id: str, spans: list[Span], now: float) -> _Pod | None:
    verdicts = sorted((s for s in spans if s.name in _VERDICTS), key=lambda span: span.start)
    ended = next(Trace.rooted({trace_id: spans}, "schedule"), None)
    if not (trace := ended or _so_far(trace_id, spans, verdicts, now)):
        return None
    starts, seconds = [span.start for span in verdicts], defaultdict[str, float](float)
    for name, start, end in stages(mended(trace)):
        if name not in _AFTER_A_VERDICT or not verdicts:
            seconds[_CAUSE_OF_STAGE.get(name, _BEING_SCHEDULED)] += end - start
            continue
        first = bisect.bisect_right(starts, start)
        cuts = [start, *starts[first : bisect.bisect_left(starts, end)], end]
        for index, (begin, until) in enumerate(pairwise(cuts), first - 1):
            seconds[_cause(verdicts[max(0, index)])] += until - begin
    tags = trace.root.attributes | (verdicts[-1].attributes if verdicts else {})
    return _Pod(tags, ended is None, seconds)


def _so_far(trace_id: str, spans: list[Span], verdicts: list[Span], now: float) -> Trace | None:
    """A wait that has not ended, with a span for the stage that it is in."""
    if not verdicts or (last := verdicts[-1]).attributes.get("berth.result") == "placed":
        return None
    if last.name == "held back":
        stage = last._replace(name="gated", end=max(now, last.start))
    else:  # a pod that still waits is tried again, so silence means that its end was not traced
        end = max(last.end, min(now, last.end + PARKED_AT_MOST))
        stage = last._replace(name="unschedulableQ", start=last.end, end=end)
    start = min(span.start for span in spans)
    return Trace(trace_id, stage._replace(name="schedule", start=start), [*spans, stage])


def _cause(verdict: Span) -> str:
    tags = verdict.attributes
    reasons, plugins = tags.get("berth.reasons", ""), tags.get("berth.plugins", "a plugin")
    if verdict.name == "held back":
        return _for_any_gang(reasons) or f"Held back by {plugins}"
    if tags.get("berth.result") != "unschedulable":
        return "A retry after an error"
    if "berth.nominated_node" in tags:
        return "Its victims to leave"
    # A gang's message begins with how many of its pods would fit, which keeps changing.
    if nodes := _NO_NODE_FITS.search(reasons):
        return without_counts(nodes[0])
    return _for_any_gang(reasons) or f"Refused by {plugins}"


def _for_any_gang(reasons: str) -> str:
    """Without the gang's name, or every job would have a row of its own."""
    first = reasons.partition(". ")[0]
    return without_counts(_GANG.sub(lambda named: "" if named[1] else "its gang", first))
