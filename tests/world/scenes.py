"""Short stories, written by hand, for the safeguards that few seeded ones lean on."""

from tests.world.objects import gang, job, node, nodes, queue, quota, team, teams
from tests.world.world import World


def failover_in_a_reclaim():
    world = World(node("n0"), quota("a", 4), quota("b", 0), job("b/web", 2, gpu=2, grace=30)).run(1)
    world.add(job("a/owner", gpu=4, priority=5)).run(1).fail_over()
    world.run(1).add(job("urgent", gpu=4, priority=9)).run(600)


def borrowing_beside_a_reclaim(*, fail_over=False):
    """If `extra` borrows, the other teams' own pods leave nothing to lend to `owner`."""
    quotas = quota("a", 4), quota("b", 2), quota("c", 4)
    world = World(node("n0"), *nodes(2, "small", gpu=2), *quotas)
    world.add(job("b/borrower", gpu=4, on=("n0",), grace=30, owner="")).run(20)
    world.add(job("a/owner", gpu=4)).run(1)
    if fail_over:
        world.fail_over()
    world.add(job("a/extra", gpu=2)).run(12).add(job("b/b-own")).run(1)
    return world.add(*nodes(2, "new", gpu=2), job("c/c-own", 2, gpu=2)).run(60)


def reclaim():
    """The old pod is the smaller, and so would be the better victim."""
    world = World(node("n0", gpu=8), *teams(queue("a", 4), queue("b", 4)))
    for name, gpus in (("old", 3), ("young", 5)):
        world.add(job(f"a/{name}", gpu=gpus, owner="")).run(1)
    world.add(job("b/owner"), job("b/large", gpu=8, zone="none")).run(700)


def at_a_capability():
    World(*nodes(2), *teams(queue("a", 4, capability=4)), job("a/a", 2, gpu=4)).run()


def backfill():
    world = World(*nodes(2), job("old", on=("n0",), limit=3600, runs=3600), gang("big", 2, gpu=4))
    world.run(300).add(job("long", limit=9000, runs=9000)).run(1)
    world.add(job("urgent", limit=9000, runs=9000, priority=1)).run(4000)


def failover_in_a_turn():
    world = World(
        *nodes(2), job("old", on=("n0",), limit=3600, runs=3600), gang("big", 2, gpu=4, zone="z0")
    )
    world.run(300).add(node("x", zone="z1"))
    world.add(
        job("stays", on=("x",), priority=1), gang("urgent", 2, gpu=2, zone="z1", priority=1)
    ).run(301)
    world.fail_over()
    world.run(3400)


def moves(**fields):
    running = [job("stays", gpu=2, on=("n1",), owner=""), job("pair", 2, on=("n0", "n0"), **fields)]
    world = World(*nodes(2), team("default", "", movable=True), *running)
    world.add(queue("a", 2, capability=2)).run(600).add(job("new", gpu=4)).run(301)
    world.add(job("late")).run(600)


def failover_after_a_move(*rivals):
    """The replacement is bound, so the Lease has no plan, while the old pod takes long to stop."""
    small = job("small", 3, on=("n0", "n1", "n2"), owner="ReplicaSet", grace=60)
    world = World(*nodes(3), team("default", "", movable=True), small).run(600)
    world.add(job("whole", gpu=4)).run(302).add(*rivals).run(1).fail_over()
    return world.run(100)
