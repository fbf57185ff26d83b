"""Searches Jaeger through /api/v3/traces, the one search route that Jaeger 1 and 2 both have."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

import msgspec
import requests
import urllib3

_TIMEOUTS = (5, 120)  # to connect and to read: Jaeger sends nothing until its search is done
_ATTRIBUTES_KEPT = ("berth.", "k8s.", "service.")


class JaegerError(Exception):
    """The message is one line, without credentials."""


class Span(NamedTuple):
    name: str
    start: float
    end: float
    attributes: dict[str, str]  # with its process's; as text, which is all that Zipkin keeps

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Trace(NamedTuple):
    id: str
    root: Span
    spans: list[Span]  # the others


class Jaeger:
    def __init__(self, url: str, service: str) -> None:
        try:
            parts = urllib3.util.parse_url(url.strip())
        except ValueError:
            raise JaegerError("--jaeger-url is not a URL") from None
        if parts.scheme not in ("http", "https") or not parts.host:
            raise JaegerError("--jaeger-url must start with http:// or https:// and name a host")
        # An address copied from the browser ends in the UI's search page.
        path = (parts.path or "").rstrip("/").removesuffix("/search")
        parts = parts._replace(path=path, query=None, fragment=None)
        self._url_with_login = parts.url
        self.url = parts._replace(auth=None).url
        self.service = service

    def search(
        self, root: str, since: float, until: float, limit: int, progress: Callable[[int], None]
    ) -> list[Trace]:
        """The latest traces whose root has this name. `progress` gets the number read so far."""
        # Jaeger 2 also takes these names in camel case, but Jaeger 1 does not.
        query = {
            "query.service_name": self.service,
            "query.operation_name": root,
            "query.start_time_min": _timestamp(since),
            "query.start_time_max": _timestamp(until),
            "query.num_traces": str(limit),
        }
        by_trace: dict[str, dict[str, Span]] = defaultdict(dict)
        for result in self._results(query):
            for wire, span in _spans(result):
                by_trace[wire.trace_id][wire.span_id] = span  # a resent span counts once
            progress(len(by_trace))
        traces = []
        for trace_id, by_id in by_trace.items():
            spans = list(by_id.values())
            if found := next((span for span in spans if span.name == root), None):
                spans.remove(found)
                traces.append(Trace(_hexadecimal(trace_id), found, spans))
        return traces

    def _results(self, query: dict[str, str]) -> Iterator["_Result"]:
        """Jaeger 1 sends a line for each trace, and Jaeger 2 one line for all."""
        url = f"{self._url_with_login}/api/v3/traces"
        try:
            with requests.get(url, params=query, stream=True, timeout=_TIMEOUTS) as response:
                response.raw.decode_content, response.raw.auto_close = True, False
                for line in io.BufferedReader(response.raw):
                    reply = self._decode(line, response)
                    if reply.result:
                        yield reply.result
                    elif reply.error and reply.error.http_code == HTTPStatus.NOT_FOUND:
                        return  # how Jaeger 2 says that nothing matches
                    elif reply.error:
                        raise JaegerError(f"{self.url} refused the search: {reply.error.message}")
                    else:
                        raise self._not_jaeger(response)
                if not response.ok:
                    raise self._not_jaeger(response)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise JaegerError(f"cannot read from {self.url}: {_first_cause(error)}") from None

    def _decode(self, line: bytes, response: requests.Response) -> "_Reply":
        try:
            return msgspec.json.decode(line, type=_Reply, strict=False)
        except ValueError:
            raise self._not_jaeger(response) from None

    def _not_jaeger(self, response: requests.Response) -> JaegerError:
        return JaegerError(
            f"{self.url} answered {response.status_code} {response.reason}, but not with traces; "
            "--jaeger-url is the address of Jaeger's UI, usually on port 16686"
        )


def _first_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error) or type(error).__name__


def _timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _hexadecimal(trace_id: str) -> str:
    """Older releases of Jaeger 1 write IDs in base64."""
    return base64.b64decode(trace_id).hex() if trace_id.endswith("=") else trace_id


# The parts of OTLP's JSON that are read.


class _Message(msgspec.Struct, rename="camel", gc=False):
    pass


class _Value(_Message):
    string_value: str = ""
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


class _Error(_Message):
    http_code: int = 0
    message: str = ""


class _Reply(_Message):
    result: _Result | None = None
    error: _Error | None = None


def _spans(result: _Result) -> Iterator[tuple[_Span, Span]]:
    for process in result.resource_spans:
        shared = _as_text(process.resource.attributes)
        for scope in process.scope_spans + process.instrumentation_library_spans:
            for wire in scope.spans:
                start, end = wire.start_time_unix_nano / 1e9, wire.end_time_unix_nano / 1e9
                yield wire, Span(wire.name, start, end, shared | _as_text(wire.attributes))


def _as_text(attributes: tuple[_Attribute, ...]) -> dict[str, str]:
    return {
        each.key: each.value.string_value or str(each.value.int_value)
        for each in attributes
        if each.key.startswith(_ATTRIBUTES_KEPT)
    }
