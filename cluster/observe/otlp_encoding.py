"""A faster OTLP encoding for pods' spans.

The stock encoder builds about ten protobuf objects for each span, which would be most of what
tracing costs. These spans use few fields, so their bytes are written directly. Field numbers are
those of opentelemetry/proto/trace/v1/trace.proto.
"""

from collections.abc import Sequence
from functools import lru_cache
from struct import Struct

from opentelemetry.exporter.otlp.proto.common import trace_encoder
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanKind, StatusCode

from cluster.observe.pod_spans import Export, PodSpan

_VARINT, _FIXED64, _BYTES = 0, 1, 2
_TIMES = Struct("<BQBQ")


def encode_spans(spans: Sequence[ReadableSpan]) -> ExportTraceServiceRequest:
    if not (isinstance(spans, Export) and spans.of_pods):
        return trace_encoder.encode_spans(spans)
    # The first goes the stock way, which makes the entry for their resource and scope.
    first, *rest = spans.of_pods
    request = trace_encoder.encode_spans([first.readable(spans.resource), *spans.others])
    request.resource_spans[0].scope_spans[0].MergeFromString(b"".join(map(_span, rest)))
    return request


def _span(span: PodSpan) -> bytes:
    trace_id, root_id = span.context[:2]
    start, end = span.nanoseconds()
    body = b"\x0a\x10%b\x12\x08%b%b%b" % (
        trace_id.to_bytes(16),
        span.span_id.to_bytes(8),
        _name_and_kind(span.name, span.kind),
        _TIMES.pack(7 << 3 | _FIXED64, start, 8 << 3 | _FIXED64, end),
    )
    if span.span_id != root_id:
        body += b"\x22\x08" + root_id.to_bytes(8)
    if span.attributes:
        body += b"".join(map(_attribute, span.attributes.items()))
    if span.link:
        body += _link(*span.link[:2])
    if span.error:
        body += _field(15, _text(2, span.error) + _number(3, StatusCode.ERROR.value))
    return _field(2, body)


@lru_cache(maxsize=64)
def _name_and_kind(name: str, kind: SpanKind) -> bytes:
    return _text(5, name) + _number(6, kind.value + 1)  # OTLP's kinds start with "unspecified"


@lru_cache(maxsize=64)
def _link(trace_id: int, span_id: int) -> bytes:
    return _field(13, _field(1, trace_id.to_bytes(16)) + _field(2, span_id.to_bytes(8)))


@lru_cache(maxsize=4096)
def _attribute(item: tuple[str, str | int]) -> bytes:
    key, value = item
    if isinstance(value, str):
        text = value.encode(errors="replace")
        return _before_text(key, len(text)) + text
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
