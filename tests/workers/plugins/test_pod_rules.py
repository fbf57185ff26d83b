"""Topology spread and inter-pod affinity."""

from collections import Counter

import pytest

from cluster.lab.sandbox.objects import (
    HOSTNAME,
    namespace,
    node,
    pod,
    pod_affinity,
    pod_anti_affinity,
    spread,
    taint,
)
from tests.workers.engine.scene import Scene, edit, on, terminating, thing

X = {"app": "x"}
SKEWED = "node(s) didn't match pod topology spread constraints"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def zones():
    return [node(name, zone=name[0]) for name in ("a1", "a2", "b1")]


def spreading(name="p", **constraint):
    return pod(name, labels=X, topologySpreadConstraints=[spread(X) | constraint])


@pytest.mark.parametrize(
    ("placed", "constraint", "rejected"),
    [
        ([on("a1", "e", labels=X)], {}, {"a1", "a2"}),
        ([on("a1", "e", labels=X)], {"maxSkew": 2}, set()),
        ([terminating(on("a1", "e", labels=X))], {}, set()),
        ([on("a1", "e", labels=X, namespace="other")], {}, set()),
        ([on("a1", "e", labels=X)], {"labelSelector": {}}, set()),
        ([on("gone", "e", labels=X)], {}, set()),
        ([on("a1", "e", labels=X), on("b1", "f", labels=X)], {}, set()),
        ([on("a1", "e", labels=X), on("b1", "f", labels=X)], {"minDomains": 3}, {"a1", "a2", "b1"}),
        (
            [on("a1", "e", labels={"app": "y"})],
            {"labelSelector": {}, "matchLabelKeys": ["app"]},
            set(),
        ),
    ],
)
def test_skew(placed, constraint, rejected):
    reasons = Scene(*zones(), *placed).reasons(spreading(**constraint))
    assert reasons == dict.fromkeys(rejected, SKEWED)


def test_a_node_without_the_key_is_rejected():
    assert Scene(node("n")).reasons(spreading()) == {"n": f"{SKEWED} (missing required label)"}


@pytest.mark.parametrize(
    ("policy", "counts"), [("Honor", {"a": 3, "b": 3}), ("Ignore", {"a": 1, "b": 1, None: 4})]
)
def test_a_tainted_node_holds_the_minimum_down_unless_taints_are_honoured(policy, counts):
    scene = Scene(node("a"), node("b"), node("c", taints=[taint("t")]))
    pods = [spreading(f"p{i}", topologyKey=HOSTNAME, nodeTaintsPolicy=policy) for i in range(6)]
    assert Counter(scene.nodes(*pods)) == counts


def test_default_spreading_needs_a_service_or_a_controller():
    scene = Scene(*zones(), on("a1", "e", labels=X), on("a1", "f", labels=X))
    incoming = pod("p", labels=X)
    assert set(scene.scores(incoming, "PodTopologySpread").values()) == {0}
    # a1: 2 ln 5 + 2 + 2 ln 4 + 4 = 12. a2: 9. b1: 6. Each scores 100 * (12 + 6 - raw) / 12.
    expected = {"a1": 50, "a2": 75, "b1": 100}
    scene.add(thing("ReplicaSet", "rs", spec={"selector": {"matchLabels": X}}))
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "rs", "controller": True}
    owned = edit(incoming, metadata={"ownerReferences": [owner]})
    assert scene.scores(owned, "PodTopologySpread") == expected
    scene.add(thing("Service", "s", spec={"selector": X}))
    assert scene.scores(incoming, "PodTopologySpread") == expected


@pytest.mark.parametrize(
    ("placed", "incoming", "rejected", "reason"),
    [
        (on("a1", "e", labels=X), pod("p", affinity=pod_affinity(X)), {"b1"}, "pod affinity"),
        (on("a1", "e"), pod("p", affinity=pod_affinity(X)), {"a1", "a2", "b1"}, "pod affinity"),
        (on("a1", "e"), pod("first", labels=X, affinity=pod_affinity(X)), set(), ""),
        (
            terminating(on("a1", "e", labels=X)),
            pod("p", affinity=pod_anti_affinity(X)),
            {"a1"},
            "pod anti-affinity",
        ),
        (on("a1", "e", affinity=pod_anti_affinity(X)), pod("p", labels=X), {"a1"}, "existing pods"),
        (
            on("a1", "e", affinity=pod_anti_affinity(X)),
            pod("p", labels=X, namespace="o"),
            set(),
            "",
        ),
        (on("a1", "e", labels=X), pod("p", affinity=pod_anti_affinity(X, "rack")), set(), ""),
    ],
)
def test_required_affinity(placed, incoming, rejected, reason):
    reasons = Scene(*zones(), placed).reasons(incoming)
    assert reasons.keys() == rejected
    assert all(reason in each for each in reasons.values())


def test_a_namespace_selector_follows_the_namespace_labels():
    affinity = pod_anti_affinity(X)
    rule = {"key": "team", "operator": "NotIn", "values": ["ours"]}
    affinity["podAntiAffinity"][REQUIRED][0]["namespaceSelector"] = {"matchExpressions": [rule]}
    scene = Scene(node("n"), namespace("o"), on("n", "e", labels=X, namespace="o"))
    assert scene.reasons(pod("p", affinity=affinity)).keys() == {"n"}
    scene.add(namespace("o", {"team": "ours"}))
    assert scene.reasons(pod("p", affinity=affinity)) == {}


def test_a_term_placed_earlier_in_the_batch_binds_later_pods():
    batch = pod("a", affinity=pod_anti_affinity(X)), pod("b", labels={"app": "y"})
    assert Scene(node("n")).nodes(*batch, pod("c", labels=X)) == ["n", "n", None]


def test_preferred_affinity_divides_before_it_scales():
    scene = Scene(
        *zones(),
        on("a1", "e", affinity=pod_affinity(X, HOSTNAME, weight=100)),
        on("a2", "f", affinity=pod_affinity(X, HOSTNAME, weight=29)),
    )
    assert scene.scores(pod("p", labels=X), "InterPodAffinity") == {"a1": 100, "a2": 28, "b1": 0}
