import msgspec
import pytest

from cluster.lab.sandbox.objects import HOSTNAME, node, pod, pod_anti_affinity, spread, taint
from tests.support import devices
from tests.workers.engine.scene import Scene, claim, csi_node, mounting, on, record, storage_class
from workers.engine import Explanation

X = {"app": "x"}


def explain(scene, obj):
    explanation = scene.engine.explain(record(obj))
    assert msgspec.json.decode(msgspec.json.encode(explanation), type=Explanation) == explanation
    return explanation


def test_every_failing_rule_the_nearest_misses_and_the_smallest_change():
    scene = Scene(
        node("n7"),
        on("n7", "e", "2200m"),
        node("db"),
        on("db", "db-0", affinity=pod_anti_affinity(X)),
        node("tiny", "1500m", taints=[taint("gpu", value="yes")]),
    )
    explanation = explain(scene, pod("p", 2, labels=X))
    assert {rule.reason: rule.nodes for rule in explanation.rules} == {
        "Insufficient cpu": ("n7", "tiny"),
        "node(s) had untolerated taint(s)": ("tiny",),
        "node(s) didn't satisfy existing pods anti-affinity rules": ("db",),
    }
    assert [(miss.node, miss.obstacles) for miss in explanation.nearest] == [
        ("n7", ("lacks 200m cpu",)),
        ("db", ("is blocked by default/db-0's anti-affinity",)),
        ("tiny", ("has the taint gpu=yes:NoSchedule", "lacks 500m cpu, having only 1500m in all")),
    ]
    assert explanation.smallest_change == "to fit on n7, request at most 1800m cpu"
    assert not explanation.preemption.helps
    assert scene.nodes(pod("p", "1800m", labels=X)) == ["n7"]


def test_skew_and_selectors_come_with_their_numbers_and_labels():
    scene = Scene(
        node("a", zone="a", labels={"disk": "ssd"}),
        node("b", zone="b"),
        *(on("a", name, labels=X) for name in "ef"),
    )
    constraint = spread(X) | {"nodeAffinityPolicy": "Ignore"}
    incoming = pod(
        "p", labels=X, nodeSelector={"disk": "ssd"}, topologySpreadConstraints=[constraint]
    )
    assert [miss.obstacles for miss in explain(scene, incoming).nearest] == [
        ("would bring topology.kubernetes.io/zone=a to a skew of 3, over maxSkew 1",),
        ("fails disk=ssd of the nodeSelector",),
    ]


FAR = [f"far-{i}" for i in range(20)]  # more than are looked at closely, and first by name


def skewed():
    crowd = [on(name, f"{name}-{i}", labels=X) for name in FAR for i in "ab"]
    objects = [*crowd, on("near", "e", labels=X), node("empty", taints=[taint("t")])]
    return objects, pod("p", labels=X, topologySpreadConstraints=[spread(X, HOSTNAME)])


def out_of_volume_slots():
    limits = [*(csi_node(name, 1) for name in FAR), csi_node("near", 2)]
    return [*limits, storage_class(), *map(claim, "abc")], pod("p", volumes=mounting(*"abc"))


def repelled_both_ways():
    avoids = pod_anti_affinity(X)
    both_ways = [on(name, name, labels=X, affinity=avoids) for name in FAR]
    return [*both_ways, on("near", "e", labels=X)], pod("p", labels=X, affinity=avoids)


def without_devices(*far_devices):
    offers = [devices.offer(name, *far_devices) for name in FAR if far_devices]
    wanted = devices.claim("p", devices.wanting(count=2))
    objects = [devices.device_class(), *offers, devices.offer("near", "a", "b"), wanted]
    held = [{"request": "r0", "driver": devices.DRIVER, "pool": "near", "device": "a"}]
    holder = devices.claim("holder") | {"status": {"allocation": {"devices": {"results": held}}}}
    return [*objects, holder], devices.user("p")


@pytest.mark.parametrize(
    ("case", "change"),
    [
        (skewed(), f"raise maxSkew for {HOSTNAME} to 2"),
        (out_of_volume_slots(), "detach 1 of csi.example's volumes from near"),
        (repelled_both_ways(), "move default/e, or make the anti-affinity preferred"),
        (without_devices(), "free 1 of its gpu devices"),
        (without_devices("only"), "free 1 of its gpu devices"),
    ],
    ids=["spread", "volume limits", "anti-affinity", "no devices", "too few devices"],
)
def test_the_nearest_node_is_found_among_many_that_fail_the_same_rule(case, change):
    objects, incoming = case
    scene = Scene(*map(node, [*FAR, "near"]), *objects)
    assert explain(scene, incoming).smallest_change == f"to fit on near, {change}"


def test_explaining_preemption_changes_nothing():
    scene, urgent = Scene(node("n"), on("n", "victim", 3)), pod("urgent", 4, priority=1)
    outlook = explain(scene, urgent).preemption
    assert (outlook.helps, outlook.node, outlook.victims) == (True, "n", ("default/victim",))
    assert explain(scene, pod("small")).feasible == 1
    assert scene.one(urgent).victims
    assert "waiting for pods to leave" in explain(scene, urgent).preemption.detail
    assert explain(scene, pod("small")).nearest[0].obstacles == (
        "holds its room for default/urgent",
    )


def test_pods_that_no_node_is_to_blame_for():
    scene = Scene(node("n"))
    assert '"c" not found' in explain(scene, pod("p", volumes=mounting("c"))).smallest_change
    assert explain(scene, pod("p", resourceClaims=[{"name": "gpu"}])).gate
    assert explain(Scene(), pod("p")).smallest_change == "add a node with 100m cpu free"


def test_a_pod_that_holds_room_is_not_in_its_own_way():
    scene = Scene(node("n"))
    scene.one(pod("p", 3))
    assert explain(scene, pod("p", 3)).ranking[0].node == "n"
    assert scene.nodes(pod("q", 3)) == [None]
