"""`berth chaos --compose` on the running stack."""

import pytest

from cluster.lab.sandbox.waiting import repeating, wait_until
from tests.containers import podman
from tests.containers.engine import ENGINE, inspect
from tests.deploy import chaos


def started(stack, report, *args):
    return chaos.started(stack, report, f"--compose={stack.project}", f"--engine={ENGINE}", *args)


@pytest.fixture(autouse=True)
def _health_checks():
    with repeating(podman.check_health, period=3):
        yield


def test_every_fault_heals_and_each_failover_is_timed(stack, tmp_path):
    stack.leader()
    with started(stack, tmp_path, "--yes") as run:
        run.finish(0)
    assert len(run.faults()) == 7
    timed = {fault["kind"] for fault in run.faults() if fault["takeover"]}
    assert timed >= {"kill-leader", "freeze-leader", "disconnect-leader", "step-down"}


@pytest.mark.parametrize(
    ("fault", "is_impatient"), [("freeze-leader", False), ("disconnect-leader", True)]
)
def test_ctrl_c_undoes_the_fault(stack, tmp_path, fault, is_impatient):
    leader = stack.leader()
    container = stack.compose("ps", "--quiet", leader).strip()

    def is_broken():
        now = inspect(container)
        return now["State"]["Paused"] or not now["NetworkSettings"].get("Networks")

    with started(stack, tmp_path, fault) as run:
        run.wait_for(is_broken, "the fault")
        run.press_ctrl_c()
        if is_impatient:
            wait_until(lambda: run.has_ended() or run.press_ctrl_c(), "the end", interval=0.05)
            run.finish(130, -2)  # Python gives up its handler while it exits
        else:
            assert "the run was interrupted" in run.finish(1)
    assert not is_broken()
    wait_until(lambda: leader in stack.members("replicas"), f"{leader} to be back", interval=1)
    stack.wait_healthy(leader)  # Docker calls a container unhealthy once it has been paused
