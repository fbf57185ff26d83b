import random

import pytest

from cluster.lab.sandbox.objects import node, pod, pod_anti_affinity
from tests.workers.engine.scene import Scene, edit, on, profile, record, terminating, thing
from workers.engine.planning import candidates

URGENT = pod("urgent", 4, priority=100)


def running(node_name, name, cpu, priority=0, hour=0, **fields):
    obj = on(node_name, name, cpu, priority=priority, **fields)
    return edit(obj, status={"startTime": f"2025-01-01T{hour:02}:00:00Z"})


def budget(allowed, selector, **status):
    status = {"disruptionsAllowed": allowed, **status}
    return thing("PodDisruptionBudget", "b", spec={"selector": selector}, status=status)


def victims(decision):
    return [victim.name for victim in decision.victims]


GUARDED = [running("a", "x", 4, labels={"k": "v"}), running("b", "y", 4, 10)]


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([running("a", "x", 4, 5), running("b", "y", 2, 4), running("b", "z", 2, 4)], ["y", "z"]),
        ([running("a", "x", 4, 5), running("b", "y", 2, 5), running("b", "z", 2, -9)], ["x"]),
        ([running("a", "x", 4, hour=1), running("b", "y", 4, hour=2)], ["y"]),
        ([*GUARDED, budget(0, {"matchLabels": {"k": "v"}})], ["y"]),
        ([*GUARDED, budget(1, {"matchLabels": {"k": "v"}})], ["x"]),
        ([*GUARDED, budget(0, {"matchLabels": {"k": "v"}}, disruptedPods={"x": "now"})], ["x"]),
        ([running("a", "x", 4), running("b", "y", 4, 10, namespace="o"), budget(0, {})], ["y"]),
        ([running("a", "x", 4), running("b", "y", 4, 100), budget(0, {})], ["x"]),
        ([running("a", "x", 4, 100), running("b", "y", 1, 100), running("b", "z", 3)], []),
    ],
    ids=[
        "lowest top priority",
        "smallest sum",
        "latest start",
        "spares a budget",
        "budget has room",
        "already disrupted",
        "an empty selector guards all",
        "budgets never forbid",
        "nothing helps",
    ],
)
def test_choice_of_victims(objects, expected):
    assert victims(Scene(node("a"), node("b"), *objects).one(URGENT)) == expected


def test_a_rehearsal_holds_no_room_and_evicts_nobody():
    scene = Scene(node("a"), node("b"), running("a", "x", 4))
    scene.engine.rehearse(record(pod("first", 4)))
    assert scene.nodes(pod("second", 4, priority=200)) == ["b"]
    scene.engine.rehearse(record(URGENT))
    assert victims(scene.one(pod("rival", 4, priority=100))) == ["x"]


def test_the_more_important_pods_are_put_back_first():
    placed = running("n", "old", 1), running("n", "young", 1, hour=5), running("n", "vip", 2, 9)
    decision = Scene(node("n"), *placed).one(pod("p", 1, priority=100))
    assert (victims(decision), decision.nominated_node) == (["young"], "n")
    assert decision.message == "0/1 nodes are available: 1 Insufficient cpu."


def test_a_pod_is_evicted_for_its_anti_affinity():
    blocker = running("n", "blocker", 1, affinity=pod_anti_affinity({"app": "x"}))
    scene = Scene(node("n"), blocker, running("n", "bystander", 1))
    assert victims(scene.one(pod("p", labels={"app": "x"}, priority=1))) == ["blocker"]


def test_no_preemption_when_the_pod_or_the_profile_forbids_it():
    objects = node("n"), running("n", "x", 4)
    never = Scene(*objects).one(edit(URGENT, spec={"preemptionPolicy": "Never"}))
    assert never.message.endswith("preemption: not eligible due to preemptionPolicy=Never.")
    off = Scene(*objects, profile=profile(post_filters=())).one(URGENT)
    assert (never.victims, off.victims, off.preemption_tried) == ((), (), False)


def test_a_preemptor_waits_for_its_victims_and_keeps_their_room():
    x, y = running("n", "x", 2), running("n", "y", 2)
    scene = Scene(node("n"), x, y)
    uid = scene.one(URGENT).pod.uid
    again = scene.one(URGENT)
    assert again.message.endswith("a terminating pod on the nominated node.")
    assert (again.victims, again.nominated_node) == ((), None)
    scene.engine.preemption_failed(uid)
    assert victims(scene.one(URGENT)) == ["x", "y"]

    scene.delete(x)
    assert scene.woken() == []
    assert scene.nodes(pod("thief", 1)) == [None]
    scene.delete(y)
    assert scene.woken() == ["urgent"]
    assert scene.nodes(URGENT) == ["n"]


def test_a_new_leader_learns_nominations_and_evictions_from_the_pods():
    marked = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    victim = edit(terminating(running("n", "x", 2)), status={"conditions": [marked]})
    nominee = edit(URGENT, status={"nominatedNodeName": "n"})
    scene = Scene(node("n"), victim, nominee)
    assert scene.nodes(pod("thief", 1)) == [None]
    assert scene.one(nominee).victims == ()
    scene.delete(nominee)
    assert scene.woken() == ["thief"]


def test_a_higher_preemptor_displaces_a_nominee():
    scene = Scene(node("n"), running("n", "x", 4))
    _, second = scene.place(URGENT, pod("king", 4, priority=200))
    assert [each.name for each in second.displaced] == ["urgent"]
    assert scene.woken() == ["urgent"]
    assert scene.one(URGENT).nominated_node == ""


@pytest.mark.parametrize(("percentage", "always_best"), [(100, True), (5, False)])
def test_the_candidate_limit_bounds_the_search(percentage, always_best):
    args = {"minCandidateNodesPercentage": percentage, "minCandidateNodesAbsolute": 1}
    scene = Scene(profile=profile({"DefaultPreemption": args}))
    for i in range(60):
        scene.add(node(f"n{i}"), running(f"n{i}", f"x{i}", 4, priority=i))
    decisions = scene.place(*(pod(f"p{i}", 4, priority=100) for i in range(10)))
    chosen = [decision.nominated_node for decision in decisions]
    assert len(set(chosen)) == 10
    assert (chosen == [f"n{i}" for i in range(10)]) == always_best


def mixed_cluster(seed):
    """With many ties, and with nodes that need one victim, several, or more than may go."""
    dice = random.Random(seed)
    absolute = dice.choice([1, 5, 100])
    scene = Scene(profile=profile({"DefaultPreemption": {"minCandidateNodesAbsolute": absolute}}))
    guarded = dice.choice([0, 0.5, 0.95])
    scene.add(budget(dice.randrange(3), {"matchLabels": {"k": "v"}}))
    for i in range(dice.choice([20, 80])):
        scene.add(node(f"n{i}"))
        for j, cpu in enumerate(dice.choice([[4], [2, 2], [1, 3], [1, 1, 1, 1]])):
            fields = {"labels": {"k": "v" if dice.random() < guarded else "w"}}
            fields["priority"] = dice.choice([-(2**31), 0, 0, 5, 5, 150])
            started = running(f"n{i}", f"x{i}-{j}", cpu, hour=dice.randrange(3), **fields)
            scene.add(started if dice.random() < 0.9 else on(f"n{i}", f"x{i}-{j}", cpu, **fields))
    sizes = [(dice.randint(1, 4), dice.choice([3, 100, 200])) for _ in range(25)]
    return scene, [pod(f"p{i}", cpu, priority=rank) for i, (cpu, rank) in enumerate(sizes)]


@pytest.mark.parametrize("seed", range(20))
def test_skipped_and_remembered_dry_runs_change_no_decision(seed, monkeypatch):
    def decisions():
        scene, pods = mixed_cluster(seed)
        return [(each.nominated_node, victims(each), each.message) for each in scene.place(*pods)]

    skipping = decisions()
    monkeypatch.setattr(candidates, "is_bounded", lambda *_: False)
    monkeypatch.setattr(candidates.DryRuns, "of", lambda *_: {})
    assert skipping == decisions()
    assert any(names for _, names, _ in skipping)


def test_a_preemptor_tries_only_the_nodes_that_could_be_the_best(monkeypatch):
    scene, tried, select = Scene(), [], candidates.select
    for i in range(300):
        scene.add(node(f"n{i}"), running(f"n{i}", f"x{i}", 4, priority=i % 7, hour=i % 24))
    monkeypatch.setattr(candidates, "select", lambda *given: tried.append(1) or select(*given))
    assert len(scene.one(URGENT).victims) == len(tried) == 1


def test_screening_many_nodes_gives_each_its_own_reason():
    scene = Scene()
    for i in range(40):
        keeper = running(f"n{i}", f"k{i}", 1 if i % 4 else 0, 100, host_port=80)
        scene.add(node(f"n{i}"), keeper, running(f"n{i}", f"x{i}", 3))
    assert victims(scene.one(pod("p", 4, priority=100)))[0] in {f"x{i}" for i in range(0, 40, 4)}
    assert scene.one(pod("q", 4, priority=100, host_port=80)).message.endswith(
        "available: 40 node(s) didn't have free ports for the requested pod ports."
    )
