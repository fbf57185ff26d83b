"""The figures of `berth traces`, on traces whose answers can be worked out by hand."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.traces.jaeger import Trace
from cluster.traces.replies import Span
from cluster.traces.stages import stages
from cluster.traces.summary import Times, summarise

_ids = itertools.count()


def span(name, start, end, attributes=None):
    return Span(name, start, end, {"service.name": "berth-scheduler"} | (attributes or {}))


def trace(root, *children):
    return Trace(str(next(_ids)), span(*root), [span(*child) for child in children])


def pod(start, end, *children, result="bound"):
    return trace(("schedule", start, end, {"berth.result": result}), *children)


# The spans of a pod that waited from 0 to 10, and its stages.
WAITS = {
    "no spans": ([], [("untraced", 0, 10)]),
    "lost with a leader": (
        [("activeQ", 0, 2), ("bind", 9, 10)],
        [("activeQ", 0, 2), ("untraced", 2, 9), ("bind", 9, 10)],
    ),
    "in flight at a failover": (
        [("activeQ", 0, 1), ("attempt", 1, 2), ("activeQ", 0, 9), ("attempt", 9, 10)],
        [("activeQ", 0, 1), ("attempt", 1, 2), ("activeQ", 2, 9), ("attempt", 9, 10)],
    ),
    "a queue span repeated": (
        [("activeQ", 0, 4), ("activeQ", 0, 7), ("activeQ", 0, 10)],
        [("activeQ", 0, 10)],
    ),
    "preemption": ([("unschedulableQ", 0, 10), ("preempt", 0, 1)], [("unschedulableQ", 0, 10)]),
    "the API server's spans": (
        [("bind", 0, 10), ("Create", 1, 2, {"service.name": "apiserver"})],
        [("bind", 0, 10)],
    ),
    "clocks that differ": (
        [("activeQ", -1, 5), ("bind", 5, 11)],
        [("activeQ", 0, 5), ("bind", 5, 10)],
    ),
    "rounding": (
        [("activeQ", 0.000001, 5), ("bind", 5.000001, 10)],
        [("activeQ", 0, 5.000001), ("bind", 5.000001, 10)],
    ),
}


@pytest.mark.parametrize(("spans", "wanted"), WAITS.values(), ids=WAITS)
def test_each_moment_has_one_stage(spans, wanted):
    assert stages(pod(0, 10, *spans)) == wanted


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.floats(-5, 15), st.floats(0, 10))))
def test_any_spans_add_up_to_the_wait(spans):
    found = stages(pod(0, 10, *((name, start, start + length) for name, start, length in spans)))
    assert [stage.start for stage in found] + [10] == [0] + [stage.end for stage in found]
    assert all(stage.start < stage.end for stage in found)


def test_percentiles_and_shares():
    # 100 pods wait 1, 2... 100 s in activeQ, 5,050 s in all, and each binds in 1 s.
    pods = [pod(0, n + 1, ("activeQ", 0, n), ("bind", n, n + 1)) for n in range(1, 101)]
    summary = summarise([*pods, pod(0, 999, result="deleted")], [], [], "http://j")
    assert (summary.wait, summary.deleted) == (Times(100, 51, 100, 5150), 1)
    assert [(s.name, s.count, s.p50, s.p99, s.share) for s in summary.stages] == [
        ("activeQ", 100, 50, 99, 5050 / 5150),
        ("bind", 100, 1, 1, 100 / 5150),
    ]
    assert [each.seconds for each in summary.slowest] == list(range(101, 91, -1))
    assert summary.slowest[0].url == f"http://j/trace/{pods[-1].id}"


def test_only_deleted_pods():
    summary = summarise([pod(0, 1, result="deleted")], [], [trace(("takeover", 0, 1))], "")
    assert (summary.wait.count, summary.stages, summary.takeovers[0].pods_delayed) == (0, [], 0)


def test_workers_and_cycles():
    def cycle(**round_trips):
        asked = [("shards", 0, end, {"berth.worker": name}) for name, end in round_trips.items()]
        evaluated = ("evaluate", 0, 0.5, {"berth.worker": "a"})
        return trace(("cycle", 0, 10), ("fan-out", 0, 8), ("bind", 9, 30), evaluated, *asked)

    cycles = [cycle(a=1, b=8), cycle(a=1, b=6), cycle(a=3, b=2), cycle(a=7)]
    summary = summarise([pod(0, 1)], cycles, [], "")
    assert [(s.name, s.share) for s in summary.cycle_stages] == [("fan-out", 0.8)]
    assert [(w.name, w.round_trip, w.evaluate.count, w.slowest_in) for w in summary.workers] == [
        ("a", Times(4, 1, 7, 12), 4, 1),
        ("b", Times(3, 6, 8, 16), 0, 2),
    ]


def test_a_takeover_delays_only_the_pods_that_needed_a_leader():
    pods = [
        pod(10, 20, ("activeQ", 10, 13), ("attempt", 13, 20)),  # for all 4 s
        pod(15, 20, ("activeQ", 15, 20)),  # for the last second
        pod(10, 20, ("unschedulableQ", 10, 20)),
    ]
    takeover = trace(
        ("takeover", 12, 16, {"berth.epoch": "7", "service.instance.id": "r"}),
        ("election", 12, 15, {"berth.reason": "expired"}),
        ("claim", 15, 16),
    )
    (found,) = summarise(pods, [], [trace(("takeover", 1, 2)), takeover], "").takeovers
    assert (found.epoch, found.leader, found.reason) == (7, "r", "expired")
    assert found.steps == {"election": 3, "claim": 1}
    assert (found.pods_delayed, found.pod_seconds, found.share) == (2, 5, 5 / 25)
