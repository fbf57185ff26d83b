"""Neither a tenant's edits nor an administrator's slips keep a queue from its share."""

import pytest

from tests.world.objects import QUEUE_NAME, Role, gang, job, mixed, node, nodes, queue, team, teams
from tests.world.world import World


def small(name, where, **fields):
    return job(name, gpu=2, on=(where,), owner="ReplicaSet", **fields)


@pytest.mark.parametrize("named", ["department", "orphan"])
def test_a_borrower_cannot_hide_in_a_queue_that_takes_no_pods(named):
    leaves = teams(queue("a", 4, parent="department"), queue("b", 4, parent="department"))
    world = World(*nodes(2), queue("department"), queue("orphan", parent="none"), *leaves)
    world.add(job("a/a", 2, gpu=4)).run(10)
    for pod in ("a-0", "a-1"):
        world.annotate(pod, {QUEUE_NAME: named})
    assert world.add(job("b/owner", gpu=4)).run(700).running("owner")


def test_a_borrower_cannot_hide_below_a_queue_that_it_may_not_use():
    hidden = [queue("private", users="other"), queue("typo", parent="private", weight=-1)]
    world = World(*nodes(2), *hidden, *teams(queue("a", 4), queue("b", 4)), job("a/a", 2, gpu=4))
    for pod in ("a-0", "a-1"):
        world.run(10).annotate(pod, {QUEUE_NAME: "typo"})
    assert world.add(job("b/owner", gpu=4)).run(700).running("owner")


@pytest.mark.parametrize("named", ["a", "open"])
def test_a_borrower_is_reclaimed_though_its_namespaces_queue_no_longer_lists_it(named):
    world = World(*nodes(2), *teams(queue("a", 4), queue("b", 4)), queue("open"))
    world.add(job("a/a", 2, gpu=4, queue=named)).run(10).add(queue("a", 4, users="other"))
    for pod in ("a-0", "a-1"):
        world.annotate(pod, {QUEUE_NAME: None})
    assert world.add(job("b/owner", gpu=4)).run(700).running("owner")


@pytest.mark.parametrize(("users", "counts_in"), [("a,b", "x"), ("b", "root")])
def test_a_namespace_cannot_charge_its_pods_to_a_queue_that_does_not_list_it(users, counts_in):
    queues = [queue("x", users=users), queue("b", 4, capability=4, parent="x", users="b")]
    world = World(*nodes(2), *queues, team("b"), job("a/a", 2, gpu=4)).run(10)
    engine = world.add(team("a", "b")).run(10).leader.engine
    assert engine.queue_of(engine.get("Pod", "a/a-0")) == counts_in
    assert world.add(job("b/owner", gpu=4)).run(700).running("owner")


@pytest.mark.parametrize("priority", [0, 1, 2])
def test_a_guarantee_is_not_lent_while_its_owner_keeps_room_that_is_not_free_yet(priority):
    world = World(*nodes(3), *teams(queue("owner", guarantee=4), queue("a", 8)))
    world.add(job("a/old", 3, gpu=2, on=("n0", "n1", "n2"))).run(1)
    world.add(job("owner/big", gpu=4, priority=1)).run(310)
    assert "Room is kept" in world.refusals["big-0"][1]
    world.add(job("a/new", 2, gpu=2, priority=priority, preempts=False)).run(1)
    assert len(world.running("new")) == 1


@pytest.mark.parametrize("priority", [0, 9])
def test_a_guarantee_serves_its_owner_whatever_the_priority_of_a_borrowers_kept_room(priority):
    world = World(*nodes(3), *teams(queue("owner", guarantee=2), queue("a", 10)))
    world.add(job("a/old", 3, gpu=2, on=("n0", "n1", "n2"))).run(1)
    world.add(gang("a/big", 2, gpu=4, priority=priority, preempts=False)).run(310)
    assert "Room is kept" in world.refusals["big-0"][1]
    world.add(job("outsider", gpu=2, priority=-1)).run(1)
    assert world.add(job("owner/owner", gpu=2)).run(0).running("owner")


def test_what_a_queue_borrowed_before_it_had_children_is_reclaimed():
    world = World(*nodes(2), *teams(queue("a", 4), queue("b", 4)), job("a/a", 2, gpu=4)).run(700)
    assert world.add(queue("child", parent="a"), job("b/owner", gpu=4)).run().running("owner")


def test_a_gang_that_splits_itself_between_queues_is_still_reclaimed():
    world = World(node("n0"), *teams(queue("a", 0), queue("b", 4)), queue("other"))
    world.add(mixed("a/a", Role("worker", gpu=4), Role("head", gpu=0), minimum=2)).run(10)
    world.annotate("a-head-0", {QUEUE_NAME: "other"})
    assert world.add(job("b/owner", gpu=4)).run(700).running("owner")


def test_a_faulty_queues_pods_still_count_against_its_departments_capability():
    leaves = teams(queue("a", 2, parent="x"), queue("b", 2, parent="x"))
    world = World(*nodes(2), queue("x", capability=4), *leaves, job("a/a", gpu=4)).run()
    world.add(queue("a", 2, parent="x", weight=-1), job("b/b", gpu=4)).run()
    assert (world.running("b"), world.refusals["b-0"][0]) == ([], "QuotaExceeded")


def test_guarantees_that_add_up_to_more_do_not_lift_a_capability():
    leaves = teams(queue("a", guarantee=4, parent="x"), queue("b", guarantee=4, parent="x"))
    world = World(
        *nodes(2), queue("x", capability=4), *leaves, job("a/a", gpu=4), job("b/b", gpu=4)
    )
    assert len(world.run().running("a") + world.running("b")) == 1


@pytest.mark.parametrize(
    ("limit", "namespace", "waits"),
    [(10_000, "b", 0), (0, "b", 900), (86_000, "b", 900), (86_000, "free", 900)],
    ids=["with a promise", "no limit", "a limit too far off", "outside the tree"],
)
def test_a_borrowers_own_time_limit_does_not_keep_others_out_for_longer(limit, namespace, waits):
    world = World(*nodes(2), *teams(queue("a", 0), queue("b", 8)))
    world.add(job("a/pin", on=("n0",), limit=limit), gang("a/big", 2, gpu=4)).run(300)
    assert "Room is kept" in world.refusals["big-0"][1]
    assert world.add(job(f"{namespace}/other", gpu=2)).run(waits).running("other")


def test_a_backfilled_pod_cannot_stay_by_setting_a_deadline_later():
    world = World(*nodes(2), job("old", gpu=4, on=("n0",), limit=3600, runs=3600, grace=0))
    world.add(gang("big", 2, gpu=4)).run(300).add(job("liar", gpu=4, limit=100, grace=0)).run(10)
    world.api.patch(world.pod("liar-0"), {"spec": {"activeDeadlineSeconds": 10**8}})
    assert (world.run(3300).evicted, world.running("big")) == (["liar-0"], ["n0", "n1"])


def test_a_borrower_that_is_slow_to_stop_is_reclaimed_last():
    world = World(*nodes(2), *teams(queue("a", 0), queue("b", 8)), job("a/quick", gpu=4)).run(10)
    world.add(job("a/slow", gpu=4, grace=86400)).run(700).add(job("b/owner", gpu=4))
    world.add(job("b/unplaceable", gpu=4, zone="none"))
    assert (world.run().evicted, len(world.running("owner"))) == (["quick-0"], 1)


def test_a_pod_that_is_slow_to_stop_holds_up_no_moves():
    running = [small("slow", "n0", grace=86400), small("quick", "n1")]
    world = World(*nodes(2), team("default", "", movable=True), *running, job("new", gpu=4))
    assert (world.run(700).moved, world.running("new")) == (["quick-0"], ["n1"])


def test_pods_that_opt_in_later_are_moved_for_a_unit_that_already_waits():
    world = World(*nodes(2), small("one", "n0"), small("other", "n1"), job("new", gpu=4)).run(1000)
    assert world.add(team("default", "", movable=True)).run().running("new")


def test_a_pod_of_another_namespace_cannot_pose_as_a_replacement():
    running = [
        small("stays", "n1", priority=1),
        job("goes", gpu=2, on=("n0",), owner="StatefulSet"),
    ]
    world = World(*nodes(2), team("default", "", movable=True), *running).run(600)
    world.add(job("new", gpu=4)).run(301).add(job("t/thief", gpu=2))
    owners = world.pod("goes-0")["metadata"]["ownerReferences"]
    world.api.patch(world.pod("thief-0"), {"metadata": {"ownerReferences": owners}})
    assert (world.run().running("goes"), world.running("thief")) == (["n1"], [])
