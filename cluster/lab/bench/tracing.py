"""What tracing every pod costs: the same backlog with tracing off and on, turn by turn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from cluster.lab.bench import throughput, workloads
from cluster.lab.bench.images import Images
from cluster.lab.bench.meters import Row
from cluster.lab.bench.settings import Contender, Settings
from cluster.lab.processes import HOST


def measure(settings: Settings, images: Images) -> Iterator[Row]:
    turns = [False, True]
    for run in range(1, (settings.runs or 3) + 1):
        for name in settings.workloads or ("identical",):
            for traced in turns:
                case = {"workload": name, "case": "traced" if traced else "untraced", "run": run}
                yield case | _run(name, traced, settings, images)
        turns.reverse()


def _run(name: str, traced: bool, settings: Settings, images: Images) -> Row:
    workload = workloads.build(name, settings)
    with _collector() as (endpoint, exports):
        if traced:
            settings = replace(settings, berth_env={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint})
        row = throughput.run(Contender.BERTH, workload, images.prepare(workload), settings)
    row["pods_traced"] = sum(
        span.name == "schedule"
        for export in map(ExportTraceServiceRequest.FromString, exports)
        for resource in export.resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    )
    if traced and row["pods_traced"] < row["binds"]:
        row["void"] = row["void"] or "spans were dropped"
    return row


@contextmanager
def _collector() -> Iterator[tuple[str, list[bytes]]]:
    """Keeps OTLP exports undecoded, since a real collector would not share Berth's cores."""
    exports: list[bytes] = []

    class Receiver(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            exports.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer((HOST, 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}", exports
        finally:
            server.shutdown()
