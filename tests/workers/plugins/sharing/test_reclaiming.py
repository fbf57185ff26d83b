"""Whom a queue's share protects, who may take room back, and the limits that no pod passes."""

import pytest

from tests.world.objects import (
    CRITICAL,
    PREEMPTABLE,
    amounts,
    gang,
    job,
    node,
    nodes,
    queue,
    teams,
    thing,
)
from tests.world.world import World

A_AND_B = teams(queue("a", 8), queue("b", 8))


def one_by_one(world, *jobs):
    for each in jobs:
        world.add(each).run(1)
    return world


@pytest.mark.parametrize(
    ("changed", "borrowers"),
    [
        ({}, ["j1-0", "j4-0"]),
        ({"priority": 1}, ["j0-0", "j2-0", "j4-0"]),
        ({"notes": {PREEMPTABLE: "false"}}, ["j0-0", "j2-0", "j4-0"]),
    ],
    ids=["the oldest", "a higher priority first", "not preemptable first"],
)
def test_a_share_protects_the_units_that_fit_it_in_turn(changed, borrowers):
    world = World(node("n0", gpu=19), *teams(queue("a", 10), queue("b", 9)))
    sizes = enumerate((4, 8, 4, 2, 1))
    one_by_one(world, *(job(f"a/j{i}", gpu=n, **(changed if n == 8 else {})) for i, n in sizes))
    assert sorted(world.add(job("b/b", gpu=9)).run(700).evicted) == borrowers


def test_a_borrower_is_reclaimed_once_it_has_run_ten_minutes():
    world = World(*nodes(2, gpu=8), *A_AND_B)
    one_by_one(world, job("a/a1", gpu=8), job("a/a2", gpu=8, priority=0))
    assert world.add(job("b/b1", gpu=8)).run(598).evicted == []
    assert world.run(1).evicted == ["a2-0"]
    world.run(3600)
    assert (world.evicted, len(world.running("b1")), world.running("a2")) == (["a2-0"], 1, [])


def test_a_gang_beyond_its_share_evicts_nothing():
    world = World(*nodes(2, gpu=8), *A_AND_B, job("a/a", 2, gpu=8)).run(1)
    assert world.add(gang("b/b", 2, gpu=8, priority=9)).run(3600).evicted == []


def test_freed_room_is_kept_from_a_replacement_of_any_priority():
    world = World(*nodes(2, gpu=8), *A_AND_B, job("a/a", 4, gpu=4, priority=999, grace=30))
    world.run(600).add(job("b/b", gpu=8)).run(3600)
    assert (len(world.running("a")), len(world.running("b"))) == (2, 1)


@pytest.mark.parametrize("priority", [0, 9])
def test_as_little_is_reclaimed_as_will_do_whatever_its_priority(priority):
    queues = teams(queue("a", 0), queue("b", 0), queue("c", 99, priority=1))
    world = World(*nodes(2), *queues, job("a/large", gpu=4), job("b/small", 4, priority=priority))
    world.run(600).add(job("c/unplaceable", gpu=7, zone="none"), job("c/c")).run()
    assert [name.partition("-")[0] for name in world.evicted] == ["small"]


def test_there_is_no_loop_by_priority():
    world = World(node("n0", gpu=8, cpu=1), *teams(queue("a", 4), queue("b", 4)))
    one_by_one(world, job("b/b-big", gpu=8, priority=9), job("a/a-small", gpu=4))
    world.add(job("a/a-big", gpu=8, priority=9), job("b/b-small", gpu=4)).run(7200)
    assert (world.evicted, world.running("a-small")) == (["b-big-0"], ["n0"])


@pytest.mark.parametrize(
    ("deserved", "wanted", "victims"),
    [
        (amounts(4, 4), {"cpu": 1, "gpu": 6}, []),
        (amounts(4, 4), {"cpu": 6, "gpu": 4}, []),
        (amounts(gpu=4), {"cpu": 6, "gpu": 4}, ["b-0"]),
    ],
    ids=["over in GPUs", "over in cpu", "cpu is not governed"],
)
def test_there_is_no_loop_by_resource(deserved, wanted, victims):
    world = World(node("n0", gpu=8, cpu=8), *teams(queue("a", deserved), queue("b", deserved)))
    one_by_one(world, job("b/b", cpu=6, gpu=6), job("a/a", **wanted))
    assert world.run(7200).evicted == victims


def test_a_pod_that_asks_for_nothing_governed_neither_reclaims_nor_is_reclaimed():
    world = World(*nodes(2, cpu=4), *teams(queue("a", 0), queue("b", 8)))
    world.add(job("a/web", gpu=0, cpu=4, on=("n0",)), job("a/train", gpu=4, cpu=4, on=("n1",)))
    assert world.add(job("b/etl", gpu=0, cpu=4)).run(700).evicted == []
    assert world.add(job("b/b", 2, gpu=4)).run(700).evicted == ["train-0"]


def test_what_a_queue_that_is_not_reclaimable_has_borrowed_stays():
    world = World(node("n0"), *teams(queue("a", 0, reclaimable=False), queue("b", 4)))
    assert one_by_one(world, job("a/a", gpu=4), job("b/b", gpu=4)).run(700).evicted == []


@pytest.mark.parametrize(("claimant", "victims"), [("speech", ["v-1"]), ("ads", [])])
def test_a_department_within_its_share_loses_nothing_to_another(claimant, victims):
    research = [queue("vision", 4, parent="research"), queue("speech", 4, parent="research")]
    others = [queue("ads", 4), queue("greedy", 0, reclaimable=False)]
    world = World(*nodes(3), queue("research", 8), *teams(*research, *others))
    world.add(job("vision/v", 2, gpu=4), job("greedy/g", gpu=4)).run(600)
    world.add(job("speech/unplaceable", gpu=4, zone="none"), job(f"{claimant}/new", gpu=4))
    assert world.run().evicted == victims


@pytest.mark.parametrize(
    ("urgent", "evicts"),
    [
        (job("b/urgent", gpu=4, priority=9), False),
        (job("urgent", gpu=4, priority=9), False),
        (job("a/urgent", gpu=4, priority=9), True),
        (job("b/urgent", gpu=4, priority=CRITICAL), True),
    ],
    ids=["another queue", "no queue", "its own queue", "system-critical"],
)
def test_whose_priority_counts_against_a_protected_pod(urgent, evicts):
    world = World(node("n0"), *teams(queue("a", 4), queue("b", 0)), job("a/a", gpu=4)).run(600)
    assert bool(world.add(urgent).run().evicted) == evicts


def test_a_queue_that_loses_its_place_in_the_tree_protects_nothing_from_an_outsider():
    world = World(node("n0"), *A_AND_B, job("a/a", gpu=4)).run()
    assert world.add(job("urgent", gpu=4, priority=9)).run().evicted == []
    assert world.add(queue("a", 8, parent="a")).run().evicted == ["a-0"]


def test_a_pod_outside_the_tree_is_never_reclaimed():
    world = World(node("n0"), *A_AND_B, job("web", gpu=4)).run(1)
    assert world.add(job("a/a", gpu=4)).run(700).evicted == []


# Borrowers that are spread over nodes


def spread(count, *early, share, wait=0, **old):
    """Queue a has an old and a new pod of 4 GPUs on each node. b and c deserve the rest."""
    rest = 8 * count - share
    world = World(*nodes(count, gpu=8), *teams(queue("a", share), queue("b", rest), queue("c", 0)))
    one_by_one(world, *(job(f"a/old{i}", gpu=4, on=(f"n{i}",), **old) for i in range(count)))
    world.add(*early).run(wait)
    return one_by_one(world, *(job(f"a/new{i}", gpu=4, on=(f"n{i}",)) for i in range(count)))


def used_by_a(world, count):
    return sum(4 * len(world.running(f"{age}{i}")) for age in ("old", "new") for i in range(count))


def test_a_protected_pod_goes_in_the_place_of_a_borrower_like_it_and_there_it_ends():
    world = spread(2, share=8).add(job("b/owner", gpu=8)).run(7200)
    [node_name] = world.running("owner")
    assert sorted(world.evicted) == [f"new{node_name[1]}-0", f"old{node_name[1]}-0"]
    assert used_by_a(world, 2) == 8


@pytest.mark.parametrize(("new", "left"), [((3, 1, 2, 2), 8), ((3, 0, 2, 1), 14)])
def test_a_protected_pod_goes_for_smaller_borrowers_that_add_up_to_as_much(new, left):
    world = World(*nodes(2, gpu=8), *A_AND_B)
    places = zip((4, 4, *new), ("n0", "n1", "n0", "n0", "n1", "n1"), strict=True)
    sizes = {f"j{i}": (gpu, on) for i, (gpu, on) in enumerate(places) if gpu}
    one_by_one(world, *(job(f"a/{name}", gpu=gpu, on=(on,)) for name, (gpu, on) in sizes.items()))
    world.add(job("b/owner", gpu=8)).run(7200)
    assert sum(gpu for name, (gpu, _) in sizes.items() if world.running(name)) == left
    assert bool(world.running("owner")) == (left == 8)


def test_a_protected_pod_does_not_go_for_a_borrower_that_is_too_young():
    world = spread(2, job("b/owner", gpu=8), share=8, wait=3600)
    assert world.run(598).evicted == []
    assert len(world.run(1).evicted) == 2


@pytest.mark.parametrize(("deserved", "wait"), [(8, 600), (4, 3600)], ids=["deserved", "surplus"])
def test_a_unit_waits_before_protected_pods_go_for_it(deserved, wait):
    world = spread(2, share=8).add(queue("b", deserved, weight=100)).run(700)
    assert world.add(job("b/owner", gpu=8)).run(wait - 1).evicted == []
    engine = world.leader.engine
    said = engine.explain(engine.records("Pod")["b/owner-0"]).details
    assert "In 1 s, protected pods may also go in the place of borrowers." in said
    assert len(world.run(2).evicted) == 2


@pytest.mark.parametrize("old", [{"priority": 1}, {"notes": {PREEMPTABLE: "false"}}])
def test_a_protected_pod_does_not_go_for_a_lesser_borrower(old):
    assert spread(2, share=8, **old).add(job("b/owner", gpu=8)).run(3600).evicted == []


def test_borrowers_go_first_though_a_protected_pod_would_lose_less():
    world = World(*nodes(3, cpu=8), *teams(queue("a", 2), queue("b", 10)))
    world.add(job("web", gpu=2, on=("n0",)), job("db", gpu=2, cpu=7, on=("n2",)))
    sizes = {"old": (2, "n0"), "large": (4, "n1"), "new": (2, "n2")}
    one_by_one(world, *(job(f"a/{name}", gpu=n, on=(on,)) for name, (n, on) in sizes.items()))
    world.add(job("b/unplaceable", gpu=4, zone="none")).run(600)
    assert world.add(job("b/b", gpu=2, cpu=4)).run().evicted == ["large-0"]


@pytest.mark.parametrize(
    ("owners", "left"),
    [
        ([job("b/one", gpu=8, grace=30), job("b/two", gpu=8, grace=30)], 16),
        ([gang("b/both", 2, gpu=8)], 24),
    ],
    ids=["two pods", "a gang"],
)
def test_reclaimers_together_take_no_more_than_is_borrowed(owners, left):
    """b's share has room for both, since it counts a node that no pod can use."""
    world = spread(3, share=12).add(node("small", gpu=4, cpu=0), queue("b", 16)).run(600)
    assert used_by_a(world.add(*owners).run(3600), 3) == left
    assert len(world.evicted) == (24 - left) // 4


def test_a_gang_takes_protected_pods_on_several_nodes():
    world = spread(4, share=16).add(gang("b/owner", 2, gpu=8)).run(7200)
    assert (len(world.evicted), len(world.running("owner")), used_by_a(world, 4)) == (4, 2, 16)


# Limits


def test_priority_makes_room_under_a_capability_though_nodes_are_idle():
    world = World(*nodes(3), *teams(queue("a", 4, capability=4)), job("a/batch", 2, gpu=4)).run()
    assert world.refusals["batch-1"][0] == "QuotaExceeded"
    world.add(job("a/urgent", gpu=4, priority=9)).run()
    assert (world.evicted, len(world.running("urgent"))) == (["batch-0"], 1)


@pytest.mark.parametrize("deserved", [None, 4, amounts(8, 4)], ids=["none", "GPUs", "cpu too"])
@pytest.mark.parametrize(
    "urgent",
    [gang("a/urgent", 2, gpu=2, priority=9), job("a/urgent", gpu=4, cpu=2, priority=9)],
    ids=["gang", "pod"],
)
@pytest.mark.parametrize("used", [2, 4])
def test_a_unit_gets_under_a_capability_though_it_is_larger_than_its_victim(deserved, urgent, used):
    world = World(*nodes(3), *teams(queue("a", deserved, capability=4)), job("a/batch", gpu=used))
    world.run().add(urgent).run(600)
    assert (world.evicted, len(world.running("urgent"))) == (["batch-0"], urgent.roles[0].count)


@pytest.mark.parametrize("edited", ["group", "class"])
def test_a_waiting_gang_gets_under_a_capability_once_its_priority_is_raised(edited):
    world = World(*nodes(3), *teams(queue("a", 4, capability=4)), job("a/batch", gpu=2))
    world.add(thing("PriorityClass", "high", value=9), thing("PriorityClass", "own", value=0))
    urgent = gang("a/urgent", 2, gpu=2, volcano=True, group_class="own")
    assert world.run().add(urgent).run().evicted == []
    if edited == "group":
        urgent.group_class = "high"
        world.add(urgent.group())
    else:
        world.add(thing("PriorityClass", "own", value=9))
    assert (world.run().evicted, len(world.running("urgent"))) == (["batch-0"], 2)


def test_a_team_reclaims_under_its_departments_capability_though_nodes_are_idle():
    leaves = teams(queue("a", 4, parent="x"), queue("b", 4, parent="x"))
    world = World(*nodes(4), queue("x", capability=8), *leaves, job("a/a", 2, gpu=4)).run(1)
    world.add(job("b/b", gpu=4)).run(700)
    assert (world.evicted, len(world.running("b"))) == (["a-1"], 1)


GUARANTEED = teams(queue("owner", guarantee=4), queue("a", 4), queue("b", 4))


def test_an_idle_guarantee_is_not_lent_even_to_several_siblings_together():
    world = World(*nodes(4), *GUARANTEED, job("a/a", 2, gpu=4), job("b/b", 2, gpu=4)).run(700)
    assert len(world.running("a") + world.running("b")) == 3
    world.add(job("owner/owner", gpu=4)).run(0)
    assert (world.evicted, len(world.running("owner"))) == ([], 1)


def test_pods_on_a_lost_node_keep_nobody_from_the_room_beside_a_guarantee():
    world = World(*nodes(3), *GUARANTEED, job("a/a", gpu=4, on=("n0",))).run()
    world.kill_node("n0")
    assert len(world.add(job("b/b", 2, gpu=4)).run().running("b")) == 1


@pytest.mark.parametrize(("count", "victims"), [(1, ["web-0"]), (2, [])])
def test_a_pod_outside_the_tree_is_preempted_unless_it_would_come_back_on_a_guarantee(
    count, victims
):
    queues = teams(queue("a", 4), queue("owner", guarantee=4 * (count - 1)))
    world = World(*nodes(count), *queues, job("web", gpu=4)).run()
    assert world.add(job("a/urgent", gpu=4, priority=9)).run().evicted == victims


def test_a_guarantee_serves_an_urgent_pod_though_outsiders_have_taken_another():
    world = World(*nodes(2), *teams(queue("a", guarantee=2), queue("owner", guarantee=4)))
    world.add(job("a/low", gpu=2), job("web", 3, gpu=2, priority=99)).run()
    world.add(job("a/urgent", gpu=2, priority=9)).run()
    assert (world.evicted, len(world.running("urgent"))) == (["low-0"], 1)


def test_a_pod_over_its_capability_is_told_so_though_a_guarantee_leaves_it_even_less():
    queues = teams(queue("owner", guarantee=4), queue("a", capability=2))
    world = World(node("n0"), *queues, job("a/a", gpu=4)).run()
    assert world.refusals["a-0"][0] == "QuotaExceeded"
