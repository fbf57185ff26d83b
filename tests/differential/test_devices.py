"""Two clusters with devices. `python -m tests.differential.devices` runs many more."""

from cluster.lab.sandbox import Sandbox
from tests.differential.devices import DeviceTally, compare_devices


def check(sandbox, seed, features):
    tally = DeviceTally()
    compare_devices(sandbox, seed, tally)
    assert not tally.unexplained, tally.report()
    assert features <= tally.allocated.keys(), tally.report()
    assert tally.refused


def test_claims_are_allocated_as_by_kube_scheduler(sandbox):
    check(sandbox, 0, {"selectors", "firstAvailable"})


def test_so_are_those_that_need_feature_gates():
    with Sandbox(device_gates=True) as sandbox:
        check(sandbox, 10, {"consumable capacity", "class mig.example.com"})
