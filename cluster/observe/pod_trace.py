"""A pod's trace, which covers its whole wait.

The trace's ID and its root span's are derived from the pod's UID, so every leader adds to the
same trace without being told about it. Spans are built afterwards from recorded times.

The root's children are the stages of the wait. Each begins where the last one ended, so that they
add up to the root. The spans in `NOT_STAGES` stand beside them.
"""

import math
import random
from collections.abc import Iterable
from hashlib import blake2b

from opentelemetry.trace import SpanContext, SpanKind, TraceFlags

from cluster.observe.names import names
from cluster.observe.pod_spans import Attributes, PodSpan
from cluster.observe.tracing import Tracing, traceparent
from workers.model import Pod

NOT_STAGES = ("held back", "preempt", "evicted")

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


def _digest(uid: str) -> bytes:
    # Hashed, because ratio sampling reads an ID's low bits and a UUID fixes two of them.
    return blake2b(uid.encode(), digest_size=24).digest()


def trace_id(uid: str) -> str:
    return _digest(uid)[:16].hex()


def root_of(uid: str) -> SpanContext:
    digest = _digest(uid)
    ids = int.from_bytes(digest[:16]), int.from_bytes(digest[16:])
    return SpanContext(*ids, is_remote=False, trace_flags=_SAMPLED)


def keep(
    tracing: Tracing,
    uid: str,
    name: str,
    start: float,
    end: float,
    attributes: Attributes,
    linked_uids: Iterable[str],
    error: str = "",
) -> None:
    """Add a span to a pod's trace whether or not the pod is sampled."""
    if tracing.processors:
        attributes = {**attributes, "berth.error": error}
        attributes = {tag: value for tag, value in attributes.items() if value != ""}
        links = tuple(map(root_of, linked_uids))
        tracing.keep(PodSpan(root_of(uid), _span_id(), name, start, end, attributes, error, links))


class PodTrace:
    """The part of a pod's trace that one attempt writes."""

    __slots__ = (
        "_bind_sent",
        "_digest",
        "_ended",
        "_pod",
        "_reached",
        "_root",
        "_tracing",
        "id",
        "sampled",
    )

    def __init__(self, tracing: Tracing, pod: Pod) -> None:
        self._digest = digest = _digest(pod.uid)
        self.id = digest[:16].hex()
        self.sampled = tracing.samples(int.from_bytes(digest[:16]))
        self._root: SpanContext | None = None
        self._tracing = tracing
        self._pod = pod
        self._reached = math.inf  # the end of the latest stage, once there is one
        self._ended = math.inf
        self._bind_sent = False

    @property
    def root(self) -> SpanContext:
        """Made on demand, since a pod that is not sampled seldom needs it."""
        if self._root is None:
            ids = int.from_bytes(self._digest[:16]), int.from_bytes(self._digest[16:])
            flags = _SAMPLED if self.sampled else TraceFlags()
            self._root = SpanContext(*ids, is_remote=False, trace_flags=flags)
        return self._root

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
        if not self.sampled:
            return
        if name == "bind":
            self._fill("bind wait", min(start, self._ended))
            self._bind_sent = True
        if self._ended < math.inf:
            # The watch can show a bind before its reply arrives, and so end the wait.
            start, end = min(self._reached, self._ended), min(end, self._ended)
        self._reached = end
        if error:  # a status does not survive every exporter
            attributes = {**(attributes or {}), "berth.error": error}
        links = (link,) if link else ()
        self._tracing.add(
            PodSpan(self.root, _span_id(), name, start, end, attributes, error, links, kind)
        )

    def confirmed(self, at: float) -> None:
        """The watch has shown what became of the bind, if one was sent."""
        if self._bind_sent:
            self._fill("confirm", at)

    def finish(self, start: float, end: float, attributes: Attributes) -> None:
        """The root, written by whichever leader sees the wait end."""
        if self.sampled:
            self.confirmed(end)
            self._ended = end
            root, attributes = self.root, self.names() | attributes
            self._tracing.add(PodSpan(root, root.span_id, "schedule", start, end, attributes))

    def traceparent(self, busy: bool) -> str:
        """The header for the pod's bind, if it should have one."""
        return traceparent(self.root) if self._tracing.propagates(busy) else ""

    def names(self) -> Attributes:
        pod = self._pod
        return names(pod.namespace, pod.name, pod.uid)

    def _fill(self, name: str, until: float) -> None:
        """A stage for the time since the latest one."""
        if until > self._reached:
            self._tracing.add(PodSpan(self.root, _span_id(), name, self._reached, until, None))
            self._reached = until


def _span_id() -> int:
    return random.getrandbits(64) or 1  # zero is no valid ID
