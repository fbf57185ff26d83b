"""How a tree of Queues divides the GPUs, and the order that follows from that."""

import random
from unittest.mock import patch

import pytest

from tests.world.objects import GPU, gang, job, node, nodes, queue, team, teams
from tests.world.tree import ROOT, Tree
from tests.world.world import World
from workers.engine.order_check import ENDS_IN_A_ROW
from workers.plugins.fair_share.shares import Claimant, divide


def world_of(gpus, queues, demands):
    """The pods ask for a zone that has no node, so they only wait."""
    jobs = [job(name, gpu=n, zone="none", queue=name) for name, n in demands.items() if n]
    return World(node("n0", gpu=gpus), *queues, *jobs).run(1)


def shares(world):
    return {name: share[GPU] for name, share in world.leader.shares().items()}


DEPARTMENTS = [
    queue("research", 60),
    queue("vision", 40, parent="research"),
    queue("speech", 20, parent="research"),
    queue("prod", 40),
    queue("ads", 40, parent="prod"),
]
EXAMPLES = {
    "by weight": (
        100,
        [queue("a", weight=3), queue("b"), queue("c")],
        {"a": 200, "b": 200, "c": 12},
        {"a": 66, "b": 22, "c": 12},
    ),
    "what is deserved, then by weight": (
        100,
        [queue("a", 50), queue("b", 30, weight=2), queue("c", 20)],
        {"a": 100, "b": 100, "c": 5},
        {"a": 55, "b": 40, "c": 5},
    ),
    "priority before weight": (
        100,
        [queue("a", 20, weight=100), queue("b", 20, priority=1)],
        {"a": 100, "b": 70},
        {"a": 30, "b": 70},
    ),
    "an idle guarantee": (
        100,
        [queue("a", 40, guarantee=16), queue("b", 60)],
        {"b": 200},
        {"a": 16, "b": 84},
    ),
    "less than is deserved": (
        60,
        [queue("a", 60), queue("b", 30), queue("c")],
        {"a": 100, "b": 100, "c": 100},
        {"a": 40, "b": 20, "c": 0},
    ),
    "the leftover by name": (
        10,
        [queue("c"), queue("b"), queue("a")],
        {"a": 9, "b": 9, "c": 9},
        {"a": 4, "b": 3, "c": 3},
    ),
    "an idle team's goes to its sibling": (
        100,
        DEPARTMENTS,
        {"vision": 100, "ads": 100},
        {"research": 60, "vision": 60, "speech": 0, "prod": 40, "ads": 40},
    ),
    "an idle department's goes to the other": (
        100,
        DEPARTMENTS,
        {"vision": 100, "speech": 100, "ads": 10},
        {"research": 90, "vision": 55, "speech": 35, "prod": 10, "ads": 10},
    ),
    "more children gain nothing": (
        100,
        [*map(queue, "xyz"), *(queue(f"x{i}", parent="x") for i in (1, 2, 3))],
        {"x1": 100, "x2": 100, "x3": 100, "y": 100, "z": 10},
        {"x": 45, "x1": 15, "x2": 15, "x3": 15, "y": 45, "z": 10},
    ),
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_shares_under_this_leader_and_the_next(example):
    gpus, queues, demands, expected = EXAMPLES[example]
    world = world_of(gpus, queues, demands)
    assert shares(world) == expected
    world.fail_over()
    assert shares(world.run(1)) == expected


def test_a_capability_cuts_a_share():
    queues = [queue("a", 50), queue("b", 30, capability=34, weight=2), queue("c", 20)]
    world = world_of(100, queues, {"a": 100, "c": 5})
    world.add(job("b", 4, gpu=25, zone="none", queue="b")).run(1)
    assert shares(world) == {"a": 61, "b": 34, "c": 5}


@pytest.mark.parametrize(
    ("unit", "share"),
    [(job("a", gpu=4), 4), (job("a", gpu=6), 0), (gang("a", 2, gpu=3), 0)],
    ids=["within it", "pod", "gang"],
)
def test_a_unit_that_a_siblings_guarantee_keeps_out_for_good_is_no_demand(unit, share):
    queues = [queue("x", capability=8), queue("a", 8, parent="x"), queue("b", 4, 4, parent="x")]
    world = World(*nodes(2, gpu=8), *queues, team("default", "a"), unit).run(1)
    assert shares(world)["a"] == share


def test_a_gang_that_lacks_members_is_no_demand():
    world = World(node("n0"), *teams(queue("a", 4)), job("a/a", 2, minimum=3)).run(1)
    assert shares(world) == {"a": 0}


def test_pods_outside_the_tree_and_lost_nodes_are_not_shared_out():
    world = World(*nodes(2), *teams(queue("a", 8)), job("a/a", gpu=8), job("web", on=("n0",)))
    assert shares(world.run(1)) == {"a": 7}
    world.kill_node("n1")
    assert shares(world.run(1)) == {"a": 3}


def test_a_victim_stays_in_demand_for_thirty_seconds_after_it_has_gone():
    world = World(node("n0"), *teams(queue("a", 2), queue("b", 2)), min_run=0)
    world.add(job("a/bare", gpu=4, owner="", grace=0)).run(1).add(job("b/b", gpu=2)).run(29)
    assert (world.evicted, shares(world)) == (["bare-0"], {"a": 2, "b": 2})
    assert shares(world.run(2)) == {"a": 0, "b": 2}


@pytest.mark.parametrize("batch_size", [1, 3, 64])
def test_the_queue_that_uses_the_least_of_its_share_goes_next(batch_size):
    world = World(*teams(queue("a", 0, weight=3), queue("b", 0)), batch_size=batch_size)
    world.add(node("n0", gpu=8, cpu=64), job("a/a", 20))
    world.api.now += 1
    world.add(job("b/b", 20)).run(1)
    order = [line.split("bind ")[1][0] for line in world.story if "bind " in line]
    assert (shares(world), "".join(order)) == ({"a": 6, "b": 2}, "abaaabaa")


@pytest.mark.parametrize("batch_size", [1, 3, 64])
@pytest.mark.parametrize(
    "unfit", [job("a/unfit", 2, gpu=4, zone="none"), gang("a/unfit", 2, gpu=4, zone="none")]
)
def test_a_unit_that_is_refused_costs_its_queue_no_turn(unfit, batch_size):
    world = World(
        node("n0", gpu=8, cpu=64), *teams(queue("a", 4), queue("b", 4)), batch_size=batch_size
    )
    world.add(unfit)
    world.api.now += 1
    world.add(job("a/a", 8), job("b/b", 8)).run(1)
    order = [line.split("bind ")[1][0] for line in world.story if "bind " in line]
    assert "".join(order) == "abababab"


@pytest.mark.parametrize("unit", [job, gang])
def test_a_backlog_that_is_refused_holds_another_queue_up_for_only_a_few_batches(unit):
    world = World(node("n0", gpu=8), *teams(queue("a", 4), queue("b", 4)), batch_size=64)
    world.add(*(unit(f"a/unfit{i}", 2, gpu=2, zone="none") for i in range(20)))
    world.api.now += 1
    with patch.object(world, "begin_batch", wraps=world.begin_batch) as batches:
        world.add(job("b/b", 4)).run(0)
    assert len(world.running("b")) == 4
    assert batches.call_count <= ENDS_IN_A_ROW + 1


def test_with_one_queue_the_order_is_by_priority_and_age():
    world = World(*teams(queue("a", 0)))
    for name, priority in (("old", 0), ("new", 0), ("urgent", 1)):
        world.add(job(f"a/{name}", priority=priority)).run(1)
    world.add(node("n0", gpu=2)).run(1)
    assert [bool(world.running(name)) for name in ("urgent", "old", "new")] == [True, True, False]


def check_siblings(amount, claimants, parts):
    assert sum(parts) == min(amount, sum(each.demand for each in claimants))
    all_fit = sum(each.deserved for each in claimants) <= amount
    for each, part in zip(claimants, parts, strict=True):
        assert min(each.deserved, each.demand) * all_fit <= part <= each.demand


def test_siblings_get_all_that_there_is_and_what_they_deserve():
    for seed in range(2000):
        dice = random.Random(seed)
        scale, claimants = dice.choice((5, 100, 2**60)), []
        for i in range(dice.randint(1, 6)):
            least, demand, more = (dice.choice((0, dice.randint(0, scale))) for _ in range(3))
            terms = dice.choice((1, 1, 3, 65535)), dice.choice((0, 0, 1))
            claimants.append(Claimant(f"q{i}", max(least, 2 * demand), least, least + more, *terms))
        amount = dice.randint(0, 5 * scale)
        parts = divide(amount, claimants)
        check_siblings(amount, claimants, parts)
        assert divide(amount, claimants[::-1]) == parts[::-1], seed


@pytest.mark.parametrize("seed", range(25))
def test_so_they_do_at_every_level_of_a_tree(seed):
    dice, queues = random.Random(seed), [queue("q0", 0)]
    for i in range(1, dice.randint(2, 12)):
        least = dice.choice((None, None, dice.randint(0, 10)))
        most = dice.choice((None, None, dice.randint(30, 60)))
        terms = {"weight": dice.randint(1, 3), "priority": dice.choice((0, 0, 1))}
        terms["parent"] = dice.choice((ROOT, f"q{dice.randrange(i)}"))
        queues.append(
            queue(f"q{i}", dice.choice((None, dice.randint(0, 30))), least, most, **terms)
        )
    tree, gpus = Tree(queues), dice.randint(1, 120)
    leaves = [name for name, children in tree.children.items() if not children]
    wanted = {name: dice.randint(0, min(50, tree.limit(name, GPU))) for name in leaves}
    found = shares(world_of(gpus, queues, wanted)) | {ROOT: gpus}
    demands = {name: {GPU: amount} for name, amount in wanted.items()}
    for parent, children in tree.children.items():
        claimants = [
            Claimant(each, tree.demand(each, GPU, demands), deserved=tree.deserved(each, GPU))
            for each in children
        ]
        check_siblings(found[parent], claimants, [found[each] for each in children])
