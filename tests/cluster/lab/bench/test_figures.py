"""The arithmetic between a run and a reported figure."""

import json
from collections import Counter
from xml.etree import ElementTree

import pytest

from cluster.lab.bench import meters, tables, tracing, workloads
from cluster.lab.bench.report import Report
from cluster.lab.bench.settings import Part
from cluster.lab.bench.timed_run import window
from cluster.lab.chaos.replay import ShardCounts
from cluster.lab.sandbox.errors import LabError


@pytest.mark.parametrize(
    ("times", "opens", "cap", "expected"),
    [
        pytest.param([10, 11, 12], 10, None, (2, 2), id="the first bind only opens it"),
        pytest.param([10, 11, 12, 14], 11.5, None, (2, 2.5), id="opened late"),
        pytest.param([10, 11, 12], 10, 5, (2, 2), id="over before the cap"),
        pytest.param([10, 11, 30], 10, 5, (1, 5), id="a stall up to the cap counts"),
        pytest.param([10, 11], 12, None, (0, 0), id="over before it opened"),
    ],
)
def test_window(times, opens, cap, expected):
    assert window(times, opens, cap) == expected


@pytest.mark.parametrize(("share", "expected"), [(0.5, 100), (0.99, 198), (1, 200)])
def test_percentile(share, expected):
    assert meters.percentile(range(200, 0, -1), share) == expected


def test_only_fallbacks_within_the_window_void_a_run():
    before = ShardCounts(0, Counter(unsynced=32))
    assert meters.fallback(before, ShardCounts(64, Counter(unsynced=32))) == ""
    assert "(8 late)" in meters.fallback(before, ShardCounts(64, Counter(unsynced=32, late=8)))


def run(contender, rate, **more):
    return {"workload": "identical", "contender": contender, "pods_per_second": rate, **more}


RUNS = [
    run("ceiling", 800.0),
    *(run("kube-scheduler", rate) for rate in (100.0, 200.0, 900.0)),
    run("berth", 500.0, capped=True, seconds=8.0),
    run("berth", 700.0, with_events_per_second=400.0),
    run("berth", 9000.0, void="the leader evaluated shards itself"),
]


def test_ratios_are_of_the_medians_of_the_runs_that_count():
    (row,) = tables.side_by_side(RUNS)
    assert (row["kube-scheduler"], row["berth"], row["runs"]) == (200, 600, "3 + 2")
    assert (row["ratio"], row["ratio_with_events"], row["of_ceiling"]) == (3, 2, 0.5)


def test_a_cost_needs_both_rates():
    untraced = {"pods_per_second": 800.0, "with_events_per_second": 400.0}
    traced = {"pods_per_second": 600.0, "with_events_per_second": None}
    assert tracing.costs(untraced, traced) == {"cost_percent": 25}


def test_a_failure_voids_its_runs_but_hides_no_violation():
    rows = [{}, {"void": meters.VIOLATION}]
    with meters.void_on_failure(*rows):
        raise LabError("etcd exited")
    assert [row["void"] for row in rows] == ["it failed: etcd exited", meters.VIOLATION]


def test_the_files_are_complete_after_every_run(tmp_path):
    report = Report(tmp_path, "berth bench")
    for number, each in enumerate(RUNS, 1):
        report.add(Part.THROUGHPUT, each)
        document = json.loads((tmp_path / "bench.json").read_text())
        assert len(document["parts"]["throughput"]["runs"]) == number
        labels = list(ElementTree.parse(tmp_path / "throughput.svg").getroot().itertext())
    assert "600 (3.0 times)" in labels
    text = (tmp_path / "bench.md").read_text()
    assert "their rate over the first 8 s" in text
    assert "Not counted: identical, berth: the leader evaluated shards itself" in text


def test_no_two_distinct_pods_ask_for_the_same():
    pods = workloads.BASIC["distinct"](10, 1000).backlog
    assert len({str(pod["spec"]["containers"]) for pod in pods}) == 1000
