"""Units, their stages and their lanes, in virtual time."""

from unittest.mock import patch

import pytest

from cluster.lab.sandbox.objects import node, pod
from cluster.queue.history import Backoff
from cluster.queue.stages import RULES, IllegalMove, Reason, Stage
from tests.cluster.queue.rig import START, Rig, names
from tests.workers.engine.scene import on
from tests.workers.plugins.gangs import group, members, nodes, quota
from workers.engine import Unfinished
from workers.plugins import Lane


def test_backoff_doubles_up_to_two_minutes():
    assert [Backoff().seconds(n) for n in (0, 1, 2, 3, 7, 8, 10**5)] == [0, 1, 2, 4, 64, 120, 120]


def test_a_move_outside_the_table_changes_nothing():
    rig = Rig(pod("p"))
    with pytest.raises(IllegalMove):
        rig.queue.ready(rig.entry("p").head.uid)
    assert rig.stages() == {"active": 1}


def test_no_move_takes_a_unit_from_its_room_without_releasing_it():
    holding = {Stage.RESERVED, Stage.BINDING}
    assert RULES.keys() == set(Reason)
    for reason, rule in RULES.items():
        if holding & set(rule.sources) and set(rule.targets) - holding:
            assert rule.effects.release_room or reason is Reason.BOUND


def test_a_gang_is_gated_pod_by_pod_and_queued_as_one():
    *first, last = members("g", 3)
    rig = Rig(group("g", 3), *first)
    assert rig.stages() == {"gated": 2}
    rig.create(last)
    assert (len(rig.cycle()), rig.stages()) == (1, {"unschedulable": 3})
    rig.create(*nodes(3))
    assert (len(rig.cycle()), rig.stages()) == (1, {"reserved": 3})
    assert {entry.history.attempts for entry in rig.queue.units.by_key.values()} == {2}


def test_a_gang_that_overruns_backs_off_as_one():
    rig, tried_at = Rig(group("g", 20), *members("g", 20)), []
    while rig.now < START + 240:
        if rig.take() or rig.take():  # the first may only end its backoff
            tried_at.append(rig.now - START)
            rig.fail("g0", overran=True)
        rig.batches.end()
        rig.now += 0.25
    assert tried_at == [0, 1, 3, 7, 15, 31, 63, 127]
    assert sum(move.reason is Reason.FAILED for move in rig.moves) == 8


def test_members_whose_binds_fail_merge_again_and_keep_backing_off():
    rig, backoffs = Rig(*nodes(2), group("g", 2), *members("g", 2)), []
    for _ in range(3):
        rig.cycle()
        for uid in list(rig.queue.units.by_uid):
            rig.queue.ready(uid)
        for uid in list(rig.queue.units.by_uid):
            rig.queue.fail(uid, "denied")
            rig.create()
        [entry] = rig.queue.units.by_key.values()
        assert (names(entry.pods.values()), rig.cycle()) == (["g0", "g1"], [])
        backoffs.append(entry.history.backoff)
        rig.now += backoffs[-1]
    assert backoffs == [1, 2, 4]


def test_a_member_beyond_the_minimum_that_does_not_fit_waits_alone():
    rig = Rig(*nodes(2), group("g", 2), *members("g", 4))
    while rig.cycle():
        pass
    assert rig.stages() == {"reserved": 2, "unschedulable": 2}
    assert len(rig.queue.units.by_key) == 4


def test_a_parked_gang_is_tried_again_when_a_member_leaves():
    huge, *others = *members("g", 1, cpu=64), *members("g", 3, first=1)
    rig = Rig(group("g", 2), huge, *others)
    rig.cycle()
    rig.delete(huge)
    assert (len(rig.take()), rig.stages()) == (1, {"deciding": 2})


@pytest.mark.parametrize(("retry_after", "parked_for"), [(0, 300), (20, 20), (900, 300)])
def test_a_parked_unit_is_woken_by_its_own_timer_alone(retry_after, parked_for):
    rig = Rig(pod("p"))
    rig.take()
    rig.refuse("p", retry_after=5)
    rig.wake("p")
    rig.take()
    rig.refuse("p", retry_after=retry_after)
    rig.now += parked_for - 1
    assert rig.take() == []
    rig.now += 1
    assert rig.take() == ["p"]


def test_an_error_ends_the_units_hold():
    rig = Rig(node("n", 4), on("n", "low", 4), pod("high", 4, priority=9))
    rig.cycle()
    rig.create(pod("small", 0.001, priority=1))
    rig.queue.fail(rig.entry("high").head.uid, "cannot evict")
    rig.delete(on("n", "low", 4))
    rig.cycle()
    assert (rig.entry("small").stage, rig.entry("high").stage) == ("reserved", "backoff")


def test_a_slow_namespace_gets_batches_of_its_own_once_a_second_or_when_no_other_waits():
    slow = [pod(f"s{n}", namespace="slow", priority=9 - n) for n in range(4)]
    rig = Rig(*slow, *(pod(f"p{n}", priority=-n) for n in range(4)))
    rig.take(1)
    rig.fail("s0", overran=True)

    def batch():
        for name in (taken := rig.take(1) or rig.take(1) or rig.take(1)):
            rig.refuse(name)
        rig.batches.end()
        rig.now += 0.24
        return taken[0]

    assert [batch() for _ in range(7)] == ["s1", "p0", "p1", "p2", "p3", "s0", "s2"]


def test_an_unfinished_plan_goes_on_after_others_and_counts_no_attempt():
    rig = Rig(pod("long", priority=9), pod("p"))
    rig.take(1)
    rig.queue.decided([Unfinished(rig.entry("long").head)])
    rig.batches.end()
    assert (rig.entry("long").side_lane, rig.entry("long").history.attempts) == ("slow", 0)
    assert rig.take() == ["long"]
    rig.batches.end()
    assert (rig.take(), rig.take()) == (["p"], ["long"])


def test_unfinished_plans_take_turns_whatever_their_priority():
    rig, firsts = Rig(pod("long", priority=9), pod("lesser")), []
    for _ in range(5):
        firsts.append(rig.take()[0])
        rig.queue.decided([Unfinished(rig.entry(firsts[-1]).head)])
        rig.batches.end()
        rig.now += 0.25
    assert firsts[-4:].count("lesser") == 2


class Line:
    """Serves one unit at a time."""

    busy = False

    def lane_for(self, entry):
        return "line" if entry.unit.namespace == "asks" else ""

    def allowance(self, lane, waiting, count):
        return int(not self.busy)


def test_a_side_lane_keeps_priority_order_within_its_allowance():
    asking = [pod(f"a{n}", namespace="asks", priority=9 - 2 * n) for n in range(3)]
    rig, line = Rig(*asking), Line()
    rig.queue.lanes.limits.append(line)
    assert (rig.take(), rig.take()) == ([], ["a0"])
    line.busy = True
    rig.queue.pause(rig.entry("a0"), lambda: line.busy, "line")
    assert (rig.take(), rig.stages()) == ([], {"active": 2, "paused": 1})
    assert rig.batches.ready_in(100) > 60
    line.busy = False
    rig.create(pod("high", priority=99), pod("low"))
    assert rig.take() == ["a0", "high", "a1", "low"]


def test_quota_order_does_not_depend_on_the_batch_size():
    def order(count):
        teams = [quota(f"t{n}", 2 * n + 2) for n in range(4)]
        pods = [
            pod(f"t{n}-{i}", namespace=f"t{n}", priority=i % 3) for n in range(4) for i in range(14)
        ]
        rig = Rig(node("n", 500), quota("idle", 400), *teams, *pods, pod("free", priority=1))
        return [name for _ in range(60) for name in rig.cycle(count)]

    assert order(1) == order(7) == order(128)
    assert len(order(1)) == 57


def test_a_batch_reads_only_the_lanes_that_changed():
    teams = [f"t{n}" for n in range(200)]
    pods = [pod(f"{team}-{i}", namespace=team) for team in teams for i in range(3)]
    rig = Rig(node("n", 500), *(quota(team, 1) for team in teams), *pods)
    rig.cycle(8)
    rig.create(pod("new", namespace="t199"))
    assert len(rig.batches.request(8).lanes) == 1


def test_no_more_lanes_have_a_turn_once_their_side_lane_has_had_its_allowance():
    teams = [f"t{n}" for n in range(50)]
    rig, line = Rig(*(quota(t, 1) for t in teams), *(pod(t, namespace=t) for t in teams)), Line()
    line.lane_for = lambda entry: "line"
    rig.queue.lanes.limits.append(line)
    assert rig.take() == []
    with patch.object(Lane, "advance", autospec=True, side_effect=Lane.advance) as advance:
        assert len(rig.take()) == 1
    assert advance.call_count == 1
