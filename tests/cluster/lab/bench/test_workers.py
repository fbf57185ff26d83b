"""How runs with workers are judged, and set beside runs without."""

from collections import Counter

import pytest

from cluster.lab.bench import meters, tables
from cluster.lab.chaos.replay import ShardCounts


def test_a_case_is_compared_with_the_same_case_alone_and_void_runs_are_left_out():
    def run(case, workers, rate, **more):
        return {"case": case, "workers": workers, "pods_per_second": rate, **more}

    runs = [
        run("a", 0, 100),
        run("a", 2, 150, late_percent=1.5),
        run("a", 2, 900, void="it failed"),
        run("b", 0, 10),
        run("b", 6, 50, late_percent=0),
        run("no baseline", 2, 70),
    ]
    found = [(r["case"], r["ratio"], r["late_percent"]) for r in tables.beside_no_workers(runs)]
    assert found == [("a", 1.5, 1.5), ("b", 5, 0)]


@pytest.mark.parametrize(
    ("by_workers", "fallbacks", "late", "void"),
    [
        (64, {}, 0, "the workers evaluated no shard"),
        (128, {}, 0, ""),
        (112, {"late": 16}, 25, ""),
        (128, {"error": 3}, 0, "the leader evaluated shards itself (3 error)"),
    ],
)
def test_unused_workers_void_a_run_and_late_ones_are_a_result(by_workers, fallbacks, late, void):
    before = ShardCounts(64, Counter(unsynced=5))
    after = ShardCounts(by_workers, before.fallbacks + Counter(fallbacks))
    assert (meters.late_percent(before, after), meters.unused(before, after)) == (late, void)
