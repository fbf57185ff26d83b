"""CapacityScheduling. A test that names a report guards against that fault of another scheduler."""

import pytest

from cluster.lab.sandbox.objects import pod
from tests.workers.engine.scene import edit, on, record, thing
from tests.workers.plugins.gangs import Gangs, group, members, nodes, quota, running


def pods(namespace, count, cpu=4, **fields):
    return [pod(f"{namespace}{i}", cpu, namespace=namespace, **fields) for i in range(count)]


@pytest.mark.parametrize(
    ("quotas", "placed", "refusal"),
    [
        ([quota("a", None, 8)], 2, "ElasticQuota a/quota has too little left of its max of 8 cpu"),
        ([quota("a")], 5, None),  # scheduler-plugins 424: no max is no limit
        (
            [quota("a", 4), quota("b", 8)],
            3,
            "ElasticQuota a/quota has too little left of its min, and there is no cpu to borrow",
        ),
        ([quota("a", None, 16), quota("b", 4)], 4, "its max of 16 cpu"),  # b's min is not a's
        ([quota("a", "0", 16), quota("b", 4)], 1, "no cpu to borrow"),
        ([quota("a", 4, 8), quota("b", 99)], 2, "its max of 8 cpu"),
        ([quota("a", None, 4), quota("a", None, 99, name="younger")], 1, "its max of 4 cpu"),
    ],
)
def test_max_and_borrowing(quotas, placed, refusal):
    decisions = Gangs(*nodes(5), *quotas).decide(*pods("a", 5))
    assert sum(hasattr(decision, "node") for decision in decisions) == placed
    if refusal:  # Volcano 4710: not Unschedulable, on which autoscalers buy nodes
        assert (decisions[-1].reason, refusal in decisions[-1].message) == ("QuotaExceeded", True)


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"max": {"cpu": "lots"}}, "spec.max"),
        ({"min": {"cpu": 2}, "max": {"cpu": 1}}, "spec.min.cpu"),
        ({"min": []}, "spec.min"),
    ],
)
def test_a_malformed_quota_affects_only_its_own_pods(spec, field):
    scene = Gangs(*nodes(2), thing("ElasticQuota", "q", {"namespace": "a"}, spec=spec))
    refused, placed = scene.decide(*pods("a", 1), *pods("b", 1))
    assert (refused.reason, field in refused.message, bool(placed.node)) == (
        "SchedulerError",
        True,
        True,
    )


def test_what_wakes_a_pod_that_waits_for_quota():
    scene, (first, second, third) = Gangs(*nodes(5), quota("a", None, 4)), pods("a", 3)
    scene.decide(first, second, *pods("c", 1))
    scene.delete(pods("c", 1)[0])
    scene.add(edit(quota("a", None, 4), status={"used": {"cpu": "4"}}))
    assert scene.woken() == []
    scene.delete(first)
    assert scene.woken() == ["a1"]
    scene.decide(second, third)
    scene.add(quota("a", None, 8))
    assert scene.woken() == ["a2"]


def test_a_gang_asks_for_its_whole_need():
    scene = Gangs(*nodes(1), quota("default", None, 8), group("g", 3))
    assert {d.reason for d in scene.decide(*members("g", 3))} == {"QuotaExceeded"}
    scene.add(quota("default", None, 12))
    assert len(scene.woken()) == 3
    assert {d.reason for d in scene.decide(*members("g", 3))} == {"Unschedulable"}


def borrowing():
    """b's min is one node, and it holds all three."""
    held = [*pods("b", 2, priority=99), pod("b2", 4, namespace="b", priority=1)]
    return Gangs(*nodes(3), quota("a", 8), quota("b", 4), *running(held, ["n0", "n1", "n2"]))


def test_a_guaranteed_pod_reclaims_from_any_priority_but_only_down_to_the_min():
    """Volcano 3729: and nobody reclaims in return."""
    scene, (first, second, third) = borrowing(), pods("a", 3)
    assert scene.victims(first) == ["b2"]
    assert scene.victims(first) == []  # it waits for that one
    assert len(scene.victims(second)) == 1
    assert scene.decide(third)[0].reason == "QuotaExceeded"
    scene.finish_evictions()
    assert scene.woken() == ["a0", "a1"]
    assert len(scene.bound(first, second)) == 2
    assert scene.victims(pod("again", 4, namespace="b", priority=50)) == []


def test_a_gang_reclaims_only_if_its_whole_need_is_guaranteed():
    scene = borrowing()
    scene.add(group("g", 2, "a"), group("h", 3, "a"), quota("c", 99))
    assert scene.victims(*members("h", 3, namespace="a")) == []
    assert len(scene.victims(*members("g", 2, namespace="a"))) == 2


def test_reclaim_takes_a_gang_whole_and_heeds_the_preemption_policy():
    gang = running(members("v", 3, namespace="b"), ["n0", "n1", "n2"])
    scene = Gangs(*nodes(3), quota("a", 8), quota("b", 4), group("v", 3, "b"), *gang)
    assert scene.victims(*pods("a", 1, preemptionPolicy="Never")) == []
    assert scene.victims(*pods("a", 1)) == ["v0", "v1", "v2"]


@pytest.mark.parametrize(("namespace", "evicted"), [("a", True), ("b", False), ("none", True)])
def test_priority_counts_only_at_home_and_where_there_is_no_quota(namespace, evicted):
    scene = Gangs(*nodes(1), quota("a", 4), quota("b", 99), on("n0", "e", 4, namespace=namespace))
    assert bool(scene.victims(*pods("a", 1, priority=9))) == evicted


def test_explain_says_whose_quota_and_who_borrows():
    assert borrowing().engine.explain(record(pods("a", 1)[0])).details == (
        "ElasticQuota a/quota uses 0 cpu (min 8, max none).",
        "Borrowing cpu: b 8.",
    )


def test_usage_is_written_until_the_status_shows_it():
    scene = borrowing()
    writes = {write.target.namespace: write.patch for write in scene.engine.status_writes()}
    assert writes["b"] == {"status": {"used": {"cpu": "12"}}}
    scene.add(edit(quota("a", 8), **writes["a"]), edit(quota("b", 4), **writes["b"]))
    assert scene.engine.status_writes() == []


def test_usage_is_written_more_slowly_while_a_backlog_is_bound():
    scene = Gangs(*nodes(1), *(quota(name, None, 99) for name in "abc"))
    backlog = [each for name in "abc" for each in pods(name, 11, "10m")]
    placed = scene.place(*backlog)
    written = [write.target.namespace for _ in "abc" for write in scene.engine.status_writes()]
    assert sorted(written) == ["a", "b", "c"]
    scene.add(*(edit(p, spec={"nodeName": d.node}) for p, d in zip(backlog, placed, strict=True)))
    assert len(scene.engine.status_writes()) == 3


def test_no_pod_passes_a_quota_whose_first_list_is_late():
    scene = Gangs(*nodes(3))
    scene.engine.set_served("ElasticQuota", served=True, listed=False)
    [waiting] = scene.decide(pod("p", 1, namespace="a"))
    assert "has yet to list the ElasticQuotas" in waiting.message
    assert scene.bound(pod("dns", 1, priority=2_000_000_000))
    scene.engine.set_served("ElasticQuota", served=True)
    assert scene.woken() == ["p"]
