"""A Redis that forgets, moves, or gives two answers."""

import time

from cluster.lab.chaos.rig import DURATION, Rig


def restart_redis(rig: Rig) -> None:
    """SIGKILL the Redis master, and start it again empty."""
    rig.sandbox.redis_servers.wait_ready()
    with rig.inject():
        rig.sandbox.restart_redis()
        rig.last.redis_back = time.time()
    rig.leader()


def flush_redis(rig: Rig) -> None:
    """FLUSHALL."""
    with rig.inject():
        rig.wait(lambda: rig.sandbox.redis_servers.client().flushall(), "FLUSHALL")
        rig.last.redis_back = time.time()
    rig.wait_takeover()


def fail_over_redis(rig: Rig) -> None:
    """SIGKILL the Redis master, and let Sentinel promote a replica."""
    redis = rig.sandbox.redis_servers
    redis.wait_ready()
    with rig.inject():
        port = redis.master_port()
        redis.servers[port].kill()
    rig.wait(lambda: redis.master_port() != port, "Sentinel to fail over")
    rig.last.redis_back = time.time()
    rig.redis_service.target = redis.master_port()
    rig.wait_binding()
    redis.rejoin(port)


def switch_redis(rig: Rig) -> None:
    """FAILOVER behind the leader's one address and back, with connections left on the demoted."""
    redis = rig.sandbox.redis_servers
    redis.wait_ready()
    rig.make_leader(rig.behind_service)
    master = redis.master_port()
    replica = next(port for port in redis.servers if port != master)
    with rig.inject():
        _switch(rig, master, replica)
    try:
        rig.check_an_ordinary_pod()
    finally:
        _switch(rig, replica, master)  # before the Sentinels, which were not asked, object
    rig.check_an_ordinary_pod()


def _switch(rig: Rig, old: int, new: int) -> None:
    rig.sandbox.redis_servers.hand_over(old, new)
    # The address moves a little later, so even a client that reconnects at once is left behind.
    time.sleep(DURATION / 4)
    rig.redis_service.target = new


def delete_lock(rig: Rig) -> None:
    """Delete the lock from under its holder."""
    sandbox = rig.sandbox
    with rig.inject():
        rig.wait(lambda: sandbox.redis_servers.client().delete(sandbox.key("lock")), "the lock")
    rig.wait_takeover()


def two_leaders(rig: Rig) -> None:
    """Divert a standby to a Redis of its own, so that two replicas each hold a lock."""
    spare, key = rig.spare_redis, rig.sandbox.key("lock")
    spare.client().flushall()
    for replica in rig.routes:
        replica.wait_ready()
    with rig.inject() as leader:
        route = rig.routes[rig.other_than(leader)].redis
        route.divert(spare.master_port())
    rig.wait(
        lambda: spare.client().get(key) and rig.sandbox.lock_holder(), "two locks", interval=0.005
    )
    time.sleep(DURATION)
    route.divert(None)


def cut_redis(rig: Rig) -> None:
    """Cut the leader off from Redis until another has taken over."""
    with rig.inject() as leader:
        link = rig.routes[leader].redis.link
        link.close()
    rig.wait_takeover()
    link.open()
