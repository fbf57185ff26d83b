"""Pods' spans as plain records, since a leader ends thousands of them a second.

They wait in the SDK's queue beside its own spans, and become the SDK's only if an exporter asks.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import overload

import msgspec
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode

from workers import __version__

Attributes = dict[str, str | int]

_SCOPE = InstrumentationScope("berth", __version__)


class ExportRefused(Exception):
    """The collector did not take the spans. The message holds no credentials."""


class PodSpan(msgspec.Struct, gc=False):
    context: SpanContext  # the root's; the SDK's queue reads only whether it is sampled
    span_id: int
    name: str
    start: float
    end: float
    attributes: Attributes | None
    error: str = ""
    links: tuple[SpanContext, ...] = ()
    kind: SpanKind = SpanKind.INTERNAL

    def readable(self, resource: Resource) -> ReadableSpan:
        root = self.context
        start, end = int(self.start * 1e9), int(max(self.start, self.end) * 1e9)  # clocks differ
        return ReadableSpan(
            self.name,
            SpanContext(root.trace_id, self.span_id, is_remote=False, trace_flags=root.trace_flags),
            None if self.span_id == root.span_id else root,
            resource,
            self.attributes or {},
            links=tuple(map(Link, self.links)),
            kind=self.kind,
            status=Status(StatusCode.ERROR, self.error) if self.error else Status(),
            start_time=start,
            end_time=end,
            instrumentation_scope=_SCOPE,
        )


class Export(Sequence[ReadableSpan]):
    """One export's spans. To any reader but Berth's own encoder, they are all the SDK's."""

    def __init__(self, spans: Sequence[ReadableSpan | PodSpan], resource: Resource) -> None:
        self.of_pods = [span for span in spans if isinstance(span, PodSpan)]
        self.others = [span for span in spans if not isinstance(span, PodSpan)]
        self.resource = resource

    @cached_property
    def _readable(self) -> list[ReadableSpan]:
        return [span.readable(self.resource) for span in self.of_pods] + self.others

    def __len__(self) -> int:
        return len(self.of_pods) + len(self.others)

    @overload
    def __getitem__(self, index: int) -> ReadableSpan: ...
    @overload
    def __getitem__(self, index: slice) -> list[ReadableSpan]: ...
    def __getitem__(self, index: int | slice) -> ReadableSpan | list[ReadableSpan]:
        return self._readable[index]
