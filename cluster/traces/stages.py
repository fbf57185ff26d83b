"""Gives each moment of a pod's wait to exactly one stage, so that the stages add up to the wait.

One leader's spans already do. But a killed leader loses its last spans, and its successor traces a
pod that was in flight as having been in its queue all along.
"""

import bisect
import heapq
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from cluster.observe.pod_trace import NOT_STAGES
from cluster.traces.jaeger import Trace
from cluster.traces.replies import Span

UNTRACED = "untraced"
_NEGLIGIBLE = 0.001  # a shorter gap is only the time between two readings of the clock


class Stage(NamedTuple):
    name: str
    start: float
    end: float


def mended(trace: Trace) -> Trace:
    """Puts right what a leader could not know of the terms before its own."""
    gates = [span.start for span in trace.spans if span.name == "gated"]
    root = trace.root._replace(start=min([trace.root.start, *gates]))
    return Trace(trace.id, root, list(parked_where_refused(trace.spans)))


def parked_where_refused(spans: Sequence[Span]) -> Iterator[Span]:
    """A leader that found Redis empty has traced all of a pod's past as time in activeQ."""
    refusals = sorted(s.end for s in spans if s.attributes.get("berth.result") == "unschedulable")
    for span in spans:
        first = bisect.bisect_right(refusals, span.start + _NEGLIGIBLE)
        if span.name == "activeQ" and first < len(refusals) and refusals[first] < span.end:
            yield span._replace(end=refusals[first])
            yield span._replace(name="unschedulableQ", start=refusals[first])
        else:
            yield span


def stages(trace: Trace) -> list[Stage]:
    """In order, from the root's start to its end. Where spans overlap, the shortest counts."""
    root = trace.root
    ahead = sorted(_own_spans(trace), key=lambda span: span.start, reverse=True)
    edges = {root.start, root.end}
    for span in ahead:
        edges.update(at for at in (span.start, span.end) if root.start < at < root.end)
    begun: list[tuple[float, float, str]] = []  # a heap of (seconds, end, name)
    found: list[Stage] = []
    for start, end in pairwise(sorted(edges)):
        while ahead and ahead[-1].start <= start:
            span = ahead.pop()
            heapq.heappush(begun, (span.seconds, span.end, span.name))
        while begun and begun[0][1] <= start:
            heapq.heappop(begun)
        if begun:
            name = begun[0][2]
        elif end - start < _NEGLIGIBLE and (found or ahead):
            name = found[-1].name if found else ahead[-1].name
        else:
            name = UNTRACED
        if found and found[-1].name == name:
            start = found.pop().start
        found.append(Stage(name, start, end))
    return found


def _own_spans(trace: Trace) -> list[Span]:
    """Not the API server's, which lie within `bind`."""
    service = trace.root.attributes.get("service.name")
    return [
        span
        for span in trace.spans
        if span.name not in NOT_STAGES and span.attributes.get("service.name") == service
    ]
