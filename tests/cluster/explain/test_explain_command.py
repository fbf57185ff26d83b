"""`berth explain` against a real API server, Redis and leader."""

import json

import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.explain.answer import trace_url
from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.waiting import wait_until

JAEGER = "https://jaeger.example.invalid"  # only ever printed
CONFIG = """
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
- schedulerName: berth
- schedulerName: picky
  pluginConfig:
  - name: NodeAffinity
    args:
      addedAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: Exists}]}]
"""


@pytest.fixture(scope="module")
def cluster(module_sandbox, tmp_path_factory):
    sandbox = module_sandbox
    config = tmp_path_factory.mktemp("explain") / "config.yaml"
    config.write_text(CONFIG)
    sandbox.api.create_many(
        [
            o.node("n1", 4),
            o.node("n2", 2),
            o.node("n3", 1, taints=[o.taint("gpu")]),
            o.pod("db-0", nodeName="n1", affinity=o.pod_anti_affinity({"app": "web"})),
            o.pod("web", "2200m", labels={"app": "web"}),
            o.pod("small", None, "1Gi"),
            o.pod("picky", scheduler="picky"),
            o.pod("gated", schedulingGates=[{"name": "example.com/quota"}]),
            o.pod("foreign", scheduler="volcano"),
        ]
    )
    sandbox.start_berth(1, 0, ["--config", str(config), "--jaeger-url", JAEGER])
    sandbox.wait_bound("small")
    for name in ("web", "picky"):
        sandbox.wait_unschedulable(name)
    return sandbox


@pytest.fixture
def explain(cluster):
    def run(*args, exit_code=0):
        target = ["--kubeconfig", str(cluster.kubeconfig), "--redis", cluster.redis_url]
        result = CliRunner().invoke(app, ["explain", *target, *args], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in args else result.output

    return run


def test_a_pending_pod(explain):
    wait_until(lambda: "unschedulable queue" in explain("web"), "the pod to be parked")
    text = explain("default/web")
    for fact in (
        "default/web is pending",
        "0/3 nodes are available",
        "Next retry",
        "lacks 200m cpu",
        "default/db-0's anti-affinity",
        "2 of 3  Insufficient cpu",  # n3 counts, although its taint fails first
        "Preemption",
        f"{JAEGER}/trace/",
    ):
        assert fact in text
    answer = explain("web", "--json")
    assert (answer["state"], answer["queue"]["name"]) == ("pending", "unschedulable")
    assert answer["leader"]


def test_a_bound_pod_shows_the_scores_that_were_recorded(cluster, explain):
    decision = wait_until(lambda: explain("small", "--json")["decision"], "the decision")
    pod = cluster.api.get("Pod", "small")
    first, second = decision["ranking"]
    assert first["node"] == pod["spec"]["nodeName"]
    assert 100 >= first["total"] >= second["total"] >= 0
    text = explain("small")
    [row] = (line.split() for line in text.splitlines() if "NodeResourcesFit" in line)
    assert row[1:] == [str(ranked["scores"]["NodeResourcesFit"]) for ranked in (first, second)]
    assert f"{JAEGER}/trace/{pod['metadata']['annotations']['berth/trace-id']}" in text
    assert "No ranking is on record" in explain("db-0")


def test_the_leaders_configuration_judges(explain):
    assert "scheduler-enforced node affinity" in json.dumps(
        explain("picky", "--json")["explanation"]
    )


def test_pods_that_berth_does_not_try(explain):
    assert "scheduling gates are removed: example.com/quota" in explain("gated")
    assert "its schedulerName is volcano, not berth or picky" in explain("foreign")


def test_bad_input(explain):
    assert "no pod absent in the namespace default" in explain("absent", exit_code=2)
    assert "is not a pod's" in explain("../nodes", exit_code=2)


def test_text_from_the_cluster_cannot_act_on_the_terminal(cluster, explain):
    message = "\x1b[2J[bold]\nforged"
    condition = {"type": "PodScheduled", "status": "False", "reason": "X", "message": message}
    cluster.api.patch(
        "Pod", "foreign", {"status": {"conditions": [condition]}}, subresource="status"
    )
    assert r"\x1b[2J[bold]\nforged" in explain("foreign")


def test_only_a_web_address_and_a_trace_id_make_a_link():
    assert trace_url(JAEGER + "/", "a" * 32) == f"{JAEGER}/trace/{'a' * 32}"
    assert trace_url("javascript:void(0)", "a" * 32) is None
    assert trace_url(JAEGER, "../elsewhere") is None


def test_with_no_leader_and_then_no_redis(cluster, explain):
    """Last, since it ends the leader."""
    leader = cluster.leader()
    leader.stop()
    wait_until(lambda: "There is no leader" in explain("web"), "the lock to be released")
    cluster.redis_servers.master.kill()
    text = explain("web")
    assert "from the API server alone: cannot use Redis" in text
    assert f"{leader.id} led last" in text
    assert "lacks 200m cpu" in text
