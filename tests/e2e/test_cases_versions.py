"""A running Berth under the rules of later versions, which a file makes it take the server for."""

import sys

import pytest

from cluster.lab.sandbox.objects import node, pod
from tests.e2e import newer_version, storage
from tests.e2e.scene import priority_classes
from tests.reference.objects import annotations
from tests.reference.volumes import SELECTED_NODE

DATA = storage.mounts("data")
EXTENSION_POINTS = "scheduler_framework_extension_point_duration_seconds_count"


@pytest.fixture(scope="module")
def version_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("server") / "version"
    path.write_text("v1.34.0")
    return path


@pytest.fixture(scope="module")
def installation(module_sandbox, version_file):
    command = [sys.executable, newer_version.__file__]
    env = {"VERSION_FILE": str(version_file)}
    module_sandbox.start_replica("r", command=command, env=env).wait_ready()
    return module_sandbox


@pytest.fixture
def upgrade(scene, version_file):
    def upgrade(minor):
        def is_followed():
            log = scene.sandbox.replicas["r"].log_path.read_text()
            return log.rpartition("by the rules of Kubernetes ")[2].startswith(f"1.{minor}.")

        written = version_file.with_suffix(".new")
        written.write_text(f"v1.{minor}.0")
        written.replace(version_file)
        scene.until(is_followed, f"the replica to follow 1.{minor}")

    return upgrade


def selected_node(scene):
    return annotations(scene.api.get("PersistentVolumeClaim", "data")).get(SELECTED_NODE)


def give_up_provisioning(scene):
    scene.change_node("n1", unschedulable=True)
    scene.given(node("cordoned", unschedulable=True))
    patch = {"metadata": {"annotations": {SELECTED_NODE: None}}}
    scene.api.patch("PersistentVolumeClaim", "data", patch)


def test_a_pod_that_waits_for_its_volume_is_nominated_from_1_35(scene, upgrade):
    upgrade(34)
    scene.given(storage.storage_class(), storage.claim("data"), node("n1"))
    scene.submit(pod("p", volumes=DATA))
    scene.until(lambda: selected_node(scene), "a node to be selected")
    scene.settle()
    assert scene.nomination("p") == ""

    upgrade(35)
    scene.wait_nominated("p", "n1")
    explained = scene.sandbox.berth("explain", "p").stdout
    assert "holds room for it" in explained and "preempted" not in explained
    scene.given(storage.bound_pair("data", node="n1")[0])
    storage.complete_binding(scene.api, "data", "data")
    assert scene.bound("p") == "n1"
    assert scene.metric("berth_binds_total", result="conflict") == 0


@pytest.mark.parametrize("scheduler", ["berth", "default-scheduler"])
def test_the_nomination_is_withdrawn_when_provisioning_fails(scene, upgrade, scheduler, request):
    upgrade(35)
    if scheduler == "default-scheduler":
        if not scene.sandbox.kubernetes_version.startswith("1.34."):
            pytest.skip("the gate is new in 1.34")
        gate = "--feature-gates=NominatedNodeNameForExpectation=true"
        request.addfinalizer(scene.sandbox.start_kube_scheduler(None, gate).kill)
    scene.given(storage.storage_class(), storage.claim("data"), node("n1"))
    scene.submit(pod("p", volumes=DATA, scheduler=scheduler))
    scene.wait_nominated("p", "n1")
    scene.until(lambda: selected_node(scene), "a node to be selected")
    give_up_provisioning(scene)
    scene.wait_nominated("p", "")
    assert "nodeName" not in scene.pod("p")["spec"]


def test_a_victim_that_waits_for_its_volume_is_not_deleted_from_1_36(scene, upgrade):
    upgrade(36)
    scene.given(*priority_classes(), storage.storage_class(), storage.claim("data"), node("n1"))
    scene.submit(pod("low", 3, priorityClassName="low", volumes=DATA))
    scene.wait_nominated("low", "n1")
    scene.submit(pod("high", 3, priorityClassName="high"))
    assert scene.bound("high") == "n1"
    scene.pending("low", "Insufficient cpu")
    assert scene.nomination("low") == "" and not scene.is_terminating("low")


def test_a_preemption_in_1_37_and_its_metrics(scene, upgrade):
    upgrade(37)
    scene.given(*priority_classes(), node("n1"), node("small", 1))
    scene.submit(pod("low", 3, priorityClassName="low"))
    scene.bound("low")
    scene.submit(pod("high", 3, priorityClassName="high"))
    scene.pending("high", "found a potential placement for pod on node n1, preempting 1 victims")

    for point in ("PreFilter", "Filter", "Score", "PostFilter", "Reserve", "PreBind", "Bind"):
        labels = {"extension_point": point, "profile": "berth", "status": "Success"}
        assert scene.metric(EXTENSION_POINTS, **labels), point
    assert scene.metric("scheduler_cache_size", type="nodes") == 2
