"""Gangs that fit start, recover as a pod would, and keep room only while that can help them.

Nodes have 4 GPUs unless it says so.
"""

import pytest

from tests.reference.objects import ZONE
from tests.support.devices import device_class, offer
from tests.workers.engine.scene import Scene
from tests.world.objects import (
    GPU,
    NEVER,
    RACK,
    Role,
    amounts,
    cards,
    disk,
    gang,
    job,
    mixed,
    node,
    nodes,
    queue,
    quota,
    teams,
)
from tests.world.world import World

# Gangs that fit


@pytest.mark.parametrize("head_gpus", [0, 4], ids=["small head", "large head"])
def test_workers_find_their_head_and_the_head_leaves_them_room(head_gpus):
    world = World(node("tempting", gpu=4, cpu=64, zone="z1"), *nodes(3))
    roles = Role("w", 2, gpu=4, near="h"), Role("h", gpu=head_gpus)
    running = world.add(mixed("ray", *roles, minimum=3)).run().running("ray")
    assert (len(running), "tempting" in running) == (3, False)


def test_a_gang_with_affinity_to_itself_takes_the_zone_that_is_large_enough():
    world = World(node("tempting", gpu=8, cpu=64, zone="z1"), *nodes(3))
    world.add(gang("train", 3, gpu=4, near="all")).run()
    assert world.running("train") == ["n0", "n1", "n2"]


@pytest.mark.parametrize("free", [0, 20, 39])
def test_the_one_free_rack_of_forty_is_found(free):
    """Every rack has the GPUs. Only one has the devices."""
    racks = [node(f"n{i:02}", rack=f"r{i:02}") for i in range(40)]
    world = World(*racks, *(cards(f"n{i:02}", 2 if i == free else 1) for i in range(40)))
    world.add(gang("train", 2, cards=1, required=RACK)).run()
    assert world.running("train") == [f"n{free:02}"] * 2


def test_min_resources_count_the_gpus_that_devices_serve():
    train = gang("train", 2, min_resources=amounts(gpu=2))
    served = offer("n0", "a", "b"), device_class(extendedResourceName=GPU)
    host = node("n0")
    del host["status"]["allocatable"][GPU], host["status"]["capacity"][GPU]
    pods = [train.pod(train.roles[0], name, run=1) for name in ("first", "second")]
    plugin = node("plugin", gpu=1, unschedulable=True)
    assert Scene(host, plugin, *served, train.group()).nodes(*pods) == ["n0", "n0"]


@pytest.mark.parametrize("told_apart", ["volcano", "owner_per_role"])
@pytest.mark.parametrize(("tied", "running"), [(False, 4), (True, 0)])
def test_two_pod_sets_get_a_rack_each_unless_they_are_tied(told_apart, tied, running):
    world = World(*(node(f"n{i}", rack=f"r{i // 2}") for i in range(4)))
    roles = (Role(name, 2, gpu=4, required=RACK) for name in ("prefill", "decode"))
    world.add(mixed("serve", *roles, minimum=4, tied=tied, **{told_apart: True})).run()
    assert len(world.running("serve")) == running


def test_an_elastic_gang_starts_its_members_of_highest_priority():
    roles = Role("worker", 4, gpu=2), Role("driver", gpu=1, priority=100)
    world = World(node("n0"), mixed("spark", *roles, minimum=2)).run()
    assert (world.running("spark", "driver"), world.running("spark", "worker")) == (["n0"], ["n0"])


def test_members_of_different_sizes_find_the_packing_that_exists():
    roles = Role("large", gpu=3), Role("small", 2, gpu=2)
    world = World(node("n0", cpu=64), node("n1", gpu=3), mixed("train", *roles, minimum=3)).run()
    assert world.running("train") == ["n0", "n0", "n1"]


# Counting


def test_a_second_run_is_a_whole_gang_again():
    nightly = gang("nightly", 4)
    world = World(node("n0"), nightly).run()
    world.finish(*(f"nightly-{i}" for i in range(4)))
    world.add(job("other")).run().add(nightly).run()
    assert world.running("nightly") == []
    world.finish("other-0")
    assert len(world.run(0).running("nightly")) == 4


def test_a_member_that_succeeded_counts_for_its_own_run():
    world = World(node("n0"), gang("train", 3)).run()
    world.finish("train-0")
    world.delete_pod("train-1")
    assert len(world.run().running("train")) == 2


# Recoveries


def test_a_gang_plans_again_when_its_victim_is_stuck_on_a_dead_node():
    world = World(*nodes(3), job("low", 2, gpu=4, on=["n0", "n1"], grace=30))
    world.add(job("mid", gpu=4, priority=5, on=["n2"]), gang("train", 2, gpu=4, priority=9)).run(1)
    world.kill_node("n0")
    assert world.run().running("train") == ["n1", "n2"]


def test_a_gang_takes_room_that_appears_while_its_victim_will_not_stop():
    world = World(node("n0"), job("stuck", gpu=4, grace=NEVER)).run()
    world.add(gang("train", 2, gpu=2, priority=9)).run().add(node("n1")).run(0)
    assert (world.running("train"), world.evicted) == (["n1", "n1"], ["stuck-0"])


def test_a_gang_joins_the_freed_part_of_its_room_with_free_room_elsewhere():
    world = World(node("n0"), job("stuck", gpu=2, grace=NEVER, owner=""))
    world.add(job("slow", gpu=2, grace=30, owner="")).run()
    world.add(gang("train", 2, gpu=2, priority=9)).run(1).add(node("n1", gpu=2))
    assert world.run().running("train") == ["n0", "n1"]


def test_a_gang_gives_up_a_claim_that_was_allocated_on_a_lost_node():
    world = World(node("n0"), cards("n0", 2), gang("train", 2, cards=1, allocated_on="lost"))
    assert world.run().running("train") == ["n0", "n0"]


@pytest.mark.parametrize("limit", [[quota("a", 4, 4)], teams(queue("a", 4, capability=4))])
@pytest.mark.parametrize("where", ["lost", "small"])
@pytest.mark.parametrize(("make", "count"), [(gang, 2), (job, 1)])
def test_a_unit_that_must_evict_for_its_limit_gives_up_a_useless_claim(make, count, where, limit):
    world = World(node("n0", gpu=8), cards("n0", 2), node("small", gpu=0), cards("small", 2))
    world.add(*limit, job("a/lesser", gpu=4)).run(20)
    world.add(make("a/train", count, gpu=2, cards=1, allocated_on=where, priority=9))
    assert world.run(60).running("train") == ["n0"] * count


def test_a_replacement_returns_to_its_disk_and_its_gangs_zone():
    world = World(*nodes(2), disk("n0"), disk("n1"), node("far", zone="z1"))
    world.add(gang("train", 2, gpu=4, disk=True, required=ZONE)).run()
    world.delete_pod("train-0")
    assert world.run().running("train") == ["n0", "n1"]


# Kept room


def starving(**fields):
    """A gang has waited over five minutes for two nodes, one of which has just been freed."""
    world = World(*nodes(2), job("short", 2, gpu=4, on=["n0", "n1"])).run()
    world.add(gang("train", 2, gpu=4, **fields)).run(310)
    world.finish("short-0")
    return world.run(1).add(job("passer", gpu=4)).run(1)


@pytest.mark.parametrize("least", [{}, amounts(cpu=2, gpu=8)], ids=["plain", "minResources"])
def test_a_gang_that_has_waited_long_keeps_room(least):
    world = starving(min_resources=least)
    assert (world.running("passer"), world.refusals["train-0"][0]) == ([], "Unschedulable")
    assert "nominatedNodeName" not in world.pod("train-0").get("status", {})
    world.finish("short-1")
    assert world.run(0).running("train") == ["n0", "n1"]


def test_kept_room_yields_to_a_higher_priority():
    world = starving().add(job("urgent", gpu=4, priority=9)).run(0)
    assert (world.running("urgent"), world.evicted) == (["n0"], [])


def test_kept_room_is_freed_when_a_member_is_deleted():
    world = starving()
    world.delete_pod("train-1", replace=False)
    assert world.run(0).running("passer") == ["n0"]


def test_kept_room_is_freed_when_nothing_leaves_for_a_whole_turn():
    world = starving()
    assert world.run(800).running("passer") == []
    assert world.run(1100).running("passer") == ["n0"]


@pytest.mark.parametrize(
    "lasting",
    [{"owner": "ReplicaSet"}, {"owner": "StatefulSet"}, {"owner": "DaemonSet"}, {"priority": 9}],
    ids=str,
)
def test_gangs_that_could_never_start_keep_no_room(lasting):
    world = World(*nodes(2), job("service", on=["n1"], **lasting))
    world.add(gang("first", 2, gpu=4), gang("second", 2, gpu=4)).run(310)
    assert world.add(job("passer", gpu=4)).run(0).running("passer") == ["n0"]


def test_a_unit_that_may_pass_kept_room_does_not_keep_room_beside_it():
    world = World(node("n0"), quota("a", 16), job("a/busy", gpu=4)).run()
    world.add(job("a/first", gpu=4)).run(10)
    world.add(job("a/second", gpu=4, priority=9, preempts=False)).run(400)
    world.add(quota("a", 20)).run()
    assert list(world.leader.holds()) == [world.pod("second-0")["metadata"]["uid"]]


def test_a_gang_starts_when_its_min_resources_come_free_on_a_node_that_it_cannot_use():
    world = World(node("n0", cpu=4), node("n1", gpu=0, cpu=64))
    world.add(job("etl", gpu=0, cpu=64, on=("n1",), owner="ReplicaSet"))
    assert world.add(gang("g", 2, min_resources={"cpu": "16"})).run(400).running("g") == []
    world.cancel("etl")
    assert world.run(10).running("g") == ["n0", "n0"]
