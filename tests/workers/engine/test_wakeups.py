"""Each row parks a pod, makes changes that cannot help it, and then one that can."""

import pytest

from cluster.lab.sandbox.objects import (
    namespace,
    node,
    pod,
    pod_affinity,
    pod_anti_affinity,
    spread,
    taint,
)
from tests.workers.engine.scene import (
    Scene,
    claim,
    csi_node,
    edit,
    mounting,
    on,
    profile,
    storage_class,
    terminating,
    thing,
)
from workers.engine import Unschedulable

X = {"app": "x"}
HEARTBEAT = edit(node("n", zone="a"), metadata={"resourceVersion": "2"})
FULL_ZONE = [node("m", 0, zone="b"), on("n", "e", labels=X)]
SPREADING = pod("p", labels=X, topologySpreadConstraints=[spread(X)])
ACROSS = pod_affinity(X)
ACROSS["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][0] |= {
    "namespaceSelector": {"matchLabels": {"team": "x"}}
}


def gone(name, kind="Pod"):
    return "delete", thing(kind, name)


CASES = {
    "room is freed": ([on("n", "e", 3), on("n", "f")], pod("p", 2), [gone("f")], gone("e")),
    "a pod shrinks": ([on("n", "e", 3)], pod("p", 2), [on("n", "e", "2.5")], on("n", "e", 2)),
    "a node grows": ([], pod("p", 8), [node("m", 7)], node("m", 8)),
    "a start-up taint goes": ([], pod("p", 8), [node("m", 8, taints=[taint("t")])], node("m", 8)),
    "the pod gains a toleration": (
        [node("m", 8, taints=[taint("t")])],
        pod("p", 8),
        [edit(pod("p", 8), status={"conditions": [{"type": "PodScheduled"}]})],
        pod("p", 8, tolerations=[{"operator": "Exists"}]),
    ),
    "a port is freed": (
        [on("n", "e", host_port=80), on("n", "f", host_port=81)],
        pod("p", host_port=80),
        [gone("f")],
        gone("e"),
    ),
    "the emptiest zone fills": (FULL_ZONE, SPREADING, [on("m", "f")], on("m", "g", labels=X)),
    "the emptiest zone goes": (FULL_ZONE, SPREADING, [], gone("m", "Node")),
    "a counted pod terminates": (FULL_ZONE, SPREADING, [], terminating(on("n", "e", labels=X))),
    "a companion arrives": (
        [],
        pod("p", affinity=pod_affinity(X)),
        [on("n", "e"), pod("pending", labels=X)],
        on("n", "e", labels=X),
    ),
    "the last companion goes": (
        [node("m", 0, zone="b"), on("m", "e", labels=X)],
        pod("p", labels=X, affinity=pod_affinity(X)),
        [],
        gone("e"),
    ),
    "a namespace is labelled": (
        [namespace("o"), on("n", "e", labels=X, namespace="o")],
        pod("p", affinity=ACROSS),
        [namespace("o", {"team": "y"})],
        namespace("o", {"team": "x"}),
    ),
    "a blocker elsewhere in the zone goes": (
        [
            node("m", 0, zone="a"),
            on("m", "e", affinity=pod_anti_affinity(X, "topology.kubernetes.io/zone")),
        ],
        pod("p", labels=X),
        [],
        gone("e"),
    ),
    "a blocker that came later goes": (
        [node("m", 0, zone="a"), on("n", "f", 4)],
        pod("p", labels=X),
        [on("m", "e", affinity=pod_anti_affinity(X, "topology.kubernetes.io/zone")), gone("f")],
        gone("e"),
    ),
    "preemption becomes possible": (
        [on("n", "e", 2, priority=9), on("n", "f", 2)],
        pod("p", 4, priority=5),
        [on("n", "g", 0), gone("g")],
        gone("e"),
    ),
    "the claim appears": (
        [storage_class()],
        pod("p", volumes=mounting("c")),
        [claim("d")],
        claim("c"),
    ),
    "the attach limit rises": (
        [storage_class(), claim("c"), csi_node("n", 0)],
        pod("p", volumes=mounting("c")),
        [csi_node("m", 5)],
        csi_node("n", 1),
    ),
}


@pytest.mark.parametrize(("objects", "parked", "useless", "helpful"), CASES.values(), ids=CASES)
def test_only_a_change_that_can_help_wakes(objects, parked, useless, helpful):
    scene = Scene(node("n", zone="a"), *objects)

    def woken_by(change):
        scene.delete(change[1]) if isinstance(change, tuple) else scene.add(change)
        return scene.woken()

    assert isinstance(scene.one(parked), Unschedulable)
    for change in (HEARTBEAT, *useless):
        assert woken_by(change) == []
    assert woken_by(helpful) == ["p"]
    assert scene.woken() == []


def test_the_first_node_wakes_every_pod():
    scene = Scene()
    scene.place(pod("p"), pod("huge", 99))
    scene.add(node("n"))
    assert scene.woken() == ["huge", "p"]


def test_a_companion_later_in_the_same_batch_wakes():
    scene = Scene(node("n", zone="a"))
    assert scene.nodes(pod("p", affinity=pod_affinity(X)), pod("q", labels=X)) == [None, "n"]
    assert scene.woken() == ["p"]


def test_losing_its_nominated_node_wakes():
    scene = Scene(node("n"), on("n", "e", 4))
    assert scene.one(pod("p", 4, priority=1)).nominated_node == "n"
    scene.delete(node("n"))
    assert scene.woken() == ["p"]


def test_losing_the_service_behind_a_default_constraint_wakes():
    constraint = {k: v for k, v in spread(X).items() if k != "labelSelector"}
    args = {"PodTopologySpread": {"defaultingType": "List", "defaultConstraints": [constraint]}}
    service = thing("Service", "s", spec={"selector": X})
    scene = Scene(node("n", zone="a"), *FULL_ZONE, service, profile=profile(args))
    assert scene.nodes(pod("p", labels=X)) == [None]
    scene.delete(service)
    assert scene.woken() == ["p"]


def test_pods_that_are_unparked_or_deleted_are_not_woken():
    scene = Scene(node("n"))
    first, _, _ = scene.place(pod("a", 8), pod("b", 8), pod("c", 8))
    scene.engine.unpark(first.pod.uid)
    scene.delete(pod("b"))
    scene.add(node("m", 8))
    assert scene.woken() == ["c"]


def test_only_as_many_alike_pods_wake_as_there_is_room_for_and_they_pass_the_turn_on():
    waiting = [pod(f"p{i}", created=f"2030-01-01T00:00:0{i}Z") for i in range(9)]
    scene = Scene(node("n", "500m"), on("n", "e", "200m"), on("n", "f", "300m"))
    scene.place(*waiting)
    scene.delete(thing("Pod", "e"))
    assert sorted(scene.woken()) == ["p0", "p1"]
    scene.place(*waiting[:2])
    assert not scene.woken()

    scene.delete(waiting[0])
    assert list(scene.woken()) == ["p2"]
    scene.delete(waiting[2])  # before its attempt
    assert "p3" in scene.woken()
