"""Replicas and workers that die, stop or hang."""

import time
from collections.abc import Callable
from functools import partial

from cluster.lab.chaos.rig import DURATION, WORKERS, Rig
from cluster.lab.sandbox.errors import LabError
from cluster.lab.sandbox.members import Member


def kill_leader(rig: Rig) -> None:
    """SIGKILL the leader."""
    with rig.inject() as leader:
        leader.kill()
    rig.wait_takeover()
    leader.restart()


def terminate_leader(rig: Rig) -> None:
    """SIGTERM the leader."""
    with rig.inject() as leader:
        leader.terminate()
    rig.wait_takeover()
    _restart_when_exited(rig, leader)


def freeze_leader(rig: Rig) -> None:
    """SIGSTOP the leader, and let it go on once another has taken over."""
    with rig.inject() as leader:
        leader.freeze()
    rig.wait_takeover()
    leader.thaw()


def step_down(rig: Rig) -> None:
    """Run `berth step-down`."""
    with rig.inject():
        pass  # the command takes longer to start than binds should be held
    done = rig.sandbox.berth("step-down")
    if done.returncode:
        raise LabError(f"berth step-down failed: {done.stderr.strip()}")
    rig.wait_takeover()


def rolling_restart(rig: Rig) -> None:
    """SIGTERM each replica, the leader first, when the one before is ready again."""
    with rig.inject() as leader:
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


def kill_standby(rig: Rig) -> None:
    """SIGKILL a standby."""
    with rig.inject() as leader:
        rig.other_than(leader).restart()


def freeze_standby(rig: Rig) -> None:
    """SIGSTOP a standby for a second."""
    with rig.inject() as leader:
        standby = rig.other_than(leader)
        standby.freeze()
    time.sleep(DURATION)
    standby.thaw()


def _restart_when_exited(rig: Rig, member: Member) -> None:
    rig.wait(lambda: not member.alive, f"{member.id} to exit on SIGTERM")
    member.restart()


def kill_worker(rig: Rig) -> None:
    """SIGKILL one worker."""
    _hit_workers(rig, count=1, hit=Member.kill, heal=Member.restart)


def kill_all_workers(rig: Rig) -> None:
    """SIGKILL every worker."""
    _hit_workers(rig, count=WORKERS, hit=Member.kill, heal=Member.restart)


def terminate_worker(rig: Rig) -> None:
    """SIGTERM one worker."""
    _hit_workers(rig, count=1, hit=Member.terminate, heal=partial(_restart_when_exited, rig))


def freeze_worker(rig: Rig) -> None:
    """SIGSTOP one worker."""
    _hit_workers(rig, count=1, hit=Member.freeze, heal=Member.thaw)


def freeze_all_workers(rig: Rig) -> None:
    """SIGSTOP every worker."""
    _hit_workers(rig, count=WORKERS, hit=Member.freeze, heal=Member.thaw)


def _hit_workers(
    rig: Rig, count: int, hit: Callable[[Member], None], heal: Callable[[Member], None]
) -> None:
    rig.sandbox.wait_workers(WORKERS)
    victims = rig.random.sample(rig.workers, count)
    with rig.inject():
        for worker in victims:
            hit(worker)
    time.sleep(DURATION)
    rig.wait_binding()  # without them
    for worker in victims:
        heal(worker)
