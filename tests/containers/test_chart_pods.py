"""The chart's replica, worker and Redis pods in containers, on compose.yaml's control plane."""

import json

import pytest

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import wait_until
from tests.containers.engine import engine
from tests.containers.node import Node
from tests.containers.stack import Stack
from tests.deploy.chart import NAMESPACE, RESTRICTED, of_kind, render

TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"


@pytest.fixture(scope="module")
def node(image, tmp_path_factory):
    """The default release, with every probe passing."""
    stack = Stack(tmp_path_factory.mktemp("stack"), image)
    with stack.running("kube-controller-manager", "nodes"):
        rendered = render()
        wanted = sum(w["spec"]["replicas"] for w in of_kind(rendered, "Deployment", "StatefulSet"))
        api = stack.api
        api.create(objects.namespace(NAMESPACE, RESTRICTED))
        wait_until(lambda: api.find("ConfigMap", "kube-root-ca.crt", NAMESPACE), "the controllers")
        for obj in rendered:
            api.create(obj)
        wait_until(lambda: len(api.list("Pod", NAMESPACE)) == wanted, "the pods", interval=0.5)
        node = Node(stack, image, tmp_path_factory.mktemp("pods"))
        try:
            node.start(api.list("Pod", NAMESPACE))
            for container in node.containers:
                wait_for_probes(container)
            yield node
        finally:
            print(node.logs())  # pytest shows it if a pod did not come up
            node.close()


def wait_for_probes(container):
    wait_until(container.passes_probes, f"the probes of {container.id}", timeout=180, interval=2)


def leader(node):
    name = node.stack.leader()
    (container,) = [each for each in node.named("scheduler") if each.pod_name == name]
    return container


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
    killed = leader(node)
    engine("kill", killed.id)
    node.stack.grow_web(by=20)
    assert leader(node) is not killed
    engine("start", killed.id)
    wait_for_probes(killed)


def test_scheduling_outlasts_the_pod_of_the_redis_master(node):
    def is_master(server):
        return server.exec("redis-cli", "-h", server.address, "role").startswith("master")

    (master,) = filter(is_master, node.named("server"))
    pod = [each for each in node.containers if each.pod_name == master.pod_name]
    assert [container.stop() for container in pod] == [0, 0]
    assert any(is_master(server) for server in node.named("server") if server is not master)
    node.stack.grow_web(by=20)


def test_replicas_and_workers_end_cleanly(node):
    assert [leader(node).stop(), node.named("worker")[0].stop()] == [0, 0]
    node.stack.grow_web(by=5)
