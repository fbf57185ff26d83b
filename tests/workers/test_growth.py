"""Work and memory grow no faster than the objects do, and odd pods do not slow ordinary ones.

Work is counted in lines of Python, so these tests do not depend on the machine's speed.
"""

import itertools
import random
from functools import reduce

import pytest

from cluster.lab.sandbox.objects import HOSTNAME, fleet, node, pod, spread, taint
from tests.workers.engine.scene import Scene, claim, edit, record, thing, volume
from tests.workers.sizes import (
    NODE_PARTS,
    POD_PARTS,
    avoiding,
    bytes_used,
    container,
    lines_run,
    merged,
    names,
    others,
    rule,
    selector,
    spec,
    spreading,
)
from workers.engine import Failed, Placed

CHEAP_PARTS = {"labels", "tolerations", "host ports", "node values", "namespaces and values"}
"""A pending pod may have hundreds of these, as a running pod or a node may have of anything."""
_serial = itertools.count()


def grown(obj, builders, sizes):
    return reduce(merged, (builders[part](n) for part, n in sizes.items()), obj)


def life_of_large_pods(parts, scale):
    """A pod is placed by preempting another, and both have all these parts."""
    nodes = fleet(3)
    nodes[0] = grown(nodes[0], NODE_PARTS, dict.fromkeys(NODE_PARTS, 20 * scale))
    owner = {"apiVersion": "v1", "kind": "ReplicationController", "name": "big", "controller": True}
    pending = pod("pending", 6, labels={"app": "big"}, priority=10)
    pending = edit(pending, metadata={"ownerReferences": [owner]})
    pending = grown(pending, POD_PARTS, {p: (20 if p in CHEAP_PARTS else 3) * scale for p in parts})
    running = pod("running", 6, labels={"app": "big"}, nodeName="node-0000")
    running = grown(running, POD_PARTS, dict.fromkeys(parts, 20 * scale))
    # Specs that the model has not seen, so that reading them is counted too.
    new = spec(containers=[container(f"new-{next(_serial)}")])
    pending, running = merged(pending, new), merged(running, new)
    rest = [pod(f"rest-{i}", 6, nodeName=f"node-000{i}", priority=20) for i in (1, 2)]
    if "volumes" in parts:
        rest += [obj for k in names(20 * scale) for obj in (claim(k, volume=k), volume(k))]
    if "labels" in parts:
        rest += others(20 * scale)

    def live():
        scene = Scene(*nodes, *rest, running)
        assert isinstance(scene.one(pod("ordinary")), Placed)
        assert [victim.name for victim in scene.one(pending).victims] == ["running"]
        scene.engine.explain(record(pending))
        scene.delete(running)
        assert scene.woken() == ["pending"]
        scene.engine.evaluate(record(pending))
        assert scene.nodes(pending) == ["node-0000"]
        scene.delete(pending)

    return live


def assert_grows_linearly(parts):
    def lines(parts, scale):
        return lines_run(life_of_large_pods(parts, scale))

    def peak(scale):
        # The lesser of two, since a cache that all tests share may grow its table during one.
        return min(bytes_used(life_of_large_pods(parts, scale))[1] for _ in range(2))

    assert peak(10) < 13 * peak(1)
    fixed = lines([], 0)
    assert lines(parts, 10) - fixed < 13 * (lines(parts, 1) - fixed)


@pytest.mark.parametrize("part", POD_PARTS)
def test_a_part_ten_times_as_long_costs_about_ten_times_as_much(part):
    assert_grows_linearly([part])


def test_spread_constraints_do_not_multiply_node_terms_or_tolerations():
    assert_grows_linearly(["spread constraints", "node terms", "tolerations"])


@pytest.mark.parametrize("seed", range(4))
def test_parts_that_grow_together_do_not_multiply(seed):
    assert_grows_linearly(random.Random(seed).sample(sorted(POD_PARTS), 5))


def own_term(key, **fields):
    return avoiding({"labelSelector": selector(rule(key, "Exists")), **fields})


ODD_PODS = {
    "node label": lambda key: spec(nodeSelector={key: "1"}),
    "resource": lambda key: spec(containers=[container("c", {f"example.com/{key}": "1"})]),
    "topology key": lambda key: spreading({"topologyKey": key}),
    "spread selector": lambda key: spreading({"labelSelector": {"matchLabels": {"app": key}}}),
    "negative selector": lambda key: spreading(
        {"labelSelector": selector(rule(key, "NotIn", "1"))}
    ),
    "Exists term": own_term,
    "negative term": lambda key: avoiding({"labelSelector": selector(rule(key, "DoesNotExist"))}),
    "namespaceSelector": lambda key: avoiding(
        {"labelSelector": {}, "namespaceSelector": {"matchLabels": {key: "1"}}}
    ),
    "term in every namespace": lambda key: own_term(key, namespaceSelector={}),
}


@pytest.mark.parametrize("kind", ODD_PODS)
def test_pods_that_each_bring_their_own_names_do_not_slow_ordinary_ones(kind):
    constraints = [spread({"app": "web"}, max_skew=9), spread({"app": "web"}, HOSTNAME, 9)]
    web = iter(
        pod(f"web-{i}", "1m", labels={"app": "web"}, topologySpreadConstraints=constraints)
        for i in range(1000)
    )
    scene = Scene(*fleet(300, pods=1000))

    def place_web(count):
        assert all(scene.nodes(*(next(web) for _ in range(count))))

    place_web(20)
    before = lines_run(lambda: place_web(5))
    on_one_node = [pod(key, "1m", nodeSelector={HOSTNAME: "node-0000"}) for key in names(300)]
    odd = [merged(obj, ODD_PODS[kind](obj["metadata"]["name"])) for obj in on_one_node]
    if kind.endswith("term"):
        scene.add(*(edit(obj, spec={"nodeName": "node-0000"}) for obj in odd))
    else:
        scene.place(*odd)
    # These do select the web pods. A count is followed for a while, and terms are summed once.
    place_web({"negative selector": 130, "negative term": 1}.get(kind, 0))
    assert lines_run(lambda: place_web(5)) < 1.5 * before


def test_services_without_a_selector_do_not_slow_pods():
    def cost(services):
        scene = Scene(*fleet(3), *(thing("Service", name) for name in names(services)))
        scene.one(pod("first"))
        return lines_run(lambda: scene.one(pod("second")))

    cost(0)
    assert cost(500) < 1.1 * cost(0)


def test_deleted_pods_leave_a_bounded_amount_behind():
    scene = Scene(*fleet(3))

    def come_and_go(first, last):
        for i in range(first, last):
            long = f"{i}-" + "x" * 50_000
            obj = pod("p", "0" * (50_000 + i) + "1", labels={f"k{i}": "v"}, nodeName="node-0000")
            obj = merged(obj, spec(containers=[container(long)], tolerations=[{"key": long}]))
            obj = merged(
                obj, {"status": {"conditions": [{"type": "PodScheduled", "message": long}]}}
            )
            scene.add(obj)
            scene.delete(obj)

    left, _ = bytes_used(lambda: come_and_go(0, 100))
    assert left < 6 * 2**20  # of 25 MB


def test_nodes_with_ever_new_labels_and_taints_leave_a_bounded_amount_behind():
    scene = Scene()

    def relabel():
        for i in range(2000):
            labels = {f"{i}-{j}-" + "x" * 300: "v" for j in range(12)}
            taints = [taint(f"{i}-{j}", "PreferNoSchedule") for j in range(16)]
            scene.add(node("n", labels=labels, taints=taints))

    _, most = bytes_used(relabel)
    assert most < 6 * 2**20  # of 14 MB


def test_scheduled_pods_leave_a_bounded_amount_behind():
    scene = Scene(*fleet(3))

    def come_and_go():
        for i in range(100):
            obj = pod("p", tolerations=[{"key": f"{i}-{j}-" + "x" * 50_000} for j in range(10)])
            assert scene.nodes(obj) != [None]
            scene.delete(obj)

    left, _ = bytes_used(come_and_go)
    assert left < 16 * 2**20  # of 50 MB


@pytest.mark.parametrize(
    ("part", "most", "message"),
    [
        ("containers", 127, "spec.containers and spec.initContainers: 129 containers"),
        ("overhead", 31, "spec.containers[].resources.requests: 33 different resources"),
        ("host ports", 2048, "spec.containers[].ports: 2049 host ports"),
        ("tolerations", 2048, "spec.tolerations: 2049 tolerations, over Berth's limit of 2048"),
        ("volumes", 256, "spec.volumes: 257 claims and disks"),
        ("spread constraints", 32, "spec.topologySpreadConstraints: 33 constraints"),
        ("node terms", 128, "spec.affinity.nodeAffinity: 258 terms"),
        ("pod terms", 32, "podAntiAffinity: 66 terms"),
        ("nodeSelector", 100, "101 different keys of node labels"),
        ("pod requirements", 256, "514 requirements"),
        ("matchLabelKeys", 511, "513 requirements"),
        ("namespaces and values", 5000, "20004 values and namespaces"),
    ],
)
def test_a_pod_past_a_limit_is_told_the_field_and_the_limit(part, most, message):
    assert record(merged(pod("p"), POD_PARTS[part](most))).spec.problem == ""
    assert message in record(merged(pod("p"), POD_PARTS[part](most + 1))).spec.problem


def test_a_pod_past_a_limit_fails_alone_and_a_running_one_keeps_its_room():
    sizes = {"spread constraints": 160, "node terms": 80}
    scene = Scene(*fleet(2), grown(pod("running", 8, nodeName="node-0000"), POD_PARTS, sizes))
    large, ordinary = scene.place(grown(pod("large"), POD_PARTS, sizes), pod("ordinary"))
    assert isinstance(large, Failed)
    assert large.message.endswith("160 constraints, over Berth's limit of 32")
    assert (ordinary.node, ordinary.feasible) == ("node-0001", 1)
