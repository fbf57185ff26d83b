"""Every fault. Each strikes, waits for the effect that it is meant to have, and heals.

A fault's docstring is its line in `berth chaos --list`.
"""

import json
import time
from collections.abc import Callable

from cluster.lab.chaos.churn import duellist
from cluster.lab.chaos.rig import WORKERS, Rig
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.members import Member

Fault = Callable[[Rig], None]
FAULTS: dict[str, Fault] = {}

_LASTS = 1.0  # seconds, for a fault that has no effect to wait for
_LEASE = ("Lease", "berth")


def fault(function: Fault) -> Fault:
    FAULTS[function.__name__.replace("_", "-")] = function
    return function


def run(rig: Rig, kind: str) -> None:
    """One fault, from a cluster that can fail over to one that binds pods again."""
    rig.fault = kind
    rig.check_members()
    rig.ready_standby()
    FAULTS[kind](rig)
    rig.wait_binding()
    rig.last.ended = time.time()


# Replicas


@fault
def kill_leader(rig: Rig) -> None:
    """SIGKILL the leader."""
    with rig.strike() as leader:
        leader.kill()
    rig.wait_takeover()
    leader.restart()


@fault
def terminate_leader(rig: Rig) -> None:
    """SIGTERM the leader."""
    with rig.strike() as leader:
        leader.terminate()
    rig.wait_takeover()
    _restart_when_exited(rig, leader)


@fault
def freeze_leader(rig: Rig) -> None:
    """SIGSTOP the leader, and let it go on once another has taken over."""
    with rig.strike() as leader:
        leader.freeze()
    rig.wait_takeover()
    leader.thaw()


@fault
def step_down(rig: Rig) -> None:
    """Run `berth step-down`."""
    with rig.strike():
        pass  # the command takes longer to start than binds should be held
    done = rig.sandbox.berth("step-down")
    if done.returncode:
        raise LabError(f"berth step-down failed: {done.stderr.strip()}")
    rig.wait_takeover()


@fault
def rolling_restart(rig: Rig) -> None:
    """SIGTERM each replica, the leader first, when the one before is ready again."""
    with rig.strike() as leader:
        leader.terminate()
    rig.wait_takeover()
    _restart_when_exited(rig, leader)
    previous = leader
    for replica in rig.routes:
        if replica is not leader:
            previous.wait_ready()
            replica.terminate()
            _restart_when_exited(rig, replica)
            previous = replica


@fault
def kill_standby(rig: Rig) -> None:
    """SIGKILL a standby."""
    with rig.strike() as leader:
        _other_than(rig, leader).restart()


@fault
def freeze_standby(rig: Rig) -> None:
    """SIGSTOP a standby for a second."""
    with rig.strike() as leader:
        standby = _other_than(rig, leader)
        standby.freeze()
    time.sleep(_LASTS)
    standby.thaw()


def _other_than(rig: Rig, leader: Member) -> Member:
    return rig.random.choice([replica for replica in rig.routes if replica is not leader])


def _restart_when_exited(rig: Rig, member: Member) -> None:
    rig.wait(lambda: not member.alive, f"{member.id} to exit on SIGTERM")
    member.restart()


# Workers


@fault
def kill_worker(rig: Rig) -> None:
    """SIGKILL one worker."""
    _hit_workers(rig, 1, Member.kill, Member.restart)


@fault
def kill_all_workers(rig: Rig) -> None:
    """SIGKILL every worker."""
    _hit_workers(rig, WORKERS, Member.kill, Member.restart)


@fault
def terminate_worker(rig: Rig) -> None:
    """SIGTERM one worker."""
    _hit_workers(rig, 1, Member.terminate, lambda worker: _restart_when_exited(rig, worker))


@fault
def freeze_worker(rig: Rig) -> None:
    """SIGSTOP one worker."""
    _hit_workers(rig, 1, Member.freeze, Member.thaw)


@fault
def freeze_all_workers(rig: Rig) -> None:
    """SIGSTOP every worker."""
    _hit_workers(rig, WORKERS, Member.freeze, Member.thaw)


def _hit_workers(
    rig: Rig, count: int, hit: Callable[[Member], None], heal: Callable[[Member], None]
) -> None:
    rig.sandbox.wait_workers(WORKERS)
    victims = rig.random.sample(rig.workers, count)
    with rig.strike():
        for worker in victims:
            hit(worker)
    time.sleep(1.5 * _LASTS)
    rig.wait_binding()  # without them
    for worker in victims:
        heal(worker)


# Redis


@fault
def restart_redis(rig: Rig) -> None:
    """SIGKILL the Redis master, and start it again empty."""
    rig.sandbox.redis_servers.wait_ready()
    with rig.strike():
        rig.sandbox.restart_redis()
        rig.last.redis_back = time.time()
    rig.wait_takeover()


@fault
def flush_redis(rig: Rig) -> None:
    """FLUSHALL."""
    with rig.strike():
        rig.wait(lambda: rig.sandbox.redis_servers.client().flushall(), "FLUSHALL")
        rig.last.redis_back = time.time()
    rig.wait_takeover()


@fault
def fail_over_redis(rig: Rig) -> None:
    """SIGKILL the Redis master, and let Sentinel promote a replica."""
    redis = rig.sandbox.redis_servers
    redis.wait_ready()
    with rig.strike():
        port = redis.master_port()
        redis.servers[port].kill()
    rig.wait(lambda: redis.master_port() != port, "Sentinel to fail over")
    rig.last.redis_back = time.time()
    rig.wait_binding()
    redis.rejoin(port)


@fault
def delete_lock(rig: Rig) -> None:
    """Delete the lock from under its holder."""
    sandbox = rig.sandbox
    with rig.strike():
        rig.wait(lambda: sandbox.redis_servers.client().delete(sandbox.key("lock")), "the lock")
    rig.wait_takeover()


@fault
def two_leaders(rig: Rig) -> None:
    """Divert a standby to a Redis of its own, so that two replicas each hold a lock."""
    spare, key = rig.spare_redis, rig.sandbox.key("lock")
    spare.client().flushall()
    for replica in rig.routes:
        replica.wait_ready()
    with rig.strike() as leader:
        route = rig.routes[_other_than(rig, leader)].redis
        route.divert(spare.master_port())
    rig.wait(lambda: spare.client().get(key) and rig.sandbox.lock_holder(), "two locks", 0.005)
    time.sleep(_LASTS)
    route.divert(None)


@fault
def cut_redis(rig: Rig) -> None:
    """Cut the leader off from Redis until another has taken over."""
    with rig.strike() as leader:
        link = rig.routes[leader].redis.link
        link.close()
    rig.wait_takeover()
    link.open()


# The API server


@fault
def restart_apiserver(rig: Rig) -> None:
    """SIGKILL the API server, and start it again."""
    with rig.strike():
        rig.sandbox.control_plane.apiserver.restart()
    rig.sandbox.control_plane.wait_ready()


@fault
def cut_apiserver(rig: Rig) -> None:
    """Cut the leader off from the API server. What it sent arrives after the takeover."""
    with rig.strike() as leader:
        link = rig.routes[leader].api.link
        link.close()
    rig.wait_takeover()
    link.open()


@fault
def delete_lease(rig: Rig) -> None:
    """Delete the Lease, and the commit log with it."""
    with rig.strike():
        rig.api.delete(*_LEASE, "kube-system")
    rig.wait_takeover()


@fault
def future_watermark(rig: Rig) -> None:
    """Kill the leader and leave a watermark that no watch will reach, as an etcd restore can."""
    with rig.strike() as leader:
        leader.freeze()
        rig.wait(lambda: _raise_watermark(rig), "the Lease to be rewritten")
        leader.kill()
    rig.wait_takeover()
    leader.restart()


def _raise_watermark(rig: Rig) -> object:
    lease = rig.api.get(*_LEASE, "kube-system")
    annotations = lease["metadata"]["annotations"]
    log = json.loads(annotations["berth/commit-log"])
    annotations["berth/commit-log"] = json.dumps(log | {"watermark": log["watermark"] + 10**9})
    return rig.api.replace(lease)


@fault
def delay_watch(rig: Rig) -> None:
    """Stall the standbys' pod watches while the leader binds, then kill the leader."""
    leader = rig.leader()
    gates = [routes.api.pod_watch for replica, routes in rig.routes.items() if replica != leader]
    for gate in gates:
        gate.close()
    time.sleep(_LASTS / 2)
    with rig.strike() as leader:
        leader.kill()
    # A successor may wait for its watch or list again. It must not go on with what it has.
    time.sleep(_LASTS * rig.random.choice((0.5, 1.5)))
    for gate in gates:
        gate.open()
    rig.wait_takeover()
    leader.restart()


@fault
def hold_binds(rig: Rig) -> None:
    """Hold a dead leader's binds until its successor has given their room to another pod."""
    number = len(rig.strikes)
    late, rival = duellist(f"late-{number}", False), duellist(f"rival-{number}", True)
    names = [pod["metadata"]["name"] for pod in (late, rival)]
    with rig.strike(late, hold=True) as leader:
        leader.freeze()
        rig.api.create(rival)
        leader.kill()
    rig.wait_takeover()
    rig.wait(lambda: any(name in rig.tally.bound for name in names), "the room to be given")
    route = rig.routes[leader].api
    before = route.bind_statuses.copy()
    route.binds.open()
    rig.wait(lambda: not route.in_flight, "the late binds to be answered")
    for status, count in (route.bind_statuses - before).items():
        rig.last.evidence[f"late binds answered {status}"] = count
    leader.restart()
    for name in names:
        rig.api.delete("Pod", name)


@fault
def lose_replies(rig: Rig) -> None:
    """Let binds through, and break their connections before the answer."""
    with rig.strike() as leader:
        route = rig.routes[leader].api
        before, route.loses_replies = route.lost_replies, True
    time.sleep(_LASTS)
    route.loses_replies = False
    rig.last.evidence["replies lost"] = route.lost_replies - before


@fault
def answer_429(rig: Rig) -> None:
    """Answer half of the leader's requests with 429 and Retry-After."""
    _refuse(rig, 429)


@fault
def answer_500(rig: Rig) -> None:
    """Answer half of the leader's requests with 500."""
    _refuse(rig, 500)


def _refuse(rig: Rig, status: int) -> None:
    with rig.strike() as leader:
        route = rig.routes[leader].api
        before, route.refusal = route.refused, status
    time.sleep(_LASTS)
    rig.wait(lambda: route.refused > before, "a request to refuse")
    route.refusal = None
    rig.last.evidence["requests refused"] = route.refused - before
