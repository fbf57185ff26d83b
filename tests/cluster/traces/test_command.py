"""`berth traces` on a real Jaeger 1, and on replies in the form that Jaeger 2 gives them."""

import asyncio
import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from aiohttp.test_utils import make_mocked_request
from opentelemetry import trace
from typer.testing import CliRunner

from cluster.cli import app
from cluster.lab.sandbox import objects
from cluster.lab.sandbox.jaeger import Jaeger
from cluster.lab.sandbox.waiting import wait_until
from cluster.observe.pod_trace import PodTrace, trace_id
from cluster.observe.tracing import Tracing
from cluster.page import Stories
from cluster.traces import jaeger as reading
from workers.model import parse


def traces(url, *flags):
    return CliRunner().invoke(app, ["traces", f"--jaeger-url={url}", *flags])


@pytest.fixture(scope="module")
def jaeger(shared_redis):
    """Pod n of 200 waits n/10 s in activeQ and binds in 0.5 s. The last has a hostile name."""
    jaeger = Jaeger(shared_redis.supervisor)
    jaeger.wait_ready()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "set_tracer_provider", lambda provider: None)
        for name, value in jaeger.exporter_variables.items():
            patch.setenv(name, value)
        tracing = Tracing("berth-scheduler", "replica", dropped=None)
    # Jaeger 1 orders traces by whichever span it stored first, so they must not overlap.
    began = int(time.time()) - 7000
    for n in range(1, 201):
        pod = objects.pod(f"p{n}" if n < 200 else "[bold]\x1b[2J")
        pod["metadata"]["uid"] = str(n)
        pod_trace, start = PodTrace(tracing, parse("Pod", pod)), began + 30 * n
        pod_trace.span("activeQ", start, start + n / 10)
        pod_trace.span("bind", start + n / 10, start + n / 10 + 0.5)
        pod_trace.finish(start, start + n / 10 + 0.5, {"berth.result": "bound"})
    tracing.processors[0].shutdown()

    def stored(n):
        return len((jaeger.trace(trace_id(str(n))) or {"spans": []})["spans"]) == 3

    wait_until(lambda: all(map(stored, range(1, 201))), "Jaeger to store the spans")
    yield jaeger
    jaeger.process.kill()


def test_the_figures_are_those_of_the_spans(jaeger):
    result = traces(jaeger.url, "--json")
    report = json.loads(result.stdout)
    assert report["wait"] == pytest.approx({"count": 200, "p50": 10.5, "p99": 20.3, "total": 2110})
    shares = {stage["name"]: stage["share"] for stage in report["stages"]}
    assert shares == pytest.approx({"activeQ": 2010 / 2110, "bind": 100 / 2110}, abs=1e-5)
    assert report["slowest"][0]["url"] == f"{jaeger.url}/trace/{trace_id('200')}"
    assert "Reading up to 1,000 pods" in result.stderr


def test_last_takes_the_latest_pods(jaeger):
    report = json.loads(traces(jaeger.url, "--json", "--last=3").stdout)
    assert [round(pod["seconds"], 1) for pod in report["slowest"]] == [20.5, 20.4, 20.3]


def test_names_stay_text_and_links_have_no_password(jaeger):
    text = traces(jaeger.url.replace("//", "//user:secret@") + "/search?service=x").stdout
    assert ["activeQ", "200", "10.00", "s", "19.80", "s", "95.3%"] in map(
        str.split, text.split("\n")
    )
    assert "default/[bold]\\x1b[2J: 20.50 s" in text
    assert f" {jaeger.url}/trace/{trace_id('200')}\n" in text


def test_mistakes_are_named(jaeger):
    zipkin = jaeger.exporter_variables["OTEL_EXPORTER_ZIPKIN_ENDPOINT"]
    for arguments, code, message in [
        ([jaeger.url, "--service-name=other"], 1, "no trace of a pod from the service other"),
        ([f"{jaeger.url}/elsewhere"], 1, "answered 200 OK, but not with traces"),
        ([zipkin], 1, "answered 404 Not Found, but not with traces"),
        ([jaeger.url.replace("http://", "https://user:secret@")], 1, "cannot read from https://"),
        ([jaeger.url.removeprefix("http://")], 2, "must start with http://"),
    ]:
        result = traces(*arguments)
        assert (result.exit_code, result.stdout) == (code, "")
        assert message in result.stderr
        assert "secret" not in result.stderr


class Jaeger2Replies(BaseHTTPRequestHandler):
    """conda-forge has no Jaeger 2, so this follows its source, apiv3/http_gateway.go."""

    def do_GET(self):
        status, reply = 404, {"error": {"httpCode": 404, "message": "No traces found"}}
        self.server.query = parse_qs(urlsplit(self.path).query)
        if self.server.answers_when in self.path:
            status, reply = self.server.reply
        self.send_response(status)
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # a reader may stop at its limit
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def jaeger_2(status, reply):
    with HTTPServer(("127.0.0.1", 0), Jaeger2Replies) as server:
        server.reply, server.answers_when = (status, reply), "operation_name=schedule"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def ask_jaeger_2(status, reply):
    with jaeger_2(status, reply) as server:
        return traces(f"http://127.0.0.1:{server.server_port}", "--json")


def test_jaeger_2_sends_all_traces_in_one_document():
    def span(trace, number, name, end):
        return {
            "traceId": f"{trace:032x}",
            "spanId": f"{number:016x}",
            "name": name,
            "kind": 1,
            "startTimeUnixNano": "1700000000000000000",
            "endTimeUnixNano": f"170000000{end}000000000",
            "attributes": [
                {"key": "berth.result", "value": {"stringValue": "bound"}},
                {"key": "berth.epoch", "value": {"intValue": "3"}},
                {"key": "berth.other", "value": {"doubleValue": 0.5}},
            ],
            "status": {},
        }

    service = {"attributes": [{"key": "service.name", "value": {"stringValue": "berth-scheduler"}}]}
    batches = [
        [span(1, 1, "schedule", 4), span(2, 1, "schedule", 2)],
        [span(1, 2, "attempt", 3)] * 2,
    ]
    found = [{"resource": service, "scopeSpans": [{"scope": {}, "spans": b}]} for b in batches]
    report = json.loads(ask_jaeger_2(200, {"result": {"resourceSpans": found}}).stdout)
    assert [(pod["url"][-32:], pod["attempts"], pod["stages"]) for pod in report["slowest"]] == [
        (f"{1:032x}", 1, {"attempt": 3, "untraced": 1}),
        (f"{2:032x}", 0, {"untraced": 2}),
    ]


def test_without_the_uis_search_tags_go_to_v3_which_must_heed_them():
    tag = {"key": "k8s.pod.name", "value": {"stringValue": "p"}}
    span = {"traceId": "a" * 32, "spanId": "1", "name": "schedule", "attributes": [tag]}
    reply = {"result": {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}}
    with jaeger_2(200, reply) as server:
        reader = reading.Jaeger(f"http://127.0.0.1:{server.server_port}")
        assert list(reader.search("schedule", 0, 1, tags={"k8s.pod.name": "p"})) == ["a" * 32]
        assert server.query["query.attributes"] == ['{"k8s.pod.name": "p"}']
        with pytest.raises(reading.JaegerError, match="ignores tags"):
            reader.search("schedule", 0, 1, tags={"k8s.pod.name": "another"})


@pytest.mark.parametrize("tags", [{}, {"k8s.pod.name": "p"}])
def test_a_reply_past_the_limit_is_not_decoded(tags):
    with jaeger_2(200, {"data": [], "result": {}, "padding": "x" * 2**20}) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        assert reading.Jaeger(url, most_bytes=2**21).search("schedule", 0, 1, tags=tags) == {}
        with pytest.raises(reading.JaegerError, match="over 1 MiB"):
            reading.Jaeger(url, most_bytes=2**20).search("schedule", 0, 1, tags=tags)


def test_the_page_gives_up_on_traces_that_are_too_large():
    async def ask(url):
        request = make_mocked_request("GET", "/api/story?of=shop/deploy/cart")
        return await Stories(url, "", "berth", lambda key: None).tell(request)

    with jaeger_2(200, {"data": [], "padding": "x" * 2**24}) as server:
        server.answers_when = "berth.workload"
        answer = asyncio.run(ask(f"http://127.0.0.1:{server.server_port}"))
    assert b"over 16 MiB" in answer.body


def test_jaeger_2s_reason_for_a_refusal_is_passed_on():
    result = ask_jaeger_2(500, {"error": {"httpCode": 500, "message": "search depth too large"}})
    assert result.exit_code == 1
    assert "refused the search: search depth too large" in result.stderr
