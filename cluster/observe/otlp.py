"""A faster OTLP encoding for pods' spans, of which a leader ends thousands a second.

The stock encoder builds about ten protobuf objects for each span, which is most of what tracing
costs. These spans use few fields, so their bytes are written directly. Field numbers are those of
opentelemetry/proto/trace/v1/trace.proto.
"""

from collections.abc import Sequence
from functools import lru_cache
from struct import Struct

from opentelemetry.exporter.otlp.proto.common import trace_encoder
from opentelemetry.exporter.otlp.proto.http import trace_exporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext

_VARINT, _FIXED64, _BYTES = 0, 1, 2
_TIMES = Struct("<BQBQ")


class PodSpan(ReadableSpan):
    """Its attributes are strings and counts, and it has no events. All share one resource."""


def install() -> None:
    """The exporter takes no encoder as an argument. If it stops using this name, it is slower."""
    vars(trace_exporter)["encode_spans"] = encode_spans


def encode_spans(spans: Sequence[ReadableSpan]) -> ExportTraceServiceRequest:
    ours = [span for span in spans if type(span) is PodSpan]
    others = [span for span in spans if type(span) is not PodSpan]
    # The first goes the stock way, which makes the entry for their resource and scope.
    request = trace_encoder.encode_spans([*ours[:1], *others])
    if rest := b"".join([_field(2, _span(span)) for span in ours[1:]]):
        request.resource_spans[0].scope_spans[0].MergeFromString(rest)
    return request


def _span(span: PodSpan) -> bytes:
    assert span.context and span.start_time is not None and span.end_time is not None
    parts = [
        _ids(span.context),
        _name_and_kind(span.name, span.kind.value + 1),  # OTLP's kinds start with "unspecified"
        _TIMES.pack(7 << 3 | _FIXED64, span.start_time, 8 << 3 | _FIXED64, span.end_time),
    ]
    if parent := span.parent:
        parts.append(_field(4, parent.span_id.to_bytes(8)))
    parts += [_attribute(*item) for item in (span.attributes or {}).items()]
    parts += [_field(13, _ids(link.context)) for link in span.links]
    if error := span.status.description:
        parts.append(_field(15, _text(2, error) + _number(3, span.status.status_code.value)))
    return b"".join(parts)


def _ids(context: SpanContext) -> bytes:
    return b"\x0a\x10%b\x12\x08%b" % (context.trace_id.to_bytes(16), context.span_id.to_bytes(8))


@lru_cache(maxsize=64)
def _name_and_kind(name: str, kind: int) -> bytes:
    return _text(5, name) + _number(6, kind)


@lru_cache(maxsize=4096)
def _attribute(key: str, value: str | int) -> bytes:
    encoded = _text(1, value) if isinstance(value, str) else _number(3, value)
    return _field(9, _text(1, key) + _field(2, encoded))


def _text(number: int, text: str) -> bytes:
    return _field(number, text.encode(errors="replace"))


def _number(number: int, value: int) -> bytes:
    return b"%c%b" % (number << 3 | _VARINT, _varint(value % 2**64))


def _field(number: int, payload: bytes) -> bytes:
    return b"%c%b%b" % (number << 3 | _BYTES, _varint(len(payload)), payload)


@lru_cache(maxsize=1024)
def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
