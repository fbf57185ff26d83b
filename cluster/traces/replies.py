"""The parts that are read of Jaeger's two JSON formats: OTLP's under /api/v3, and its UI's."""

import base64
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

_ATTRIBUTES_KEPT = ("berth.", "k8s.", "service.")


class Span(NamedTuple):
    name: str
    start: float
    end: float
    attributes: dict[str, str]  # with its process's; as text, which is all that Zipkin keeps

    @property
    def seconds(self) -> float:
        return self.end - self.start


Found = tuple[str, str, Span]
"""A span, after its trace's ID and its own."""


class _Message(msgspec.Struct, rename="camel", gc=False):
    pass


class _Value(_Message):
    string_value: str | None = None
    int_value: int = 0


class _Attribute(_Message):
    key: str
    value: _Value = msgspec.field(default_factory=_Value)


class _Span(_Message):
    trace_id: str
    span_id: str
    name: str = ""
    start_time_unix_nano: int = 0
    end_time_unix_nano: int = 0
    attributes: tuple[_Attribute, ...] = ()


class _ScopeSpans(_Message):
    spans: tuple[_Span, ...] = ()


class _Resource(_Message):
    attributes: tuple[_Attribute, ...] = ()


class _ResourceSpans(_Message):
    resource: _Resource = msgspec.field(default_factory=_Resource)
    scope_spans: tuple[_ScopeSpans, ...] = ()
    instrumentation_library_spans: tuple[_ScopeSpans, ...] = ()  # the older name


class _Result(_Message):
    resource_spans: tuple[_ResourceSpans, ...] = ()

    def spans(self) -> Iterator[Found]:
        for process in self.resource_spans:
            shared = _as_text(process.resource.attributes)
            for scope in process.scope_spans + process.instrumentation_library_spans:
                for wire in scope.spans:
                    start, end = wire.start_time_unix_nano / 1e9, wire.end_time_unix_nano / 1e9
                    span = Span(wire.name, start, end, shared | _as_text(wire.attributes))
                    yield _hexadecimal(wire.trace_id), wire.span_id, span


class _Error(_Message):
    http_code: int = 0
    message: str = ""


class OtlpReply(_Message):
    result: _Result | None = None
    error: _Error | None = None


def _as_text(attributes: tuple[_Attribute, ...]) -> dict[str, str]:
    return {
        each.key: str(each.value.int_value) if (text := each.value.string_value) is None else text
        for each in attributes
        if each.key.startswith(_ATTRIBUTES_KEPT)
    }


def _hexadecimal(trace_id: str) -> str:
    """Older releases of Jaeger 1 write IDs in base64."""
    return base64.b64decode(trace_id).hex() if trace_id.endswith("=") else trace_id


class _Tag(_Message):
    key: str
    value: object = ""


class _Process(_Message):
    service_name: str = ""
    tags: tuple[_Tag, ...] | None = None


class _UiSpan(_Message):
    span_id: str = msgspec.field(name="spanID")
    process_id: str = msgspec.field(name="processID")
    operation_name: str
    start_time: int  # in microseconds, like the next
    duration: int
    tags: tuple[_Tag, ...] | None = None


class _UiTrace(_Message):
    trace_id: str = msgspec.field(name="traceID")
    spans: tuple[_UiSpan, ...]
    processes: dict[str, _Process]


class _UiError(_Message):
    code: int = 0
    msg: str = ""


class UiReply(_Message):
    data: tuple[_UiTrace, ...] | None
    errors: tuple[_UiError, ...] | None = None

    def spans(self) -> Iterator[Found]:
        for trace in self.data or ():
            shared = {
                key: _tags(process.tags) | {"service.name": process.service_name}
                for key, process in trace.processes.items()
            }
            for wire in trace.spans:
                start, end = wire.start_time / 1e6, (wire.start_time + wire.duration) / 1e6
                tags = shared.get(wire.process_id, {}) | _tags(wire.tags)
                span = Span(wire.operation_name, start, end, tags)
                yield trace.trace_id.zfill(32), wire.span_id, span


def _tags(tags: tuple[_Tag, ...] | None) -> dict[str, str]:
    return {tag.key: str(tag.value) for tag in tags or () if tag.key.startswith(_ATTRIBUTES_KEPT)}
