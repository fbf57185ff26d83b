"""A pod's trace, which covers its whole wait.

The trace's ID and its root span's are derived from the pod's UID, so every leader adds to the
same trace without being told about it. Spans are built afterwards from recorded times.
"""

import random
from hashlib import blake2b

from opentelemetry.context import Context
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import SpanContext, SpanKind, TraceFlags

from cluster.observe.pod_spans import Attributes, PodSpan
from cluster.observe.tracing import Tracing, traceparent
from workers.model import Pod

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_NO_PARENT = Context()  # or a pod would be sampled as the span around the caller is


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
            span_id = random.getrandbits(64) or 1
            self._tracing.add(
                PodSpan(self.root, span_id, name, start, end, attributes, error, link, kind)
            )

    def finish(self, start: float, end: float, attributes: Attributes) -> None:
        """The root, written by whichever leader sees the wait end."""
        if self.sampled:
            root, attributes = self.root, self.names() | attributes
            self._tracing.add(PodSpan(root, root.span_id, "schedule", start, end, attributes))

    def traceparent(self, busy: bool) -> str:
        """The header for the pod's bind, if it should have one."""
        return traceparent(self.root) if self._tracing.propagates(busy) else ""

    def names(self) -> Attributes:
        """What a search in Jaeger finds the pod by."""
        pod = self._pod
        return {
            "k8s.namespace.name": pod.namespace,
            "k8s.pod.name": pod.name,
            "k8s.pod.uid": pod.uid,
        }
