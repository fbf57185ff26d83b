import gc
import random
import sys
from collections import Counter

import pytest

from cluster.lab.sandbox.objects import fleet, node, pod, pod_anti_affinity, spread, taint
from tests.workers.engine.scene import Scene, edit, on, profile, record
from workers.engine import ALL_SHARDS, Failed, default_config, tie_rank
from workers.plugins.pod_topology_spread import SpreadFilter
from workers.sharding import ShardReplica, ShardSender, WorkItem


def test_the_message_is_kube_schedulers():
    small = [node(f"s{i}", 1) for i in range(10)]
    others = node("t1", taints=[taint("a")]), node("t2", taints=[taint("b")]), node("full")
    decision = Scene(*small, *others, on("full", "e", 3)).one(pod("p", 2))
    assert decision.message == (
        "0/13 nodes are available: 11 Insufficient cpu, 2 node(s) had untolerated taint(s)."
        " preemption: 0/13 nodes are available: 1 No preemption victims found for incoming pod,"
        " 12 Preemption is not helpful for scheduling."
    )
    assert decision.plugins == {"NodeResourcesFit", "TaintToleration"}
    assert Scene().one(pod("p")).message == "no nodes available to schedule pods"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scheduler": "other"}, "no profile is named 'other'"),
        ({"nodeName": "n"}, "already holds room on n"),
    ],
)
def test_a_pod_that_berth_must_not_place_fails_alone(fields, message):
    failed, placed = Scene(node("n")).place(pod("p", **fields), pod("q"))
    assert isinstance(failed, Failed)
    assert message in failed.message
    assert placed.node == "n"


def test_classes_ignore_labels_that_no_selector_reads():
    scene = Scene(node("n"))
    pods = [pod(f"p{i}", labels={"app": "ab"[i % 2], "ordinal": str(i)}) for i in range(6)]
    assert len(scene.plan(*pods).classes) == 1
    scene.add(on("n", "e", affinity=pod_anti_affinity({"app": "a"})))
    assert len(scene.plan(*pods).classes) == 2


def test_room_is_held_until_release_binding_or_deletion():
    scene, big = Scene(node("n")), pod("big", 3)

    def has_room():
        return not scene.reasons(pod("other", 2))

    uid = scene.one(big).pod.uid
    scene.add(edit(big, metadata={"resourceVersion": "9"}))
    scene.delete(node("n"))
    scene.add(node("n"))
    assert not has_room()
    scene.engine.release(uid)
    assert has_room()
    scene.engine.reserve(record(big), "n")
    scene.add(on("n", "big", 3))
    scene.engine.release(uid)
    scene.engine.reset()
    assert not has_room()
    scene.add(edit(big, metadata={"uid": "recreated"}))
    assert has_room()
    scene.engine.reserve(scene.engine.get("Pod", "default/big"), "n")
    scene.engine.reset()
    assert has_room()


def test_a_recheck_sees_what_changed_but_not_the_pod_itself():
    scene = Scene(node("n"))
    uid = scene.one(pod("p", 3)).pod.uid
    assert scene.engine.recheck(uid) is None
    scene.add(on("n", "intruder", 2))
    assert scene.engine.recheck(uid) == "Insufficient cpu"
    scene.delete(node("n"))
    assert scene.engine.recheck(uid) == 'node "n" not found'


def test_room_reserved_between_two_steps_of_a_batch_is_seen():
    scene, x = Scene(node("a", 64), node("b")), {"app": "x"}
    shy = [pod(name, affinity=pod_anti_affinity(x)) for name in "pq"]
    steps = scene.engine.place(scene.plan(*shy))
    assert next(steps).node == "a"
    scene.engine.reserve(record(pod("inherited", labels=x)), "a")
    assert next(steps).node == "b"


def test_random_ties_depend_on_the_seed_the_pod_and_the_node_name_alone():
    nodes, pods = fleet(6), [pod(f"p{i}") for i in range(600)]
    flat = profile(scores={})
    chosen = Scene(*nodes, profile=flat, seed=7).nodes(*pods[:50])
    assert chosen == Scene(*reversed(nodes), profile=flat, seed=7).nodes(*pods[:50])
    assert chosen != Scene(*nodes, profile=flat, seed=8).nodes(*pods[:50])
    names = [each["metadata"]["name"] for each in nodes]
    winners = [max(names, key=lambda n: tie_rank(7, f"default/p{i}", n)) for i in range(600)]
    assert chosen == winners[:50]
    assert all(70 < count < 130 for count in Counter(winners).values())


def test_round_robin_goes_through_the_names():
    scene = Scene(*map(node, "cab"), profile=profile(scores={}), tie_break="round-robin")
    assert scene.nodes(*(pod(f"p{i}") for i in range(5))) == [*"abcab"]


def test_the_ranking_gives_the_top_three_with_their_scores():
    nodes = [node(f"n{cpu}", cpu) for cpu in (2, 4, 8, 16)]
    settings = profile(scores={"NodeResourcesFit": 1, "TaintToleration": 3})
    placed = Scene(*nodes, profile=settings).one(pod("p", 2, "8Gi"))
    assert placed.feasible == 4
    # n16 keeps 87% of its cpu and 50% of its memory: (68 + 3 * 100) / 4.
    assert [(r.node, r.total) for r in placed.ranking] == [("n16", 92), ("n8", 90.5), ("n4", 87.5)]
    assert placed.ranking[0].scores == {"NodeResourcesFit": 68, "TaintToleration": 100}


def test_the_fingerprint_follows_what_decides():
    def fingerprint(**fields):
        return Scene(**fields).engine.config.fingerprint

    default = default_config("berth").fingerprint
    assert fingerprint(seed=5, profile=profile({"InterPodAffinity": {}})) == default
    assert (
        fingerprint(profile=profile({"InterPodAffinity": {"hardPodAffinityWeight": 2}})) != default
    )


def test_churn_with_ever_new_names_leaves_nothing_behind():
    scene, dice = Scene(*fleet(4)), random.Random(0)
    sender, replica = ShardSender(scene.engine), ShardReplica()

    def churn(generation):
        own = {f"key-{generation}": "v"}
        fields = {"affinity": pod_anti_affinity(own), "topologySpreadConstraints": [spread(own)]}
        extra = node(f"extra-{generation}", labels=own)
        pods = [
            pod("p", cpu, labels=own, namespace=f"ns-{generation}-{cpu}", **fields)
            for cpu in (f"{dice.randint(1, 999)}m", 100)
        ]
        scene.add(extra)
        batch = scene.plan(*pods)
        answer = sender.accept(
            replica.handle(sender.request(WorkItem.all_of(batch), ALL_SHARDS)).reply
        )
        assert len(list(scene.engine.place(batch, [answer]))) == 2
        for obj in (extra, *pods):
            scene.delete(obj)
        scene.woken()

    def largest_container():
        """Of all that the engine and the replica can reach."""
        seen, queue, largest = set(), [scene.engine, replica], 0
        while queue:
            obj = queue.pop()
            if id(obj) not in seen and not callable(obj) and not isinstance(obj, type(sys)):
                seen.add(id(obj))
                largest = max(largest, len(obj) if isinstance(obj, dict | set) else 0)
                queue += gc.get_referents(obj)
        return largest

    for generation in range(1200):
        churn(generation)
    assert largest_container() <= 1024  # the largest cache's bound
    assert len(scene.engine.state.table.infos) == 5


def test_a_bug_in_the_engine_fails_one_pod(monkeypatch, caplog):
    monkeypatch.setattr(SpreadFilter, "start", lambda *_: 1 / 0)
    odd = pod("odd", topologySpreadConstraints=[spread({"a": "b"})])
    failed, placed = Scene(node("n")).place(odd, pod("q"))
    assert failed.message.startswith('running Filter plugin "PodTopologySpread": ZeroDivisionError')
    assert (placed.node, "Traceback" in caplog.text) == ("n", True)
