"""The OpenTelemetry SDK, set up from the standard OTEL_* variables.

No value of theirs stops the process: what cannot be used is logged and left out.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import DEFAULT_ON, Decision
from prometheus_client import Counter

from cluster.observe.pod_spans import Export, ExportRefused, PodSpan
from workers import __version__
from workers.runtime.outage import Outage, describe

_log = logging.getLogger("berth")
_FLUSH_SECONDS = 1.0
_PAUSE_BETWEEN_FLUSHES = 0.05
_ROOM_FOR_KEPT = 4096  # beyond the queue's size, so that a backlog of binds crowds out no eviction
_NO_PARENT = Context()  # or a pod would be sampled as the span around the caller is
_LARGEST_NUMBER = 2**31 - 1
# Only the stock exporter can load these.
_CREDENTIAL_PROVIDERS = (
    "OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER",
    "OTEL_PYTHON_EXPORTER_OTLP_HTTP_TRACES_CREDENTIAL_PROVIDER",
)


class Tracing:
    """Off unless an exporter or an OTLP endpoint is named.

    Each export costs milliseconds, but what has not been sent dies with a killed process.
    """

    def __init__(self, service: str, instance: str, dropped: Counter, delay_ms: int = 2000) -> None:
        self.service = service
        self.processors: list[_Processor] = []
        self._propagators = set(_listed(os.environ.get("OTEL_PROPAGATORS", "")))
        self._provider: TracerProvider | None = None
        self._flush_due: threading.Event | None = None
        if not (names := _exporter_names()):
            return
        try:
            self._provider = provider = _provider(service, instance)
        except Exception as error:  # of any kind, since the SDK loads plugins
            _log.error("Tracing is off. Check the OTEL_* variables: %s", describe(error))
            return
        self.service = str(provider.resource.attributes["service.name"])
        for name in names:
            try:
                processor = _Processor(_exporter(name), provider.resource, dropped, delay_ms)
            except Exception as error:
                _log.error("No traces go to the exporter %r: %s", name, describe(error))
            else:
                self.processors.append(processor)
                provider.add_span_processor(processor)
        if self.processors:
            trace.set_tracer_provider(provider)

    def samples(self, trace_id: int) -> bool:
        """Whether a pod's trace is recorded. Every replica gives the same answer."""
        if self._provider is None or not self.processors:
            return False
        if self._provider.sampler is DEFAULT_ON:
            return True  # asking it costs as much as a span does
        result = self._provider.sampler.should_sample(_NO_PARENT, trace_id, "schedule")
        return result.decision is Decision.RECORD_AND_SAMPLE

    def propagates(self, busy: bool) -> bool:
        """Whether a bind carries its trace.

        The API server then records some 30 exemplars, so by default a busy one is spared.
        """
        return "tracecontext" in self._propagators if self._propagators else not busy

    def add(self, span: PodSpan) -> None:
        """Only for a pod that is sampled."""
        for processor in self.processors:
            processor.add(span)

    def keep(self, span: PodSpan) -> None:
        """For a span that matters too much to wait for the next export."""
        for processor in self.processors:
            processor.add(span, _ROOM_FOR_KEPT)
        if self._flush_due is None:
            self._flush_due = due = threading.Event()
            threading.Thread(target=self._flush_when, args=(due,), daemon=True).start()
        self._flush_due.set()

    def _flush_when(self, due: threading.Event) -> None:
        while due.wait():
            due.clear()
            for processor in self.processors:
                processor.force_flush()
            time.sleep(_PAUSE_BETWEEN_FLUSHES)

    def shutdown(self) -> None:
        """Flush, but do not wait out a dead collector's retries."""
        if self._provider:
            flush = threading.Thread(target=self._provider.shutdown, daemon=True)
            flush.start()
            flush.join(_FLUSH_SECONDS)


def traceparent(context: trace.SpanContext) -> str:
    """Written by hand, since API servers before 1.37 refuse the SDK's newer flags."""
    if not context.trace_flags.sampled:
        return ""
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-01"


def otlp_setting(name: str) -> str:
    """The variable for traces, or else the one for all signals."""
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "").strip()
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


def _provider(service: str, instance: str) -> TracerProvider:
    ours = {
        "service.name": service,
        "service.version": __version__,
        "service.instance.id": instance,
    }
    # The SDK's defaults, then ours, then the user's variables.
    resource = Resource.create().merge(Resource(ours)).merge(OTELResourceDetector().detect())
    return TracerProvider(resource=resource, shutdown_on_exit=False)


def _listed(text: str) -> list[str]:
    return [name.strip() for name in text.lower().split(",") if name.strip()]


def _exporter_names() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    default = ["otlp"] if otlp_setting("ENDPOINT") else []
    names = _listed(os.environ.get("OTEL_TRACES_EXPORTER", "")) or default
    return [name for name in names if name != "none"]


def _exporter(name: str) -> SpanExporter:
    """Each is imported only when it is asked for: gRPC alone takes megabytes and threads."""
    if name == "otlp":
        protocol = otlp_setting("PROTOCOL").lower() or "http/protobuf"
        if protocol not in ("grpc", "http/protobuf"):
            _log.warning("The OTLP protocol %r is not supported; using http/protobuf.", protocol)
        name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    elif name == "zipkin":
        name = "zipkin_json"
    if name == "otlp_proto_http" and not any(map(os.environ.get, _CREDENTIAL_PROVIDERS)):
        from cluster.observe.otlp import HttpExporter

        return HttpExporter(otlp_setting)
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise LookupError("it is not installed; OTEL_TRACES_EXPORTER takes otlp, zipkin or console")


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
        except ExportRefused as error:
            cause = error
        except Exception as error:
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
        batch_size = _number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 2048)
        super().__init__(
            self._counting,
            max_queue_size=self._capacity + _ROOM_FOR_KEPT,
            schedule_delay_millis=_number("OTEL_BSP_SCHEDULE_DELAY", delay_ms),
            max_export_batch_size=min(batch_size, self._capacity),
        )
        self._enqueue: Callable[[Any], None] = super().on_end  # which takes a PodSpan too

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and span.context.trace_flags.sampled:
            self.add(span)

    def add(self, span: ReadableSpan | PodSpan, extra_room: int = 0) -> None:
        if self._queued - self._counting.taken >= self._capacity + extra_room:
            self._dropped.inc()
            return
        self._queued += 1
        self._enqueue(span)


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if text.isdecimal() and 0 < int(text) <= _LARGEST_NUMBER:
        return int(text)
    _log.warning("%s must be a positive whole number, not %r; using %d.", variable, text, default)
    return default
