"""What people are told of a unit that waits in a queue."""

import pytest

from cluster.observe.evictions import Eviction, purpose
from cluster.queue.stages import Reason
from tests.world.objects import GPU, gang, job, node, nodes, queue, teams
from tests.world.world import World


def explained(world, key):
    engine = world.leader.engine
    return engine.explain(engine.records("Pod")[key])


def test_it_says_why_nothing_is_reclaimed():
    world = World(*nodes(2), *teams(queue("a", 0), queue("b", 4)))
    world.add(job("web", 2, gpu=2, on=("n0", "n1")), job("a/first", gpu=2)).run(100)
    world.add(job("a/second", gpu=2)).run(0).add(job("b/b", gpu=4)).run(100)
    said = explained(world, "b/b-0")
    assert said.details[-1].endswith("too young. The first can be reclaimed in 400 s.")
    said = explained(world.run(450), "b/b-0")
    assert said.details[-2:] == (
        "It is within that share, and may reclaim from a.",
        "Others are too young. The next can be reclaimed in 50 s.",
    )
    assert said.preemption.detail.startswith("no set of the borrowers that it may reclaim opens")


@pytest.mark.parametrize(("allowed", "broken"), [(0, 2), (1, 1), (2, 0)])
def test_a_victim_is_told_if_the_reclaim_broke_its_budget(allowed, broken):
    world = World(node("n0"), *teams(queue("a", 0), queue("b", 4)))
    world.add(job("a/web", 2, gpu=2, budget=allowed)).run(600)
    grounds = {}
    world.leader.queue.listen(lambda m: grounds.update(m.decisions[0].grounds), Reason.REJECTED)
    world.add(job("b/owner", gpu=4)).run()
    victim = {"at": 0, "namespace": "a", "name": "web", "uid": "", "node": "n0"}
    said = [Eviction(**victim, cause=each.cause, facts=each.facts) for each in grounds.values()]
    assert len(said) == 2
    told = "This broke its disruption budget web"
    assert sum(told in each.why(for_tenant=True) for each in said) == broken


def test_held_room_is_told_apart_from_use_and_lends_nothing():
    leaves = teams(queue("a", 0, parent="x"), queue("b", 2, parent="x"), queue("c", 0, parent="x"))
    world = World(node("n0"), queue("x"), *leaves, job("a/a", gpu=2)).run(1)
    world.add(job("c/large", gpu=4)).run(700).add(job("b/b", gpu=2, zone="none")).run(1)
    assert "Room is kept" in world.refusals["large-0"][1]
    department = f"Queue x uses 2 {GPU} and holds 4 {GPU}, and its share is 4 {GPU}."
    own, others = explained(world, "c/large-0").details, explained(world, "b/b-0").details
    assert department in own
    assert department in others
    assert others[-1] == "It is within that share, and may reclaim from a."


@pytest.mark.parametrize("limited", ["a", "x"])
def test_a_gang_larger_than_a_capability_is_told_so_and_stands_in_no_line(limited):
    most = {limited: {"capability": 12}}
    queues = [
        queue("x", **most.get("x", {})),
        *teams(queue("a", 8, parent="x", **most.get("a", {}))),
    ]
    world = World(node("n0"), *queues, gang("a/huge", 4, gpu=4), gang("a/fair", 2, gpu=4)).run()
    told = f"Queue {limited} can never fit it in its capability of 12 {GPU}"
    assert told in world.refusals["huge-0"][1]
    census = world.leader.engine.census
    assert [unit.pods for unit in census.whole_line()] == [["a/fair-0", "a/fair-1"]]
    assert {each.resources[GPU].demand for each in census.statements()} == {8}


def test_a_pod_whose_queue_refuses_it_stands_in_no_line():
    world = World(node("n0"), *teams(queue("a", 8)), job("a/lost", queue="typo"), job("a/a", gpu=8))
    assert [unit.name for unit in world.run().leader.engine.census.whole_line()] == ["a/a-0"]


def test_a_pod_is_told_whose_guarantees_keep_it_out():
    queues = teams(queue("a", guarantee=1), queue("b", guarantee=2), queue("c", guarantee=1))
    world = World(node("n0"), *queues, job("a/a", gpu=2)).run()
    assert "is guaranteed to other queues (b, c)" in world.refusals["a-0"][1]


def spread(share, *waves):
    """Queue a fills nodes of 8 GPUs in waves, each with the size of a pod for every node."""
    count = len(waves[0])
    queues = teams(queue("a", share), queue("b", 8 * count - share))
    world = World(*(node(f"n{i}", gpu=8) for i in range(count)), *queues)
    for age, sizes in enumerate(waves):
        pods = (job(f"a/w{age}n{i}", gpu=size, on=(f"n{i}",)) for i, size in enumerate(sizes))
        world.add(*pods).run(10)
    return world.run(600)


def test_an_owner_is_told_that_no_exchange_leaves_the_borrower_its_share():
    world = spread(12, (4, 4, 4), (3, 2, 1), (1, 2, 3))
    world.add(job("b/own", 2, gpu=6)).run(1300)
    [waiting] = (each for each in world.leader.engine.census.whole_line() if each.queue == "b")
    said = explained(world, waiting.pods[0])
    assert said.preemption.detail.endswith("its share, and no such exchange makes room")
    for message in (said.message, world.refusals[waiting.pods[0].removeprefix("b/")][1]):
        counts = message.partition("preemption: 0/3 nodes are available: ")[2].split(", ")
        assert sum(int(each.split()[0]) for each in counts) == 3


def test_a_protected_victim_is_told_of_the_exchange():
    world, grounds = spread(8, (4, 4), (4, 4)), {}
    world.leader.queue.listen(lambda m: grounds.update(m.decisions[0].grounds), Reason.REJECTED)
    world.add(job("b/own", gpu=8)).run(700)
    said = sorted(purpose(each.cause, each.facts) for each in grounds.values())
    assert len(said) == 2
    assert said[0].startswith("taking back room") and "in exchange for borrowers" in said[1]
