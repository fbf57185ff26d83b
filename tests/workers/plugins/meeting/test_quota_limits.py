"""Quotas at their limits, which is a busy cluster's normal state. Nodes have 4 GPUs."""

import pytest

from tests.world import scenes
from tests.world.objects import amounts, gang, job, node, nodes, quota
from tests.world.world import World

URGENT = [job("a/urgent", gpu=4, priority=100), gang("a/urgent", 2, gpu=2, priority=100)]


@pytest.mark.parametrize("urgent", URGENT, ids=["pod", "gang"])
@pytest.mark.parametrize(
    "quotas",
    [
        [quota("a", 4, 8), quota("b", 99)],
        [quota("a", 4), quota("b", 4)],
        [quota("a", 8, 8)],
        [quota("a", None, 8)],
    ],
    ids=["at max", "nothing left to borrow", "at min and max", "no min"],
)
def test_priority_makes_room_in_a_quota_though_nodes_are_idle(quotas, urgent):
    world = World(*nodes(4), *quotas, job("a/batch", 2, gpu=4)).run().add(urgent).run(600)
    assert (len(world.evicted), len(world.running("urgent"))) == (1, urgent.roles[0].count)


def test_a_victim_on_any_node_can_get_a_pod_under_max():
    world = World(*nodes(1, "east", zone="east"), *nodes(1, "west", zone="west"), quota("a", 4, 4))
    world.add(job("a/batch", gpu=4, zone="east")).run()
    world.add(job("a/urgent", gpu=4, zone="west", priority=100)).run()
    assert (world.evicted, world.running("urgent")) == (["batch-0"], ["west0"])


@pytest.mark.parametrize(
    ("most", "rivals", "victims"),
    [(8, [], ["small-0"]), (8, [job("b/waiting", gpu=4, cpu=16)], []), (None, [], [])],
    ids=["at max", "at max, and it would be reclaimed", "only short of a node"],
)
def test_when_a_pod_that_would_borrow_takes_a_guaranteed_ones_place(most, rivals, victims):
    world = World(*nodes(1, gpu=8), quota("a", 4, most), quota("b", 4), quota("idle", 8))
    world.add(job("a/small", gpu=4)).run().add(*rivals).run()
    assert world.add(job("a/big", gpu=8, priority=100)).run(600).evicted == victims


def test_one_teams_cpu_changes_nothing_for_teams_that_name_only_gpus():
    world = World(*nodes(2, cpu=64), quota("careful", amounts(cpu=20, gpu=1)))
    for team in "abcdef":
        world.add(quota(team, 1), job(f"{team}/{team}", cpu=16))
    world.run()
    assert [len(world.running(team)) for team in "abcdef"] == [1] * 6


@pytest.mark.parametrize("between", [0, 2], ids=["at once", "one by one"])
def test_a_new_pool_goes_to_a_waiting_guaranteed_gang_before_borrowers(between):
    world = World(quota("a", 12), quota("b", 0), job("b/web", 3, gpu=4, priority=100))
    world.add(gang("a/train", 3, gpu=4)).run()
    for each in nodes(3):
        world.add(each)
        if between:
            world.run(between)
    world.run()
    assert (len(world.running("train")), world.evicted) == (3, [])


def test_min_that_a_waiting_gang_cannot_use_is_lent_after_all():
    world = World(quota("a", 12), quota("b", 0), job("b/web", gpu=4), gang("a/train", 3, gpu=4))
    world.run().add(*nodes(1)).run(5)
    assert world.running("web") == []
    assert world.run(10).running("web") == ["n0"]


def test_freed_room_goes_to_a_waiting_guaranteed_pod_before_a_borrower():
    world = World(*nodes(1), quota("a", 4), quota("b", 0), job("first", gpu=4, priority=200)).run()
    world.add(job("b/web", gpu=4, priority=100), job("a/train", gpu=4)).run()
    world.finish("first-0")
    assert (world.run().running("train"), world.evicted) == (["n0"], [])


def test_editing_a_quota_wakes_its_pods_and_evicts_none():
    world = World(*nodes(2), quota("a", None, 4), job("a/batch", 2, gpu=4)).run()
    assert len(world.add(quota("a", None, 8)).run(0).running("batch")) == 2
    assert world.add(quota("a", 0, 0)).run().evicted == []


def owed_but_unusable():
    """Team b is at its min. What a's waiting pod cannot use is lent, except while nodes arrive."""
    world = World(*nodes(3), quota("a", 8), quota("b", 4), job("b/batch", gpu=4, on=["n0"]))
    return world.add(job("a/large", gpu=8)).run()


def test_nobody_is_evicted_for_what_is_lent_once_the_nodes_have_arrived():
    world = owed_but_unusable().add(*nodes(1, "new"), job("b/urgent", gpu=4, priority=9)).run()
    assert (world.evicted, len(world.running("urgent"))) == ([], 1)


def test_a_node_that_dies_does_not_stop_the_lending():
    world = owed_but_unusable()
    world.kill_node("n2")
    assert world.add(job("b/web", gpu=4)).run(0).running("web") == ["n1"]


def test_a_pod_that_keeps_room_reclaims_as_soon_as_another_team_borrows():
    world = World(*nodes(2), quota("a", 4), quota("b", 4), job("outsider", gpu=4, on=["n0"]))
    world.add(job("b/web", gpu=4, on=["n1"], owner="ReplicaSet"), job("a/train", gpu=4)).run(310)
    assert world.add(quota("b", 0)).run().running("train") == ["n1"]


@pytest.mark.parametrize("fail_over", [False, True], ids=["one leader", "a failover"])
def test_a_pod_that_has_reclaimed_starts_though_its_team_wants_to_borrow(fail_over):
    world = scenes.borrowing_beside_a_reclaim(fail_over=fail_over)
    assert (world.evicted, world.running("owner")) == (["borrower-0"], ["n0"])


def reclaiming(owner, *things):
    """Team a's min is 4. Its unit has evicted a pod that takes 30 s to stop."""
    world = World(node("n0"), quota("a", 4), quota("b", 0), quota("idle", 16), *things)
    return world.add(job("b/web", gpu=4, on=["n0"], grace=30, owner="")).run(20).add(owner).run(1)


@pytest.mark.parametrize("priority", [0, 9])
def test_a_team_borrows_as_soon_as_its_guaranteed_nominee_has_started(priority):
    world = reclaiming(job("a/owner", gpu=4), *nodes(2, "small", gpu=3))
    assert world.add(gang("a/extra", 2, gpu=3, priority=priority)).run(28).running("extra") == []
    assert "borrows no nvidia.com/gpu until the nominated pods" in world.refusals["extra-0"][1]
    assert (world.run(1).running("owner"), len(world.running("extra"))) == (["n0"], 2)


@pytest.mark.parametrize("fail_over", [False, True], ids=["one leader", "a failover"])
def test_a_victim_that_is_slow_to_stop_keeps_no_team_from_borrowing(fail_over):
    world = World(node("n0"), node("small", gpu=3), quota("a", 4), quota("b", 0), quota("idle", 16))
    world.add(job("b/web", gpu=4, on=["n0"], grace=7200, owner="")).run(20)
    world.add(job("a/owner", gpu=4)).run(1)
    if fail_over:
        world.fail_over()
    assert world.add(job("a/extra", gpu=3)).run(1).running("extra") == ["small"]


def test_the_rest_of_a_min_is_used_beside_a_nominee():
    world = reclaiming(job("a/owner", gpu=3), node("small", gpu=1))
    assert world.add(job("a/extra")).run(0).running("extra")


def test_a_nominee_that_borrows_stops_no_borrowing():
    world = World(node("n0"), node("small", gpu=1), quota("a", 2), quota("idle", 16))
    world.add(job("low", gpu=4, grace=30)).run(20).add(job("a/big", gpu=4, priority=9)).run(1)
    assert world.add(job("a/extra")).run(0).running("extra") == ["small"]


@pytest.mark.parametrize("owner", [job("a/owner", gpu=3), gang("a/owner", 3)], ids=["pod", "gang"])
def test_a_nominees_room_counts_once_in_the_order(owner):
    others = job("a/next", zone="none"), job("idle/large", gpu=17, priority=9)
    world = reclaiming(owner).add(*others).run(1)
    engine, units = world.leader.engine, world.leader.queue.units.by_key.values()
    line = engine.in_queue_order((each.unit, each.pods.values()) for each in units)
    assert [unit.namespace for unit in line] == ["a", "a", "idle"]
