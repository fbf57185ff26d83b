"""`berth chaos --compose` on the running stack."""

import json

from cluster.lab.sandbox.members import BERTH
from cluster.lab.sandbox.waiting import repeating
from tests.containers import podman
from tests.containers.engine import ENGINE
from tests.deploy.chart import run


def test_every_fault_heals_and_each_failover_is_timed(stack, tmp_path):
    stack.leader()
    flags = [f"--compose={stack.project}", f"--engine={ENGINE}", f"--report={tmp_path}", "--yes"]
    with repeating(podman.check_health, period=3):
        print(run(*BERTH, "chaos", *flags, env=stack.env))
    faults = json.loads((tmp_path / "installation.json").read_text())["faults"]
    assert len(faults) == 7
    timed = {fault["kind"] for fault in faults if fault["takeover"]}
    assert timed >= {"kill-leader", "freeze-leader", "disconnect-leader", "step-down"}
    assert not [
        each for each in stack.api.list("PriorityClass") if "chaos" in each["metadata"]["name"]
    ]
