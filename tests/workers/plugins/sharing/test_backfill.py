"""Room that is kept for a large unit, and the pods that may use it meanwhile."""

import pytest

from tests.world.objects import gang, job, node, nodes, queue, team, teams
from tests.world.world import World

STARTS_BY = "It starts by 2026-01-01T01:00:00Z."


def timed(name, limit, **fields):
    return job(name, **{"gpu": 4, "limit": limit, "runs": limit, "grace": 0} | fields)


def holding(*things):
    """n0 is full until 3,600 s, and n1 is half full until 1,800 s. A gang keeps both from 300 s."""
    running = [timed("long", 3600, gpu=8, on=("n0",)), timed("short", 1800, on=("n1",))]
    return World(*nodes(2, gpu=8), *things, *running, gang("big", 2, gpu=8)).run(300)


@pytest.mark.parametrize(
    ("pod", "starts"),
    [
        (timed("new", 3000), True),
        (timed("new", 3300, enforced=True), True),
        (timed("new", 3300, grace=1), False),
        (timed("new", 3400), False),
        (job("new", gpu=4), False),
        (gang("new", 2, gpu=2, limit=3000, runs=3000), True),
    ],
    ids=["in time", "just in time", "not with its grace", "too long", "no limit", "gang"],
)
def test_kept_room_goes_only_to_a_unit_that_ends_before_it_is_needed(pod, starts):
    world = holding()
    assert STARTS_BY in world.refusals["big-0"][1]
    assert bool(world.add(pod).run(1).running("new")) == starts
    assert world.run(3298).running("big") == []
    assert (world.run(1).running("big"), world.evicted) == (["n0", "n1"], [])


def test_room_that_comes_free_later_is_backfilled_too():
    world = holding().add(timed("new", 1000, gpu=8)).run(1499)
    assert (world.running("new"), world.run(1).running("new")) == ([], ["n1"])


def test_kept_room_is_backfilled_beside_an_idle_guarantee():
    things = [
        *nodes(1, "spare", gpu=2),
        queue("owner", guarantee=2),
        queue("a"),
        team("default", "a"),
    ]
    world = holding(*things)
    assert STARTS_BY in world.refusals["big-0"][1]
    assert world.add(timed("new", 3000)).run(1).running("new") == ["n1"]
    assert world.run(3299).running("big") == ["n0", "n1"]


def test_a_promise_waits_for_the_pods_that_keep_a_unit_out_of_a_guarantee():
    world = World(*nodes(2), *teams(queue("owner", guarantee=4), queue("a")))
    world.add(timed("a/long", 3600, gpu=1, on=("n0",)), timed("a/short", 1800, gpu=1, on=("n1",)))
    world.add(job("a/big", gpu=4)).run(300)
    assert STARTS_BY in world.refusals["big-0"][1]
    assert world.run(3300).running("big")


def test_nothing_is_promised_of_room_that_will_be_another_queues_guarantee():
    world = World(*nodes(1), *teams(queue("owner", guarantee=4), queue("a")))
    world.add(timed("owner/old", 3600)).run(1).add(job("a/big", gpu=4)).run(400)
    assert "Room is kept" not in world.refusals["big-0"][1]


def test_no_pod_is_backfilled_on_the_capability_that_the_holder_needs():
    world = World(*nodes(2), *teams(queue("a", 8, capability=8)), timed("old", 3600, on=("n0",)))
    world.add(gang("a/big", 2, gpu=4)).run(300).add(timed("a/new", 1000)).run(10)
    assert (world.running("new"), STARTS_BY in world.refusals["big-0"][1]) == ([], True)


@pytest.mark.parametrize(("deserved", "borrows"), [(2, True), (8, False)])
def test_a_holder_is_told_if_another_queues_share_comes_before_its_start(deserved, borrows):
    queues = teams(queue("a", deserved), queue("b", 8 - deserved, reclaimable=False))
    world = World(*nodes(1, gpu=8), *queues, timed("b/old", 3600)).run(0)
    world.add(job("a/big", gpu=8)).run(300)
    said = world.refusals["big-0"][1]
    assert (STARTS_BY in said, "may still go first" in said) == (True, borrows)
    assert bool(world.add(job("b/small")).run(1).running("small")) == borrows


def test_without_a_known_end_there_is_no_promise_and_no_backfill():
    world = World(*nodes(2), job("old", on=("n0",)), gang("big", 2, gpu=4)).run(300)
    assert world.refusals["big-0"][1].endswith("as it frees.")
    assert world.add(timed("new", 1)).run(0).running("new") == []


def test_no_start_is_promised_for_after_the_end_of_the_turn():
    world = holding().add(timed("urgent", 9000, priority=1)).run(1)
    assert world.running("urgent") and world.refusals["big-0"][1].endswith("as it frees.")


def test_a_unit_that_keeps_room_reclaims_elsewhere_as_soon_as_it_may():
    world = World(*nodes(2), *teams(queue("a", 4), queue("b", 0)), job("old", on=("n0",)))
    world.add(job("b/b", gpu=4, owner="ReplicaSet", on=("n1",)))
    world.add(job("a/a", gpu=4)).run(599)
    assert "Room is kept" in world.refusals["a-0"][1]
    assert world.run(1).evicted == ["b-0"]


def test_the_nodes_that_free_soonest_are_kept():
    running = [timed(f"j{i}", limit, on=(f"n{i}",)) for i, limit in enumerate((9000, 3600, 1000))]
    world = World(*nodes(3), *running, gang("big", 2, gpu=4)).run(300)
    assert STARTS_BY in world.refusals["big-0"][1]


def test_a_pod_that_outlives_its_annotation_is_evicted_once_it_alone_is_in_the_way():
    world = holding().add(timed("liar", 1000, runs=9000)).run(3299)
    assert (world.running("liar"), world.evicted) == (["n1"], [])
    assert (world.run(2).evicted, world.running("big")) == (["liar-0"], ["n0", "n1"])


@pytest.mark.parametrize(("namespace", "keeps"), [("a", True), ("free", False)])
def test_a_lone_pod_keeps_room_only_in_a_queue(namespace, keeps):
    world = World(*nodes(1), *teams(queue("a", 4)), timed("old", 3600, gpu=1)).run(0)
    world.add(job(f"{namespace}/big", gpu=4)).run(300).add(job("small")).run()
    assert (STARTS_BY in world.refusals["big-0"][1], not world.running("small")) == (keeps, keeps)


def test_a_new_leader_keeps_the_room_from_a_pod_that_is_ahead_in_the_queue():
    world = World(*nodes(1, gpu=8), *teams(queue("a", 8)), timed("a/old", 3600)).run(0)
    world.add(job("a/big", gpu=8)).run(300).add(job("z-late"), job("a/late")).run(1)
    world.fail_over()
    assert STARTS_BY in world.run(1).refusals["big-0"][1]
    assert world.run(3298).running("big") == ["n0"]


@pytest.mark.parametrize("fails_over", [False, True])
@pytest.mark.parametrize(("zone", "promise_holds"), [("z1", True), ("z0", False)])
def test_a_higher_priority_keeps_room_too_and_ends_a_promise_only_for_the_same_room(
    zone, promise_holds, fails_over
):
    world = World(node("n0", gpu=8), node("n1", gpu=8, zone="z1"), *teams(queue("a", 16)))
    world.add(
        timed("a/old", 3600, on=("n0",), priority=9), job("a/stays", gpu=4, on=("n1",), priority=5)
    )
    world.add(job("a/big", gpu=8, zone="z0")).run(300)
    world.add(job("a/urgent", gpu=8, zone=zone, priority=5)).run(301)
    if fails_over:
        world.fail_over()
    assert (STARTS_BY in world.run(1).refusals["big-0"][1]) == promise_holds
    assert "Room is kept" in world.refusals["urgent-0"][1]
    if promise_holds:
        assert not world.add(job("a/small")).run(1).running("small")
        assert world.run(3000).running("big") == ["n0"]


def test_a_higher_priority_has_turn_after_turn_beside_a_promise():
    world = World(node("n0", gpu=8), node("n1", gpu=8, zone="z1"), *teams(queue("a", 32)))
    world.add(timed("a/old", 9000, on=("n0",), priority=9), job("a/stays", on=("n1",), priority=5))
    world.add(job("a/big", gpu=8, zone="z0")).run(300)
    world.add(job("a/urgent", gpu=8, zone="z1", priority=5))
    kept = ["Room is kept" in world.run(s).refusals["urgent-0"][1] for s in (299, 2, 900, 600)]
    assert kept == [False, True, False, True]


def test_a_new_leader_evicts_a_pod_that_was_let_in_and_outlives_its_annotation():
    world = holding().add(timed("liar", 1000, runs=9000)).run(10)
    world.fail_over()
    assert (world.run(3291).evicted, world.running("big")) == (["liar-0"], ["n0", "n1"])


def test_a_new_leader_does_not_prolong_a_turn():
    world = World(*nodes(2), job("old", on=("n0",)), gang("big", 2, gpu=4)).run(1100)
    world.fail_over()
    assert "Room is kept" in world.run(99).refusals["big-0"][1]
    assert "Room is kept" not in world.run(2).refusals["big-0"][1]


def test_a_guaranteed_pod_passes_a_borrowers_kept_room():
    world = World(*nodes(2), *teams(queue("owner", guarantee=2), queue("a")))
    world.add(job("a/old", 2, on=("n0", "n1")), gang("a/big", 2, gpu=3)).run(0)
    world.add(job("a/bigger", gpu=4)).run(400).add(job("owner/owner", gpu=2)).run(0)
    assert any("room is kept" in line for line in world.story) and world.running("owner")
