"""The fast encoding of pods' spans must say what the stock encoder says."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common import trace_encoder
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Link, SpanKind

from cluster.lab.sandbox import objects
from cluster.observe import otlp_encoding
from cluster.observe.pod_spans import Export
from cluster.observe.pod_trace import PodTrace, root_of
from workers.model import parse

TEXT = st.text() | st.text(min_size=130)
SPAN = st.tuples(
    TEXT,
    st.dictionaries(TEXT, TEXT | st.integers(-(2**63), 2**63 - 1), max_size=3),
    TEXT,
    st.booleans(),
    st.sampled_from(SpanKind),
)


def content(request):
    """Without the optional flags, and with an absent status as an unset one."""
    found = {}
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                span.status.SetInParent()
                for part in (span, *span.links):
                    part.ClearField("flags")
                found[span.span_id] = (resource.resource, scope.scope, span)
    return found


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(SPAN, max_size=4))
def test_it_equals_the_stock_encoding(children):
    provider, spans = TracerProvider(shutdown_on_exit=False), []
    other = provider.get_tracer("a plugin").start_span("other", attributes={"ratio": 0.5})
    other.end()
    cycle = provider.get_tracer("berth").start_span(
        "cycle", links=[Link(root_of(uid)) for uid in "ab"], attributes={"berth.pods": 2}
    )
    cycle.end()
    spans += [other, cycle]
    tracing = SimpleNamespace(samples=lambda trace_id: True, add=spans.append)
    trace = PodTrace(tracing, parse("Pod", objects.pod("p")))
    for name, attributes, error, linked, kind in children:
        link = other.context if linked else None
        trace.span(name, 1.5, 2.5, attributes, error=error, link=link, kind=kind)
    trace.finish(1, 3, {})

    export = Export(spans, provider.resource)
    ours = content(ExportTraceServiceRequest.FromString(otlp_encoding.encode_spans(export)))
    assert len(ours) == len(children) + 3
    assert ours == content(trace_encoder.encode_spans(export))
