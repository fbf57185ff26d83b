"""Taking devices back. Each node has four cards, and a claim outlasts its pod by 20 s."""

import pytest

from tests.world import objects
from tests.world.objects import RACK, amounts, cards, node, quota
from tests.world.stories import Story
from tests.world.world import World


def job(name, count=1, cards=1, **fields):
    return objects.job(name, count, **{"gpu": 0, "cards": cards, "claims_last": 20} | fields)


def lent(nodes, *jobs):
    """Team a is guaranteed every card, and the jobs have started on them in turn."""
    world = World(quota("a", amounts(cards=4 * nodes)), quota("b", amounts(cards=0)))
    for i in range(nodes):
        world.add(node(f"n{i}", rack=f"r{i // 2}"), cards(f"n{i}", 4))
    world.run(11)
    for each in jobs:
        world.add(each).run(1)
    return world


@pytest.mark.parametrize("failover_at", [None, 1, 10])
@pytest.mark.parametrize("unit", [{"cards": 2}, {"count": 2, "minimum": 2}], ids=["pod", "gang"])
def test_a_unit_evicts_once_and_waits_for_the_claims(unit, failover_at):
    world = lent(1, job("b/web", 4, priority=100, owner="ReplicaSet"))
    world.add(job("a/train", **unit)).run(failover_at or 1)
    if failover_at:  # while the victims stop, or after they have gone
        world.fail_over()
    assert not world.run(10).running("train")
    world.run(600)
    assert (len(world.running("train")), len(world.evicted)) == (unit.get("count", 1), 2)


def test_the_first_card_to_come_free_is_kept_until_the_second_does():
    quick = job("b/quick", cards=2, priority=100, claims_last=0)
    world = lent(1, quick, job("b/slow", cards=2, priority=100, grace=60))
    world.add(job("a/train", cards=4), job("b/eager", priority=100)).run(600)
    assert (world.running("train"), world.evicted) == (["n0"], ["quick-0", "slow-0"])


def test_one_victim_with_enough_cards_goes_before_two():
    world = lent(1, job("b/large", cards=2), job("b/small", 2))
    assert world.add(job("a/train", cards=2)).run().evicted == ["large-0"]


def test_nobody_is_evicted_while_a_finished_pods_cards_are_about_to_come_free():
    world = lent(2, job("b/done", cards=4), job("b/busy", cards=4))
    world.finish("done-0")
    world.add(job("a/train", cards=4)).run()
    assert world.running("train") and not world.evicted


def test_a_claim_that_is_never_deallocated_is_not_waited_for_for_ever():
    world = lent(2, job("b/old", cards=4), job("b/stuck", cards=4, claims_last=objects.NEVER))
    world.add(job("a/train", cards=4)).run(200)
    assert world.evicted == ["stuck-0"]
    world.judge.at_rest = world.judge.evicting = lambda *_: None  # it would wait for ever
    assert world.run(600).running("train") and world.evicted == ["stuck-0", "old-0"]


def test_a_gang_clears_one_rack():
    world = lent(4, job("b/web", 4, cards=4))
    world.add(job("a/train", 2, cards=4, minimum=2, required=RACK)).run()
    assert world.running("train") in (["n0", "n1"], ["n2", "n3"]) and len(world.evicted) == 2


def test_priority_frees_cards_within_a_quota():
    world = lent(1, job("a/low", 4))
    world.add(job("a/urgent", cards=2, priority=10)).run()
    assert (world.running("urgent"), len(world.evicted)) == (["n0"], 2)


@pytest.mark.parametrize(("holder", "asker"), [("free", "free"), ("free", "a"), ("b", "free")])
def test_outside_quotas_nobody_evicts_or_is_evicted_for_a_card(holder, asker):
    world = lent(1, job(f"{holder}/low", 4))
    assert not world.add(job(f"{asker}/urgent", priority=10)).run().evicted


@pytest.mark.parametrize("seed", range(5))
def test_stories_in_which_quotas_share_the_cards(seed):
    features = {"gangs", "quotas", "priorities", "cards", "card quotas", "failovers"}
    Story(seed, features).play()
