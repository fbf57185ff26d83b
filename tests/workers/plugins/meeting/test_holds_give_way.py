"""Room that is held for one unit must not keep out another that has a better claim."""

import pytest

from tests.world.objects import NEVER, gang, job, node, nodes, queue, quota, teams
from tests.world.world import World


def test_a_guaranteed_pod_takes_the_room_that_a_borrower_keeps():
    world = World(*nodes(2), quota("a", 4), quota("b", 0), quota("idle", 8))
    world.add(job("long", on=("n0",)), gang("b/big", 2, gpu=4)).run(320)
    assert "Room is kept" in world.refusals["big-0"][1]
    assert world.add(job("a/owner", gpu=4)).run(0).running("owner") == ["n1"]


def test_kept_room_uses_up_no_quota_against_its_own_teams_urgent_pod():
    world = World(*nodes(2), quota("a", 8, 8), job("long", on=("n0",)))
    world.add(gang("a/big", 2, gpu=4)).run(320)
    assert "Room is kept" in world.refusals["big-0"][1]
    assert world.add(job("a/urgent", priority=1000)).run(0).running("urgent")


def test_a_guaranteed_pod_takes_the_room_for_which_a_borrower_has_preempted():
    world = World(node("n0", gpu=8), quota("a", 4), quota("b", 0), quota("idle", 16))
    world.add(job("b/slow", grace=86400, on=("n0",))).run(1)
    assert world.add(job("b/big", gpu=8, priority=1)).run(5).evicted == ["slow-0"]
    assert world.add(job("a/owner", gpu=4)).run(0).running("owner") == ["n0"]


def test_a_borrower_does_not_take_back_by_priority_the_room_that_a_guaranteed_pod_took():
    world = World(node("n0"), quota("a", 4), quota("b", 0), quota("idle", 16))
    world.add(job("low", gpu=4, grace=30)).run(1).add(job("b/big", gpu=4, priority=9)).run(1)
    assert world.add(job("a/owner", gpu=4, priority=1)).run().running("owner") == ["n0"]


def test_reclaimed_room_goes_to_the_same_teams_urgent_pod():
    world = World(node("n0", gpu=8), quota("a", 8, 8), quota("b", 0), quota("idle", 16))
    world.add(job("b/slow", grace=3600, on=("n0",))).run(1)
    assert world.add(job("a/batch", gpu=8)).run(5).evicted == ["slow-0"]
    assert world.add(job("a/urgent", priority=1000)).run(0).running("urgent") == ["n0"]


def test_a_gang_that_begins_to_keep_room_leaves_a_preemptor_what_it_has_made():
    world = World(node("n0"), job("low", gpu=2, grace=60), job("old", gpu=2, priority=5)).run(1)
    world.add(gang("big", 2, priority=5, preempts=False)).run(290)
    world.add(job("urgent", gpu=2, priority=5)).run(30)
    assert "Room is kept" in world.refusals["big-0"][1]
    assert (world.run(60).evicted, world.running("urgent")) == (["low-0"], ["n0"])


def test_kept_room_takes_none_of_the_limit_that_a_preemptor_has_freed():
    world = World(*nodes(3), *teams(queue("a", 8), queue("b"), queue("owner", guarantee=4)))
    world.add(job("a/low", gpu=4, grace=60), job("b/old", gpu=4)).run(1)
    world.add(job("b/big", gpu=4)).run(290).add(job("a/urgent", gpu=4, priority=5)).run(30)
    assert "Room is kept" in world.refusals["big-0"][1]
    assert (world.run(30).evicted, len(world.running("urgent"))) == (["low-0"], 1)


def test_room_is_kept_from_higher_priorities_only_after_a_reclaim():
    world = World(node("n0", gpu=8), quota("a", 16), job("a/slow", grace=86400, on=("n0",))).run(1)
    assert world.add(job("a/batch", gpu=8, priority=1)).run(5).evicted == ["slow-0"]
    assert world.add(job("ops/vital", priority=10**9)).run(0).running("vital") == ["n0"]


@pytest.mark.parametrize("grace", [NEVER, 10**6], ids=["stuck", "a long grace period"])
def test_no_reclaim_counts_on_a_pod_that_may_never_stop(grace):
    world = World(*nodes(2), quota("a", 4), quota("b", 0), quota("idle", 8))
    world.add(job("b/stuck", gpu=4, grace=grace, on=("n0",)), job("b/young", gpu=4, on=("n1",)))
    world.run(1).delete_pod("stuck-0", replace=False)
    world.run(400).add(job("a/owner", gpu=4)).run()
    assert (world.evicted, world.running("owner")) == (["young-0"], ["n1"])


def test_no_gang_counts_on_a_pod_that_is_stuck():
    world = World(*nodes(5), job("stuck", gpu=4, grace=NEVER, on=("n0",))).run(1)
    world.add(job("low", 4, gpu=4)).run(1).delete_pod("stuck-0", replace=False)
    world.run(400).add(gang("train", 4, gpu=4, priority=9)).run()
    assert world.running("train") == ["n1", "n2", "n3", "n4"]
