"""An OTLP/HTTP exporter. The stock one has no way to take a faster encoder."""

import contextlib
import gzip
import logging
import math
import os
import zlib
from collections.abc import Callable, Sequence

import requests
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.util.re import parse_env_headers
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from cluster.observe.otlp_encoding import encode_spans
from cluster.observe.pod_spans import ExportRefused
from workers import __version__

_log = logging.getLogger("berth")
_DEFAULT_ENDPOINT = "http://localhost:4318"
_DEFAULT_TIMEOUT = 10.0
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
}
# The statuses are those that OTLP calls retryable. A read fails when an idle connection was closed.
_RETRY = Retry(
    total=3,
    read=1,
    other=0,
    backoff_factor=1,
    status_forcelist=(429, 502, 503, 504),
    allowed_methods=("POST",),
    raise_on_status=False,
)


class HttpExporter(SpanExporter):
    """`setting` gives the value of an OTEL_EXPORTER_OTLP_* variable by the end of its name."""

    def __init__(self, setting: Callable[[str], str]) -> None:
        self._url = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "").strip()
        if not self._url:
            self._url = f"{(setting('ENDPOINT') or _DEFAULT_ENDPOINT).rstrip('/')}/v1/traces"
        self._timeout = _timeout(setting("TIMEOUT"))
        self._authority = setting("CERTIFICATE")
        self._session = session = requests.Session()
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
        if certificate := setting("CLIENT_CERTIFICATE"):
            key = setting("CLIENT_KEY")
            session.cert = (certificate, key) if key else certificate
        session.headers["Content-Type"] = "application/x-protobuf"
        session.headers["User-Agent"] = f"berth/{__version__}"
        session.headers.update(parse_env_headers(setting("HEADERS"), liberal=True))
        compression = setting("COMPRESSION").lower() or "none"
        self._compress = _COMPRESSORS.get(compression)
        if self._compress:
            session.headers["Content-Encoding"] = compression
        elif compression != "none":
            _log.warning("The OTLP compression %r is not supported; using none.", compression)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        body = encode_spans(spans)
        response = self._session.post(
            self._url,
            data=self._compress(body) if self._compress else body,
            timeout=self._timeout,
            verify=self._authority or True,  # on the session, REQUESTS_CA_BUNDLE would override it
        )
        if not response.ok:
            raise ExportRefused(f"it answered {response.status_code} {response.reason}")
        return SpanExportResult.SUCCESS

    def shutdown(self) -> None:
        self._session.close()


def _timeout(text: str) -> float:
    """In seconds, as Python's stock exporters read it."""
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or _DEFAULT_TIMEOUT)) < math.inf:
            return seconds
    _log.warning("The OTLP timeout %r is not a number of seconds; using 10.", text)
    return _DEFAULT_TIMEOUT
