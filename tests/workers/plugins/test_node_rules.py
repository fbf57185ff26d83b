"""Rules that judge each node alone, with the arithmetic worked out."""

import json
import random

import numpy as np
import pytest

from cluster.lab.sandbox.objects import IMAGE, node, node_affinity, pod, taint
from tests.workers.engine.scene import Scene, edit, on, profile, record
from workers.plugins.node_resources_fit import NodeResourcesFitArgs

TAINTED = "node(s) had untolerated taint(s)"
UNSELECTED = "node(s) didn't match Pod's node affinity/selector"
NO_PORT = "node(s) didn't have free ports for the requested pod ports"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def listening(obj, **port):
    obj["spec"]["containers"][0]["ports"] = [{"hostPort": 80, **port}]
    return obj


def terms(*listed):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(listed)}}}


def named(*names):
    fields = [{"key": "metadata.name", "operator": "In", "values": [name]} for name in names]
    return {"matchFields": fields}


@pytest.mark.parametrize(
    ("objects", "incoming", "reason"),
    [
        ([node("n", unschedulable=True)], pod("p"), "node(s) were unschedulable"),
        ([node("n", unschedulable=True)], pod("p", tolerations=[{"operator": "Exists"}]), None),
        ([node("n", taints=[taint("a", "NoExecute")])], pod("p"), TAINTED),
        ([node("n", taints=[taint("a", "PreferNoSchedule")])], pod("p"), None),
        (
            [node("n", taints=[taint("a", value="1")])],
            pod("p", tolerations=[{"key": "a"}]),
            TAINTED,
        ),
        ([node("n")], pod("p", nodeSelector={"a": "b"}), UNSELECTED),
        ([node("n", labels={"a": "b"})], pod("p", affinity=node_affinity("a", "b", "c")), None),
        ([node("n")], pod("p", affinity=terms({})), UNSELECTED),
        ([node("n")], pod("p", affinity=terms()), UNSELECTED),
        ([node("n")], pod("p", affinity=terms(named("n", "m"))), "pod affinity terms conflict"),
        (
            [node("n")],
            pod("p", affinity=terms(named("m"))),
            "node(s) didn't satisfy plugin(s) [NodeAffinity]",
        ),
        ([node("n"), listening(on("n", "a"))], listening(pod("p"), hostIP="10.0.0.1"), NO_PORT),
        ([node("n"), listening(on("n", "a"))], listening(pod("p"), protocol="UDP"), None),
        (
            [node("n"), listening(on("n", "a"), hostIP="::")],
            listening(pod("p"), hostIP="10.0.0.1"),
            None,
        ),
        ([node("n"), on("n", "a", 3)], pod("p", 1), None),
        ([node("n"), on("n", "a", 3)], pod("p", "1001m"), "Insufficient cpu"),
        ([node("n"), on("n", "a", 9)], pod("p", 0, "1Gi"), None),
        ([node("n", pods=1), on("n", "a")], pod("p", 5), "Too many pods, Insufficient cpu"),
        ([node("n")], pod("p", resources={"a.io/gpu": 1}), "Insufficient a.io/gpu"),
        ([node("n", memory="50E")], pod("p", memory="50E"), "Insufficient memory"),
        (
            [node("n"), *(on("n", f"a{i}", memory="5E") for i in range(9))],
            pod("p", memory="1"),
            "Insufficient memory",
        ),
        (
            [node("n", unschedulable=True, taints=[taint("a")])],
            pod("p", 9),
            "node(s) were unschedulable",
        ),
    ],
)
def test_filters(objects, incoming, reason):
    assert Scene(*objects).reasons(incoming).get("n") == reason
    assert hasattr(Scene(*objects).place_by_worker(incoming)[0], "node") == (reason is None)


def test_ignored_resources_cover_extended_ones_only():
    args = {"ignoredResources": ["a.io/x", "cpu"], "ignoredResourceGroups": ["b.io"]}
    scene = Scene(node("n"), profile=profile({"NodeResourcesFit": args}))
    incoming = pod("p", 9, resources={"a.io/x": 1, "b.io/y": 1, "c.io/z": 1})
    assert scene.reasons(incoming) == {"n": "Insufficient c.io/z, Insufficient cpu"}


def test_added_affinity_is_checked_first_and_reaches_workers():
    args = {"addedAffinity": node_affinity("pool", "a")["nodeAffinity"]}
    nodes = node("a", labels={"pool": "a"}), node("b", 64)
    scene = Scene(*nodes, profile=profile({"NodeAffinity": args}))
    assert scene.reasons(pod("p", nodeSelector={"x": "y"})) == {
        "a": UNSELECTED,
        "b": "node(s) didn't match scheduler-enforced node affinity",
    }
    assert scene.place_by_worker(pod("q"))[0].feasible == 1


def ratio(*points):
    shape = [{"utilization": used, "score": score} for used, score in points]
    return {"type": "RequestedToCapacityRatio", "requestedToCapacityRatio": {"shape": shape}}


# The node ends up with 3 of 4 CPUs and 5 of 16 GiB in use: 75% and 31%.
@pytest.mark.parametrize(
    ("strategy", "score"),
    [
        ({"type": "LeastAllocated"}, 46),  # (25 + 68) / 2
        ({"type": "MostAllocated"}, 53),  # (75 + 31) / 2
        ({"resources": [{"name": "cpu", "weight": 3}, {"name": "memory"}]}, 35),  # (75 + 68) / 4
        ({"resources": [{"name": "cpu"}, {"name": "a.io/gpu"}]}, 25),  # no GPU is requested
        (ratio((0, 10), (90, 0)), 42),  # 100 - 83 and 100 - 34, and 41.5 rounds up
        (ratio((50, 0), (100, 10)), 50),  # memory scores 0 and leaves the mean
    ],
)
def test_fit_scores(strategy, score):
    settings = profile({"NodeResourcesFit": {"scoringStrategy": strategy}})
    scene = Scene(node("n"), on("n", "a", 2, "4Gi"), profile=settings)
    assert scene.scores(pod("p", 1, "1Gi"), "NodeResourcesFit") == {"n": score}


def test_balanced_allocation():
    scene, name = Scene(node("n"), on("n", "a", 2, "4Gi")), "NodeResourcesBalancedAllocation"
    assert scene.scores(pod("p", 1, "1Gi"), name) == {"n": 78}  # 1 - (0.75 - 0.3125) / 2
    assert scene.scores(pod("p", None), name) == {"n": 0}


def test_soft_taints_and_preferred_affinity_are_normalised_over_feasible_nodes():
    def soft(*keys):
        return [taint(key, "PreferNoSchedule") for key in keys]

    scene = Scene(
        node("a", labels={"x": "1"}),
        node("b", labels={"y": "1"}, taints=soft("p")),
        node("c", taints=soft("p", "q", "r")),
        node("small", "1m", labels={"x": "1", "y": "1"}, taints=soft(*"pqrstu")),
    )
    preferred = [
        {"weight": weight, "preference": {"matchExpressions": [{"key": k, "operator": "Exists"}]}}
        for k, weight in (("x", 30), ("y", 10))
    ]
    incoming = pod("p", affinity={"nodeAffinity": {PREFERRED: preferred}})
    assert scene.scores(incoming, "TaintToleration") == {"a": 100, "b": 67, "c": 0}
    assert scene.scores(incoming, "NodeAffinity") == {"a": 100, "b": 33, "c": 0}


def test_image_locality():
    cached = edit(node("a"), status={"images": [{"names": [IMAGE], "sizeBytes": 800 * 2**20}]})
    # Half the nodes have it, so 400 MiB count: 100 * (400 - 23) / (1000 - 23).
    assert Scene(cached, node("b")).scores(pod("p"), "ImageLocality") == {"a": 38, "b": 0}


def test_node_prefer_avoid_pods():
    owner = {"kind": "ReplicaSet", "uid": "rs", "controller": True}
    listed = json.dumps({"preferAvoidPods": [{"podSignature": {"podController": owner}}]})
    nodes = [
        edit(
            node(n), metadata={"annotations": {"scheduler.alpha.kubernetes.io/preferAvoidPods": a}}
        )
        for n, a in (("avoided", listed), ("garbled", "{"))
    ]
    scene = Scene(*nodes, profile=profile(scores={"NodePreferAvoidPods": 10000}))
    owned = edit(pod("p"), metadata={"ownerReferences": [owner]})
    assert scene.scores(owned, "NodePreferAvoidPods") == {"avoided": 0, "garbled": 100}
    assert scene.scores(pod("bare"), "NodePreferAvoidPods") == {"avoided": 100, "garbled": 100}


@pytest.mark.parametrize("seed", range(24))
def test_the_vector_form_of_each_rule_agrees_with_its_per_node_form(seed):
    dice = random.Random(seed)
    sizes = [0, 1, 3, 7, 100, 2**20 + 1, 2**45, 2**46 + 1, 2**60 - 1, "50E"]

    def amounts():
        names = dice.sample(["ephemeral-storage", "a.io/gpu", "hugepages-2Mi"], dice.randint(0, 3))
        return {
            "cpu": dice.choice([0, "250m", 1, 7, 64, "1E"]),
            "memory": str(dice.choice(sizes)),
            "resources": {name: dice.choice(sizes) for name in names},
        }

    def a_pod(name, **fields):
        return pod(name, **amounts(), host_port=dice.choice([0, 80, 143]), **fields)

    names = dice.sample(["cpu", "memory", "ephemeral-storage", "a.io/gpu"], dice.randint(1, 4))
    resources = [{"name": name, "weight": dice.randint(1, 100)} for name in names]
    strategy = [{}, {"type": "MostAllocated"}, ratio((0, 0), (33, 10), (90, 0))][seed % 3]
    args = {
        "NodeResourcesFit": {"scoringStrategy": strategy | {"resources": resources}},
        "NodeResourcesBalancedAllocation": {"resources": resources},
    }
    scene = Scene(profile=profile(args))
    for i in range(25):
        scene.add(node(f"n{i}", **amounts(), pods=dice.choice([1, 110])))
        scene.add(*(a_pod(f"p{i}-{j}", nodeName=f"n{i}") for j in range(dice.randint(0, 1))))
    table, rows = scene.engine.state.table, np.arange(25)
    batch = scene.engine.plan([record(a_pod(f"new{i}")) for i in range(12)])
    queries = dict.fromkeys(query for cls in batch.classes for query in cls.local)
    assert any(isinstance(query.step.rule.args, NodeResourcesFitArgs) for query in queries)
    for query in queries:
        expected = [query.on_node(info) for info in table.infos]
        assert query.on_rows(table, rows).tolist() == expected, query.step.name
