"""An OTLP/HTTP receiver on loopback that keeps the spans it gets."""

import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from cluster.lab.sandbox.processes import HOST


class Collector(ThreadingHTTPServer):
    """It decodes only when asked, since a real collector would not share a benchmark's cores."""

    def __init__(self) -> None:
        super().__init__((HOST, 0), _Receiver)
        self.exports: list[bytes] = []
        self.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{self.server_port}"}

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def spans(self) -> list[Span]:
        return [
            span
            for export in map(ExportTraceServiceRequest.FromString, self.exports)
            for resource in export.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]


class _Receiver(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Collector

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if known := self.path == "/v1/traces":
            self.server.exports.append(body)
        self.send_response(HTTPStatus.OK if known else HTTPStatus.NOT_FOUND)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass
