"""A few clusters of the differential test. `python -m tests.differential` runs many more."""

import pytest

from tests.differential.compare import Tally, compare
from tests.reference.scheduler import FILTERS, SCORERS

SEEDS = range(5)


@pytest.fixture(scope="module")
def tally(module_sandbox):
    tally = Tally()
    for seed in SEEDS:
        compare(module_sandbox, seed, 60, tally)
    return tally


def test_berth_and_kube_scheduler_differ_only_on_purpose(tally):
    assert not tally.unexplained, tally.report()


def test_every_plugin_took_part(tally):
    assert set(+tally.rejections) == set(FILTERS)
    assert set(+tally.preferences) == set(SCORERS)
    assert tally.outcomes["victims"] > tally.outcomes["preemptions"] > 0
    assert tally.outcomes["volume writes"] > 0
