"""Waiting costs no attempts, and a long plan gets to its end. `berth bench` has the times."""

import pytest

from tests.world.objects import gang, job, node, nodes, quota
from tests.world.world import World


def tried_again(world):
    """The jobs that are refused anew in the next minute."""
    world.refusals.clear()
    return {name.partition("-")[0] for name in world.run().refusals}


def test_one_free_gpu_wakes_no_gang_that_needs_eight():
    world = World(*nodes(2), job("small", 8)).run()
    world.add(*(gang(f"g{i}", 8) for i in range(10))).run()
    world.finish("small-0")
    assert tried_again(world) == set()


def test_as_many_gangs_are_woken_as_the_room_could_serve():
    world = World(*nodes(2), job("small", 8)).run()
    world.add(*(gang(f"g{i}", 8) for i in range(10))).run()
    world.finish(*(f"small-{i}" for i in range(8)))
    assert (tried_again(world), len(world.running("g0"))) == (set(), 8)


def teams_at_their_max():
    world = World(node("n0", gpu=16))
    for team in "abcde":
        world.add(quota(team, 1, 1), job(f"{team}/{team}", 3))
    return world.run()


def test_an_unrelated_pod_wakes_none_that_waits_for_a_quota():
    world = teams_at_their_max().add(job("other"))
    assert (tried_again(world), world.running("other")) == (set(), ["n0"])


def test_editing_a_quota_wakes_no_other_teams_pods():
    world = teams_at_their_max().add(quota("a", 2, 2))
    assert tried_again(world) <= {"a"}
    assert len(world.running("a")) == 2


@pytest.mark.parametrize(
    ("quotas", "priority"),
    [([], 9), ([quota("a", 64), quota("b", 0)], 0)],
    ids=["by priority", "by reclaim"],
)
def test_a_gang_whose_plan_takes_many_cycles_evicts_and_starts(quotas, priority):
    world = World(*nodes(16), *quotas, job("b/old", 16, gpu=4, owner=""), pauses=lambda: True)
    world.run().add(gang("a/train", 12, gpu=4, priority=priority)).run()
    assert (len(world.running("train")), len(world.evicted)) == (12, 12)


def test_a_search_that_pauses_at_every_step_ends_though_no_plan_exists():
    world = World(*nodes(3), job("old", 3, gpu=4), pauses=lambda: True).run()
    world.add(gang("train", 4, apart=True, priority=9)).run()
    assert (world.evicted, world.refusals["train-0"][0]) == ([], "Unschedulable")
