"""The chart's replica, worker and Redis pods in containers, on compose.yaml's control plane."""

import json

import pytest

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import wait_until
from tests.containers import chaos
from tests.containers.engine import engine
from tests.deploy.chart import NAMESPACE

TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
HELM = f"--helm={NAMESPACE}/berth"


@pytest.fixture(scope="module", autouse=True)
def _release(node):
    with node.release({}):
        yield


@pytest.mark.parametrize("name", ["scheduler", "worker", "server", "sentinel"])
def test_containers_are_confined_and_only_replicas_have_credentials(node, name):
    script = f"cat /proc/1/status /proc/mounts; if [ -r {TOKEN} ]; then echo token; fi"
    lines = [line.split() for line in node.named(name)[0].exec("sh", "-c", script).splitlines()]
    assert ["Uid:", "65532", "65532", "65532", "65532"] in lines
    assert ["CapBnd:", "0000000000000000"] in lines
    assert ["NoNewPrivs:", "1"] in lines
    (root,) = [line for line in lines if line[1:2] == ["/"]]
    assert "ro" in root[3].split(",")
    assert (["token"] in lines) == (name == "scheduler")


def test_replicas_bind_as_their_service_account(node):
    assert all(
        "berth/epoch" in pod["metadata"]["annotations"] for pod in node.stack.grow_web(by=20)
    )


def test_status_and_explain_need_no_flags_in_a_pod(node):
    replica = node.named("scheduler")[0]
    status = json.loads(replica.exec("berth", "status", "--json"))
    for key, name in [("replicas", "scheduler"), ("workers", "worker")]:
        assert {each["id"] for each in status[key]} == {each.pod_name for each in node.named(name)}
    node.api.create(objects.pod("too-big", cpu=10_000))
    wait_until(lambda: node.api.get("Pod", "too-big")["status"].get("conditions"), "a refusal")
    assert "Insufficient cpu" in replica.exec("berth", "explain", "default/too-big")


def test_a_killed_leader_is_replaced_and_restarts_in_its_pod(node):
    killed = node.leader()
    engine("kill", killed.id)
    node.stack.grow_web(by=20)
    assert node.leader() is not killed
    engine("start", killed.id)
    wait_until(killed.passes_probes, "its probes", timeout=180, interval=1)


def test_scheduling_outlasts_the_pod_of_the_redis_master(node):
    def is_master(server):
        return server.exec("redis-cli", "-h", server.address, "role").startswith("master")

    (master,) = filter(is_master, node.named("server"))
    assert node.delete(master.pod_name) == [0, 0]
    (successor,) = filter(is_master, node.named("server"))
    assert successor.pod_name != master.pod_name
    node.stack.grow_web(by=20)


def test_chaos_heals_every_fault_and_times_each_failover(node, tmp_path):
    before = [each for name in ("scheduler", "worker", "server") for each in node.named(name)]
    with chaos.started(node.stack, tmp_path, HELM) as run:
        assert "Go ahead?" in run.finish(0)
    assert len(run.faults()) == 5
    timed = {fault["kind"] for fault in run.faults() if fault["takeover"]}
    assert timed >= {"delete-leader", "step-down"}
    node.wait_whole()
    ended = {(c.spec["name"], c.exit_status) for c in before if c.exit_status is not None}
    assert ended == {("scheduler", 0), ("worker", 0), ("server", 0)}


def test_chaos_leaves_nothing_behind_after_ctrl_c(node, tmp_path):
    leader = node.stack.leader()
    with chaos.started(node.stack, tmp_path, HELM, "delete-leader", "--faults=100") as run:
        run.wait_for(lambda: node.stack.leader() != leader, "the fault")
        run.press_ctrl_c()
        assert "the run was interrupted" in run.finish(1)
    node.wait_whole()
    node.stack.grow_web(by=5)
