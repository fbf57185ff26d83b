import msgspec

from cluster.lab.sandbox.objects import node, pod, pod_anti_affinity, spread, taint
from tests.workers.engine.scene import Scene, mounting, on, record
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


def test_explaining_preemption_changes_nothing():
    scene, urgent = Scene(node("n"), on("n", "victim", 3)), pod("urgent", 4, priority=1)
    outlook = explain(scene, urgent).preemption
    assert (outlook.helps, outlook.node, outlook.victims) == (True, "n", ("default/victim",))
    assert explain(scene, pod("small")).feasible == 1
    assert scene.one(urgent).victims
    assert "waiting for its victims" in explain(scene, urgent).preemption.detail
    assert explain(scene, pod("small")).nearest[0].obstacles == (
        "holds its room for default/urgent",
    )


def test_pods_that_no_node_is_to_blame_for():
    scene = Scene(node("n"))
    assert '"c" not found' in explain(scene, pod("p", volumes=mounting("c"))).smallest_change
    assert explain(scene, pod("p", resourceClaims=[{"name": "gpu"}])).gate
    assert explain(Scene(), pod("p")).smallest_change == "add a node"


def test_a_pod_that_holds_room_is_not_in_its_own_way():
    scene = Scene(node("n"))
    scene.one(pod("p", 3))
    assert explain(scene, pod("p", 3)).ranking[0].node == "n"
    assert scene.nodes(pod("q", 3)) == [None]
