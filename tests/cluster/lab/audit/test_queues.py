"""Queues and moves: each fault is reported, and its lawful twin is not."""

import json

import pytest

from cluster.lab.sandbox.gangs import elastic_quota
from cluster.lab.sandbox.objects import namespace, node, owned, pod
from cluster.lab.sandbox.queues import MOVABLE, QUEUE_NAME, RUN_SECONDS, annotated, queue, team
from tests.cluster.lab.audit.story import Story, lease, refused


def of(name, queue_name, cpu=1, **spec):
    return annotated(pod(name, cpu, **spec), {QUEUE_NAME: queue_name})


def cluster(*given, cpu=8):
    return Story(node("n", cpu), namespace("default"), lease(), *given)


DEPARTMENT = queue("dept", capability={"cpu": 4})


@pytest.mark.parametrize(
    ("queues", "passes"),
    [
        ([queue("a", capability={"cpu": 3}), queue("b")], False),
        ([queue("a", capability={"cpu": 2}), queue("b")], True),
        ([DEPARTMENT, queue("a", parent="dept"), queue("b")], False),
        ([DEPARTMENT, queue("a", parent="dept"), queue("b", parent="dept")], True),
        (
            [
                DEPARTMENT,
                queue("a", parent="dept"),
                queue("c", guarantee={"cpu": 1}, parent="dept"),
            ],
            False,
        ),
        (
            [
                DEPARTMENT,
                queue("a", parent="dept"),
                queue("c", guarantee={"cpu": 2}, parent="dept"),
            ],
            True,
        ),
        (
            [
                DEPARTMENT,
                queue("a", guarantee={"cpu": 3}, parent="dept"),
                queue("b", parent="dept"),
            ],
            False,
        ),
        ([queue("a", namespaces=["default"])], False),
        ([queue("a", parent="dept"), queue("dept", namespaces=["other"])], True),
        ([queue("a") | {"status": {"state": "Closed"}}], True),
        ([queue("a", capability={"cpu": 2}), elastic_quota("default")], False),
    ],
)
def test_a_bind_may_not_pass_a_limit(queues, passes):
    story = cluster(*queues, of("theirs", "b", 2, nodeName="n"), of("ours", "a", 2, nodeName="n"))
    story.place(of("new", "a"), "n")
    assert story.at_bind() == [("queue-limit", "new")] * passes


def test_a_limit_that_has_just_changed_blames_nobody():
    story = Story(node("n"), team("default", "a"), lease(), queue("a"))
    story.add(queue("a", capability={"cpu": 1}))
    story.place(pod("early", 2), "n")
    story.delete("early")
    story.wait()
    story.place(pod("late", 2), "n")
    assert story.at_bind() == [("queue-limit", "late")]


def running(name, second, queue_name="a", cpu=2, **spec):
    bound = {"type": "PodScheduled", "status": "True"}
    bound["lastTransitionTime"] = f"2026-01-01T00:00:0{second}Z"
    return of(name, queue_name, cpu, nodeName="n", **spec) | {"status": {"conditions": [bound]}}


def reclaimed(victim, preemptor=None, *, third=None, b_deserves=4, first=None, after=()):
    """a deserves two of its three pods. The third is smaller than the others."""
    third = third or running("third", 3, cpu=1)
    pods = [first or running("first", 1), running("second", 2), third]
    story = cluster(queue("a", {"cpu": 4}), queue("b", {"cpu": b_deserves}), *pods)
    story.add(preemptor or of("claimant", "b", 4))
    story.change("claimant", status={"nominatedNodeName": "n"})
    for each in (*after, victim):
        story.evict(each)
    return story.at_bind() == [("reclaim", victim)]


def test_only_borrowers_may_be_reclaimed():
    assert [reclaimed(name) for name in ("first", "second", "third")] == [True, True, False]
    assert reclaimed("first", pod("claimant", 4, priority=10))
    assert not reclaimed("second", third=running("third", 3, priority=1))
    assert reclaimed("third", third=running("third", 3, priority=1))


def test_a_protected_pod_may_go_in_the_place_of_a_borrower_that_holds_as_much_and_stays():
    assert not reclaimed("first", third=running("third", 3, cpu=3))
    assert not reclaimed("first", third=running("third", 3))
    assert reclaimed("first", third=running("third", 3), after=["third"])
    assert reclaimed("first", third=running("third", 3, priority=-1))


def test_evictions_of_a_protected_pod_that_may_be_right():
    assert not reclaimed("first", of("claimant", "a", 4, priority=1))
    assert not reclaimed("first", of("claimant", "b", 4, priority=2_000_000_000))
    assert not reclaimed("first", first=annotated(running("first", 1), {RUN_SECONDS: "5"}))
    assert not reclaimed("second", b_deserves=12), "the cluster is too small for both"
    assert not reclaimed("second", third=annotated(running("third", 3, cpu=1), {MOVABLE: "true"}))


def replica(name, notes=None, owner="web"):
    made = owned(pod(name, nodeName="n", labels={"app": "web"}), "ReplicaSet", owner, "apps/v1")
    return annotated(made, {MOVABLE: "true"} if notes is None else notes)


def budget(name, allowed):
    return {
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"selector": {"matchLabels": {"app": "web"}}},
        "status": {"disruptionsAllowed": allowed},
    }


def planned(story, *names):
    moves = [[f"uid-{name}", "default", "web", [["cpu", 100]], "n"] for name in names]
    written = lease()
    log = {"epoch": 1, "moves": ["uid-large", story.now, moves]}
    written["metadata"]["annotations"]["berth/commit-log"] = json.dumps(log)
    story.add(written)
    return story


@pytest.mark.parametrize(
    ("given", "blamed"),
    [
        ([replica("b")], ""),
        ([replica("b", notes={})], "b"),
        ([replica("b", notes={}), team("default", movable=True)], ""),
        ([replica("b", notes={MOVABLE: "false"}), team("default", movable=True)], "b"),
        ([replica("b", notes={MOVABLE: "true", "karpenter.sh/do-not-disrupt": "true"})], "b"),
        ([annotated(pod("b", nodeName="n"), {MOVABLE: "true"})], "b"),
        ([replica("b"), budget("web", 1)], ""),
        ([replica("b"), budget("web", 0)], "ab"),
        ([replica("b", owner="canary"), budget("web", 2)], ""),
        ([replica("b", owner="canary"), budget("web", 1)], "b"),
        ([replica("b"), budget("web", 2), budget("too", 2)], "ab"),
    ],
)
def test_who_may_be_moved(given, blamed):
    story = planned(cluster(replica("a"), *given), "a", "b")
    assert sorted(story.at_bind()) == [("moves", name) for name in blamed]


def test_a_plan_is_judged_once_and_by_what_its_leader_may_have_seen():
    story = cluster(replica("a"), budget("web", 1))
    story.add(budget("web", 0))
    assert not planned(story, "a").at_bind()
    story.wait()
    assert planned(story, "a").at_bind() == [("moves", "a")]


@pytest.mark.parametrize(
    ("queues", "lost"),
    [
        ([queue("a")], True),
        ([queue("a", capability={"cpu": 3})], True),
        ([queue("a", capability={"cpu": 2})], False),
        ([queue("b")], False),
        ([queue("a", namespaces=[])], False),
        ([queue("a"), queue("child", parent="a")], False),
        ([queue("a", parent="a")], False),
        ([queue("a", parent="b"), queue("b", {"gpu": 1})], False),
        ([queue("a") | {"status": {"state": "Closing"}}], False),
    ],
)
def test_a_pod_may_wait_for_its_queue_only_with_cause(queues, lost):
    story = cluster(*queues, of("old", "a", 2, nodeName="n"))
    story.add(refused(of("new", "a"), "QuotaExceeded"))
    assert story.at_end() == [("lost-pod", "new")] * lost


def test_room_that_no_status_shows_excuses_a_pod_that_would_fit():
    def blamed(*given):
        return cluster(queue("a"), refused(of("small", "a")), *given).at_end()

    assert blamed() == [("would-fit", "small")]
    assert not blamed(queue("b", guarantee={"cpu": 8}))
    assert not blamed(pod("old", 4, nodeName="n"), refused(of("large", "a", 8)))
    assert not planned(cluster(replica("a"), refused(pod("small"))), "a").at_end()


@pytest.mark.parametrize(
    "limit",
    [
        elastic_quota("default", max={"example.com/gpu": 1}),
        queue("a", capability={"example.com/gpu": 1}),
    ],
)
def test_claims_devices_may_have_used_up_a_limit(limit):
    gpus = {"example.com/gpu": 1}
    story = cluster(limit, refused(of("new", "a", resources=gpus), "QuotaExceeded"))
    assert story.at_end() == [("lost-pod", "new")]
    story.add({"kind": "DeviceClass", "metadata": {"name": "gpu"}, "spec": {}})
    assert not story.at_end()
