"""Seeded stories in which gangs, quotas, queues, moves and failures meet. `judge` has the checks.

`python -m tests.world` plays many more.
"""

import pytest

from tests.world import scenes
from tests.world.fault import Fault
from tests.world.objects import job, nodes, queue, teams
from tests.world.safeguards import SAFEGUARDS
from tests.world.stories import Story
from tests.world.world import World

SLOW = (16, 17, 23, 24, 35)  # these take seconds each, so they are left to the long runs


@pytest.mark.parametrize("seed", [seed for seed in range(8, 40) if seed not in SLOW])
def test_a_story_breaks_no_rule(seed):
    Story(seed).play()


def test_a_unit_whose_plan_only_a_limit_spoiled_is_woken_when_a_pod_leaves_another_node():
    Story(193, ("queues", "gangs", "elastic", "failovers", "priorities", "queue limits")).play()


def test_a_holder_that_a_limit_refuses_is_woken_when_it_can_reclaim_its_whole_share():
    Story(232, ("queues", "gangs", "elastic", "failovers", "priorities", "queue limits")).play()


def test_an_idle_guarantee_costs_no_nominee_its_room():
    Story(223, ("queues", "gangs", "elastic", "failovers", "priorities", "queue limits")).play()


def test_a_nominee_keeps_its_room_while_a_gang_leaves_its_node_for_another_unit():
    Story(5059).play()


def test_no_plan_counts_on_a_slow_victim_that_the_watch_has_yet_to_show_terminating():
    Story(5170).play()


def test_a_nominee_keeps_its_room_while_a_pod_of_no_queue_leaves_for_another_unit():
    world = World(*nodes(5), *teams(queue("idle", 2, guarantee=2), queue("a", 4), queue("b", 4)))
    world.add(job("quick", gpu=2, on=("n0",), owner=""))
    world.add(job("slow", gpu=2, on=("n1",), owner="", grace=30, priority=1))
    world.add(job("stays", 3, gpu=2, on=("n2", "n3", "n4"), priority=9)).run(20)
    world.add(job("a/first", gpu=4, priority=5)).run(1).add(job("b/next", gpu=4, priority=5)).run(1)
    world.add(job("outsider", 3, on=("n2", "n3", "n4"), priority=9)).run(10)
    assert world.pod("first-0")["status"].get("nominatedNodeName") == "n0"
    assert world.run(30).running("first") == ["n0"]


def test_a_successor_keeps_the_room_that_a_moved_pod_has_yet_to_leave():
    world = scenes.failover_after_a_move(job("rival", 2, gpu=3))
    assert world.moved == ["small-0"]
    assert world.running("whole") == ["n0"]


def test_a_preemptors_room_is_kept_from_its_own_quotas_guaranteed_victims():
    Story(8, ("quotas", "gangs", "priorities")).play()


def test_a_gang_that_may_use_kept_room_is_woken_when_the_rest_comes_free_elsewhere():
    Story(4013).play()


def test_a_gang_is_woken_when_one_members_claim_is_freed_though_another_must_evict():
    Story(7162).play()


def test_a_guaranteed_nominee_does_not_become_its_teams_borrower():
    Story(7171).play()


def test_a_queues_own_nominees_count_beside_a_guarantee_that_is_only_held():
    Story(9085, ("queues", "gangs", "elastic", "failovers", "priorities", "queue limits")).play()


@pytest.mark.parametrize("name", SAFEGUARDS)
def test_a_story_breaks_a_rule_only_without_the_safeguard(name):
    safeguard = SAFEGUARDS[name]
    safeguard.play()
    with safeguard.removed(), pytest.raises(Fault) as raised:
        safeguard.play()
    assert raised.value.kind == safeguard.fault


def test_a_seed_always_gives_the_same_story():
    first, second = Story(13), Story(13)
    first.play()
    second.play()
    assert first.world.story == second.world.story != []
