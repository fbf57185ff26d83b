"""Placement faults that were reported against Kubernetes schedulers, on a running Berth."""

import pytest

from cluster.lab.sandbox.objects import (
    HOSTNAME,
    IMAGE,
    namespace,
    node,
    pod,
    pod_anti_affinity,
    spread,
    taint,
)
from tests.e2e import storage
from tests.e2e.scene import held
from tests.reference.nodes import CONDITION_TAINTS, REQUIRED
from tests.reference.objects import condition

APP = {"app": "x"}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"nodeTaintsPolicy": "Honor"}, {"n1": 3, "n2": 3}),
        ({}, {"n1": 1, "n2": 1, None: 4}),
    ],
    ids=["honoured", "ignored by default"],
)
def test_a_tainted_node_holds_the_spread_minimum_unless_taints_are_honoured(
    scene, policy, expected
):
    scene.given(node("n1"), node("n2"), node("n3", taints=[taint("group", value="special")]))
    rule = spread(APP, HOSTNAME) | policy
    scene.submit(*(pod(f"p{i}", labels=APP, topologySpreadConstraints=[rule]) for i in range(6)))
    assert scene.placements() == expected


def test_a_terminating_pod_is_left_out_of_spread_counts(scene):
    scene.given(*(node(f"n{zone}", zone=zone, unschedulable=zone == "c") for zone in "abc"))
    scene.submit(*(held(pod(f"old-{zone}", labels=APP, nodeName=f"n{zone}")) for zone in "abc"))
    scene.api.delete("Pod", "old-c")
    scene.submit(pod("new", labels=APP, topologySpreadConstraints=[spread(APP)]))
    scene.pending("new", "2 node(s) didn't match pod topology spread constraints")
    scene.change_node("nc", unschedulable=False)
    assert scene.bound("new") == "nc"


def test_a_terminating_pod_holds_its_resources_until_it_is_gone(scene):
    scene.given(node("n1"), held(pod("old", 3, nodeName="n1")))
    scene.api.delete("Pod", "old")
    scene.submit(pod("new", 2))
    scene.pending("new", "1 Insufficient cpu")
    scene.let_go("old")
    assert scene.bound("new") == "n1"


def loner_among_other_namespaces(scene, neighbours_namespace):
    label = "example.com/workload-id"
    others = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["workload-a"]}
    term = {
        "topologyKey": HOSTNAME,
        "labelSelector": {"matchExpressions": [{"key": label, "operator": "Exists"}]},
        "namespaceSelector": {"matchExpressions": [others]},
    }
    scene.given(namespace("workload-a"), namespace("workload-b"), node("n1"))
    scene.submit(
        pod("neighbour", namespace=neighbours_namespace, labels={label: "1"}, nodeName="n1"),
        pod("loner", namespace="workload-a", affinity={"podAntiAffinity": {REQUIRED: [term]}}),
    )


def test_a_not_in_namespace_selector_spares_the_namespace_that_it_names(scene):
    loner_among_other_namespaces(scene, "workload-a")
    assert scene.bound("loner", "workload-a") == "n1"


def test_a_not_in_namespace_selector_covers_the_other_namespaces(scene):
    loner_among_other_namespaces(scene, "workload-b")
    scene.pending("loner", "1 node(s) didn't match pod anti-affinity rules", "workload-a")


def with_pod_level_cpu(made, cpu):
    made["spec"]["resources"] = {"requests": {"cpu": cpu}}
    return made


@pytest.fixture
def pod_level_resources(scene):
    if scene.sandbox.kubernetes_version.startswith("1.33."):
        pytest.skip("1.33 drops a pod's own resources")


@pytest.mark.usefixtures("pod_level_resources")
def test_pod_level_requests_count(scene):
    scene.given(node("n1"))
    scene.submit(*(with_pod_level_cpu(pod(name, cpu=None), "3") for name in ("a", "b")))
    assert scene.placements() == {"n1": 1, None: 1}


@pytest.mark.usefixtures("pod_level_resources")
def test_pod_level_requests_replace_those_of_the_containers(scene):
    scene.given(node("n1"))
    scene.submit(with_pod_level_cpu(pod("three", cpu=2), "3"))
    assert scene.bound("three") == "n1"
    scene.submit(pod("over", "1001m"), pod("exact", 1))
    assert scene.bound("exact") == "n1"
    scene.pending("over", "Insufficient cpu")


def test_huge_requests_do_not_wrap_around(scene):
    scene.given(node("n1", memory="8Gi"))
    two = pod("sum", memory="5E")
    two["spec"]["containers"].append(two["spec"]["containers"][0] | {"name": "second"})
    scene.submit(pod("memory", memory="50E"), pod("cpu", "1E"), two, pod("ordinary"))
    assert scene.bound("ordinary") == "n1"
    scene.pending("memory", "1 Insufficient memory")
    scene.pending("cpu", "1 Insufficient cpu")
    scene.pending("sum", "1 Insufficient memory")


def test_a_gated_pod_is_left_alone_until_its_last_gate_goes(scene):
    gates = [{"name": "example.com/one"}, {"name": "example.com/two"}]
    scene.given(node("n1"))
    scene.submit(pod("gated", 4, schedulingGates=gates), pod("free", 1))
    assert scene.bound("free") == "n1"
    scene.api.delete("Pod", "free")
    binds = scene.metric("berth_binds_total", result="conflict")
    still_gated = scene.api.patch("Pod", "gated", {"spec": {"schedulingGates": gates[:1]}})
    scene.settle()
    assert scene.pod("gated") == still_gated
    assert condition(still_gated, "PodScheduled")["reason"] == "SchedulingGated"
    assert scene.metric("berth_binds_total", result="conflict") == binds
    scene.api.patch("Pod", "gated", {"spec": {"schedulingGates": None}})
    assert scene.bound("gated") == "n1"


def test_a_runtime_class_brings_its_selector_tolerations_and_overhead(scene):
    runtime = {"runtime": "vm"}
    scene.given(
        {
            "apiVersion": "node.k8s.io/v1",
            "kind": "RuntimeClass",
            "metadata": {"name": "vm"},
            "handler": "vm",
            "overhead": {"podFixed": {"cpu": "1"}},
            "scheduling": {"nodeSelector": runtime, "tolerations": [{"key": "vm"}]},
        },
        node("plain", 64),
        node("special", 3, labels=runtime, taints=[taint("vm")]),
    )
    scene.submit(*(pod(name, 1, runtimeClassName="vm") for name in ("a", "b")))
    assert scene.placements() == {"special": 1, None: 1}


@pytest.mark.parametrize(("state", "key"), CONDITION_TAINTS.items(), ids=CONDITION_TAINTS.values())
def test_a_node_condition_acts_as_its_taint_before_the_taint_is_set(scene, state, key):
    ailing = node("n1")
    conditions = dict([("Ready", "True"), state])
    ailing["status"]["conditions"] = [{"type": t, "status": s} for t, s in conditions.items()]
    scene.given(ailing)
    tolerant = pod("tolerant", tolerations=[{"key": key, "operator": "Exists"}])
    scene.submit(pod("ordinary"), tolerant)
    assert scene.bound("tolerant") == "n1"
    scene.pending("ordinary", "1 node(s) had untolerated taint(s)")


def test_messages_lack_the_stray_suffixes_of_kube_scheduler(scene):
    scene.given(storage.claim("data"), node("n1"), pod("peer", 3, nodeName="n1"))
    scene.submit(pod("large", 3), pod("unbound", volumes=storage.mounts("data")))
    assert scene.pending("large") == (
        "0/1 nodes are available: 1 Insufficient cpu. "
        "preemption: 0/1 nodes are available: 1 No preemption victims found for incoming pod."
    )
    assert scene.pending("unbound", "unbound immediate") == (
        "0/1 nodes are available: pod has unbound immediate PersistentVolumeClaims. "
        "preemption: 0/1 nodes are available: 1 Preemption is not helpful for scheduling."
    )


def test_the_critical_pod_annotation_gives_no_priority(scene):
    scene.given(node("n1"), pod("tenant", 4, nodeName="n1"))
    critical = pod("critical", 4, namespace="kube-system")
    critical["metadata"]["annotations"] = {"scheduler.alpha.kubernetes.io/critical-pod": ""}
    scene.submit(critical)
    scene.pending("critical", "No preemption victims found", "kube-system")
    assert not scene.is_terminating("tenant")


def test_a_cluster_scales_up_from_no_nodes(scene):
    """An autoscaler buys a node for `Unschedulable`; it starts tainted and without its driver."""
    for name in "abc":
        scene.given(*storage.bound_pair(name))
        scene.submit(pod(name, volumes=storage.mounts(name)))
    for name in "abc":
        scene.pending(name, "no nodes available to schedule pods")

    starting = [taint("node.kubernetes.io/not-ready"), taint(f"{storage.DRIVER}/agent-not-ready")]
    scene.given(node("n1", taints=starting))
    scene.pending("a", "1 node(s) had untolerated taint(s)")
    scene.change_node("n1", taints=starting[1:])
    scene.given(storage.csi_node("n1", count=2))
    assert scene.placements() == {None: 3}
    scene.change_node("n1", taints=[])
    scene.until(lambda: scene.placements() == {"n1": 2, None: 1}, "two of the pods to be bound")


def test_pods_of_other_schedulers_take_room_but_are_not_scheduled(scene):
    theirs = {"scheduler": "other", "affinity": pod_anti_affinity(APP)}
    scene.given(node("n1"), pod("placed", nodeName="n1", **theirs), pod("waiting", **theirs))
    scene.submit(pod("ours", labels=APP))
    scene.pending("ours", "existing pods anti-affinity")
    assert "conditions" not in scene.pod("waiting")["status"]


def test_an_image_counts_at_the_size_that_each_node_reports(scene):
    nodes = [node("first", 5), node("second", 4)]
    for made, size in zip(nodes, (2**20, 2**30), strict=True):
        made["status"]["images"] = [{"names": [IMAGE], "sizeBytes": size}]
    scene.given(*nodes)
    scene.submit(pod("p", 1))
    assert scene.bound("p") == "second"
