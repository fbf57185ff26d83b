"""The simulated kubelets, against the real API server."""

import pytest

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import wait_until


@pytest.fixture(scope="module")
def api(module_sandbox):
    module_sandbox.start_kubelets(heartbeat=1)
    return module_sandbox.api


def settled(api, name):
    def status():
        found = api.get("Pod", name)["status"]
        return found if found["phase"] != "Pending" else None

    return wait_until(status, f"{name} to be admitted or rejected")


@pytest.mark.parametrize(
    ("reason", "asks", "message"),
    [
        ("OutOfcpu", {"cpu": "600m"}, "cpu, requested: 600, used: 600, capacity: 1000"),
        ("OutOfmemory", {"memory": "600"}, "memory, requested: 600, used: 600, capacity: 1000"),
        ("NodePorts", {"host_port": 80}, "didn't have free ports"),
    ],
)
def test_a_pod_that_does_not_fit_fails_until_room_is_freed(api, reason, asks, message):
    node = reason.lower()
    api.create(objects.node(node, cpu=1, memory="1000"))
    first, second, third = (objects.pod(f"{node}-{i}", nodeName=node, **asks) for i in range(3))

    api.create(first)
    assert settled(api, f"{node}-0")["phase"] == "Running"
    api.create(second)
    rejected = settled(api, f"{node}-1")
    assert (rejected["phase"], rejected["reason"]) == ("Failed", reason)
    assert message in rejected["message"]

    api.delete("Pod", f"{node}-0", grace=3600)
    wait_until(lambda: not api.find("Pod", f"{node}-0"), "the deletion to finish")
    api.create(third)
    assert settled(api, f"{node}-2")["phase"] == "Running"


def test_a_pod_starts_when_its_node_arrives(api):
    api.create(objects.pod("early", nodeName="late"))
    api.create(objects.node("late"))
    conditions = {c["type"]: c["status"] for c in settled(api, "early")["conditions"]}
    assert conditions["Ready"] == "True"


def test_a_node_becomes_ready_and_renews_its_lease(api):
    node = objects.node("quiet")
    node["status"]["conditions"][0]["status"] = "Unknown"
    api.create(node)
    wait_until(lambda: api.get("Node", "quiet")["status"]["conditions"][0]["status"] == "True")
    first = wait_until(lambda: api.find("Lease", "quiet", "kube-node-lease"))["spec"]
    wait_until(lambda: api.get("Lease", "quiet", "kube-node-lease")["spec"] != first)


def test_a_pod_succeeds_after_its_run_seconds_and_frees_its_room(api):
    def timed(name, seconds, cpu):
        return objects.pod(name, cpu, nodeName="timed", annotations={"berth/run-seconds": seconds})

    api.create(objects.node("timed", cpu=3))
    api.create_many([timed("long", "3600", 1), timed("odd", "soon", 1), timed("short", "1", 1)])
    wait_until(lambda: api.get("Pod", "short")["status"]["phase"] == "Succeeded", "its end")
    [container] = api.get("Pod", "short")["status"]["containerStatuses"]
    assert list(container["state"]) == ["terminated"]
    api.create(objects.pod("next", 1, nodeName="timed"))
    assert [settled(api, name)["phase"] for name in ("long", "odd", "next")] == ["Running"] * 3


@pytest.mark.parametrize("grace", [0, 30])
def test_a_deleted_pod_that_a_finalizer_keeps_gets_a_final_phase(api, grace):
    name = f"tracked-{grace}"
    pod = objects.pod(name, nodeName=name)
    pod["metadata"]["finalizers"] = ["batch.kubernetes.io/job-tracking"]
    api.create_many([objects.node(name), pod])
    settled(api, name)
    api.delete("Pod", name, grace=grace)
    wait_until(lambda: api.get("Pod", name)["status"]["phase"] == "Failed", "its final phase")
    api.patch("Pod", name, {"metadata": {"finalizers": None}})
    wait_until(lambda: not api.find("Pod", name), "the deletion to finish")
