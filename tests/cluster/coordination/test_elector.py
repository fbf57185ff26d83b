"""The election's thread, in a process of its own on a real Redis."""

import sys
import time

from cluster.coordination.elector import Elector
from cluster.lab.sandbox.waiting import wait_until
from workers.redis.address import RedisAddress
from workers.redis.keys import Keys
from workers.runtime.outage import Outage

BUSY_LEADER = """
import sys, time
from cluster.coordination.elector import Elector
from workers.redis.keys import Keys
from workers.runtime.outage import Outage
from workers.redis.address import RedisAddress
from workers.runtime.time_limit import time_limit

Elector(
    address=RedisAddress.parse(sys.argv[1]), keys=Keys("berth"), candidate="r/x", ttl=4,
    outage=Outage("Redis"), unfit=lambda: None, on_change=print,
).start()
with time_limit(600):
    time.sleep(600)
"""


def test_a_leader_that_is_paused_while_it_decides_goes_on_renewing(redis_sandbox):
    """The time limit's signal is then pending when the process wakes, for any thread to take."""
    redis, lock = redis_sandbox.redis_servers.client(), redis_sandbox.key("lock")
    leader = redis_sandbox.spawn("r", [sys.executable, "-c", BUSY_LEADER, redis_sandbox.redis_url])
    wait_until(lambda: redis.exists(lock), "the lock to be taken")
    for _ in range(30):
        leader.freeze()
        time.sleep(0.06)
        leader.thaw()
        time.sleep(0.02)
    expiry = redis.pexpiretime(lock)
    wait_until(lambda: redis.pexpiretime(lock) > expiry, "a renewal", timeout=15)


def test_a_standby_tells_of_each_new_holder_but_not_of_the_first_that_it_sees(redis_sandbox):
    redis, lock, told = redis_sandbox.redis_servers.client(), redis_sandbox.key("lock"), []
    redis.set(lock, "a/x.1", ex=600)
    elector = Elector(
        address=RedisAddress.parse(redis_sandbox.redis_url),
        keys=Keys("berth"),
        candidate="c/x",
        ttl=600,
        outage=Outage("Redis"),
        unfit=lambda: None,
        on_change=lambda change: None,
        on_new_holder=lambda: told.append(elector.election.last_holder),
    )
    elector.start()
    try:
        wait_until(lambda: elector.election.last_holder, "the first holder to be seen")
        redis.set(lock, "b/x.1", ex=600)
        wait_until(lambda: told, "the second holder to be seen")
        redis.delete(lock)
        wait_until(lambda: len(told) > 1, "its own turn")
    finally:
        elector.stop()
        elector.join()
    assert told == ["b/x.1", "c/x.1"]
