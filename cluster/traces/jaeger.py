"""Reads traces from Jaeger 1 or 2.

Both have /api/v3/traces, but most releases before 2.19 ignore the tags in its query. They heed them
in the UI's own search, which was removed after 2.20. So a search by tags asks that one first.
"""

import contextlib
import io
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple, Self, TypeVar

import msgspec
import requests
import urllib3

from cluster.traces.replies import Found, OtlpReply, Span, UiReply

SERVICE = "berth-scheduler"
UNLIMITED = sys.maxsize
_CHUNK = 2**16
_CONNECT_WITHIN = 5.0
_CLOCK_SKEW = 60

T = TypeVar("T")
Traces = dict[str, list[Span]]
"""By their IDs."""


class JaegerError(Exception):
    """The message is one line, without credentials."""


class _NotTraces(JaegerError):
    pass


class Trace(NamedTuple):
    id: str
    root: Span
    spans: list[Span]  # the others

    @classmethod
    def rooted(cls, traces: Traces, root: str) -> Iterator[Self]:
        """Those that have a span of this name."""
        for trace_id, spans in traces.items():
            if found := next((span for span in spans if span.name == root), None):
                yield cls(trace_id, found, [span for span in spans if span is not found])


class Jaeger:
    def __init__(
        self, url: str, service: str = SERVICE, patience: float = 120, most_bytes: int = UNLIMITED
    ) -> None:
        """`patience` is in seconds. Jaeger sends nothing until its search is done.

        A search limits the number of traces but not their spans, so `most_bytes` limits a reply.
        """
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
        self._timeouts = min(_CONNECT_WITHIN, patience), patience
        self._most_bytes = most_bytes
        self.url = parts._replace(auth=None).url
        self.service = service

    def trace(self, trace_id: str) -> list[Span]:
        """Empty if Jaeger has no such trace."""
        return _by_trace(self._from_ui(f"/api/traces/{trace_id}", {})).get(trace_id, [])

    def search(
        self,
        span: str,
        since: float,
        limit: int,
        *,
        until: float | None = None,
        tags: Mapping[str, str] = {},
        progress: Callable[[int], None] = lambda read: None,
    ) -> Traces:
        """The latest traces with a span that began in this time, and has this name and these tags.

        An empty name stands for any. `progress` gets the number of traces read so far.
        """
        since, until = max(since, 1), until or max(time.time(), since) + _CLOCK_SKEW
        # Jaeger 2 also takes these names in camel case, but Jaeger 1 does not.
        query = {
            "query.service_name": self.service,
            "query.operation_name": span,
            "query.start_time_min": _timestamp(since),
            "query.start_time_max": _timestamp(until),
            "query.num_traces": str(limit),
        }
        if tags:
            query["query.attributes"] = wanted = json.dumps(dict(tags))
            ui_query = {"service": self.service, "operation": span, "tags": wanted}
            times = {"start": f"{since * 1e6:.0f}", "end": f"{until * 1e6:.0f}"}
            with contextlib.suppress(_NotTraces):
                found = self._from_ui("/api/traces", ui_query | times | {"limit": str(limit)})
                return _by_trace(found, progress)
        found_by_v3 = _by_trace(self._from_v3(query), progress)
        for spans in found_by_v3.values() if tags else ():
            if not any(tags.items() <= each.attributes.items() for each in spans):
                raise JaegerError(f"{self.url} ignores tags in a search; allow /api/traces too")
        return found_by_v3

    def _from_ui(self, path: str, query: dict[str, str]) -> Iterator[Found]:
        with self._get(path, query) as response:
            body = bytearray()
            for chunk in response.iter_content(_CHUNK):
                body += chunk
                self._check_size(len(body))
            reply = self._decode(body, UiReply, response)
        for error in reply.errors or ():
            if error.code != HTTPStatus.NOT_FOUND and not reply.data:
                raise JaegerError(f"{self.url} refused the search: {error.msg}")
        return reply.spans()

    def _from_v3(self, query: dict[str, str]) -> Iterator[Found]:
        """Jaeger 1 sends a line for each trace, and Jaeger 2 one line for all."""
        with self._get("/api/v3/traces", query) as response:
            response.raw.decode_content, response.raw.auto_close = True, False
            lines, read = io.BufferedReader(response.raw), 0
            while line := lines.readline(self._most_bytes):
                self._check_size(read := read + len(line))
                reply = self._decode(line, OtlpReply, response)
                if reply.result:
                    yield from reply.result.spans()
                elif reply.error and reply.error.http_code == HTTPStatus.NOT_FOUND:
                    return  # how Jaeger 2 says that nothing matches
                elif reply.error:
                    raise JaegerError(f"{self.url} refused the search: {reply.error.message}")
                else:
                    raise self._not_traces(response)
            if not response.ok:
                raise self._not_traces(response)

    @contextlib.contextmanager
    def _get(self, path: str, query: dict[str, str]) -> Iterator[requests.Response]:
        url, query = self._url_with_login + path, {k: v for k, v in query.items() if v}
        try:
            with requests.get(url, params=query, stream=True, timeout=self._timeouts) as response:
                yield response
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise JaegerError(f"cannot read from {self.url}: {_first_cause(error)}") from None

    def _check_size(self, read: int) -> None:
        if read >= self._most_bytes:
            raise JaegerError(
                f"the traces are over {self._most_bytes >> 20} MiB, which is too much for a replica"
                " to read; use berth explain"
            )

    def _decode(self, text: bytes | bytearray, shape: type[T], response: requests.Response) -> T:
        try:
            return msgspec.json.decode(text, type=shape, strict=False)
        except ValueError:
            raise self._not_traces(response) from None

    def _not_traces(self, response: requests.Response) -> JaegerError:
        return _NotTraces(
            f"{self.url} answered {response.status_code} {response.reason}, but not with traces; "
            "--jaeger-url is the address of Jaeger's UI, usually on port 16686"
        )


def _by_trace(
    found: Iterable[Found], progress: Callable[[int], None] = lambda read: None
) -> Traces:
    by_trace: dict[str, dict[str, Span]] = defaultdict(dict)
    for trace_id, span_id, span in found:
        if trace_id not in by_trace:
            progress(len(by_trace) + 1)
        by_trace[trace_id][span_id] = span  # a resent span counts once
    return {trace_id: list(by_id.values()) for trace_id, by_id in by_trace.items()}


def _first_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error) or type(error).__name__


def _timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
