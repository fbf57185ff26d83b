"""The OpenTelemetry SDK, set up from the standard OTEL_* variables."""

import os
import threading
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import cast

from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from prometheus_client import Counter

from cluster.observe.pod_spans import Export, PodSpan
from workers import __version__
from workers.outage import Outage, describe

_OTLP_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_FLUSH_SECONDS = 1.0


class TracingError(Exception):
    pass


class Tracing:
    """Off unless an exporter or an OTLP endpoint is named.

    Each export costs milliseconds, but what has not been sent dies with a killed process.
    """

    def __init__(self, service: str, instance: str, dropped: Counter, delay_ms: int = 2000) -> None:
        ours = {
            "service.name": service,
            "service.version": __version__,
            "service.instance.id": instance,
        }
        # The SDK's defaults, then ours, then the user's variables.
        resource = Resource.create().merge(Resource(ours)).merge(OTELResourceDetector().detect())
        named = os.environ.get("OTEL_PROPAGATORS", "").lower().split(",")
        self._propagators = {name.strip() for name in named} - {""}
        self.provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self.processors = [
            _Processor(exporter, resource, dropped, delay_ms) for exporter in _exporters()
        ]
        for processor in self.processors:
            self.provider.add_span_processor(processor)
        if self.processors:
            trace.set_tracer_provider(self.provider)

    def propagates(self, busy: bool) -> bool:
        """Whether a bind carries its trace.

        The API server then records some 30 exemplars, so by default a busy one is spared.
        """
        return "tracecontext" in self._propagators if self._propagators else not busy

    def add(self, span: PodSpan) -> None:
        """Only for a pod that is sampled."""
        for processor in self.processors:
            processor.add(span)

    def shutdown(self) -> None:
        """Flush, but do not wait out a dead collector's retries."""
        flush = threading.Thread(target=self.provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def traceparent(context: trace.SpanContext) -> str:
    """Written by hand, since API servers before 1.37 refuse the SDK's newer flags."""
    if not context.trace_flags.sampled:
        return ""
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-01"


def _exporters() -> list[SpanExporter]:
    environment = os.environ
    if environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    default = "otlp" if any(environment.get(name) for name in _OTLP_ENDPOINTS) else "none"
    protocol = environment.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or environment.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    aliases = {
        "otlp": "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http",
        "zipkin": "zipkin_json",
    }
    names = [
        name.strip() for name in (environment.get("OTEL_TRACES_EXPORTER") or default).split(",")
    ]
    return [_load(aliases.get(name, name)) for name in names if name != "none"]


def _load(name: str) -> SpanExporter:
    if name == "otlp_proto_http":
        from cluster.observe import otlp

        otlp.install()
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        try:
            exporter: SpanExporter = entry.load()()
        except (ValueError, RuntimeError) as error:
            raise TracingError(f"cannot set up the trace exporter: {describe(error)}") from None
        return exporter
    raise TracingError(
        f"the trace exporter {name!r} is not installed; "
        "OTEL_TRACES_EXPORTER takes otlp (over http/protobuf), zipkin, console or none"
    )


class _CountingExporter(SpanExporter):
    def __init__(self, exporter: SpanExporter, resource: Resource, dropped: Counter) -> None:
        self.taken = 0
        self._exporter = exporter
        self._resource = resource
        self._dropped = dropped
        self._outage = Outage("the trace collector")

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.taken += len(spans)
        cause: object = "it did not take the spans"
        try:
            if self._exporter.export(Export(spans, self._resource)) is SpanExportResult.SUCCESS:
                self._outage.recovered()
                return SpanExportResult.SUCCESS
        except OSError as error:
            cause = type(error).__name__  # its text may hold the endpoint's credentials
        self._dropped.inc(len(spans))
        self._outage.failed(cause)
        return SpanExportResult.FAILURE

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _Processor(BatchSpanProcessor):
    """Holds a backlog's worth of spans, sends them soon, and counts what it has to drop."""

    def __init__(
        self, exporter: SpanExporter, resource: Resource, dropped: Counter, delay_ms: int
    ) -> None:
        self._counting = _CountingExporter(exporter, resource, dropped)
        self._dropped = dropped
        self._queued = 0
        self._capacity = _number("OTEL_BSP_MAX_QUEUE_SIZE", 16_384)
        try:
            super().__init__(
                self._counting,
                max_queue_size=self._capacity,
                schedule_delay_millis=_number("OTEL_BSP_SCHEDULE_DELAY", delay_ms),
                max_export_batch_size=_number(
                    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE", min(2048, self._capacity)
                ),
            )
        except ValueError as error:
            raise TracingError(f"bad OTEL_BSP_* settings: {error}") from None

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and span.context.trace_flags.sampled:
            self.add(span)

    def add(self, span: ReadableSpan | PodSpan) -> None:
        if self._queued - self._counting.taken >= self._capacity:
            self._dropped.inc()
            return
        self._queued += 1
        super().on_end(cast("ReadableSpan", span))


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal():
        raise TracingError(f"{variable} must be a whole number, not {text!r}")
    return int(text)
