"""Advice must be possible and likely."""

import cProfile
import pstats

import pytest

from cluster.lab.sandbox.objects import HOSTNAME, ZONE, node, node_affinity, pod, taint
from tests.workers.engine.scene import Scene, claim, edit, mounting, on, record, volume
from workers.plugins.advice.typos import is_typo

GPU = "nvidia.com/gpu"


def others(**fields):
    """Empty nodes that come first by name, and outnumber those that get a close look."""
    return [node(f"a-{i:02}", **fields) for i in range(20)]


def explain(objects, obj):
    return Scene(*objects).engine.explain(record(obj))


def named(name):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"affinity": {"nodeAffinity": required}}


def test_a_gpu_is_freed_only_where_there_is_one_and_its_holders_are_named():
    cluster = [
        *others(),
        node("gpu-0", resources={GPU: 4}),
        on("gpu-0", "notebook", resources={GPU: 1}),
        on("gpu-0", "train", resources={GPU: 3}),
        on("gpu-0", "web"),
    ]
    found = explain(cluster, pod("p", resources={GPU: 1}))
    assert [miss.node for miss in found.nearest] == ["gpu-0"]
    assert found.smallest_change == f"to fit on gpu-0, free 1 {GPU} there"
    assert found.notes == (f"{GPU} on gpu-0 is held by default/train (3), default/notebook (1)",)


@pytest.mark.parametrize(
    ("incoming", "change", "note"),
    [
        (
            pod("p", resources={GPU: 1}),
            f"add a node with 100m cpu and 1 {GPU} free",
            f"has any {GPU}",
        ),
        (pod("p", 64), "add a node with 64 cpu free", "has more than 4 cpu in all"),
        (pod("p", 5), "to fit on a-00, request at most 4 cpu", "has more than 4 cpu in all"),
    ],
)
def test_what_no_node_could_ever_hold(incoming, change, note):
    found = explain(others(), incoming)
    assert (found.smallest_change, found.notes) == (change, (f"no node {note}",))


def test_a_node_that_is_large_enough_comes_before_those_that_are_too_small():
    found = explain([*others(), node("big", 32), on("big", "e", 32)], pod("p", 16))
    assert [miss.node for miss in found.nearest] == ["big"]
    assert found.smallest_change == "to fit on big, free 16 cpu there"


def test_room_that_a_daemon_set_holds_cannot_be_freed():
    owner = {"kind": "DaemonSet", "name": "agent", "uid": "u", "controller": True}
    agent = edit(on("n", "agent", 1), metadata={"ownerReferences": [owner]})
    found = explain([node("n"), agent, on("n", "e", 3)], pod("p", 4))
    assert found.smallest_change == "add a node with 4 cpu free"


@pytest.mark.parametrize(
    "pin",
    [
        {"nodeName": "z"},
        {"nodeSelector": {HOSTNAME: "z"}},
        {"affinity": node_affinity(HOSTNAME, "z")},
        named("z"),
        {"volumes": mounting("data")},
    ],
)
def test_a_pinned_pod_is_shown_its_own_node_alone(pin):
    storage = [volume("disk", host="z"), claim("data", volume="disk")]
    cluster = [*others(), node("z", taints=[taint("t")]), on("z", "e", 4), *storage]
    found = explain(cluster, pod("p", 2, **pin))
    assert [miss.node for miss in found.nearest] == ["z"]
    assert found.smallest_change == "to fit on z, tolerate t:NoSchedule and free 2 cpu there"


def test_a_pod_pinned_to_a_node_that_is_gone_or_will_never_do():
    gone = explain(others(), pod("p", **named("a-77")))
    assert not gone.nearest
    assert gone.smallest_change.startswith("bring back the node with metadata.name=a-77")
    cluster = [*others(resources={GPU: 1}), node("z")]
    unfit = explain(cluster, pod("p", resources={GPU: 1}, **named("z")))
    assert not unfit.nearest
    assert unfit.smallest_change.endswith(f"it is tied to z, which has no {GPU}")


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"nodeSelector": {"pool": "genral"}}, "change pool=genral to pool=general in the nodeS"),
        ({"nodeSelector": {"pool": "General"}}, "change pool=General to pool=general"),
        ({"nodeSelector": {"pol": "general"}}, "change pol=general to pool=general"),
        ({"nodeSelector": {"zone": "west"}}, f"change zone=west to {ZONE}=west"),
        ({"nodeSelector": {HOSTNAME: "wroker"}}, f"change {HOSTNAME}=wroker to {HOSTNAME}=worker"),
        (named("workr"), "change metadata.name=workr to metadata.name=worker"),
        ({"affinity": node_affinity("pool", "x", "genrl")}, "change pool In (genrl, x) to pool In"),
        ({"resources": {"nvidia.com/gpus": 1}}, f"request {GPU} in place of nvidia.com/gpus"),
    ],
)
def test_a_likely_typo_is_corrected_not_dropped(fields, remedy):
    meant = node("worker", zone="west", labels={"pool": "general"}, resources={GPU: 1})
    found = explain([*others(labels={"pool": "batch"}), meant], pod("p", **fields))
    assert found.smallest_change.startswith(f"to fit on worker, {remedy}")


def test_a_value_that_some_node_has_is_no_typo():
    cluster = [*others(zone="east-a"), node("z", zone="east-b"), on("z", "e", 4)]
    found = explain(cluster, pod("p", 1, nodeSelector={ZONE: "east-b"}))
    assert found.smallest_change == "to fit on z, free 1 cpu there"


def test_an_unknown_value_is_answered_with_those_in_use():
    found = explain(others(labels={"pool": "batch"}), pod("p", nodeSelector={"pool": "web"}))
    assert found.notes == ("no node has pool=web; the values in use are batch",)


@pytest.mark.parametrize(
    ("toleration", "remedy"),
    [
        ({"key": "dedicatd", "value": "batch"}, "key from dedicatd to dedicated"),
        ({"key": "dedicated", "value": "bacth"}, 'toleration of dedicated to "batch"'),
        ({"key": "dedicated"}, 'toleration of dedicated to "batch"'),
        ({"key": "dedicated", "operator": "Exists", "effect": "NoExecute"}, "to NoSchedule"),
    ],
)
def test_a_toleration_that_nearly_matches_is_corrected(toleration, remedy):
    cluster = [*others(taints=[taint("x")]), node("z", taints=[taint("dedicated", value="batch")])]
    change = explain(cluster, pod("p", tolerations=[toleration])).smallest_change
    assert change.startswith("to fit on z, change") and change.endswith(remedy)


@pytest.mark.parametrize(
    ("key", "fields", "change"),
    [
        ("node.kubernetes.io/unreachable", {}, "to fit on n, bring it back"),
        ("node.kubernetes.io/unschedulable", {"unschedulable": True}, "to fit on n, uncordon it"),
        ("ToBeDeletedByClusterAutoscaler", {}, "add a node with 100m cpu free"),
    ],
)
def test_a_taint_that_reports_a_state_is_not_to_be_tolerated(key, fields, change):
    assert explain([node("n", taints=[taint(key)], **fields)], pod("p")).smallest_change == change


@pytest.mark.parametrize(
    ("typed", "meant", "expected"),
    [("sdd", "ssd", True), ("gup", "gpu", True), ("a", "b", False), ("node-1", "node-12", False)],
)
def test_what_counts_as_a_typo(typed, meant, expected):
    assert is_typo(typed, meant) is expected


def huge(part, size):
    """Nodes, and a pod that fits none, with one list or map of that size."""
    words = [f"word{'abcdefghij'[i % 10]}{i}x" for i in range(size)]
    return {
        "values": (others(labels={"k": "v"}), pod("p", affinity=node_affinity("k", *words))),
        "tolerations": (
            others(taints=[taint(f"{word}y") for word in words]),
            pod("p", tolerations=[{"key": word, "operator": "Exists"} for word in words]),
        ),
        "selector": (others(), pod("p", nodeSelector=dict.fromkeys(words[: size // 10], "v"))),
        "resources": (
            others(resources={f"a.io/{word}": 1 for word in words}),
            pod("p", resources={f"b.io/{word}": 1 for word in words[: size // 40]}),
        ),
    }[part]


@pytest.mark.parametrize("part", ["values", "tolerations", "selector", "resources"])
def test_the_work_of_advising_grows_no_faster_than_the_input(part):
    def calls(size):
        nodes, incoming = huge(part, size)
        engine, incoming = Scene(*nodes[:3]).engine, record(incoming)
        with cProfile.Profile() as profile:
            found = engine.explain(incoming)
        assert found.smallest_change
        return pstats.Stats(profile).total_calls

    assert calls(1000) < 12 * calls(100)
