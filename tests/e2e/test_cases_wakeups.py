"""A parked pod is tried again promptly after any change that lets it fit, and not otherwise."""

from dataclasses import dataclass, field

import pytest

from cluster.lab.sandbox.objects import (
    HOSTNAME,
    ZONE,
    namespace,
    node,
    node_affinity,
    pod,
    pod_affinity,
    pod_anti_affinity,
    spread,
    taint,
)
from tests.e2e import storage
from tests.e2e.scene import held
from tests.reference.nodes import REQUIRED

APP = {"app": "x"}
TOLERATE_ALL = {"op": "add", "path": "/spec/tolerations/-", "value": {"operator": "Exists"}}
NOT_READY = taint("node.kubernetes.io/not-ready")


@dataclass
class Case:
    """The pod "p", with these fields, is refused with these words until the change is made."""

    refusal: str
    given: list
    change: object
    fields: dict = field(default_factory=dict)


def creating(*things):
    return lambda scene: scene.given(*things)


def deleting(kind, name, **options):
    return lambda scene: scene.api.delete(kind, name, **options)


def patching(kind, name, patch, **options):
    return lambda scene: scene.api.patch(kind, name, patch, **options)


def labelling(kind, name, labels):
    return lambda scene: scene.label(kind, name, labels)


def reporting(kind, name, **status):
    return lambda scene: scene.set_status(kind, name, status)


def resizing(name, cpu):
    patch = {"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}}]}}
    return patching("Pod", name, patch, subresource="resize", strategy="strategic")


def other(cpu="100m", **fields):
    return pod("other", cpu, nodeName="n1", **fields)


def across_teams(affinity):
    [terms] = affinity.values()
    terms[REQUIRED][0]["namespaceSelector"] = {"matchLabels": {"team": "x"}}
    return {"affinity": affinity}


def under_pressure():
    made = node("n1")
    made["status"]["conditions"].append({"type": "DiskPressure", "status": "True"})
    return made


def several_terms():
    terms = [
        pod_anti_affinity(labels)["podAntiAffinity"][REQUIRED][0] for labels in ({"a": "b"}, APP)
    ]
    return {"affinity": {"podAntiAffinity": {REQUIRED: terms}}}


N1, TAINTED = node("n1"), node("n1", taints=[taint("dedicated")])
# Zone b has no usable node, yet holds the minimum at 0.
LOPSIDED = [node("n1", zone="a"), node("n2", zone="b", taints=[taint("x")]), other(labels=APP)]
SPREAD = {"labels": APP, "topologySpreadConstraints": [spread(APP)]}
DATA = {"volumes": storage.mounts("data")}

NODE_CHANGES = {
    "node added": Case("Insufficient cpu", [node("n0", "50m")], creating(N1)),
    "allocatable raised": Case(
        "Insufficient cpu", [node("n1", "50m")], reporting("Node", "n1", allocatable={"cpu": "1"})
    ),
    "device advertised": Case(
        "Insufficient example.com/gpu",
        [N1],
        reporting("Node", "n1", allocatable={"example.com/gpu": "1"}),
        {"resources": {"example.com/gpu": 1}},
    ),
    "node uncordoned": Case(
        "were unschedulable",
        [node("n1", unschedulable=True)],
        patching("Node", "n1", {"spec": {"unschedulable": False}}),
    ),
    "taint removed": Case("taint", [TAINTED], patching("Node", "n1", {"spec": {"taints": []}})),
    "pressure relieved": Case(
        "taint", [under_pressure()], reporting("Node", "n1", conditions=N1["status"]["conditions"])
    ),
    "node labelled": Case(
        "node affinity", [N1], labelling("Node", "n1", APP), {"nodeSelector": APP}
    ),
    "topology label added": Case(
        "missing required label", [N1], labelling("Node", "n1", {ZONE: "a"}), SPREAD
    ),
    "empty domain's node deleted": Case("spread", LOPSIDED, deleting("Node", "n2"), SPREAD),
    "empty domain's node relabelled": Case(
        "spread", LOPSIDED, labelling("Node", "n2", {ZONE: "a"}), SPREAD
    ),
    "repelling pod's node deleted": Case(
        "anti-affinity",
        [node("n1", zone="a"), node("n2", zone="a"), pod("other", labels=APP, nodeName="n2")],
        deleting("Node", "n2"),
        {"affinity": pod_anti_affinity(APP, ZONE)},
    ),
}
POD_CHANGES = {
    "pod deleted": Case("Insufficient cpu", [N1, other(4)], deleting("Pod", "other")),
    "pod finished": Case(
        "Insufficient cpu", [N1, other(4)], reporting("Pod", "other", phase="Succeeded")
    ),
    "pod shrunk": Case("Insufficient cpu", [N1, other(4)], resizing("other", "1")),
    "itself shrunk": Case("Insufficient cpu", [N1], resizing("p", "1"), {"cpu": 5}),
    "pod slot freed": Case(
        "Too many pods", [node("n1", pods=1), other()], deleting("Pod", "other")
    ),
    "port freed": Case(
        "free ports", [N1, other(host_port=80)], deleting("Pod", "other"), {"host_port": 80}
    ),
    "toleration added": Case(
        "taint",
        [TAINTED],
        patching("Pod", "p", [TOLERATE_ALL], strategy="json"),
    ),
    "counted pod terminating": Case(
        "spread", [*LOPSIDED[:2], held(other(labels=APP))], deleting("Pod", "other"), SPREAD
    ),
    "counted pod relabelled": Case(
        "spread", LOPSIDED, labelling("Pod", "other", {"app": "y"}), SPREAD
    ),
    "empty domain filled": Case(
        "spread", LOPSIDED, creating(pod("third", labels=APP, nodeName="n2")), SPREAD
    ),
    "companion scheduled": Case(
        "pod affinity",
        [N1],
        creating(pod("companion", labels=APP)),
        {"affinity": pod_affinity(APP, HOSTNAME)},
    ),
    "companion labelled": Case(
        "pod affinity",
        [N1, other()],
        labelling("Pod", "other", APP),
        {"affinity": pod_affinity(APP, HOSTNAME)},
    ),
    "last of its group deleted": Case(
        "pod affinity",
        [N1, node("n2", unschedulable=True), pod("other", labels=APP, nodeName="n2")],
        deleting("Pod", "other"),
        {"labels": APP, "affinity": pod_affinity(APP, HOSTNAME)},
    ),
    "namespace labelled into a selector": Case(
        "pod affinity",
        [namespace("ns-a"), N1, other(namespace="ns-a", labels=APP)],
        labelling("Namespace", "ns-a", {"team": "x"}),
        across_teams(pod_affinity(APP, HOSTNAME)),
    ),
    "companion bound in a selected namespace": Case(
        "pod affinity",
        [namespace("ns-a", {"team": "x"}), N1],
        creating(other(namespace="ns-a", labels=APP)),
        across_teams(pod_affinity(APP, HOSTNAME)),
    ),
    "namespace labelled out of a selector": Case(
        "anti-affinity",
        [namespace("ns-a", {"team": "x"}), N1, other(namespace="ns-a", labels=APP)],
        labelling("Namespace", "ns-a", {"team": "y"}),
        across_teams(pod_anti_affinity(APP)),
    ),
    "pod matching one of several terms deleted": Case(
        "anti-affinity", [N1, other(labels=APP)], deleting("Pod", "other"), several_terms()
    ),
    "owner of an anti-affinity deleted": Case(
        "existing pods anti-affinity",
        [N1, other(affinity=pod_anti_affinity(APP))],
        deleting("Pod", "other"),
        {"labels": APP},
    ),
    "itself relabelled": Case(
        "existing pods anti-affinity",
        [N1, other(affinity=pod_anti_affinity(APP))],
        labelling("Pod", "p", {"app": "y"}),
        {"labels": APP},
    ),
}
STORAGE_CHANGES = {
    "claim created": Case("not found", [N1], creating(*storage.bound_pair("data")), DATA),
    "claim bound": Case(
        "unbound immediate",
        [storage.volume("data"), storage.claim("data"), N1],
        lambda scene: storage.complete_binding(scene.api, "data", "data"),
        DATA,
    ),
    "volume created": Case(
        'persistentvolume "data" not found',
        [storage.bound_pair("data")[1], N1],
        creating(storage.bound_pair("data")[0]),
        DATA,
    ),
    "volume's zone corrected": Case(
        "volume zone",
        [*storage.bound_pair("data", labels={ZONE: "b"}), node("n1", zone="a")],
        labelling("PersistentVolume", "data", {ZONE: "a"}),
        DATA,
    ),
    "exclusive claim freed": Case(
        "ReadWriteOncePod",
        [*storage.bound_pair("data", "ReadWriteOncePod"), N1, other(**DATA)],
        deleting("Pod", "other"),
        DATA,
    ),
    "volume limit lifted": Case(
        "max volume count",
        [*storage.bound_pair("data"), storage.csi_node("n1", 0), N1],
        deleting("CSINode", "n1"),
        DATA,
    ),
}
CASES = NODE_CHANGES | POD_CHANGES | STORAGE_CHANGES


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_change_that_makes_room_wakes_the_pod(scene, case):
    scene.given(*case.given)
    scene.submit(pod("p", **case.fields))
    scene.pending("p", case.refusal)
    case.change(scene)
    assert scene.bound("p") == "n1"


def test_a_node_that_arrives_tainted_is_used_once_the_taint_goes(scene):
    scene.given(N1)
    scene.submit(pod("p", affinity=node_affinity("pool", "gpu")))
    scene.pending("p", "0/1 nodes")
    scene.given(node("n2", labels={"pool": "gpu"}, taints=[NOT_READY]))
    scene.settle()
    scene.change_node("n2", taints=[])
    assert scene.bound("p") == "n2"


def test_heartbeats_wake_nothing(scene):
    scene.given(N1, other(4))
    scene.submit(pod("p", labels=APP, topologySpreadConstraints=[spread(APP, HOSTNAME)]))
    scene.pending("p", "Insufficient cpu")
    scene.settle()
    attempts = scene.metric("scheduler_schedule_attempts_total")

    for second in range(5):
        beat = {
            "type": "Ready",
            "status": "True",
            "lastHeartbeatTime": f"2030-01-01T00:00:0{second}Z",
        }
        scene.set_status("Node", "n1", {"conditions": [beat]})
        scene.api.patch("Node", "n1", {"metadata": {"annotations": {"beat": str(second)}}})
        probe = {"type": "Ready", "status": "True" if second % 2 else "False"}
        scene.set_status("Pod", "other", {"phase": "Running", "conditions": [probe]})
    scene.settle()
    scene.settle()
    markers = 2
    assert scene.metric("scheduler_schedule_attempts_total") == attempts + markers
