"""Who gets which shards, which items are asked, and how many make a task."""

import random
from collections import deque

import pytest

from cluster.lab.sandbox.objects import fleet, pod
from tests.workers.engine.scene import Scene
from workers.engine import ALL_SHARDS, SHARDS
from workers.sharding.dealing import LeaderShare, deal
from workers.sharding.work import TaskSizer, WorkItem, WorkItems


def test_shards_stay_even_and_move_only_from_a_leaver_or_to_a_joiner():
    dice, hands = random.Random(0), deal({"first": frozenset()})
    for step in range(300):
        if len(hands) > 1 and dice.random() < 0.35:
            del hands[dice.choice(sorted(hands))]
            after = deal(hands)
            assert all(hands[name] <= after[name] for name in hands)
        else:
            after = deal(hands | {f"w{step}": frozenset()})
            assert all(hands[name] >= after[name] for name in hands)
        hands, sizes = after, [len(hand) for hand in after.values()]
        assert max(sizes) - min(sizes) <= 1
        assert sorted(shard for hand in hands.values() for shard in hand) == sorted(ALL_SHARDS)
    assert deal({}) == {}


def settled_share(workers, item_seconds, leader_seconds):
    """After a backlog in which each pod costs the leader that much besides its share."""
    share, now = LeaderShare(0), 0
    for _ in range(40):
        pods = int(0.2 / item_seconds * workers) + 10
        theirs = (SHARDS - share.shards) / workers
        each = pods * item_seconds * theirs / SHARDS
        own = pods * (leader_seconds + item_seconds * share.shards / SHARDS)
        for _ in range(workers):
            share.worked(each, pods, theirs)
        share.waited(max(0, each - own))
        share.adjust(now := now + max(each, own), workers)
    return share.shards


@pytest.mark.parametrize(
    ("workers", "item", "leader", "expected"),
    [
        (1, 0.01, 0, {30, 31, 32}),
        (3, 0.01, 0, {15, 16}),
        (1, 0.01, 0.005, {15, 16, 17}),
        (2, 0.001, 0.001, {0}),
        (1, 2.0, 0, {3}),
    ],
    ids=["half", "a quarter", "half busy", "never idle", "within the pod's time limit"],
)
def test_the_leader_takes_as_much_as_it_would_have_waited(workers, item, leader, expected):
    assert settled_share(workers, item, leader) in expected


@pytest.mark.parametrize(("outside", "guessed"), [("", 0), ("NodeResourcesFit", 1)])
def test_only_an_outside_plugin_is_asked_about_ahead_of_its_batch(outside, guessed, monkeypatch):
    monkeypatch.setattr("workers.framework.calls.is_external", outside.__eq__)
    scene = Scene(*fleet(3))
    assert len(WorkItems(scene.engine).guessed_from(scene.plan(pod("a")))) == guessed


def test_only_what_has_no_answer_is_asked_and_only_once():
    scene = Scene(*fleet(3))
    items = WorkItems(scene.engine)
    _, [first] = items.raised_by(scene.plan(pod("a"), pod("b")))
    first.unanswered.add("worker")
    needs, new = items.raised_by(scene.plan(pod("c")))
    assert (next(iter(needs.values()))[0], new) == (first, [])

    first.unanswered.clear()
    for name in "de":
        scene.place(pod(name))
    assert items.raised_by(scene.plan(pod("f"))) == ({}, [])
    _, [other] = items.raised_by(scene.plan(pod("g", cpu=2), pod("h", cpu=2)))
    assert {query.step.name for query in other.queries} == {
        "NodeResourcesFit",
        "NodeResourcesBalancedAllocation",
    }


def test_tasks_start_short_and_grow_by_measured_cost():
    sizer, waiting = TaskSizer(), deque(WorkItem(None, [], ()) for _ in range(200))
    unmeasured = sizer.take(waiting, urgent=True)
    sizer.measured(unmeasured, 0.0011)
    sizes = [len(sizer.take(waiting, urgent=urgent)) for urgent in (True, False, False, False)]
    assert (len(unmeasured), sizes) == (1, [4, 13, 40, 90])


def test_a_worker_may_be_busy_for_twice_the_expected_time_and_longer_with_unmeasured_work():
    sizer, item = TaskSizer(), WorkItem(None, [], ())
    unmeasured = sizer.allowance([item])
    sizer.measured([item], 0.25)
    assert (unmeasured, sizer.allowance([item]), sizer.allowance([item] * 9)) == (1, 0.5, 1)
