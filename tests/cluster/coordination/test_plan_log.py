"""What the Lease holds of evictions and groups, and that no tenant can fill it."""

import random
import uuid

import msgspec
import pytest

from cluster.coordination.commit_log import PLANS_SHARE
from cluster.coordination.plan_log import VICTIMS_AT_ONCE, OpenPlan, digest, in_parts
from cluster.coordination.shares import Share
from workers.framework.evictions import Grounds
from workers.framework.groups import MAX_GROUP_SIZE

LONGEST_NAMES = OpenPlan("n" * 63, "u" * 36, "berth", 2000, 1.7e9 / 0.9, name="p" * 253)


def test_two_namespaces_can_each_have_a_full_record_and_leave_room_for_a_third():
    uids = [str(uuid.UUID(int=n)) for n in range(VICTIMS_AT_ONCE)]
    record = LONGEST_NAMES.evicting([(uid, Grounds("move", uid, {"to": uid})) for uid in uids])
    assert record.grounds_by_digest() == {digest(uid): Grounds("move") for uid in uids}
    assert len(msgspec.json.encode(record)) < record.size
    share = Share(PLANS_SHARE)
    for namespace in "ab":
        assert share.has_room(namespace, record.size)
        share.take(namespace, namespace, record.size)
    assert share.has_room("c", 10_000)


def test_each_victims_grounds_come_back_from_the_lease():
    grounds = [Grounds(), Grounds("reclaim", "a", {"victim.used": "9 cpu"}), Grounds("move", "é")]
    victims = [(str(n), grounds[n % 3]) for n in range(VICTIMS_AT_ONCE)]
    stored = msgspec.json.encode(LONGEST_NAMES.evicting(victims))
    record = msgspec.json.decode(stored, type=OpenPlan)
    assert record.grounds_by_digest() == {digest(uid): each for uid, each in victims}


def test_a_digest_is_the_same_in_every_release():
    assert digest("") == "5KagV3R5srQ"


@pytest.mark.parametrize("seed", range(10))
def test_a_large_plan_is_cut_into_parts_that_split_no_gang(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 1, 1, 8, 500, MAX_GROUP_SIZE]) for _ in range(40)]
    victims = [(gang, i) for gang, size in enumerate(sizes) for i in range(size)]
    rng.shuffle(victims)
    parts = list(in_parts((victim[0], victim) for victim in victims))
    assert sorted(victim for part in parts for victim in part) == sorted(victims)
    assert max(map(len, parts)) <= VICTIMS_AT_ONCE
    assert sum(len({gang for gang, _ in part}) for part in parts) == len(sizes)


def test_a_gang_that_no_record_can_hold_is_split():
    assert list(map(len, in_parts(("one", n) for n in range(5000)))) == [2048, 2048, 904]


def test_a_share_says_whether_giving_records_back_would_make_room():
    share = Share(1000)
    share.take("own", "a", 400)
    share.take("other", "b", 100)
    assert not share.has_room("a", 200, without=["other"])
    assert share.has_room("a", 200, without=["own"])


def test_greedy_namespaces_leave_room_for_the_next_and_give_it_all_back():
    share, taken = Share(32_000), {}
    for namespace in "abcde":
        while share.has_room(namespace, 100):
            taken[len(taken)] = namespace
            share.take(len(taken) - 1, namespace, 100)
    assert [list(taken.values()).count(each) for each in "abcde"] == [160, 80, 40, 20, 10]
    for record in taken:
        share.give_back(record)
    assert share.has_room("a", 16_000)
