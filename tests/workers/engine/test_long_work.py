"""Work that grows with the number of parked pods or of nodes can be ended early, and resumed."""

import itertools

from cluster.lab.sandbox.gangs import member, pod_group
from cluster.lab.sandbox.objects import node, pod, pod_affinity, pod_anti_affinity
from tests.workers.engine.scene import Scene, on, record
from workers.engine import Unfinished
from workers.engine.planning import candidates
from workers.engine.planning.members import Members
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


def unlike_gang(size, avoids=lambda i: f"nobody-{i}"):
    """Its members need the same of a node, and each avoids other pods."""
    members = [
        member(f"m{i}", "g", 1, priority=5, affinity=pod_anti_affinity({"app": avoids(i)}))
        for i in range(size)
    ]
    return pod_group("g", size), members


class Clock(Unlimited):
    """A pod's limit is 30 seconds, which pass only in the functions that are `taking` them."""

    now = 0

    def timer(self, share):
        deadline = self.now + 30 * share
        return lambda: self.now < deadline

    def taking(self, seconds, function):
        def timed(*args):
            self.now += seconds
            return function(*args)

        return timed


def planned(scene, members):
    """The decision, and how many slices it took."""
    for slices in range(1, 500):
        if not isinstance(decision := scene.place(*members)[0], Unfinished):
            return decision, slices
    raise AssertionError("the plan makes no progress")


def test_a_paused_attempt_goes_with_its_pod():
    limit, x = Unlimited(), {"app": "x"}
    limit.running_out = True
    scene = Scene(limit=limit)
    for i in range(40):
        scene.add(node(f"n{i}"), on(f"n{i}", f"x{i}", labels=x))
    shy = pod("shy", priority=1, affinity=pod_anti_affinity(x))
    assert isinstance(scene.one(shy), Unfinished)
    assert len(scene.engine._planner._paused) == 1
    scene.delete(shy)
    assert not scene.engine._planner._paused


def test_unlike_members_share_one_look_at_the_nodes(monkeypatch):
    group, members = unlike_gang(30)
    scene, dry_runs = full_cluster(30), []
    scene.add(group)
    select = candidates.select
    monkeypatch.setattr(candidates, "select", lambda *args: dry_runs.append(args) or select(*args))
    assert len(planned(scene, members)[0].victims) == 30
    assert len(dry_runs) < 30 * 30 / 2


def test_a_node_that_one_member_must_avoid_is_still_found_for_another(monkeypatch):
    group, members = unlike_gang(10, avoids=lambda i: f"rival-{i}")
    scene = Scene(group, limit=(clock := Clock()))
    monkeypatch.setattr(candidates, "select", clock.taking(4, candidates.select))
    for i in range(10):  # only one member may go to each node
        scene.add(node(f"n{i}", 1), on(f"n{i}", f"victim{i}", 1))
        for other in set(range(10)) - {i}:
            labels = {"app": f"rival-{other}"}
            scene.add(on(f"n{i}", f"rival-{i}-{other}", None, labels=labels, priority=9))
    assert len(planned(scene, members)[0].victims) == 10


def test_nodes_that_some_members_must_avoid_are_still_the_first_choice_of_the_others():
    group, members = unlike_gang(12, avoids=lambda i: f"nobody-{i}" if i % 4 else "rival")
    scene = Scene(group)
    for i in range(12):
        scene.add(node(f"dear{i}", 1), on(f"dear{i}", f"important{i}", 1, priority=4))
        scene.add(node(f"cheap{i}", 1), on(f"cheap{i}", f"unimportant{i}", 1))
        scene.add(on(f"cheap{i}", f"rival{i}", None, labels={"app": "rival"}, priority=9))
    victims = planned(scene, members)[0].victims
    assert sorted(victim.priority for victim in victims) == [0] * 9 + [4] * 3


def test_a_member_that_is_tied_to_a_zone_does_not_confine_the_others_to_it():
    group, members = unlike_gang(12)
    members[0]["spec"]["affinity"] = pod_affinity({"app": "anchor"})
    scene = Scene(group, on("dear0", "anchor", None, labels={"app": "anchor"}, priority=9))
    for i in range(12):
        scene.add(node(f"dear{i}", 1, zone="a"), on(f"dear{i}", f"important{i}", 1, priority=4))
        scene.add(node(f"cheap{i}", 1, zone="b"), on(f"cheap{i}", f"unimportant{i}", 1))
    victims = planned(scene, members)[0].victims
    assert sorted(victim.priority for victim in victims) == [0] * 11 + [4]


def test_what_a_slice_repeats_does_not_use_up_its_time(monkeypatch):
    """On a slow machine it would otherwise make one step in each."""
    clock, (group, members) = Clock(), unlike_gang(12)
    monkeypatch.setattr(Members.in_order, "func", clock.taking(1000, Members.in_order.func))
    monkeypatch.setattr(candidates, "select", clock.taking(1, candidates.select))
    scene = Scene(group, limit=clock)
    for i in range(12):
        scene.add(node(f"n{i}", 1), on(f"n{i}", f"victim{i}", 1))
    decision, slices = planned(scene, members)
    dry_runs = clock.now % 1000
    assert (len(decision.victims), 1 < slices < dry_runs / 5) == (12, True)
