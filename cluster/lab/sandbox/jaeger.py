"""A real Jaeger, with each of its ports on loopback. This release takes Zipkin, not OTLP."""

from cluster.lab.sandbox import binaries
from cluster.lab.sandbox.api import Object
from cluster.lab.sandbox.members import http_get
from cluster.lab.sandbox.processes import HOST, Supervisor, free_port

_UNUSED_LISTENERS = (
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
)


class Jaeger:
    def __init__(self, supervisor: Supervisor) -> None:
        program = binaries.find("jaeger-all-in-one")
        query, zipkin = f"{HOST}:{free_port()}", f"{HOST}:{free_port()}"
        listeners = {flag: f"{HOST}:{free_port()}" for flag in _UNUSED_LISTENERS}
        self.url = f"http://{query}"
        self.exporter_variables = {
            "OTEL_TRACES_EXPORTER": "zipkin",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://{zipkin}/api/v2/spans",
        }
        command = [
            str(program),
            f"--query.http-server.host-port={query}",
            f"--collector.zipkin.host-port={zipkin}",
            *(f"--{flag}={address}" for flag, address in listeners.items()),
            "--memory.max-traces=50000",
            "--log-level=warn",
        ]
        # Jaeger would trace its own queries, to the default agent port of whoever listens there.
        self.process = supervisor.spawn("jaeger", command, {"JAEGER_DISABLED": "true"})

    def wait_ready(self) -> None:
        self.process.wait_for(lambda: http_get(f"{self.url}/api/v3/services").status == 200)

    def trace(self, trace_id: str) -> Object | None:
        """Jaeger's JSON for a trace (`spans`, `processes`), or None if it has none of it yet."""
        response = http_get(f"{self.url}/api/traces/{trace_id}")
        return response.json()["data"][0] if response.status == 200 else None
