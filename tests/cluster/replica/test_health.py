"""When a replica gives up the lock, and what it reports about the others."""

import time

import msgspec
import pytest

from cluster.coordination.view import PROFILES, ReplicaEntry, differences
from cluster.observe.health import Health

TTL = 2


def after_ticks(gaps, **since_start):
    """A leader beside a fit standby, whose loop has just ticked after each of these gaps."""
    now = start = time.monotonic() - sum(gaps)
    health = Health(TTL, synced=True, ticked_at=start, others_fit_since={"b": start - TTL})
    for gap in gaps:
        now += gap
        health.tick(now)
    for name in since_start:
        setattr(health, name, start)
    return health


@pytest.mark.parametrize(
    ("observation", "reason"),
    [
        ("api_heard_at", "the API server is not answering it"),
        ("writing_since", "it cannot write the Lease"),
        ("watch_stale_since", "its watch has stalled"),
    ],
)
def test_a_server_is_not_blamed_for_time_in_which_the_loop_was_blocked(observation, reason):
    assert after_ticks([0.1] * 60, **{observation: True}).unfit() == reason
    assert after_ticks([3, 3], **{observation: True}).unfit() is None
    assert after_ticks([3] + [0.1] * 60, **{observation: True}).unfit() == reason


def test_without_redis_a_stalled_watch_costs_the_term_with_no_standby_in_sight():
    health = after_ticks([0.1] * 60, watch_stale_since=True)
    health.note_fit([])
    assert (health.unfit(), health.unfit_alone()) == (None, "its watch has stalled")


def test_one_slow_probe_is_told_to_the_others_for_a_while_and_costs_no_lock():
    health = Health(100, synced=True, probe_slow_at=time.monotonic() - 150)
    assert (health.unfit(), bool(health.doubt())) == (None, True)
    health.probe_slow_at -= 100
    assert health.doubt() is None


def test_a_replica_is_barred_until_every_check_is_satisfied():
    health = Health(100, synced=True)
    health.bar("one", "first")
    health.bar("two", "second")
    health.lift("one")
    assert health.unfit() == "second"
    health.lift("two")
    assert health.unfit() is None


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ({"configuration": "a: 1 # the same", "settings": {"profiles": "x", "newer": "y"}}, ""),
        ({"configuration": "a: 1", "settings": {"profiles": "y"}}, "profiles"),
    ],
)
def test_replicas_are_compared_by_what_their_configurations_mean(other, difference):
    ours = ReplicaEntry(id="a", version="1", configuration="a: 1", settings={"profiles": "x"})
    theirs = msgspec.convert({"id": "b", "version": "1"} | other, ReplicaEntry)
    expected = [f"Replicas a and b differ in {difference}"] if difference else []
    assert differences(ours, [ours, theirs]) == expected


@pytest.mark.parametrize(("configuration", "differ"), [("", False), ("a: 1", True)])
def test_replicas_of_two_versions_are_compared_by_their_files(configuration, differ):
    ours = ReplicaEntry(id="a", version="2", settings={PROFILES: "x"})
    for name in ("profiles", PROFILES):
        theirs = ReplicaEntry(
            id="b", version="1", configuration=configuration, settings={name: "y"}
        )
        assert differences(ours, [theirs]) == [f"Replicas a and b differ in {PROFILES}"] * differ
