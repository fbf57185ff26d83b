"""The election on a real Redis, one step at a time."""

import pytest

from cluster.coordination.election import Election
from cluster.coordination.lock import RedisLock
from cluster.lab.sandbox.waiting import wait_until
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import Outage

KEYS = Keys("berth")
TTL = 600  # so that nothing here can pass by waiting for the lock to expire


class Candidate:
    def __init__(self, sandbox, name, url=None):
        client = RedisAddress.parse(url or sandbox.redis_url).client(10)
        self.now = 0.0
        self.lock = RedisLock(client, KEYS, f"{name}/x", TTL, Outage("Redis"))
        self.election = Election(self.lock, f"{name}/x", TTL, lambda: self.now)

    def step(self, unfit=None):
        return self.election.step(unfit)


@pytest.fixture
def pair(redis_sandbox):
    """A leader, and a standby that has seen it."""
    leader, standby = Candidate(redis_sandbox, "a"), Candidate(redis_sandbox, "b")
    assert leader.step().token == "a/x.1"
    assert (standby.step(), standby.election.last_holder) == (None, "a/x.1")
    yield leader, standby
    leader.lock.close()
    standby.lock.close()


def test_a_standby_takes_over_when_the_leaders_connection_closes(pair):
    leader, standby = pair
    leader.lock.close()
    change = wait_until(standby.step, "the takeover")
    assert (change.token, change.reason) == ("b/x.1", "a released the lock or disconnected")
    assert standby.election.last_holder == "b/x.1"


def test_a_standby_that_was_itself_disconnected_waits_for_the_ttl(pair, redis_sandbox):
    _, standby = pair
    redis_sandbox.redis_servers.client().client_kill_filter(_type="pubsub")
    standby.election.disconnected()
    assert [standby.step() for _ in range(5)] == [None] * 5
    assert redis_sandbox.lock_holder() == "a"


def test_an_unfit_leader_hands_over_and_abstains_for_one_ttl(pair):
    leader, standby = pair
    assert leader.step("its watch has stalled")[:2] == (None, "its watch has stalled")
    assert standby.lock.listen(10) == "released"
    assert leader.step() is None
    leader.now += TTL
    assert leader.step().token == "a/x.2"


def test_an_unfit_standby_leaves_a_free_lock_alone(pair):
    leader, standby = pair
    leader.election.resign("done")
    assert standby.step("it is still listing the cluster") is None
    assert standby.step().token == "b/x.1"


def test_renewal_resets_the_ttl_and_notices_a_lost_lock(pair, redis_sandbox):
    leader, _ = pair
    client = redis_sandbox.redis_servers.client()
    client.expire(KEYS.lock, 100)
    leader.now += TTL / 2
    assert leader.step() is None
    assert 100 < client.ttl(KEYS.lock) <= TTL
    client.delete(KEYS.lock)
    leader.now += TTL / 2
    assert "gone from Redis" in leader.step().reason


def test_a_term_outlasts_redis_and_takes_the_lock_back_before_a_standby(pair, redis_sandbox):
    leader, standby = pair
    redis_sandbox.redis_servers.master.kill()
    leader.now += 2 * TTL
    assert (leader.step(), standby.step()) == (None, None)
    assert leader.election.renewed_at("a/x.1") == 0
    redis_sandbox.restart_redis()
    assert standby.election.step(None, holder_lives=True) is None
    assert leader.step() is None
    assert (redis_sandbox.lock_holder(), leader.election.renewed_at("a/x.1")) == ("a", leader.now)


@pytest.mark.parametrize("denial", ["-pubsub", "-@pubsub", "resetchannels"])
def test_without_pubsub_the_lock_still_moves_and_redis_is_left_in_peace(redis_sandbox, denial):
    client = redis_sandbox.redis_servers.client()
    client.execute_command("ACL", "SETUSER", "limited", "on", ">pw", "~*", "&*", "+@all", denial)
    url = redis_sandbox.redis_url.replace("//", "//limited:pw@")
    leader, standby = Candidate(redis_sandbox, "a", url), Candidate(redis_sandbox, "b", url)
    assert leader.step().token == "a/x.1"
    assert standby.step() is None
    connections = client.info("stats")["total_connections_received"]
    for _ in range(50):
        assert (standby.step(), standby.lock.listen(0)) == (None, "")
    assert client.info("stats")["total_connections_received"] == connections
    assert sum(entry["count"] for entry in client.acl_log()) == 2
    assert "Redis denies pub/sub" in standby.lock.warning
    leader.election.resign("done")
    assert standby.step().token == "b/x.1"


def test_a_server_that_refuses_is_not_asked_again_at_once(redis_sandbox):
    client = redis_sandbox.redis_servers.client()
    client.config_set("maxmemory", 1)
    candidate = Candidate(redis_sandbox, "a")
    assert [candidate.step() for _ in range(50)] == [None] * 50
    assert client.info("errorstats")["errorstat_OOM"]["count"] < 10
    client.config_set("maxmemory", 0)
    assert wait_until(candidate.step, "the lock").token
