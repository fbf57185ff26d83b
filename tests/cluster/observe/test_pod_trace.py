"""A pod's stages follow one another, with no gap and no overlap, and so add up to its wait."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.collector import Collector
from cluster.lab.sandbox.waiting import wait_until
from cluster.lab.sandbox.webhook import Webhook
from cluster.observe.pod_trace import PodTrace, trace_id
from tests.e2e import storage
from workers.model import parse

# What is traced after a commit from 0 to 1, in the order given, and the stages that follow it.
BINDS = {
    "answered, then seen": (
        [("bind", 2, 3), ("finish", 0, 4)],
        [("bind wait", 1, 2), ("bind", 2, 3), ("confirm", 3, 4)],
    ),
    "seen, then answered": (
        [("finish", 0, 3), ("bind", 2, 4)],
        [("bind wait", 1, 2), ("bind", 2, 3)],
    ),
    "retried": (
        [("bind", 1, 2), ("bind", 3, 4), ("finish", 0, 4)],
        [("bind", 1, 2), ("bind wait", 2, 3), ("bind", 3, 4)],
    ),
    "seen during a retry": (
        [("bind", 1, 2), ("finish", 0, 4), ("bind", 3, 5)],
        [("bind", 1, 2), ("confirm", 2, 4), ("bind", 4, 4)],
    ),
}


@pytest.mark.parametrize(("calls", "wanted"), BINDS.values(), ids=BINDS)
def test_the_time_around_binds_is_traced_once(calls, wanted):
    spans = []
    tracing = SimpleNamespace(samples=lambda trace_id: True, add=spans.append)
    trace = PodTrace(tracing, parse("Pod", objects.pod("p")))
    trace.span("commit", 0, 1)
    for name, start, end in calls:
        if name == "finish":
            trace.finish(start, end, {})
        else:
            trace.span(name, start, end)
    assert [(s.name, s.start, s.end) for s in spans[1:] if s.name != "schedule"] == wanted


@pytest.fixture(scope="module")
def collector(module_sandbox, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    shutil.copy(Path(__file__).with_name("slow_plugin.py"), site)
    info = site / "slow_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: slow-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[berth.plugins]\nSlow = slow_plugin:PLUGIN\n")
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [{"plugins": {"filter": {"enabled": [{"name": "Slow"}]}}}],
    }
    (site / "config.json").write_text(json.dumps(config))
    with Collector() as collector:
        variables = {"PYTHONPATH": str(site), "BERTH_CONFIG": str(site / "config.json")}
        module_sandbox.api.create(objects.node("n"))
        module_sandbox.start_berth(env=collector.variables | variables)
        yield collector


def spans_of(collector, pod):
    identifier = trace_id(pod["metadata"]["uid"])
    return [span for span in collector.spans() if span.trace_id.hex() == identifier]


def checked_stages(collector, pod):
    """The names of a bound pod's stages, in order."""

    def complete():
        spans = spans_of(collector, pod)
        ends = [s.end_time_unix_nano for s in spans if s.name in ("bind", "confirm")]
        roots = [span for span in spans if span.name == "schedule"]
        return roots and roots[0].end_time_unix_nano in ends and spans

    spans = wait_until(complete, "the pod's last span")
    (root,) = (span for span in spans if span.name == "schedule")
    spans.remove(root)
    spans.sort(key=lambda span: (span.start_time_unix_nano, span.end_time_unix_nano))
    reached = root.start_time_unix_nano
    for span in spans:
        if span.name in ("backoffQ", "unschedulableQ"):
            # The queues read the clock for themselves, in the step that ends the attempt.
            assert abs(span.start_time_unix_nano - reached) < 0.5e9, span.name
        else:
            assert reached == span.start_time_unix_nano, span.name
        reached = span.end_time_unix_nano
    assert reached == root.end_time_unix_nano
    return [span.name for span in spans]


def test_a_pod_that_a_slow_batch_puts_back_has_one_queue_span(module_sandbox, collector):
    pods = module_sandbox.api.create_many(
        objects.pod(f"slow-{n}", cpu="1m", labels={"slow": str(n)}) for n in range(8)
    )
    for pod in pods:
        assert checked_stages(collector, pod)[:3] == ["activeQ", "attempt", "commit"]
    pops = [link for span in collector.spans() if span.name == "cycle" for link in span.links]
    assert len(pops) > len({link.trace_id for link in pops}), "no pod was put back"


def test_a_refused_bind_and_its_backoff(module_sandbox, collector):
    with Webhook(module_sandbox, ["pods/binding"], refusal="not yet"):
        pod = module_sandbox.api.create(objects.pod("refused", cpu="1m"))
        wait_until(lambda: "confirm" in {span.name for span in spans_of(collector, pod)})
    stages = checked_stages(collector, pod)
    assert stages[:5] == ["activeQ", "attempt", "commit", "bind wait", "bind"]
    assert stages[: stages.index("backoffQ")][-2:] == ["bind", "confirm"]


def test_a_wait_for_a_claim_and_then_for_its_volume(module_sandbox, collector):
    api = module_sandbox.api
    api.create_many(
        [storage.storage_class(provisioner="kubernetes.io/no-provisioner"), storage.volume("disk")]
    )
    api.patch("PersistentVolume", "disk", {"status": {"phase": "Available"}}, subresource="status")
    pod = api.create(objects.pod("stateful", cpu="1m", volumes=storage.mounts("data")))
    module_sandbox.wait_unschedulable("stateful")
    api.create(storage.claim("data"))
    wait_until(lambda: "claimRef" in api.get("PersistentVolume", "disk")["spec"])
    storage.complete_binding(api, "data", "disk")
    stages = checked_stages(collector, pod)
    assert stages[:3] == ["activeQ", "attempt", "unschedulableQ"]
    assert stages[stages.index("bind volumes") - 1 :][:3] == ["attempt", "bind volumes", "commit"]
