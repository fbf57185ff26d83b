"""A faster OTLP encoding for pods' spans.

The stock encoder builds about ten protobuf objects for each span, which would be most of what
tracing costs. These spans use few fields, so their bytes are written directly. Field numbers are
those of opentelemetry/proto/trace/v1/trace.proto.
"""

from collections.abc import Sequence
from functools import lru_cache
from struct import Struct

from opentelemetry.exporter.otlp.proto.common import trace_encoder
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanKind, StatusCode

from cluster.observe.pod_spans import Export, PodSpan

_VARINT, _FIXED64, _BYTES = 0, 1, 2
_TIMES = Struct("<BQBQ")
_START, _END = 7 << 3 | _FIXED64, 8 << 3 | _FIXED64
_INTERNAL = SpanKind.INTERNAL


def encode_spans(spans: Sequence[ReadableSpan]) -> bytes:
    """An ExportTraceServiceRequest."""
    if not (isinstance(spans, Export) and spans.of_pods):
        return bytes(trace_encoder.encode_spans(spans).SerializeToString())
    # A cycle has a link for each of its pods, which costs the stock encoder as much as a span.
    links = {
        span.context.span_id.to_bytes(8): b"".join(_link(*each.context[:2]) for each in span.links)
        for span in spans.others
        if span.context and span.name == "cycle"
    }
    others = (_without_links(span) if span.name == "cycle" else span for span in spans.others)
    request = trace_encoder.encode_spans(list(others))
    for scope in (scope for each in request.resource_spans for scope in each.scope_spans):
        for encoded in scope.spans:
            encoded.MergeFromString(links.get(encoded.span_id, b""))
    # The first goes the stock way, which makes the entry for their resource and scope. The rest
    # are never parsed: to add to a repeated field, it is enough to append to the message's bytes.
    first, *rest = spans.of_pods
    [entry] = trace_encoder.encode_spans([first.readable(spans.resource)]).resource_spans
    scope_bytes = entry.scope_spans.pop().SerializeToString() + b"".join(map(_span, rest))
    of_pods = _field(1, entry.SerializeToString() + _field(2, scope_bytes))
    return of_pods + bytes(request.SerializeToString())


def _without_links(span: ReadableSpan) -> ReadableSpan:
    return ReadableSpan(
        span.name,
        span.context,
        span.parent,
        span.resource,
        span.attributes,
        span.events,
        kind=span.kind,
        status=span.status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _span(span: PodSpan) -> bytes:
    """Seven of these are made for each pod, so it avoids every call that it can."""
    context, span_id, start, end = span.context, span.span_id, span.start, span.end
    body = b"\x0a\x10%b\x12\x08%b%b%b" % (
        context[0].to_bytes(16),
        span_id.to_bytes(8),
        _name(span.name) if span.kind is _INTERNAL else _name_and_kind(span.name, span.kind),
        _TIMES.pack(_START, int(start * 1e9), _END, int((end if end > start else start) * 1e9)),
    )
    if span_id != context[1]:
        body += b"\x22\x08" + context[1].to_bytes(8)
    if span.attributes:
        body += b"".join(map(_attribute, span.attributes.items()))
    for link in span.links:
        body += _link(link[0], link[1])
    if span.error:
        body += _field(15, _text(2, span.error) + _number(3, StatusCode.ERROR.value))
    return b"\x12%b%b" % (_varint(len(body)), body)


@lru_cache(maxsize=64)
def _name(name: str) -> bytes:
    return _name_and_kind(name, _INTERNAL)


@lru_cache(maxsize=64)
def _name_and_kind(name: str, kind: SpanKind) -> bytes:
    return _text(5, name) + _number(6, kind.value + 1)  # OTLP's kinds start with "unspecified"


def _link(trace_id: int, span_id: int) -> bytes:
    return b"\x6a\x1c\x0a\x10%b\x12\x08%b" % (trace_id.to_bytes(16), span_id.to_bytes(8))


def _attribute(item: tuple[str, str | int]) -> bytes:
    key, value = item
    if isinstance(value, str):
        text = value.encode(errors="replace")
        return _before_text(key, len(text)) + text
    return _number_attribute(key, value)


@lru_cache(maxsize=1024)
def _number_attribute(key: str, value: int) -> bytes:
    return _field(9, _text(1, key) + _field(2, _number(3, value)))


@lru_cache(maxsize=1024)
def _before_text(key: str, length: int) -> bytes:
    """An attribute ends with its text, and the bytes before that depend only on its length."""
    blank = bytes(length)
    return _field(9, _text(1, key) + _field(2, _field(1, blank))).removesuffix(blank)


def _text(number: int, text: str) -> bytes:
    return _field(number, text.encode(errors="replace"))


def _number(number: int, value: int) -> bytes:
    return b"%c%b" % (number << 3 | _VARINT, _varint(value % 2**64))


def _field(number: int, payload: bytes) -> bytes:
    return b"%c%b%b" % (number << 3 | _BYTES, _varint(len(payload)), payload)


@lru_cache(maxsize=1024)
def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
