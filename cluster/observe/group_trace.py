"""One trace for a group of pods, from its first member's creation until it is whole or given up."""

import itertools
import time
from collections.abc import Collection

from opentelemetry import trace
from opentelemetry.context import Context

from cluster.observe.pod_trace import root_of
from workers import __version__
from workers.model import Pod

_tracer = trace.get_tracer("berth", __version__)
_MEMBERS_SHOWN = 128


def emit(name: str, first_bind: float, result: str, members: Collection[Pod]) -> None:
    """Each member has a span here that leads to its own trace."""
    created = min((pod.created for pod in members), default=first_bind)
    start, binding, now = (
        int(at * 1e9) for at in (min(created, first_bind), first_bind, time.time())
    )
    attributes: dict[str, str | int] = {
        "berth.group": name,
        "berth.result": result,
        "berth.pods": len(members),
    }
    root = _tracer.start_span("group", Context(), start_time=start, attributes=attributes)
    if root.is_recording():
        inside = trace.set_span_in_context(root)
        _tracer.start_span("wait for members and room", inside, start_time=start).end(binding)
        for pod in itertools.islice(members, _MEMBERS_SHOWN):
            own = root_of(pod.uid)
            # Zipkin's format drops links.
            names = {"berth.member": pod.key, "berth.pod.trace_id": f"{own.trace_id:032x}"}
            _tracer.start_span(
                "member", inside, start_time=binding, attributes=names, links=[trace.Link(own)]
            ).end(now)
        if result != "whole":
            root.set_status(trace.StatusCode.ERROR, result)
    root.end(now)
