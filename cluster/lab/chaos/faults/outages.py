"""A Redis that is gone, for every replica or for some. Pods must be bound all the while."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from cluster.lab.chaos.rig import DURATION, Rig
from cluster.lab.sandbox.members import Member

_OUTAGE = 4 * DURATION  # outlasts the lock, and a Lease that nobody renews
_LONG_OUTAGE = 15 * DURATION  # and every entry that lapses in Redis
_FLAPS = 4


def kill_redis(rig: Rig) -> None:
    """SIGKILL every Redis server, and start them empty after 4 s."""
    with _counting_terms(rig):
        with rig.inject():
            kill_servers(rig)
        _keeps_binding(rig, _OUTAGE)
        start_servers(rig)


def long_outage(rig: Rig) -> None:
    """SIGKILL every Redis server for 15 s, and restart a standby meanwhile."""
    with _counting_terms(rig):
        with rig.inject() as leader:
            kill_servers(rig)
        standby = rig.other_than(leader)
        standby.restart()
        _keeps_binding(rig, _LONG_OUTAGE)
        standby.wait_ready()
        rig.check_an_ordinary_pod()
        start_servers(rig)


def silence_redis(rig: Rig) -> None:
    """Cut every replica off from Redis for 4 s, so that their requests hang."""
    with _counting_terms(rig):
        with rig.inject():
            _cut(rig, rig.routes)
        _keeps_binding(rig, _OUTAGE)
        _mend(rig, rig.routes)


def flap_redis(rig: Rig) -> None:
    """Cut every replica off from Redis four times, for up to 3 s, with as long in between."""
    with _counting_terms(rig):
        with rig.inject():
            _cut(rig, rig.routes)
        for _ in range(_FLAPS):
            _cut(rig, rig.routes)
            time.sleep(rig.random.uniform(0.1, 3 * DURATION))
            _mend(rig, rig.routes)
            time.sleep(rig.random.uniform(0.1, 3 * DURATION))


def cut_standbys(rig: Rig) -> None:
    """Cut the standbys off from Redis for 4 s, while the leader keeps it."""
    with _counting_terms(rig):
        with rig.inject() as leader:
            _cut(rig, [replica for replica in rig.routes if replica is not leader])
        _keeps_binding(rig, _OUTAGE)
        _mend(rig, rig.routes)


def mend_one_side(rig: Rig) -> None:
    """Cut every replica off from Redis, and then give it back to one standby only."""
    with _counting_terms(rig):
        with rig.inject() as leader:
            _cut(rig, rig.routes)
        _keeps_binding(rig, _OUTAGE)
        _mend(rig, [rig.other_than(leader)])
        rig.wait_takeover()
        _keeps_binding(rig, _OUTAGE)
        _mend(rig, rig.routes)


def kill_redis_then_leader(rig: Rig) -> None:
    """SIGKILL every Redis server, and then the leader, which has gone on alone."""
    with _counting_terms(rig):
        with rig.inject() as leader:
            kill_servers(rig)
        _keeps_binding(rig, DURATION)
        leader.kill()
        rig.wait_takeover()
        start_servers(rig)
    leader.restart()


def power_off_node(rig: Rig) -> None:
    """SIGSTOP the leader, the Redis master and a Sentinel at once, so that no connection closes."""
    redis = rig.sandbox.redis_servers
    with _counting_terms(rig):
        port = redis.master_port()
        master, sentinels = redis.servers[port], list(redis.sentinels.values())[:1]
        with rig.inject() as leader:
            for process in (leader, master, *sentinels):
                process.freeze()
        try:
            rig.wait_takeover()
        finally:
            leader.kill()
            master.kill()  # if it woke, there would be two masters, which no power cut leaves
            for process in sentinels:
                process.thaw()
        if sentinels:
            rig.wait(lambda: redis.master_port() != port, "Sentinel to fail over")
            redis.rejoin(port)
        else:
            redis.restart(port)
    leader.restart()


def kill_servers(rig: Rig) -> None:
    for server in rig.sandbox.redis_servers.servers.values():
        server.kill()


def start_servers(rig: Rig) -> None:
    redis = rig.sandbox.redis_servers
    for port in redis.servers:
        redis.restart(port)


@contextmanager
def _counting_terms(rig: Rig) -> Iterator[None]:
    """From a whole Redis to a leader that has the lock again."""
    redis = rig.sandbox.redis_servers
    redis.wait_ready()
    yield
    redis.wait_ready()
    rig.redis_service.target = redis.master_port()
    rig.leader()
    rig.last.evidence["new terms"] = rig.epoch() - rig.last.epoch


def _keeps_binding(rig: Rig, seconds: float) -> None:
    time.sleep(seconds)
    rig.wait_binding()


def _cut(rig: Rig, replicas: Iterable[Member]) -> None:
    for replica in replicas:
        rig.routes[replica].redis.link.close()


def _mend(rig: Rig, replicas: Iterable[Member]) -> None:
    for replica in replicas:
        rig.routes[replica].redis.link.open()
