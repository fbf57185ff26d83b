"""Traces as a real Jaeger stores them, and as an OTLP receiver decodes them."""

import json
import socket
from types import SimpleNamespace

import pytest
import urllib3

from cluster.lab.chaos.proxy import ApiRoute, Network
from cluster.lab.sandbox import gangs, objects
from cluster.lab.sandbox.collector import Collector
from cluster.lab.sandbox.jaeger import Jaeger
from cluster.lab.sandbox.members import http_get
from cluster.lab.sandbox.processes import free_port
from cluster.lab.sandbox.waiting import wait_until
from cluster.observe.pod_trace import trace_id
from cluster.observe.tracing import Tracing


@pytest.fixture
def jaeger(sandbox):
    jaeger = Jaeger(sandbox.supervisor)
    jaeger.wait_ready()
    yield jaeger
    jaeger.process.kill()


def spans_of(jaeger, identifier, *names):
    """The trace's spans, once all these are among them, with their own and their process's tags."""

    def complete():
        trace = jaeger.trace(identifier) or {"spans": []}
        return set(names) <= {span["operationName"] for span in trace["spans"]} and trace

    trace = wait_until(complete, f"{names} in trace {identifier}")
    spans = []
    for span in sorted(trace["spans"], key=lambda span: span["startTime"]):
        process = trace["processes"][span["processID"]]
        tags = {tag["key"]: tag["value"] for tag in process["tags"] + span["tags"]}
        parents = [reference["spanID"] for reference in span["references"]]
        own = {"name": span["operationName"], "id": span["spanID"], "parents": parents}
        spans.append(tags | own | {"service": process["serviceName"]})
    return spans


def test_a_pods_trace_spans_a_killed_leader_and_points_to_a_cycle_with_workers(
    sandbox, api, jaeger
):
    api.create_many(objects.fleet(100, cpu=1))
    first = sandbox.start_berth(2, 2, ["--worker-timeout=10"], jaeger.exporter_variables)
    uid = api.create(objects.pod("p", cpu=2))["metadata"]["uid"]
    spans_of(jaeger, trace_id(uid), "attempt")
    first.kill()
    second = sandbox.wait_leader(other_than=first)
    sandbox.wait_workers(2)
    api.create(objects.node("large"))
    sandbox.wait_bound("p")

    identifier = api.get("Pod", "p")["metadata"]["annotations"]["berth/trace-id"]
    wanted = ("schedule", "activeQ", "unschedulableQ", "attempt", "commit", "bind")
    pod = spans_of(jaeger, identifier, *wanted)
    (root,) = (span for span in pod if span["name"] == "schedule")
    assert (root["k8s.pod.name"], root["k8s.pod.uid"]) == ("p", uid)
    assert all(span["parents"] == [root["id"]] for span in pod if span is not root)
    refused, *_, placed = (span for span in pod if span["name"] == "attempt")
    assert (refused["service.instance.id"], placed["service.instance.id"]) == (first.id, second.id)
    assert "100 Insufficient cpu" in refused["berth.reasons"]
    assert placed["k8s.node.name"] == "large"

    stages = ("cycle", "pop", "fan-out", "place", "commit")
    cycle = spans_of(jaeger, placed["berth.cycle.trace_id"], *stages, "bind")
    by_name = {span["name"]: span for span in cycle}
    assert identifier in by_name["cycle"]["berth.pod.trace_ids"]

    # By now the leader knows the answers for p. Requests that are new to it go to the workers.
    new_uid = api.create(objects.pod("new", cpu=999))["metadata"]["uid"]
    attempt = next(
        s for s in spans_of(jaeger, trace_id(new_uid), "attempt") if s["name"] == "attempt"
    )
    stages = ("cycle", "fan-out", "shards", "evaluate", "filter", "score")
    cycle = spans_of(jaeger, attempt["berth.cycle.trace_id"], *stages)
    by_name = {span["name"]: span for span in cycle}
    assert by_name["evaluate"]["service"] == "berth-worker"
    assert by_name["evaluate"]["parents"][0] in {s["id"] for s in cycle if s["name"] == "shards"}
    assert any(key.startswith("berth.plugin.") for key in by_name["filter"] | by_name["score"])

    takeover = second.log().partition("Leading epoch")[2].partition("trace_id=")[2][:32]
    assert spans_of(jaeger, takeover, "takeover", "election", "claim", "catch-up", "reconcile")

    report = json.loads(sandbox.berth("traces", f"--jaeger-url={jaeger.url}", "--json").stdout)
    (slowest,) = report["slowest"]
    assert (slowest["pod"], slowest["url"]) == ("default/p", f"{jaeger.url}/trace/{identifier}")
    assert slowest["stages"].keys() >= {"activeQ", "unschedulableQ", "attempt", "commit", "bind"}
    assert sum(stage["share"] for stage in report["stages"]) == pytest.approx(1)
    assert {worker["name"] for worker in report["workers"]} == {"worker-0", "worker-1"}
    assert (report["takeovers"][-1]["leader"], report["takeovers"][-1]["epoch"]) == (second.id, 2)


def test_a_takeovers_trace_says_that_redis_was_away(sandbox, jaeger):
    absent = f"redis://127.0.0.1:{free_port()}"
    replica = sandbox.start_replica("r", env=jaeger.exporter_variables, redis_url=absent)
    line = wait_until(lambda: replica.log().partition("Leading epoch")[2], "a takeover")
    found = spans_of(jaeger, line.partition("trace_id=")[2][:32], "takeover", "election")
    spans = {span["name"]: span for span in found}
    assert str(spans["takeover"]["berth.without_redis"]).lower() == "true"
    assert spans["election"]["berth.reason"] == "Redis cannot be used, and there is no Lease"


def test_a_gangs_trace_leads_to_each_members(sandbox, api, jaeger):
    api.create_many([objects.node("n"), gangs.pod_group("train", 2)])
    sandbox.start_berth(env=jaeger.exporter_variables)
    members = api.create_many(gangs.member(f"m{i}", "train") for i in range(2))
    search = f"{jaeger.url}/api/traces?service=berth-scheduler&operation=group"
    (found,) = wait_until(lambda: http_get(search).json()["data"], "the gang's trace")
    spans = spans_of(jaeger, found["traceID"], "group", "member")
    (root,) = (span for span in spans if span["name"] == "group")
    assert (root["berth.group"].endswith("default/train"), root["berth.result"]) == (True, "whole")
    assert {span["berth.pod.trace_id"] for span in spans if span["name"] == "member"} == {
        trace_id(member["metadata"]["uid"]) for member in members
    }


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


def exemplars(sandbox):
    """The API server's metrics in the one format that has the trace IDs of sample requests."""
    plane = sandbox.control_plane
    headers = {
        "Authorization": f"Bearer {plane.credentials.token}",
        "Accept": "application/vnd.google.protobuf;"
        "proto=io.prometheus.client.MetricFamily;encoding=delimited",
    }
    with urllib3.PoolManager(ssl_context=sandbox.api.tls) as pool:
        return pool.request("GET", f"{plane.url}/metrics", headers=headers).data


def test_otlp_is_the_default_and_carries_links_both_ways(sandbox, api, collector):
    api.create(objects.node("n"))
    sandbox.start_berth(env=collector.variables)
    api.create(objects.pod("p"))
    wait_until(
        lambda: {"schedule", "cycle"} <= {span.name for span in collector.spans()}, "the spans"
    )
    named = {span.name: span for span in collector.spans()}
    assert [link.span_id for link in named["attempt"].links] == [named["cycle"].span_id]
    assert [link.span_id for link in named["cycle"].links] == [named["schedule"].span_id]
    assert named["schedule"].trace_id.hex().encode() in exemplars(sandbox)


class BindsOverheard(ApiRoute):
    """Keeps the head of each bind."""

    def __init__(self, network, sandbox):
        self.heads = []
        super().__init__(network, sandbox.control_plane)

    async def _requests(self, from_client, *rest):
        async def read_head(separator):
            head = await from_client.readuntil(separator)
            if b"/binding" in head:
                self.heads.append(head)
            return head

        reader = SimpleNamespace(readuntil=read_head, readexactly=from_client.readexactly)
        await super()._requests(reader, *rest)


@pytest.mark.parametrize(
    ("propagators", "when_idle", "when_busy"),
    [("", True, False), ("tracecontext, baggage", True, True), ("none", False, False)],
)
def test_binds_carry_their_trace_unless_every_slot_is_busy(
    monkeypatch, propagators, when_idle, when_busy
):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    monkeypatch.setenv("OTEL_PROPAGATORS", propagators)
    tracing = Tracing("service", "instance", dropped=None)
    assert (tracing.propagates(busy=False), tracing.propagates(busy=True)) == (when_idle, when_busy)


@pytest.mark.parametrize(("propagators", "carried"), [("", 4), ("none", 0)])
def test_the_header_is_on_the_wire(sandbox, api, collector, propagators, carried):
    api.create_many([objects.node("n"), *(objects.pod(f"p{n}", cpu="1m") for n in range(4))])
    with Network() as network:
        route = BindsOverheard(network, sandbox)
        route.binds.close()
        sandbox.start_replica(
            "r",
            env=collector.variables | {"OTEL_PROPAGATORS": propagators},
            kubeconfig=sandbox.write_kubeconfig("overheard", server=route.url),
        )
        wait_until(lambda: len(route.heads) >= 4, "the binds")
        assert sum(b"traceparent: " in head for head in route.heads[:4]) == carried


def test_the_ratio_sampler_picks_whole_pod_traces(sandbox, api, collector):
    variables = collector.variables | {
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0.5",
    }
    api.create(objects.node("n"))
    leader = sandbox.start_berth(env=variables)
    pods = api.create_many(objects.pod(f"p{n}", cpu="1m") for n in range(60))
    scheduled = "scheduler_schedule_attempts_total"
    wait_until(lambda: leader.metrics().value(scheduled, result="scheduled") == 60, "the pods")
    identifiers = {trace_id(pod["metadata"]["uid"]) for pod in pods}
    lower_half = {identifier for identifier in identifiers if identifier[16] < "8"}

    def traced(name):
        return {span.trace_id.hex() for span in collector.spans() if span.name == name}

    wait_until(lambda: traced("schedule") >= lower_half, "the spans")
    assert traced("schedule") == traced("attempt") == lower_half


def test_a_collector_that_never_answers_holds_up_neither_pods_nor_shutdown(sandbox, api):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "OTEL_BSP_MAX_QUEUE_SIZE": "16",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "16",
        }
        api.create(objects.node("n"))
        leader = sandbox.start_berth(env=variables)
        api.create_many(objects.pod(f"p{n}") for n in range(20))
        assert {sandbox.wait_bound(f"p{n}") for n in range(20)} == {"n"}
        assert leader.metrics().value("berth_dropped_spans_total") > 0
        leader.terminate()
        assert leader.wait() == 0
