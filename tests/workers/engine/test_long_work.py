"""Work that grows with the number of parked pods or of nodes can be ended early, and resumed."""

import itertools

from cluster.lab.sandbox.objects import node, pod, pod_anti_affinity
from tests.workers.engine.scene import Scene, on, record
from workers.engine import Unfinished
from workers.engine.waking.hints import Hints
from workers.engine.what_if import WhatIfTables
from workers.state.overrun import Unlimited


def steps(count):
    left = itertools.count(count - 1, -1)
    return lambda: next(left) > 0


def full_cluster(nodes):
    scene = Scene()
    for i in range(nodes):
        scene.add(node(f"n{i}"), on(f"n{i}", f"vip{i}", 3, priority=10**6), on(f"n{i}", f"x{i}", 1))
    return scene


def preemptors(count):
    return [pod(f"p{i}", f"{2000 + i}m", namespace="noisy", priority=i + 1) for i in range(count)]


def test_a_namespace_of_many_parked_pods_does_not_delay_another():
    scene = full_cluster(3)
    scene.place(*preemptors(200), pod("quiet", 1))
    scene.add(node("n0", labels={"a": "b"}))
    assert scene.engine.woken(steps(5)) == []
    scene.delete(pod("x1"))
    assert [each.name for each in scene.engine.woken(steps(5))] == ["quiet"]
    assert scene.engine.has_more_to_wake


def test_a_sweep_in_steps_loses_no_change():
    scene = full_cluster(3)
    scene.place(*preemptors(200))
    scene.add(node("n0", labels={"a": "b"}))
    woken = scene.engine.woken(steps(100))
    scene.add(node("roomy", "2049m"))
    for i in range(100):
        scene.add(node("n1", labels={"a": str(i)}))
        woken += scene.engine.woken(steps(1))
    while scene.engine.has_more_to_wake:
        woken += scene.engine.woken(steps(7))
    assert {each.name for each in woken} == {f"p{i}" for i in range(50)}


def test_a_node_change_sends_no_parked_preemptor_through_the_whole_cluster(monkeypatch):
    scene = full_cluster(40)
    scene.place(*preemptors(50))
    searched = []
    monkeypatch.setattr(Hints, "_anywhere", lambda _, parked: searched.append(parked))
    scene.add(node("n0", labels={"a": "b"}), node("small", 1))
    assert (scene.woken(), searched) == ([], [])


def test_preemptors_of_many_priorities_share_one_what_if_table(monkeypatch):
    scene, rows = full_cluster(40), []
    without_lower = WhatIfTables.without_lower
    monkeypatch.setattr(
        WhatIfTables, "without_lower", lambda *args: rows.append(args) or without_lower(*args)
    )
    scene.place(*preemptors(50))
    assert len(rows) == 40


def test_planning_can_end_early():
    batch = Scene(node("n")).engine.plan([record(pod(name)) for name in "abcde"], steps(2))
    assert [each.name for each in batch.pods] == ["a", "b"]


def test_a_search_for_victims_that_runs_out_of_time_goes_on_in_the_next_attempt():
    limit, x = Unlimited(), {"app": "x"}
    limit.running_out = True
    scene = Scene(limit=limit)
    for i in range(9):
        blocker = on(f"n{i}", f"blocker{i}", labels=x, priority=0 if i == 4 else 99)
        scene.add(node(f"n{i}"), blocker, on(f"n{i}", f"low{i}"))
    shy = pod("shy", priority=1, affinity=pod_anti_affinity(x))
    attempts = 1
    while isinstance(decision := scene.one(shy), Unfinished):
        attempts += 1
    assert 1 < attempts <= 10
    assert [victim.name for victim in decision.victims] == ["blocker4"]
