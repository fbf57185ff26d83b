"""Pods that are moved to open room. Nodes have 8 GPUs."""

from unittest.mock import patch

import pytest

from tests.world.objects import (
    MOVABLE,
    NEVER,
    PREEMPTABLE,
    gang,
    job,
    node,
    nodes,
    queue,
    team,
    teams,
)
from tests.world.world import World
from workers.engine.moving.search import MoveSearch

OPTED_IN = team("default", "", movable=True)


def small(name, gpu, *on, **fields):
    return job(name, len(on), gpu=gpu, on=on, **{"owner": "ReplicaSet"} | fields)


def scattered(*things, **of_twos):
    """n0 and n2 run 4 + 2 + 1, and n1 runs 4 + 2."""
    everywhere = ("n0", "n1", "n2")
    twos = small("two", 2, *everywhere, **of_twos)
    running = [small("four", 4, *everywhere), twos, small("one", 1, "n0", "n2")]
    return World(*nodes(3, gpu=8), OPTED_IN, *things, *running).run(600).add(job("new", gpu=4))


def is_packed(world):
    placed = [world.running(name) for name in ("new", "one", "two")]
    return (sorted(world.moved), placed) == (
        ["one-0", "two-0"],
        [["n0"], ["n2"] * 2, ["n1", "n1", "n2"]],
    )


def test_pods_are_moved_for_a_unit_that_has_waited_five_minutes():
    world = scattered()
    assert world.run(299).moved == []
    assert is_packed(world.run(3600))


def test_nothing_moves_if_a_budget_spoils_the_plan():
    assert scattered(budget=0).run(3600).moved == []


def test_nothing_moves_if_the_pods_fit_nowhere_else():
    world = World(*nodes(3, gpu=8), OPTED_IN, small("five", 5, "n0", "n1", "n2"))
    assert world.add(job("new", gpu=8)).run(3600).moved == []


def test_a_search_that_keeps_failing_is_made_ever_less_often():
    world = World(*nodes(6, gpu=8), OPTED_IN, small("five", 5, *(f"n{i}" for i in range(6))))
    world.run(600).add(gang("new", 2, gpu=8))
    began, searched = world.api.now, []
    with patch.object(MoveSearch, "run", lambda *_: searched.append(world.api.now - began)):
        world.run(1400)
    assert searched == pytest.approx([300, 360, 480, 720, 1020, 1320], abs=10)


@pytest.mark.parametrize(("pinned", "moves"), [(0, 2), (2, 2), (3, 0)])
def test_a_gang_gets_all_its_nodes_opened_or_none(pinned, moves):
    opted = [{MOVABLE: str(i >= pinned).lower()} for i in range(4)]
    world = World(*nodes(4, gpu=8), *(small(f"j{i}", 4, f"n{i}", notes=opted[i]) for i in range(4)))
    world.add(gang("new", 2, gpu=8)).run(3600)
    assert (len(world.moved), len(world.running("new"))) == (moves, moves)


def test_a_pod_that_arrives_before_the_replacement_waits():
    world = scattered(owner="StatefulSet").run(301)
    assert world.moved
    assert is_packed(world.add(job("late")).run(3600)) and not world.running("late")


@pytest.mark.parametrize("evictions", [0, 1])
@pytest.mark.parametrize("owner", ["ReplicaSet", "StatefulSet", "Job"])
def test_the_next_leader_finishes_the_plan(owner, evictions):
    world = scattered(owner=owner)
    world.fail_over(after_deletions=evictions)
    assert is_packed(world.run(301).add(job("late")).run(3600))
    assert any("a new leader" in line for line in world.story)


def two_halves(*things, **fields):
    """One move would do. The other node's pod has no controller."""
    running = [small("stays", 4, "n1", owner=""), small("goes", 4, "n0", **fields)]
    return World(*nodes(2, gpu=8), *things, *running, job("new", gpu=8)).run(3600)


@pytest.mark.parametrize(
    "fields",
    [
        {"notes": {MOVABLE: "false"}},
        {"owner": ""},
        {"owner": "DaemonSet"},
        {"owner": "Job", "retries_count": True},
        {"priority": 1},
        {"notes": {PREEMPTABLE: "false"}},
        {"notes": {"karpenter.sh/do-not-disrupt": "true"}},
        {"notes": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}},
        {"notes": {"descheduler.alpha.kubernetes.io/prefer-no-eviction": "true"}},
        {"budget": 0},
    ],
    ids=str,
)
def test_a_pod_that_may_not_move_stays(fields):
    assert two_halves(OPTED_IN, **fields).moved == []


def test_only_a_pod_that_opts_in_moves_and_only_after_ten_minutes():
    assert two_halves().moved == []
    story = two_halves(notes={MOVABLE: "true"}).story
    [when] = [float(line.split()[0]) for line in story if line.endswith("move goes-0")]
    assert 600 <= when <= 660


def pair_on_one_node(*things, **fields):
    running = [small("stays", 4, "n1", owner=""), small("pair", 2, "n0", "n0", **fields)]
    world = World(*nodes(2, gpu=8), *things or [OPTED_IN], *running)
    return world.run(600).add(job("new", gpu=8)).run(300)


def test_a_controller_loses_its_next_pod_only_when_the_last_ones_replacement_is_ready():
    world = pair_on_one_node(ready_after=100)
    assert len(world.run(99).moved) == 1
    assert (len(world.run(10).moved), world.running("new")) == (2, ["n0"])


def test_a_budget_of_one_lets_all_of_a_controllers_pods_move():
    world = pair_on_one_node(budget=1, ready_after=20).run(60)
    assert (len(world.moved), world.running("new")) == (2, ["n0"])


@pytest.mark.parametrize(("lag", "moves"), [(10, 2), (40, 1)])
def test_a_budget_has_half_a_minute_to_count_the_replacement(lag, moves):
    world = pair_on_one_node(budget=1, ready_after=20).run(5)

    def allow(count):
        budget = world.api.get("PodDisruptionBudget", "pair", "default")
        world.api.patch(budget, {"status": {"disruptionsAllowed": count}})

    world.controllers.jobs["pair"].budget = 0
    allow(0)
    assert len(world.run(15 + lag).moved) == 1
    world.controllers.jobs["pair"].budget = 1
    allow(1)
    assert (len(world.run(10).moved), world.leader.holds()) == (moves, {})


def test_a_plan_is_dropped_if_a_replacement_is_not_ready_in_time():
    world = pair_on_one_node(ready_after=9999).run(310)
    assert (len(world.moved), world.leader.holds()) == (1, {})


def test_a_plan_is_dropped_if_its_unit_is_deleted():
    world = pair_on_one_node(ready_after=100)
    world.cancel("new")
    assert (len(world.run(3600).moved), world.running("pair")) == (1, ["n0", "n1"])


@pytest.mark.parametrize("owner", ["ReplicaSet", "StatefulSet"])
def test_replacements_keep_their_quota_in_a_queue_at_its_capability(owner):
    things = [OPTED_IN, queue("a", 4, capability=4)]
    world = pair_on_one_node(*things, queue="a", owner=owner).run(30)
    assert (world.running("pair"), world.running("new")) == (["n1", "n1"], ["n0"])


@pytest.mark.parametrize("now", [queue("a", 4, capability=2), queue("a", 4, state="Closed")])
def test_a_pod_whose_queue_would_not_take_its_replacement_stays(now):
    assert two_halves(OPTED_IN, now, queue="a").moved == []


def test_a_replacement_starts_once_its_limit_allows_though_the_old_pod_is_stuck():
    running = [small("stays", 2, "n1", owner=""), small("goes", 2, "n0", queue="a", grace=NEVER)]
    world = World(*nodes(2, gpu=8), OPTED_IN, queue("a", 4, capability=4), *running)
    world.add(small("other", 2, "n1", owner="", queue="a")).run(600).add(job("new", gpu=8)).run(310)
    assert (world.moved, world.running("goes")) == (["goes-0"], [])
    world.cancel("other")
    assert world.run(10).running("goes") == ["n1"]


def test_moves_are_tried_before_anyone_is_evicted_for_good():
    world = World(*nodes(2, gpu=8), node("spare", gpu=4), *teams(queue("a", 0), queue("b", 20)))
    world.add(small("a/a", 4, "n0", "n1", notes={MOVABLE: "true"}))
    world.add(job("b/new", gpu=8), job("b/unplaceable", gpu=12, zone="none")).run(700)
    assert (len(world.moved), world.evicted, len(world.running("new"))) == (1, [], 1)
