"""The time for which a PreEnqueue plugin holds a pod back, in the pod's trace.

A span is sent only when it ends, and a gate may stay shut for days. So `held back` marks the start
at once, and the stage `gated` follows when the gate opens or its reason changes.
"""

import time
from dataclasses import dataclass

from cluster.observe.names import owners
from cluster.observe.pod_spans import Attributes
from cluster.observe.pod_trace import PodTrace
from workers.model import Pod


@dataclass(slots=True)
class _Shut:
    trace: PodTrace
    since: float
    why: Attributes | None = None  # until the gate is reported


class GateSpans:
    """A gate that opens before it is reported, as most of a gang's do, leaves no span."""

    def __init__(self) -> None:
        self._shut: dict[str, _Shut] = {}  # by UID, for pods that are sampled
        self._began: dict[str, float] = {}  # the start of each one's first `gated`

    def shut(self, uid: str, trace: PodTrace, since: float) -> None:
        self._shut[uid] = _Shut(trace, since)

    def reported(self, pod: Pod, why: Attributes) -> None:
        shut, now = self._shut.get(pod.uid), time.time()
        if shut is None or shut.why == why:
            return
        if shut.why:
            shut.trace.span("gated", shut.since, now, shut.why)
            shut.since = now
        shut.why = why
        self._began.setdefault(pod.uid, shut.since)
        shut.trace.span("held back", shut.since, shut.since, shut.trace.names() | owners(pod) | why)

    def opened(self, uid: str, at: float) -> None:
        if (shut := self._shut.pop(uid, None)) and shut.why:
            shut.trace.span("gated", shut.since, at, shut.why)

    def left(self, uid: str, enqueued: float) -> float:
        """When the pod's whole wait began."""
        return min(self._began.pop(uid, enqueued), enqueued)
