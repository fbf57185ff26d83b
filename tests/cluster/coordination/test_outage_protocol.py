"""Both elections while Redis is away: safe, never stopped, and with no term that has no reason.

Each story holds for every seed, and fails for some seed once the rule that it is about is removed.
"""

import pytest

from cluster.coordination.commit_log import CommitLog
from cluster.coordination.election import Election
from cluster.coordination.lease_election import DURATION, LeaseElection
from tests.cluster.coordination.outage_simulation import OutageWorld, QuietWorld
from tests.cluster.coordination.simulation import TTL, Overcommit

SEEDS = range(15)


def test_no_schedule_overcommits_or_stalls_though_redis_may_never_return():
    through_the_lease = 0
    for seed in range(400):
        world = OutageWorld(seed)
        assert world.run(), f"seed {seed} stalled"
        through_the_lease += ".lease" in world.lease.log.token
    assert through_the_lease > 80


class RenewsOverAnything(CommitLog):
    async def renew(self):
        await self._store.swap(await self._store.read(), self._stored.log)


def test_some_schedule_overcommits_if_a_renewal_is_no_compare_and_swap():
    with pytest.raises(Overcommit):
        for seed in range(3000):
            OutageWorld(seed, log_class=RenewsOverAnything).run()


def settled(world):
    """The leader, once every node is full and nothing is left to do."""
    world.play(6)
    world.terms.clear()
    return world.leader


def holds_the_lock(world):
    return world.locks[0].get("token") == world.leader.lease.token


def redis_goes_and_returns(world):
    leader = settled(world)
    world.set_redis(False)
    world.play(world.random.uniform(0.3, 10))
    world.set_redis(True)
    world.play(3)
    assert (world.leader, world.terms, holds_the_lock(world)) == (leader, [], True)


def redis_flaps(world):
    leader = settled(world)
    for turn in range(20):
        world.set_redis(turn % 2)
        world.play(world.random.uniform(0.2, 1.5))
    assert (world.leader, world.terms) == (leader, [])


def a_replica_starts_just_as_redis_returns(world):
    leader = settled(world)
    world.set_redis(False)
    world.play(3)
    newcomer = world.start("new/x")
    world.replicas.append(newcomer)
    world.play(0.4)
    world.set_redis(True)
    world.play(3)
    assert (world.leader, world.terms) == (leader, [])


def redis_is_down_from_the_start(world):
    world.set_redis(False)
    world.play(6)
    assert len(world.terms) == 1
    assert sum(bool(node) for _, node in world.pods.values()) == 3
    world.set_redis(True)
    world.play(3)
    assert (len(world.terms), holds_the_lock(world)) == (1, True)


def the_leader_dies_without_redis(world):
    leader = settled(world)
    world.set_redis(False)
    world.play(world.random.choice([0, 3]))
    leader.dead = True
    world.play((DURATION + 1) * TTL)
    assert len(world.terms) == 1
    world.play(10)
    assert len(world.terms) == 1


def only_the_leader_is_cut_off(world):
    leader = settled(world)
    leader.cut_off = True
    world.play(TTL + 0.4)
    assert len(world.terms) == 1
    world.play(15)
    assert (len(world.terms), holds_the_lock(world)) == (1, True)


def only_the_standbys_are_cut_off(world):
    leader = settled(world)
    for standby in world.standbys:
        standby.cut_off = True
    world.play(15)
    assert (world.leader, world.terms) == (leader, [])


def only_a_standby_gets_redis_back(world):
    settled(world)
    world.set_redis(False)
    world.play(3)
    lucky = world.standbys[0]
    for replica in world.replicas:
        replica.cut_off = replica is not lucky
    world.set_redis(True)
    world.play(10)
    assert (world.leader, len(world.terms)) == (lucky, 1)


def the_api_server_is_away_for_all(world):
    leader = settled(world)
    for standby in world.standbys:
        standby.cut_off = True
    world.api_down = True
    world.play(5)
    world.api_down, leader.api_cut_off = False, True  # it is still backing off
    world.play(0.3)
    leader.api_cut_off = False
    world.play(5)
    assert (world.leader, world.terms) == (leader, [])


def the_leader_loses_both_servers(world):
    leader = settled(world)
    leader.cut_off = leader.api_cut_off = True
    world.play(3 * TTL)
    assert world.leader is not leader


def a_deposed_leader_keeps_its_lock(world):
    leader = settled(world)
    standbys = world.standbys
    for standby in standbys:
        standby.cut_off = True
    leader.api_cut_off = True
    world.play(5)
    for standby in standbys:
        standby.cut_off = False
    world.play(5)
    assert len(world.terms) == 1
    assert any(standby.term for standby in standbys)


def a_standby_with_redis_goes_first(world):
    leader = settled(world)
    unlucky, lucky = world.standbys
    unlucky.cut_off = True
    world.play(3)
    leader.dead = True
    world.play(5)
    assert (world.leader, len(world.terms)) == (lucky, 1)


def a_lock_that_is_held_needs_no_lease_election(world):
    leader = settled(world)
    leader.api_cut_off = True  # it is for its health to hand the lock over
    world.play(5)
    assert world.terms == []


def led_by_release_0_2(world):
    old, *others = world.replicas
    old.old = True
    for replica in others:
        replica.cut_off, replica.frozen_until = True, 5
    assert settled(world) is old
    return old


def an_idle_0_2_leader_is_on_the_other_side(world):
    old = led_by_release_0_2(world)
    world.play(10)
    assert world.terms == []
    world.play(100)  # each standby is misled once at most, and 0.2 takes over again by itself
    assert world.leader is old
    assert len(world.terms) <= 4


def a_0_2_leader_dies_while_pods_wait(world):
    led_by_release_0_2(world).dead = True
    world.write_pod(next(name for name, (_, node) in world.pods.items() if node), None)
    world.play(3)
    assert len(world.terms) == 1


def a_0_2_leader_dies_with_only_parked_pods(world):
    led_by_release_0_2(world).dead = True
    world.play(20)
    assert len(world.terms) == 1


STORIES = [
    redis_goes_and_returns,
    redis_flaps,
    a_replica_starts_just_as_redis_returns,
    redis_is_down_from_the_start,
    the_leader_dies_without_redis,
    only_the_leader_is_cut_off,
    only_the_standbys_are_cut_off,
    only_a_standby_gets_redis_back,
    the_api_server_is_away_for_all,
    the_leader_loses_both_servers,
    a_deposed_leader_keeps_its_lock,
    a_standby_with_redis_goes_first,
    a_lock_that_is_held_needs_no_lease_election,
    an_idle_0_2_leader_is_on_the_other_side,
    a_0_2_leader_dies_while_pods_wait,
    a_0_2_leader_dies_with_only_parked_pods,
]


@pytest.mark.parametrize("story", STORIES)
def test_every_term_has_a_reason(story):
    for seed in SEEDS:
        story(QuietWorld(seed))


def lock_with(**methods):
    return {"lock_election": type("Weakened", (Election,), methods)}


def lease_with(**methods):
    return {"lease_election": type("Weakened", (LeaseElection,), methods)}


class NeverRenews(CommitLog):
    async def renew(self):
        pass


class ClaimsAnyVersion(CommitLog):
    async def claim(self, last_epoch=0, only_version=None):
        await super().claim(last_epoch)


def old_leader_is_gone(rule):
    return lease_with(_old_leader_is_gone=lambda self, waited: rule(self._quiet, waited))


REMOVALS = {
    "renewal": (only_the_standbys_are_cut_off, {"log_class": NeverRenews}),
    "wait for a stale Lease": (only_the_leader_is_cut_off, lease_with(is_held=False)),
    "election through the Lease": (the_leader_dies_without_redis, lease_with(step=lambda *_: None)),
    "claim of the stale version only": (
        the_leader_dies_without_redis,
        {"log_class": ClaimsAnyVersion},
    ),
    "leader's first turn at the lock": (
        redis_goes_and_returns,
        lock_with(_defers=lambda *_: False),
    ),
    "end of that turn": (only_a_standby_gets_redis_back, lock_with(_defers=lambda _, lives: lives)),
    "adoption of a term by the lock": (
        redis_is_down_from_the_start,
        lock_with(adopt=lambda *_: None),
    ),
    "disregard for a superseded lock": (
        a_deposed_leader_keeps_its_lock,
        lock_with(_is_rival=lambda *_: True),
    ),
    "lock's precedence": (
        a_lock_that_is_held_needs_no_lease_election,
        lease_with(_is_without_redis=lambda *_: True),
    ),
    "discount for time unseen": (
        the_api_server_is_away_for_all,
        lease_with(_counted=lambda _, gap: gap),
    ),
    "end of an unconfirmed term": (
        the_leader_loses_both_servers,
        lease_with(_reason_to_end=lambda *_: None),
    ),
    "patience with 0.2": (
        an_idle_0_2_leader_is_on_the_other_side,
        old_leader_is_gone(lambda quiet, _: quiet > DURATION),
    ),
    "memory of being overruled by 0.2": (
        an_idle_0_2_leader_is_on_the_other_side,
        old_leader_is_gone(lambda quiet, _: quiet > 15),
    ),
    "evidence of waiting pods": (
        a_0_2_leader_dies_while_pods_wait,
        old_leader_is_gone(lambda quiet, _: quiet > 15),
    ),
    "limit on 0.2's silence": (
        a_0_2_leader_dies_with_only_parked_pods,
        old_leader_is_gone(lambda quiet, waited: min(quiet, waited) > DURATION),
    ),
}


@pytest.mark.parametrize("rule", REMOVALS)
def test_some_story_goes_wrong_without_the(rule):
    story, weakened = REMOVALS[rule]
    with pytest.raises(AssertionError):
        for seed in SEEDS:
            story(QuietWorld(seed, **weakened))
