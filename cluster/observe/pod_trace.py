"""A pod's trace, which covers its whole wait.

The trace's ID and its root span's are derived from the pod's UID, so every leader adds to the
same trace without being told about it. Spans are built afterwards from recorded times.
"""

import random
from hashlib import blake2b

from opentelemetry.context import Context
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from cluster.observe.otlp import PodSpan
from cluster.observe.tracing import Tracing
from workers import __version__
from workers.model import Pod

Attributes = dict[str, str | int]

_SCOPE = InstrumentationScope("berth", __version__)
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_NO_PARENT = Context()  # or a pod would be sampled as the span around the caller is
_UNSET = Status()


def _digest(uid: str) -> bytes:
    # Hashed, because ratio sampling reads an ID's low bits and a UUID fixes two of them.
    return blake2b(uid.encode(), digest_size=24).digest()


def trace_id(uid: str) -> str:
    return _digest(uid)[:16].hex()


class PodTrace:
    __slots__ = ("_pod", "_tracing", "id", "root", "sampled")

    def __init__(self, tracing: Tracing, pod: Pod) -> None:
        digest = _digest(pod.uid)
        number = int.from_bytes(digest[:16])
        self.id = digest[:16].hex()
        self.sampled = bool(tracing.processors) and (
            tracing.provider.sampler.should_sample(_NO_PARENT, number, "schedule").decision
            is Decision.RECORD_AND_SAMPLE
        )
        flags = _SAMPLED if self.sampled else TraceFlags()
        self.root = SpanContext(number, int.from_bytes(digest[16:]), False, flags)
        self._tracing = tracing
        self._pod = pod

    def span(
        self,
        name: str,
        start: float,
        end: float,
        attributes: Attributes | None = None,
        *,
        error: str = "",
        link: SpanContext | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> None:
        """A child of the root."""
        if self.sampled:
            context = SpanContext(self.root.trace_id, random.getrandbits(64) or 1, False, _SAMPLED)
            self._emit(name, context, self.root, start, end, attributes, error, link, kind)

    def finish(self, start: float, end: float, attributes: Attributes) -> None:
        """The root, written by whichever leader sees the wait end."""
        if self.sampled:
            self._emit("schedule", self.root, None, start, end, self.names() | attributes)

    def names(self) -> Attributes:
        """What a search in Jaeger finds the pod by."""
        pod = self._pod
        return {
            "k8s.namespace.name": pod.namespace,
            "k8s.pod.name": pod.name,
            "k8s.pod.uid": pod.uid,
        }

    def _emit(
        self,
        name: str,
        context: SpanContext,
        parent: SpanContext | None,
        start: float,
        end: float,
        attributes: Attributes | None,
        error: str = "",
        link: SpanContext | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> None:
        span = PodSpan(
            name,
            context,
            parent,
            self._tracing.provider.resource,
            attributes or {},
            links=(Link(link),) if link else (),
            kind=kind,
            status=Status(StatusCode.ERROR, error) if error else _UNSET,
            start_time=int(start * 1e9),
            end_time=int(max(start, end) * 1e9),  # two leaders' clocks may disagree
            instrumentation_scope=_SCOPE,
        )
        for processor in self._tracing.processors:
            processor.on_end(span)
