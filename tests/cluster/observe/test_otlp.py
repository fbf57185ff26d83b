"""The OTEL_* variables: the standard ones work, and no value of one stops a process."""

import gzip
import os
import ssl
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from prometheus_client import CollectorRegistry, Counter

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.credentials import Credentials
from cluster.lab.sandbox.processes import clean_environment
from cluster.lab.sandbox.waiting import wait_until
from cluster.observe.pod_trace import PodTrace
from cluster.observe.tracing import Tracing
from workers.model import parse

OTLP = "OTEL_EXPORTER_OTLP_"


def names(request):
    scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
    return [span.name for scope in scopes for span in scope.spans]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.got.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def receiver():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.got, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server


@pytest.fixture
def send(receiver, monkeypatch):
    """Traces one pod under these variables, and returns how many spans were dropped."""
    monkeypatch.setattr(trace, "set_tracer_provider", lambda provider: None)
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)

    def send(variables):
        for name, value in ({OTLP + "ENDPOINT": receiver.url} | variables).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=receiver.serve_forever, args=(0.01,)).start()
        try:
            registry = CollectorRegistry()
            tracing = Tracing("s", "i", Counter("dropped", "", registry=registry))
            PodTrace(tracing, parse("Pod", objects.pod("p"))).finish(1, 2, {})
            for processor in tracing.processors:
                processor.shutdown()
        finally:
            receiver.shutdown()
        return registry.get_sample_value("dropped_total")

    return send


@pytest.mark.parametrize(("compression", "library"), [("gzip", gzip), ("deflate", zlib)])
def test_headers_and_compression(send, receiver, compression, library):
    send({OTLP + "HEADERS": "authorization=Basic%20abc, x=1", OTLP + "COMPRESSION": compression})
    (request,) = receiver.got
    wanted = {"authorization": "Basic abc", "x": "1", "content-encoding": compression}
    assert {name: request.headers[name] for name in wanted} == wanted
    body = library.decompress(request.body)
    assert request.path == "/v1/traces"
    assert names(ExportTraceServiceRequest.FromString(body)) == ["schedule"]


def test_the_variables_for_traces_win_and_their_endpoint_is_whole(send, receiver):
    for_traces = {OTLP + "TRACES_ENDPOINT": f"{receiver.url}/in", OTLP + "TRACES_HEADERS": "x=2"}
    send(for_traces | {OTLP + "HEADERS": "x=1"})
    assert [(request.path, request.headers["x"]) for request in receiver.got] == [("/in", "2")]


@pytest.mark.parametrize("missing", ["", "CERTIFICATE", "CLIENT_CERTIFICATE"])
def test_mutual_tls(send, receiver, tmp_path, missing):
    pair = Credentials(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pair.certificate)
    tls.load_cert_chain(pair.certificate, pair.key)
    tls.verify_mode = ssl.CERT_REQUIRED
    receiver.socket = tls.wrap_socket(receiver.socket, server_side=True)
    variables = {
        "ENDPOINT": receiver.url.replace("http", "https"),
        "CERTIFICATE": pair.certificate,
        "CLIENT_CERTIFICATE": pair.certificate,
        "CLIENT_KEY": pair.key,
    }
    dropped = send(
        {OTLP + name: str(value) for name, value in variables.items() if name != missing}
    )
    assert (len(receiver.got), dropped) == ((0, 1) if missing else (1, 0))


def test_a_busy_collector_is_asked_again(send, receiver):
    receiver.statuses = [503]
    assert (send({}), len(receiver.got)) == (0, 2)


def test_a_refusal_is_counted_and_named_without_the_password(send, receiver, caplog):
    receiver.statuses = [401]
    dropped = send({OTLP + "ENDPOINT": receiver.url.replace("//", "//user:secret@")})
    assert (dropped, len(receiver.got)) == (1, 1)
    assert "401 Unauthorized" in caplog.text
    assert "secret" not in caplog.text


# The variables, what the log says, and whether the pod's trace still arrives.
UNUSABLE = [
    ({"OTEL_BSP_MAX_QUEUE_SIZE": "many"}, "OTEL_BSP_MAX_QUEUE_SIZE must be", True),
    ({"OTEL_BSP_MAX_QUEUE_SIZE": "9" * 30}, "OTEL_BSP_MAX_QUEUE_SIZE must be", True),
    ({"OTEL_BSP_SCHEDULE_DELAY": "0"}, "OTEL_BSP_SCHEDULE_DELAY must be", True),
    ({"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "-1"}, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE must be", True),
    ({OTLP + "TIMEOUT": "10s"}, "timeout '10s'", True),
    ({OTLP + "COMPRESSION": "zstd"}, "compression 'zstd'", True),
    ({OTLP + "PROTOCOL": "http/json"}, "protocol 'http/json'", True),
    ({"OTEL_TRACES_EXPORTER": "jaeger,otlp"}, "exporter 'jaeger': it is not installed", True),
    ({OTLP + "ENDPOINT": "http://["}, "InvalidURL", False),
    ({OTLP + "PROTOCOL": "grpc", OTLP + "COMPRESSION": "zstd"}, "No traces go", False),
    ({"OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "x"}, "'x' not found", False),
    ({"OTEL_SPAN_LINK_COUNT_LIMIT": "-1"}, "OTEL_SPAN_LINK_COUNT_LIMIT", False),
]


@pytest.mark.parametrize(("variables", "logged", "arrives"), UNUSABLE, ids=str)
def test_an_unusable_value_is_logged(send, receiver, caplog, variables, logged, arrives):
    send(variables)
    assert logged in caplog.text
    assert bool(receiver.got) == arrives


def test_variables_that_are_read_on_import_stop_neither_replica_nor_worker(sandbox, api, receiver):
    variables = {
        OTLP + "ENDPOINT": receiver.url,
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
        "OTEL_PYTHON_TRACER_PROVIDER": "absent",
        "OTEL_PYTHON_METER_PROVIDER": "absent",
        "OTEL_PYTHON_CONTEXT": "absent",
        "OTEL_PROPAGATORS": "b3,absent",
        "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "absent",
    }
    api.create_many([objects.node("n"), objects.pod("p")])
    leader = sandbox.start_berth(1, 1, env=variables)
    assert sandbox.wait_bound("p") == "n"
    assert "Tracing is off" in leader.log()


def test_grpc_carries_the_spans_of_replicas_and_workers(sandbox, api):
    got = set()

    def export(request, context):
        got.update(names(request))
        return ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(
        SimpleNamespace(Export=export), server
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        variables = {
            OTLP + "PROTOCOL": "grpc",
            OTLP + "ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }
        api.create_many(objects.fleet(20))
        leader = sandbox.start_berth(1, 1, ["--worker-timeout=10"], variables)
        api.create(objects.pod("p"))
        wait_until(lambda: got >= {"schedule", "attempt", "cycle", "evaluate"}, "the spans")
        leader.terminate()
        assert leader.wait() == 0
    finally:
        server.stop(0)


def test_grpc_is_not_imported_for_http(receiver):
    script = (
        "import sys; from cluster.observe.tracing import Tracing;"
        "assert Tracing('s', 'i', None).processors; assert 'grpc' not in sys.modules"
    )
    environment = clean_environment() | {OTLP + "ENDPOINT": receiver.url}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
